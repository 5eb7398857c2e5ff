"""Recognising a function that applies rotary embeddings, whatever model it belongs to."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.kernels import torch as reference
from fusewire.ops.rope import fits
from fusewire.patching import layers, probe
from fusewire.runtime import autocast
from fusewire.runtime.tensors import promoted

_PROBE_DIM = 16


class Rotation(NamedTuple):
    function: Any
    # Whether it also agrees where the tables are narrower than a head.
    partial: bool


def may_be_one(name: str, function: object) -> bool:
    """Only such a function is ever called by the probe."""
    is_named_so = not {"rope", "rotary"}.isdisjoint(name.lower().split("_"))
    return is_named_so and callable(function) and isinstance(function, Hashable) and not isinstance(function, type)


@functools.cache
def confirm(function: Callable[..., Any]) -> Rotation | None:
    with probe.isolated():
        return Rotation(function, _agrees(function, _PROBE_DIM // 2)) if _agrees(function, _PROBE_DIM) else None


def _agrees(function: Callable[..., Any], width: int) -> bool:
    shapes = (2, 4, 5, _PROBE_DIM), (2, 2, 5, _PROBE_DIM), (2, 5, width), (2, 5, width)
    leaves = [probe.random(*shape).requires_grad_() for shape in shapes]
    grads = [probe.random(*shape) for shape in shapes[:2]]
    expected = reference.rope_fwd(*leaves)  # type: ignore[arg-type]
    try:
        found = function(*leaves)
        if not isinstance(found, tuple) or [x.shape for x in found] != [x.shape for x in expected]:
            return False
        gradients = torch.autograd.grad(found, leaves, grads)
    except Exception:  # Whatever it rejects, it does not compute our formula there.
        return False
    return probe.close([*found, *gradients], [*expected, *torch.autograd.grad(expected, leaves, grads)])


def obstacle(rotation: Rotation, function: Any, q: Any, k: Any, cos: Any, sin: Any) -> str | None:
    if function is not rotation.function:
        return "its rotary function has been replaced"
    if not all(isinstance(x, Tensor) and x.device == q.device for x in (q, k, cos, sin)):
        return "its rotary function was not given four tensors on one device"
    if (reason := layers.tensor_obstacle(q, k, cos, sin)) is not None:
        return reason
    alike = q.ndim == k.ndim == 4 and k.shape[0] == q.shape[0] and k.shape[2:] == q.shape[2:] and cos.shape == sin.shape
    if not (alike and cos.ndim == 3 and fits(cos.shape, q.shape) and (rotation.partial or cos.shape[2] == q.shape[3])):
        return "its rotary function is not confirmed for these shapes"
    # Wider tables would widen the results, which under autocast attention narrows again.
    narrow = autocast.active_dtype(q)
    if not all(x.dtype in (narrow, promoted(x.dtype, promoted(cos.dtype, sin.dtype))) for x in (q, k)):
        return "its rotary tables are wider than its queries and keys"
    return None
