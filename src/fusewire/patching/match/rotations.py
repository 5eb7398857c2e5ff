"""Rotary embeddings: any function of q, k, cos and sin that is proved to compute `rope`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.kernels import torch as reference
from fusewire.patching.match import probe, smooth
from fusewire.patching.match.calls import Arguments, CallReader
from fusewire.patching.match.graph import PIECES, VIEWS, Items, Known, Present, Unreadable, Value

_OPERATIONS = {"add", "sub", "mul", "neg", "floordiv", "cat", "stack", "repeat_interleave"} | VIEWS | PIECES
# Two widths of a head, since a function might have one written into it.
_PROBE_DIMS = (16, 520)


class Rotation(NamedTuple):
    """While it `holds`: whether the function also agrees on tables narrower than a head, or why it is not `rope`."""

    holds: Callable[[Any], bool]
    partial: bool | str


def is_named_so(name: str) -> bool:
    return not {"rope", "rotary"}.isdisjoint(name.lower().split("_"))


@functools.lru_cache(maxsize=256)
def _rotations(function: Any) -> list[Rotation]:
    return []


def find(function: Any) -> Rotation:
    known = _rotations(function)
    if not known or not known[0].holds(None):
        reader = CallReader()
        try:
            outcome: bool | str = _read(reader, function)
        except Unreadable as reason:
            outcome = f"{function.__name__} {reason}"
        known[:] = [Rotation(reader.compiled_guards(), outcome)]
    return known[0]


def _read(reader: CallReader, function: Any) -> bool:
    inputs: list[Value] = [Present(reader.variable()) for _ in range(4)]
    result = reader.inline(Known(reader.constant(function), function), Arguments(inputs, {}))
    smooth.prove(reader, _OPERATIONS)
    with probe.isolated():
        if not isinstance(result, Items) or not all(_agrees(function, dim, dim) for dim in _PROBE_DIMS):
            raise Unreadable("pairs or orders its elements otherwise than rope, which rotates the two halves of a head")
        return all(_agrees(function, dim, dim // 2) for dim in _PROBE_DIMS)


def _agrees(function: Callable[..., Any], dim: int, width: int) -> bool:
    def joined(rotate: Callable[..., Any]) -> Callable[..., Tensor]:
        return lambda *inputs: torch.cat(rotate(*inputs), 1)

    shapes = (2, 4, 5, dim), (2, 3, 5, dim), (2, 5, width), (2, 5, width)
    return probe.agrees(joined(function), joined(reference.rope_fwd), *(probe.random(*shape) for shape in shapes))
