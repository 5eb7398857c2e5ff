"""The work on lists of tensors, on Triton. `kernels.torch.multi_tensor` defines the results."""

import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels import tables
from fusewire.kernels.adamw_work import Groups, Guard, Slots
from fusewire.kernels.triton.multi_tensor import adamw_kernels, kernels
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch

_ZEROING_PROGRAMS_PER_PROCESSOR = 64


@functools.cache
def _launch(kernel: Any, warps: int, *constants: object) -> Launch:
    return Launch(kernel, *constants, num_warps=warps)


def _total(device: int, partial: Tensor) -> Tensor:
    statistics = partial.new_empty(2)
    _launch(kernels.total, 16)(device, 1, (partial, statistics), len(partial) // 2)
    return statistics


def _floats(like: Tensor, count: int) -> Tensor:
    return torch.empty(count, dtype=torch.float32, device=like.device)


def measure(tensors: Sequence[Tensor], factor: Tensor | None, divide: bool, write: bool) -> Tensor:
    like, layout = tensors[0], tables.layout_of(tensors)
    device, partial = like.get_device(), _floats(like, 2 * layout.chunks)
    arguments = (layout.table, tables.pointers(tensors), _typed(like), factor, partial)
    _launch(kernels.measure, 8, divide, write)(device, layout.chunks, arguments, layout.tensors)
    return _total(device, partial)


def _typed(tensor: Tensor) -> Tensor:
    """An empty stand-in that gives a kernel the dtype, and whose alignment never varies."""
    return _empty(tensor.dtype, tensor.device)


@functools.cache
def _empty(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def clip(tensors: Sequence[Tensor], statistics: Tensor, max_norm: float) -> None:
    layout = tables.layout_of(tensors)
    arguments = (layout.table, tables.pointers(tensors), _typed(tensors[0]), statistics)
    _launch(kernels.clip, 8)(tensors[0].get_device(), layout.chunks, arguments, layout.tensors, max_norm)


def zero_if(tensors: Sequence[Tensor], found_inf: Tensor) -> None:
    """The tensors may differ in dtype: all are zeroed as 16-bit words."""
    device = tensors[0].device
    layout = tables.layout(device, tables.pack(tensor.nbytes >> 1 for tensor in tensors))
    index = tensors[0].get_device()
    programs = min(layout.chunks, _ZEROING_PROGRAMS_PER_PROCESSOR * devices.gpu(index).processors)
    arguments = (layout.table, tables.pointers(tensors), _empty(torch.int16, device), found_inf)
    _launch(kernels.zero_if, 4)(index, programs, arguments, layout.tensors, layout.chunks)


def update_scale(found_inf: Tensor, scale: Tensor, good: Tensor, bad: Tensor, *rules: float) -> None:
    _launch(kernels.update_scale, 1)(scale.get_device(), 1, (found_inf, scale, good, bad), *rules)


def _pack_slots(slots: Slots) -> tuple[bytes, bool]:
    tensors = (slots.params, slots.exp_avgs, slots.exp_avg_sqs, slots.max_exp_avg_sqs, slots.steps)
    addresses = [[0 if tensor is None else tensor.data_ptr() for tensor in column] for column in tensors]
    rows = zip(*addresses, slots.groups, slots.places, slots.full_sizes, strict=True)
    amsgrad = any(tensor is not None for tensor in slots.max_exp_avg_sqs)
    return tables.pack(number for row in rows for number in row), amsgrad


def _pack_groups(groups: Groups) -> bytes:
    return b"".join(
        struct.pack("5d3q", 0.0, *rest, lr.data_ptr()) if isinstance(lr, Tensor) else struct.pack("5d3q", lr, *rest, 0)
        for lr, *rest in groups
    )


def adamw(
    slots: Slots,
    grads: Sequence[Tensor],
    groups: Groups,
    guard: Guard,
    stable: bool,
    sum_over_ranks: Callable[[Tensor], Tensor] | None,
) -> Tensor | None:
    if "packed" not in slots.cache:
        slots.cache["packed"] = _pack_slots(slots)
    packed_slots, amsgrad = slots.cache["packed"]
    like = slots.params[0]
    device, index = like.device, like.get_device()
    layout, slot_table = tables.layout_of(grads), tables.upload(device, packed_slots)
    group_table = tables.upload(device, _pack_groups(groups))
    common = (layout.table, slot_table, tables.pointers(grads), group_table, _typed(like), *guard[:3])
    scalars, clips = (layout.tensors, guard.max_norm or 0.0), guard.max_norm is not None

    ratios = sums = None
    if stable:
        ratios = _floats(like, layout.chunks)
        _launch(adamw_kernels.ratios, 8, clips, amsgrad)(index, layout.chunks, (*common, ratios), *scalars)
        if sum_over_ranks is not None:
            sums = _floats(like, layout.tensors)
            _launch(adamw_kernels.tensor_sums, 1)(index, layout.tensors, (layout.table, ratios, sums), layout.tensors)
            ratios, sums = None, sum_over_ranks(sums)
    rates = _floats(like, 3 * layout.tensors)
    arguments = (layout.table, slot_table, group_table, *guard[:3], ratios, sums, rates)
    _launch(adamw_kernels.prepare, 1, clips)(index, layout.tensors, arguments, *scalars)

    partial = _floats(like, 2 * layout.chunks) if guard.statistics is None else None
    rounds = like.dtype is torch.bfloat16 and any(settings.stochastic_rounding for settings in groups)
    _launch(adamw_kernels.update, 8, clips, amsgrad, rounds)(index, layout.chunks, (*common, rates, partial), *scalars)
    return None if partial is None else _total(index, partial)
