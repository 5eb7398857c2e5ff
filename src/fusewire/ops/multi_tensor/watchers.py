"""Asking whether a thousand tensors are still as they were, in one call.

Both use loops in C++ that torch keeps private, at a tenth of Python's cost, and fall back to Python without them.
Neither keeps a tensor alive.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.ops.multi_tensor.batches import local
from fusewire.runtime.guards import PLAIN_TYPES


def watch_addresses(tensors: list[Tensor]) -> Callable[[list[Tensor]], bool]:
    """Returns a function that says whether as many other tensors start where these do."""
    addresses, places = list(map(Tensor.data_ptr, tensors)), list(range(len(tensors)))
    native: Any = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", None)
    moved = [*addresses[:-1], addresses[-1] + 16]
    if native is not None and _confirms(
        lambda: native(tensors, addresses, places) and not native(tensors, moved, places)
    ):
        return lambda others: native(others, addresses, places)
    return lambda others: list(map(Tensor.data_ptr, others)) == addresses


def watch_forms(tensors: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """Returns a function that says whether other tensors have these ones' types, dtypes, shapes and layouts."""
    if all(type(tensor) in PLAIN_TYPES for tensor in tensors):
        try:
            guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
        except (AttributeError, TypeError):
            guards = None
        if guards is not None and _confirms(lambda: guards.check(*tensors)):
            count = len(tensors)
            return lambda others: len(others) == count and guards.check(*others)
    forms = list(map(_form, tensors))
    return lambda others: list(map(_form, others)) == forms


def _confirms(check: Callable[[], bool]) -> bool:
    try:
        return check() is True
    except (TypeError, RuntimeError):
        return False


def _form(tensor: Tensor) -> tuple[object, ...]:
    if not isinstance(shard := local(tensor), Tensor):
        return ()
    strides = shard.stride() if shard.layout is torch.strided else None
    return type(tensor), getattr(tensor, "placements", None), shard.dtype, shard.shape, strides, shard.is_neg()
