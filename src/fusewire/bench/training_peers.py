"""The other ways to speed up a whole model, each at its best settings. Each gets a process, which it may change."""

import importlib.util
from typing import Any

import torch
from torch import nn

from fusewire.bench.models import Recipe

PEERS = ("eager", "compile", "compile-padded", "liger", "compile+liger", "torchao", "torchao+liger")
PACKAGES = {"liger": "liger_kernel", "torchao": "torchao"}
_VOCABULARY_MULTIPLE = 64


class Unsupported(Exception):
    """This peer has nothing for this model or device."""


def packages(peer: str) -> list[str]:
    return [PACKAGES[part] for part in peer.split("+") if part in PACKAGES]


def before_adapters(peer: str, model: Any, recipe: Recipe) -> None:
    if packages(peer) and model.device.type != "cuda":
        raise Unsupported("it needs a GPU")
    for package in packages(peer):
        if importlib.util.find_spec(package) is None:
            raise Unsupported(f"{package} is not installed: pip install 'fusewire[peers]'")
    is_odd = not recipe.images and model.config.vocab_size % _VOCABULARY_MULTIPLE
    if peer == "compile-padded" and not is_odd:
        raise Unsupported("this model has no vocabulary that needs padding")
    if is_odd and peer in ("compile-padded", "torchao"):
        model.resize_token_embeddings(model.config.vocab_size, _VOCABULARY_MULTIPLE, mean_resizing=False)
    if "liger" in peer:
        _liger(model, recipe, only_loss=peer != "liger")


def after_adapters(peer: str, model: Any, recipe: Recipe) -> None:
    if "torchao" in peer:
        _torchao(model)
    if "compile" in peer or "torchao" in peer:
        _compile(model, recipe)


def _blocks(model: nn.Module) -> nn.ModuleList:
    return max((module for module in model.modules() if isinstance(module, nn.ModuleList)), key=len)


def _liger(model: Any, recipe: Recipe, only_loss: bool) -> None:
    from liger_kernel.transformers import monkey_patch

    if model.config.model_type not in monkey_patch.MODEL_TYPE_TO_APPLY_LIGER_FN:
        raise Unsupported(f"Liger has no patch for {model.config.model_type}")
    parts = dict.fromkeys(("rope", "rms_norm", "layer_norm", "geglu"), not only_loss)
    monkey_patch._apply_liger_kernel_to_instance(model, **parts, swiglu=not (only_loss or recipe.poly_norm))


def _torchao(model: nn.Module) -> None:
    """Its tensorwise fp8 recipe, the fastest of its 8-bit ones."""
    from torchao.float8 import convert_to_float8_training

    def is_converted(layer: nn.Module, name: str) -> bool:
        return isinstance(layer, nn.Linear) and "lora_" not in name and not any(n % 16 for n in layer.weight.shape)

    blocks = _blocks(model)
    if not any(is_converted(layer, name) for name, layer in blocks.named_modules()):
        raise Unsupported("torchao converts none of this model's layers")
    convert_to_float8_training(blocks, module_filter_fn=is_converted)


def _settings(recipe: Recipe) -> dict[str, Any]:
    # Tuning is never read back from disk, where a busy GPU may have left a poor choice.
    return {"dynamic": None if recipe.vary_lengths else False, "options": {"autotune_local_cache": False}}


def compile_blocks(model: nn.Module, recipe: Recipe) -> None:
    """They compile once for all."""
    for block in _blocks(model):
        block.compile(**_settings(recipe))


def _compile(model: Any, recipe: Recipe) -> None:
    """The blocks, the norms outside them, the head's own layers and the loss."""
    compile_blocks(model, recipe)
    settings, inside = _settings(recipe), set(_blocks(model).modules())
    for module in model.modules():
        if module not in inside and "Norm" in type(module).__name__:
            module.compile(**settings)
    if recipe.task == "masked":
        model.cls.compile(**settings)
        nn.CrossEntropyLoss.forward = torch.compile(nn.CrossEntropyLoss.forward, **settings)  # type: ignore[method-assign,assignment]
    elif recipe.task == "causal":
        base = model.get_base_model() if recipe.lora else model
        base.loss_function = torch.compile(base.loss_function, **settings)
