"""Which linear layers train in 8 bits."""

import functools
import math
import weakref
from typing import Any

import torch
from torch import nn

from fusewire.kernels.four_bit import expand
from fusewire.patching.match import four_bit
from fusewire.patching.match.layers import features_of
from fusewire.patching.match.sharding import shape_of
from fusewire.patching.state import State, of
from fusewire.runtime.guards import PLAIN_TYPES
from fusewire.runtime.tensors import widened

# 8 bits save time in proportion to inputs × outputs, and quantising costs inputs + outputs.
# GPT-2's 768 to 3072 falls just short: on an H100 it breaks even.
_LEAST_RATIO = 625
# An expert's weights are quantised however few its rows are.
_LEAST_EXPERT_ROWS = 1024
# int8 has one scale for a weight, so its error is the crest factor over 440. Random weights have a crest of 4 to 6.
_MOST_INT8_CREST = 16
# A layer that is sharded after the patch is decided again, by what was seen before.
_crests: weakref.WeakKeyDictionary[nn.Module, float] = weakref.WeakKeyDictionary()


def _crest_factor(weight: Any) -> float:
    """The largest magnitude over the root mean square. Of a stack, that of its worst matrix."""
    largest, length = (
        torch.linalg.vector_norm(weight.detach(), order, (-2, -1), dtype=widened(weight)) for order in (math.inf, 2)
    )
    return (largest / length).nan_to_num(0.0).max().item() * math.prod(weight.shape[-2:]) ** 0.5


def _visible_weights(layer: nn.Module, names: tuple[str, ...]) -> list[Any]:
    """All of them, or none. One in 4 bits is expanded for this look."""
    if four_bit.is_one(layer):
        matrix = four_bit.matrix_of(layer)
        return [] if matrix is None else [expand(matrix, matrix.format.dtype)]
    weights: list[Any] = [layer._parameters.get(name, vars(layer).get(name)) for name in names]
    are_whole = all(type(w) in PLAIN_TYPES and not w.is_meta and w.ndim > 1 and w.numel() for w in weights)
    return weights if are_whole else []


def _outlier(layer: nn.Module, own: State, *names: str) -> str | None:
    """Why these weights rule out int8, if they do."""
    if own.options.precision != "int8":
        return None
    if own.crest is None:  # A layer is decided alone, and again with the others of its step.
        if weights := _visible_weights(layer, names):
            _crests[layer] = max(map(_crest_factor, weights))
        own.crest = _crests.get(layer, 0.0)
        own.inspect = None if layer in _crests else functools.partial(_inspect_late, names)
    if own.crest <= _MOST_INT8_CREST:
        return None
    return f"a weight of {own.crest:.0f} times the typical size is too large for int8, so it stays in 16 bits"


def _inspect_late(names: tuple[str, ...], layer: nn.Module) -> None:
    """A layer runs with its weights gathered, so every rank sees the same ones and decides alike."""
    if (own := of(layer)).precision is not None and _visible_weights(layer, names):
        own.crest = None
        if reason := _outlier(layer, own, *names):
            own.precision, own.left = None, reason


def _why_not(layer: nn.Module, own: State, outputs: int, in_mlp: bool) -> str | None:
    inputs, names = features_of(layer)[1], own.name.split(".")
    if type(layer).__name__ == "NonDynamicallyQuantizableLinear":
        return "its parent reads its weight without calling it"
    if any(name.startswith("lora_") for name in names):
        return "adapters stay in 16 bits"
    if "experts" in names:
        return "experts that are modules of their own stay in 16 bits"
    if own.in_block is False:
        return "it is outside the repeated blocks, so it stays in 16 bits"
    if not own.options.quantize_small and inputs * outputs < _LEAST_RATIO * (inputs + outputs):
        return f"{inputs} to {outputs} features is too small to gain from 8 bits, so it stays in 16"
    if own.in_block is None and not in_mlp:
        return "the model has no repeated blocks, so only its MLPs are put in 8 bits"
    return _outlier(layer, own, "weight")


def decide_alone(layer: nn.Module, own: State) -> None:
    if own.options.precision is not None and not own.skipped:
        own.left = _why_not(layer, own, features_of(layer)[0], False)
        own.precision = None if own.left else own.options.precision


def decide_together(states: dict[nn.Module, State], in_mlp: bool) -> None:
    """One step has one precision. Layers that share an input gain or not as one layer of all their outputs."""
    total = sum(features_of(layer)[0] for layer in states)
    if all(own.options.precision is not None for own in states.values()):
        reasons = [
            _why_not(layer, own, features_of(layer)[0] if in_mlp else total, in_mlp) for layer, own in states.items()
        ]
        for own, reason in zip(states.values(), reasons, strict=True):
            own.left = reason or next(filter(None, reasons), None)
            own.precision = None if own.left else own.options.precision


def decide_experts(layer: nn.Module, own: State) -> None:
    if own.options.precision is not None:
        matrices = getattr(layer, "gate_up_proj", None)
        inputs, outputs = (0, 0, *(() if matrices is None else shape_of(matrices) or ()))[-2:]
        if own.options.quantize_small or inputs * outputs >= _LEAST_RATIO * (inputs + outputs) > 0:
            own.left = _outlier(layer, own, "gate_up_proj", "down_proj")
            own.precision = None if own.left else own.options.precision
        else:
            own.left = "its experts are too small to gain from 8 bits, so they stay in 16"


def least_expert_rows(layer: nn.Module) -> int:
    """With fewer rows for each expert, a call stays in 16 bits."""
    return 0 if of(layer).options.quantize_small else _LEAST_EXPERT_ROWS
