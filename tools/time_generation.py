"""Time one step of a GRPO preset's `generate` against its floor, and compare sampled with trained log-probabilities."""

import copy
import functools
import time
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor

import fusewire as fw
from fusewire.bench import data, models
from fusewire.bench.examples import PAD_TOKEN, PaddedBatches
from fusewire.bench.presets import PRESETS
from fusewire.bench.recipe import Recipe
from tools.jobs import Measure

_REPEATS, _COMPARED_TOKENS = 3, 48
DEVICE = torch.device("cuda")


class Rollouts(NamedTuple):
    model: Any
    prompts: dict[str, Tensor]

    def sample(self, tokens: int) -> Tensor:
        """As TRL does: in training mode, under autocast, and from the whole distribution."""
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        with torch.autocast("cuda", torch.bfloat16):
            return self.model.generate(**self.prompts, **lengths, do_sample=True, top_k=0, use_cache=True)

    def seconds(self, tokens: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        self.sample(tokens).cpu()
        return time.perf_counter() - start

    def log_probability_gap(self) -> Tensor:
        """For each token, between when it was sampled and when it is trained on."""
        draw, sampled = torch.multinomial, []

        def recorded(probabilities: Tensor, num_samples: int) -> Tensor:
            sampled.append(probabilities.gather(1, tokens := draw(probabilities, num_samples)).log())
            return tokens

        with mock.patch.object(torch, "multinomial", recorded):
            ids = self.sample(_COMPARED_TOKENS)
        mask = torch.nn.functional.pad(self.prompts["attention_mask"], (0, _COMPARED_TOKENS), value=1)
        labels = ids.masked_fill(torch.arange(ids.shape[1], device=DEVICE) < ids.shape[1] - _COMPARED_TOKENS, -100)
        with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
            positions = (mask.cumsum(1) - 1).clamp(min=0)
            inputs = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
            logits = self.model(**inputs, logits_to_keep=_COMPARED_TOKENS + 1).logits[:, :-1].float()
        trained = logits.log_softmax(2).gather(2, labels[:, -_COMPARED_TOKENS:, None])[..., 0]
        return (torch.cat(sampled, 1) - trained).abs()


def both_sides(recipe: Recipe) -> tuple[Rollouts, Rollouts]:
    """Patched and unpatched, with adapters that are not zero."""
    models.quieten()
    plain: Any = models.with_adapters(models.build(recipe, DEVICE), recipe)
    plain.gradient_checkpointing_disable()
    plain.generation_config.update(pad_token_id=PAD_TOKEN, eos_token_id=1)
    for name, weight in plain.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    batches = data.batches_for(recipe, plain.config, None)
    assert isinstance(batches, PaddedBatches)
    rows = [torch.tensor(row.prompt) for index in range(recipe.accumulation) for row in batches.rows(index)]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
    prompts = {"input_ids": pad(rows).to(DEVICE), "attention_mask": pad(list(map(torch.ones_like, rows))).to(DEVICE)}
    # With unpad=True, the pass that is trained on takes the route that TRL's loss gives it.
    ours = Rollouts(fw.patch(copy.deepcopy(plain), unpad=True), prompts)
    ours.sample(4)
    return ours, Rollouts(plain, prompts)


def bytes_of_a_step(ours: Rollouts, tokens: int) -> float:
    """Every weight, each row's real keys at their mean length, and any recurrent states, read and written."""
    config, mask = ours.model.config, ours.prompts["attention_mask"]
    attentions = config.layer_types.count("full_attention")
    keys = (mask.sum().item() + len(mask) * tokens / 2) * attentions * 4 * config.num_key_value_heads * config.head_dim
    sizes = (getattr(config, f"linear_{name}", 0) for name in ("num_value_heads", "key_head_dim", "value_head_dim"))
    states = 8 * len(mask) * config.layer_types.count("linear_attention") * functools.reduce(int.__mul__, sizes)
    return sum(weight.nbytes for weight in ours.model.parameters()) + keys + states


def bytes_per_second() -> float:
    """Of a copy, read and written."""
    source, target = torch.zeros(2, 2**31, dtype=torch.uint8, device=DEVICE)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    target.copy_(source)
    start.record()
    for _ in range(10):
        target.copy_(source)
    end.record()
    end.synchronize()
    return 20 * source.nbytes / start.elapsed_time(end) * 1e3


def gaps(ours: Rollouts, plain: Rollouts) -> dict[str, float]:
    found = {"patched": ours.log_probability_gap(), "unpatched": plain.log_probability_gap()}
    return {f"{name} {kind}": getattr(gap, kind)().item() for name, gap in found.items() for kind in ("mean", "max")}


def step_times(ours: Rollouts, tokens: int) -> dict[str, float]:
    """In milliseconds. A call for two tokens has the prompts and all else that is done once."""
    whole, start = (min(ours.seconds(count) for _ in range(_REPEATS)) for count in (tokens, 2))
    if not (said := fw.explain(ours.model).last_generation).startswith("replayed"):
        raise RuntimeError(f"it decoded with {said}")
    step, floor = 1e3 * (whole - start) / (tokens - 2), 1e3 * bytes_of_a_step(ours, tokens) / bytes_per_second()
    return {"generate": 1e3 * whole, "step": step, "floor": floor, "step over floor": step / floor}


def prepared(preset: str) -> Measure:
    """Compiles and compares. The result does the timing."""
    ours, plain = both_sides(PRESETS[preset])
    found = gaps(ours, plain)
    return lambda: [{"preset": preset} | step_times(ours, PRESETS[preset].answer_length) | found]
