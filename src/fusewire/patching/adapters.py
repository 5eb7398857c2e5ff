"""Linear layers as a parent's fused step takes them: plain ones, and those that PEFT has given a LoRA adapter."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fusewire.patching import fusion, layers
from fusewire.quant.weight import Weight


def is_lora(module: nn.Module | None) -> bool:
    return type(module).__name__ == "Linear" and type(module).__module__ == "peft.tuners.lora.layer"


def base_of(module: Any) -> nn.Module:
    return module.base_layer if is_lora(module) else module


def _parts(name: str, child: Any) -> tuple[str | None, list[Any], float]:
    """Why this child must be called as usual; else its base layer, then its adapter's two layers, and their scale."""
    parts, others, scale = [child], [], 1.0
    if is_lora(child):
        active = [adapter for adapter in child.active_adapters if adapter in child.lora_A]
        if child.disable_adapters or child.merged or len(active) != 1 or active[0] in child.lora_variant:
            return f"{name} does not have exactly one plain LoRA adapter active", [], scale
        dropout, scale = child.lora_dropout[active[0]], child.scaling[active[0]]
        parts, others = [child.base_layer, child.lora_A[active[0]], child.lora_B[active[0]]], [child, dropout]
        if not (type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not (dropout.training and dropout.p))):
            return f"{name}'s adapter has dropout", [], scale
        if any(getattr(part, "bias", None) is not None for part in parts[1:]) or not isinstance(scale, (int, float)):
            return f"{name}'s adapter has a bias or a learned scale", [], scale
    for part in parts:
        if part is None or not layers.is_linear(part):
            return f"{name} has become a {type(part).__name__}", [], scale
    for part in parts + others:
        if (reason := layers.child_obstacle(name, part, type(part))) is not None:
            return reason, [], scale
    return None, parts, scale


def _precision(layer: nn.Module) -> str | None:
    state = fusion.state(layer)
    return state.precision if isinstance(state, fusion.Fusion) and layer.training else None


def as_layers(names: Sequence[str], children: Sequence[Any], x: Any) -> tuple[str | None, list[Weight], str | None]:
    """Why these children cannot run as one step on `x`; else their tensors, and their precision."""
    if not isinstance(x, Tensor):
        return f"{names[0]} was not given a tensor", [], None
    found, precisions = [], []
    for name, child in zip(names, children, strict=True):
        reason, parts, scale = _parts(name, child)
        if (reason := reason or layers.product_obstacle(x, *parts)) is not None:
            return reason, [], None
        adapter = (parts[1].weight, parts[2].weight, scale) if len(parts) > 1 else ()
        found.append(Weight(layers.weight_of(parts[0]), layers.tensor_of(parts[0], "bias"), *adapter))
        if x.ndim == 0 or found[-1].matrix.shape[1] != x.shape[-1]:  # Its call may be in a branch that is not taken.
            return f"{name} takes another width", [], None
        precisions.append(_precision(parts[0]))
    if any(precision != precisions[0] for precision in precisions):
        return f"{', '.join(names)} differ in precision", [], None
    return None, found, precisions[0]


def only_products_read(reader: Any, expected: type, forward: Any, names: Sequence[str]) -> tuple[bool, str | None]:
    """Whether `reader` still hands its input to these of its layers and to nothing else, and their precision.

    Without names, the reader is itself the layer.
    """
    if names and (layers.child_obstacle("", reader, expected) is not None or fusion.forward_name(reader) != forward):
        return False, None
    precision = None
    for child in [reader._modules.get(name) for name in names] or [reader]:
        reason, parts, _ = _parts("", child)
        if reason is not None:
            return False, None
        precision = precision or _precision(parts[0])
    return True, precision
