"""The gated RMS norm on Triton. `kernels.torch.gated_norm` describes the arguments and the results."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from fusewire.kernels.torch.gated_norm import GatedNormGradients
from fusewire.kernels.triton.overlap import overlaps
from fusewire.kernels.triton.rowwise import gated_norm_kernels as kernels
from fusewire.kernels.triton.rowwise.launch import RowLaunch
from fusewire.kernels.triton.rowwise.strides import in_units, with_adjacent_columns
from fusewire.kernels.triton.rowwise.tiling import Tiling
from fusewire.runtime import devices
from fusewire.runtime.tensors import empty_like, gradient_for, zero_all

_VECTOR, _WIDEST_BLOCK = 8, 4096


class _Work(NamedTuple):
    """The fields of `Tiling` that do not depend on the width."""

    warps: int
    residents: int = 0
    stages: int = 1


# From a sweep on Hopper, over heads of 128.
_FORWARD = _Work(warps=8)
_BACKWARD = _Work(warps=4)
_SUMMING_BACKWARD = _Work(warps=8, residents=3, stages=3)


def _tiling(gpu: devices.Gpu, width: int, work: _Work) -> Tiling:
    block = min(triton.next_power_of_2(width), _WIDEST_BLOCK)
    tile = _VECTOR * work.warps * gpu.warp_size
    if block > tile:
        return Tiling(width, 1, block, 1, 8, min(work.residents, 2))
    stages = work.stages if gpu.capability >= 80 else 1
    return Tiling(width, tile // block, block, 1, work.warps, work.residents, stages)


@functools.cache
def _forward_plan(device: int, heads: int, width: int, unit: int, activation: str) -> RowLaunch:
    tiling = _tiling(devices.gpu(device), width, _FORWARD)
    return RowLaunch(kernels.gated_norm_forward, device, tiling, heads, unit, activation, terms=1)


@functools.cache
def _backward_plan(device: int, heads: int, width: int, unit: int, activation: str, sums: bool) -> RowLaunch:
    gpu = devices.gpu(device)
    tiling = _tiling(gpu, width, _SUMMING_BACKWARD if sums else _BACKWARD)
    return RowLaunch(kernels.gated_norm_backward, device, tiling, heads, unit, activation, overlaps(gpu), terms=2)


def gated_norm_fwd(x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str, dtype: torch.dtype) -> Tensor:
    y = empty_like(x, dtype)
    if x.numel():
        tokens, heads, width = x.shape
        x, gate = with_adjacent_columns(x), with_adjacent_columns(gate)
        unit, strides = in_units(width, *x.stride()[:2], *gate.stride()[:2])
        launch = _forward_plan(x.get_device(), heads, width, unit, activation)
        launch((x, gate, weight.contiguous(), y), tokens * heads, eps, *strides)
    return y


def gated_norm_bwd(
    x: Tensor, dy: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str, needs: Sequence[bool]
) -> GatedNormGradients:
    gradients = GatedNormGradients(*map(gradient_for, (x, gate, weight), needs))
    if not x.numel():
        zero_all(gradients.weight)
        return gradients

    tokens, heads, width = x.shape
    x, dy, gate = with_adjacent_columns(x), with_adjacent_columns(dy), with_adjacent_columns(gate)
    unit, strides = in_units(width, *x.stride()[:2], *dy.stride()[:2], *gate.stride()[:2])
    launch = _backward_plan(x.get_device(), heads, width, unit, activation, gradients.weight is not None)
    tensors = x, dy, gate, weight.contiguous(), *gradients
    launch.with_gradients(tensors, gradients.weight, None, width, width, tokens * heads, eps, *strides)
    return gradients
