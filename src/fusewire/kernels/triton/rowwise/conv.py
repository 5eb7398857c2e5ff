"""The causal convolution on Triton. `kernels.torch.conv` describes the arguments and the results."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from fusewire.kernels.torch import conv as reference
from fusewire.kernels.torch.conv import ConvGradients, count_sequences
from fusewire.kernels.triton.overlap import overlaps
from fusewire.kernels.triton.rowwise import conv_kernels as kernels
from fusewire.kernels.triton.rowwise.fold import fold_plan
from fusewire.kernels.triton.rowwise.strides import in_units, with_adjacent_columns
from fusewire.runtime import devices
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.launch import Launch
from fusewire.runtime.tensors import as_rows, dense, empty_like, gradient_for, zero_all

# A wider window would take long to compile and spill from the registers, so it goes to the reference.
_WIDEST = 16
_WIDEST_TUNED = 4


class _Walk(NamedTuple):
    # The channels of one thread.
    vector: int
    # The rows that a thread loads at a time.
    rows: int
    # Depth of the loop's software pipeline.
    stages: int
    warps: int
    # The warps to start for each processor.
    residents: int
    # The shortest span. Each one reads the parameters, and its neighbours' nearest rows, again.
    shortest: int


# From a sweep on Hopper. Backward's spans are few and long, since each overruns and may write partial sums.
_FORWARD = _Walk(vector=4, rows=8, stages=1, warps=1, residents=256, shortest=16)
_BACKWARD = _Walk(vector=4, rows=4, stages=1, warps=4, residents=24, shortest=8)
_SUMMING_BACKWARD = _Walk(vector=4, rows=4, stages=3, warps=4, residents=16, shortest=8)


@dataclass(frozen=True)
class _Config:
    channels: int
    width: int
    silu: bool
    unit: int
    block: int
    rows: int
    stages: int
    # The length of a row of partial sums: the weight's gradient, and then any bias's.
    partial_sums: int

    @property
    def blocks(self) -> int:
        return -(-self.channels // self.block)

    @property
    def history(self) -> int:
        return self.width - 1

    @property
    def padded_width(self) -> int:
        return int(triton.next_power_of_2(self.width))


class _Plan(NamedTuple):
    launch: Launch
    blocks: int
    rows: int
    most_walkers: int
    shortest: int

    def split(self, tokens: int, overrun: int) -> tuple[int, int]:
        """The number of spans and their length. With its `overrun`, each is a whole number of the loop's steps."""
        walked = max(-(-tokens // self.most_walkers), self.shortest) + overrun
        span = -(-walked // self.rows) * self.rows - overrun
        return -(-tokens // span), span


@functools.cache
def _plan(
    kernel: object, walk: _Walk, device: int, channels: int, width: int, silu: bool, unit: int, partial_sums: int = 0
) -> _Plan:
    gpu = devices.gpu(device)
    if width > _WIDEST_TUNED:
        walk = walk._replace(vector=2, rows=2, stages=1, shortest=4 * width)
    block = min(triton.next_power_of_2(channels), walk.vector * walk.warps * gpu.warp_size)
    warps = max(block // (walk.vector * gpu.warp_size), 1)
    if INTERPRETING:
        # The interpreter pays for each operation, whatever its size.
        block, walk = min(triton.next_power_of_2(channels), 2**16), walk._replace(rows=2)
    stages = walk.stages if gpu.capability >= 80 else 1
    config = _Config(channels, width, silu, unit, block, walk.rows, stages, partial_sums)
    constants = (overlaps(gpu),) if kernel is kernels.conv_backward else ()
    most_walkers = max(gpu.processors * walk.residents // (warps * config.blocks), 1)
    launch = Launch(kernel, config, *constants, num_warps=warps)
    return _Plan(launch, config.blocks, walk.rows, most_walkers, walk.shortest)


def conv_fwd(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    activation: str | None,
    return_state: bool,
) -> tuple[Tensor, Tensor | None]:
    channels, width = weight.shape
    if width > _WIDEST or not x.numel():
        return reference.conv_fwd(x, weight, bias, cu_seqlens, initial_state, activation, return_state)
    device, matrix = x.get_device(), with_adjacent_columns(as_rows(x))
    tokens, sequences = matrix.shape[0], count_sequences(x, cu_seqlens)
    unit, strides = in_units(channels, matrix.stride(0))
    cu_seqlens, initial_state, y = dense(cu_seqlens), dense(initial_state), empty_like(x)

    plan = _plan(kernels.conv_forward, _FORWARD, device, channels, width, activation is not None, unit)
    walkers, span = plan.split(tokens, 0)
    tensors = matrix, weight.contiguous(), dense(bias), cu_seqlens, initial_state, y
    plan.launch(device, walkers * plan.blocks, tensors, tokens, sequences, x.shape[-2], span, *strides)
    if not return_state:
        return y, None

    state = x.new_empty((sequences, width - 1, channels))
    plan = _plan(kernels.conv_final_state, _FORWARD, device, channels, width, False, unit)
    sources = matrix, cu_seqlens, initial_state
    plan.launch(device, sequences * plan.blocks, (*sources, state), tokens, sequences, x.shape[-2], *strides)
    return y, state


def conv_bwd(
    x: Tensor,
    dy: Tensor,
    dstate: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    activation: str | None,
    needs: Sequence[bool],
) -> ConvGradients:
    channels, width = weight.shape
    if width > _WIDEST or not x.numel():
        return reference.conv_bwd(x, dy, dstate, weight, bias, cu_seqlens, initial_state, activation, needs)
    gradients = ConvGradients(*map(gradient_for, (x, weight, bias, initial_state), needs))
    if cu_seqlens is not None and gradients.initial_state is not None:
        # No program need visit an empty sequence, whose state passes straight through.
        if dstate is None:
            zero_all(gradients.initial_state)
        else:
            gradients.initial_state.copy_(dstate)

    device, matrix, dy = x.get_device(), with_adjacent_columns(as_rows(x)), with_adjacent_columns(as_rows(dy))
    tokens, sequences = matrix.shape[0], count_sequences(x, cu_seqlens)
    unit, strides = in_units(channels, matrix.stride(0), dy.stride(0))
    bias_sums = 0 if gradients.bias is None else channels
    sums = channels * width + bias_sums if bias_sums or gradients.weight is not None else 0
    walk = _SUMMING_BACKWARD if sums else _BACKWARD
    plan = _plan(kernels.conv_backward, walk, device, channels, width, activation is not None, unit, sums)
    walkers, span = plan.split(tokens, width - 1)
    partial = x.new_empty((walkers, sums), dtype=torch.float32) if sums else None
    inputs = matrix, dy, dense(dstate), weight.contiguous(), dense(bias), dense(cu_seqlens), dense(initial_state)
    tensors = *inputs, *gradients, partial
    plan.launch(device, walkers * plan.blocks, tensors, tokens, sequences, x.shape[-2], span, *strides)
    if sums:
        # A single walker has written the gradients itself. An empty launch still compiles the fold for later calls.
        fold, programs = fold_plan(device, channels * width, bias_sums)
        fold(device, programs if walkers > 1 else 0, (partial, gradients.weight, gradients.bias), walkers)
    return gradients
