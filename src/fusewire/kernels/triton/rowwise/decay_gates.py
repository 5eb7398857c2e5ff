"""A gated delta net's two gates on Triton. `kernels.torch.decay_gates` describes the arguments and the results."""

import functools
from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from fusewire.kernels.torch.decay_gates import DecayGatesGradients
from fusewire.kernels.triton.overlap import overlaps
from fusewire.kernels.triton.rowwise import decay_gates_kernels as kernels
from fusewire.kernels.triton.rowwise.launch import RowLaunch
from fusewire.kernels.triton.rowwise.strides import with_adjacent_columns
from fusewire.kernels.triton.rowwise.tiling import Tiling
from fusewire.runtime import devices
from fusewire.runtime.tensors import empty_like, gradient_for, zero_all

# The tensors are so small that latency decides, so each thread has few elements.
_TILE, _WARPS, _RESIDENTS = 512, 4, 4


def _tiling(heads: int, residents: int) -> Tiling:
    block = min(triton.next_power_of_2(heads), _TILE)
    return Tiling(heads, _TILE // block, block, 1, _WARPS, residents)


@functools.cache
def _forward_plan(device: int, heads: int) -> RowLaunch:
    return RowLaunch(kernels.decay_gates_forward, device, _tiling(heads, 0), terms=0)


@functools.cache
def _backward_plan(device: int, heads: int) -> RowLaunch:
    overlap = overlaps(devices.gpu(device))
    return RowLaunch(kernels.decay_gates_backward, device, _tiling(heads, _RESIDENTS), overlap, terms=0)


def decay_gates_fwd(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    g, beta = empty_like(a, torch.float32), empty_like(b)
    if a.numel():
        tokens, heads = a.shape
        a, b = with_adjacent_columns(a), with_adjacent_columns(b)
        tensors = a, b, a_log.contiguous(), dt_bias.contiguous(), g, beta
        _forward_plan(a.get_device(), heads)(tensors, tokens, a.stride(0), b.stride(0))
    return g, beta


def decay_gates_bwd(
    a: Tensor, b: Tensor, dg: Tensor, dbeta: Tensor, a_log: Tensor, dt_bias: Tensor, needs: Sequence[bool]
) -> DecayGatesGradients:
    gradients = DecayGatesGradients(*map(gradient_for, (a, b, a_log, dt_bias), needs))
    if not a.numel():
        zero_all(gradients.a_log, gradients.dt_bias)
        return gradients

    tokens, heads = a.shape
    matrices = [with_adjacent_columns(matrix) for matrix in (a, b, dg, dbeta)]
    strides = [matrix.stride(0) for matrix in matrices]
    tensors = *matrices, a_log.contiguous(), dt_bias.contiguous(), *gradients
    launch = _backward_plan(a.get_device(), heads)
    launch.with_gradients(tensors, gradients.a_log, gradients.dt_bias, heads, 2 * heads, tokens, *strides)
    return gradients
