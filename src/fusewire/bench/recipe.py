"""What `compare` trains, and how."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch

Method = Literal["SFT", "DPO", "GRPO"]


@dataclass(frozen=True)
class Recipe:
    """A model and how to train it. Without `config`, `source` is a hub name or a folder, else a model type."""

    name: str
    source: str
    batch_size: int
    length: int
    config: dict[str, Any] | None = field(default=None, hash=False)
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    learning_rate: float = 1e-4
    steps: int = 50
    poly_norm: bool = False
    quantize_small: bool = False
    seed: int = 0
    # "causal" or "masked" language modelling, or "images".
    task: str = "causal"
    # Off in most recipes, so that two runs can be compared step by step.
    dropout: bool = False
    # The rank of LoRA adapters, or 0 to train the whole model.
    lora: int = 0
    # The names of the layers that get adapters. Without any, all the blocks' layers do.
    lora_targets: tuple[str, ...] = ()
    # How many blocks a warm-up builds: a first, a middle and a last one, and one of every kind.
    warm_up_layers: int = 3
    # How many runs warm up at a time, where all would not fit in a GPU's memory.
    warm_ups_at_once: int | None = None
    vary_lengths: bool = False
    checkpointing: bool = False
    # Whether the layers under the adapters are in bitsandbytes' nf4.
    four_bit: bool = False
    # A PEFT folder, whose adapters are trained on `source`.
    adapter: str | None = None
    # A fine-tuning job: its rows differ in length, up to `length`, and are padded. The fields below are for these.
    padded: bool = False
    # Lengths are log-normal. In DPO and GRPO this is the prompts' median.
    median_length: int = 0
    length_sigma: float = 0.7
    # The median of DPO's answers, or the length of all of GRPO's completions.
    answer_length: int = 0
    # In GRPO, the chance that a completion ends with each token, before that length.
    end_chance: float = 0.0
    accumulation: int = 1
    lora_dropout: float = 0.0
    # How often the same `steps` updates are made. The last pass gives the steady time.
    passes: int = 2
    # Updates differ in size, so the spread is taken from the last one, which is made this many times in a row.
    repeats: int = 5
    # Whether TRL's trainer for `method` takes the place of the plain loop, which can only do SFT.
    trainer: bool = False
    # A batch is `batch_size` rows in SFT, that many pairs in DPO, and that many completions of one prompt in GRPO.
    method: Method = "SFT"

    @property
    def images(self) -> bool:
        return self.task == "images"

    @property
    def has_adapters(self) -> bool:
        return bool(self.lora or self.adapter)

    @property
    def held_out_batches(self) -> int:
        return (1 + self.steps // 50) * self.accumulation
