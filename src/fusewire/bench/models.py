"""The models that `compare` trains: presets with random weights, and pretrained language models."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.bench.errors import UsageError, first_line
from fusewire.bench.specs.poly_norm import eager_poly_norm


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
    seed: int = 0
    # "causal" or "masked" language modelling, or "images".
    task: str = "causal"
    # Off in most recipes, so that two runs can be compared step by step.
    dropout: bool = False
    # The rank of LoRA adapters on all the blocks' layers, or 0 to train the whole model.
    lora: int = 0
    vary_lengths: bool = False

    @property
    def images(self) -> bool:
        return self.task == "images"


def _transformer(width: int, hidden: int, layers: int, heads: int, **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": width, "intermediate_size": hidden, "num_hidden_layers": layers}
    return sizes | {"num_attention_heads": heads} | more


def _llama(width: int, hidden: int, layers: int, heads: int, vocabulary: int, tied: bool) -> dict[str, Any]:
    return _transformer(
        width,
        hidden,
        layers,
        heads,
        num_key_value_heads=heads // 4,
        vocab_size=vocabulary,
        tie_word_embeddings=tied,
        max_position_embeddings=8192,
    )


_FAMILIES = {
    "causal": "AutoModelForCausalLM",
    "masked": "AutoModelForMaskedLM",
    "images": "AutoModelForImageClassification",
}
_BF16 = torch.bfloat16
_LLAMA_TINY = _llama(256, 768, 4, 4, 4096, tied=True)
_LLAMA_WIDE = _llama(1280, 3584, 3, 20, 8192, tied=True) | {"num_key_value_heads": 20}
_LLAMA_1B = _llama(2048, 8192, 16, 32, 128256, tied=True)
_VIT_H = _transformer(1280, 5120, 32, 16, patch_size=14, image_size=224, num_labels=1000)
_BERT_LARGE = _transformer(1024, 4096, 24, 16)
PRESETS = {
    recipe.name: recipe
    for recipe in (
        Recipe("tiny", "llama", 8, 128, _LLAMA_TINY, learning_rate=1e-3, steps=30),
        Recipe("polynorm-tiny", "llama", 8, 128, _LLAMA_TINY, learning_rate=1e-3, steps=30, poly_norm=True),
        Recipe("small", "llama", 8, 1024, _llama(1024, 2816, 8, 16, 16384, tied=True), _BF16, learning_rate=3e-4),
        # Short and wide, so that every layer of its blocks is large enough for 8 bits.
        Recipe("learning", "llama", 4, 512, _LLAMA_WIDE, autocast=_BF16, learning_rate=4e-4, steps=1000),
        Recipe("gpt2", "gpt2", 16, 1024, {}, autocast=torch.float16),
        Recipe("vit-h", "vit", 96, 257, _VIT_H, autocast=_BF16, learning_rate=1e-5, task="images"),
        Recipe("bert-large", "bert", 64, 512, _BERT_LARGE, autocast=_BF16, task="masked", dropout=True),
        Recipe("llama-1b", "llama", 8, 2048, _LLAMA_1B, _BF16),
        Recipe("llama-8b-8l", "llama", 4, 4096, _llama(4096, 14336, 8, 32, 128256, tied=False), _BF16),
        # Half of llama-1b's batch, since eager PolyNorm's intermediates would not fit in 80 GB.
        Recipe("polynorm-1b", "llama", 4, 2048, _LLAMA_1B, _BF16, poly_norm=True),
    )
}


class EagerPolyNorm(nn.Module):
    """PolyNorm as a model without fusewire has it."""

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((3,), 1 / 3))
        self.bias = nn.Parameter(torch.zeros(1))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return eager_poly_norm(x, self.weight, self.bias, eps=self.eps)


def recipe_for(model: str | None, device: torch.device) -> Recipe:
    """A preset by name, the default for this device, or fine-tuning settings for a hub name or a folder."""
    on_gpu = device.type == "cuda"
    has_bf16 = on_gpu and torch.cuda.is_bf16_supported(including_emulation=False)
    if model is None:
        small = PRESETS["small"] if has_bf16 else replace(PRESETS["small"], dtype=torch.float32, batch_size=2)
        return small if on_gpu else PRESETS["tiny"]
    if model in PRESETS:
        return PRESETS[model]
    if on_gpu:
        return Recipe(model, model, 4, 1024, autocast=_BF16 if has_bf16 else torch.float16, learning_rate=2e-5)
    return Recipe(model, model, 2, 256, learning_rate=2e-5, steps=10)


def load_config(recipe: Recipe) -> Any:
    import transformers

    if recipe.config is not None:
        config = transformers.AutoConfig.for_model(recipe.source, **recipe.config)
    else:
        try:
            config = transformers.AutoConfig.from_pretrained(recipe.source, trust_remote_code=False)
        except Exception as error:  # The hub's client and transformers raise many types.
            raise UsageError(
                f"model {recipe.source!r} is not a preset ({', '.join(PRESETS)}),"
                f" and does not load from the hub or a folder: {first_line(error)}"
            ) from None
        if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise UsageError(f"model {recipe.source!r} is a {config.model_type}, not a causal language model")
    for name, value in config.to_dict().items():
        if "drop" in name and isinstance(value, float) and not recipe.dropout:
            setattr(config, name, 0.0)
    config.use_cache = False
    return config


def build(recipe: Recipe, device: torch.device) -> nn.Module:
    """The same weights on every call."""
    import transformers

    config = load_config(recipe)
    family = getattr(transformers, _FAMILIES[recipe.task])
    torch.manual_seed(recipe.seed)
    if recipe.config is None:
        try:
            model = family.from_pretrained(recipe.source, config=config, dtype=recipe.dtype, trust_remote_code=False)
        except OSError as error:
            raise UsageError(f"the weights of {recipe.source!r} do not load: {first_line(error)}") from None
        return model.to(device).train()
    with device:
        model = family.from_config(config, dtype=recipe.dtype)
        if recipe.poly_norm:
            for layer in model.model.layers:
                layer.mlp.act_fn = EagerPolyNorm().to(recipe.dtype)
    return model.train()


def with_adapters(model: Any, recipe: Recipe) -> nn.Module:
    """The adapters are in the model's own dtype, which is fastest for every contender."""
    if not recipe.lora:
        return model
    import peft

    torch.manual_seed(recipe.seed)
    config = peft.LoraConfig(r=recipe.lora, lora_alpha=2 * recipe.lora, target_modules="all-linear")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT finds GPT-2's weight layout by itself.
        return peft.get_peft_model(model, config, autocast_adapter_dtype=False)
