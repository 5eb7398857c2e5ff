"""Linear layers on a few rows, where reading the weights is all the work and each launch counts.

Two launches serve up to three layers with their adapters. The first treats an adapter's first matrix as one more layer,
and cuts every sum into parts, so that all processors read weights and none reads much else. The second adds the parts
up and finishes the results. Both hold a tile as [outputs, rows], since tensor cores want the longer side first.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewire.kernels.decoding import ThinLayer
from fusewire.kernels.triton.functions import value_and_slope
from fusewire.kernels.triton.overlap import follow, follower, release
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch, kernel

_MOST_ROWS = 64
# The outputs in a tile of the first launch, which hold any adapter's rank, and in one of the second.
_TILE, _FINISHED = tl.constexpr(64), tl.constexpr(32)
# From a sweep on an H200, with 32 rows and adapters in float32.
_DEPTH, _STAGES, _PROGRAMS_PER_PROCESSOR, _MOST_PARTS, _LEAST_STEPS = 128, 3, 2, 8, 4
_NO_LAYER = None, None, None, None


@dataclass(frozen=True)
class _Config:
    inputs: int
    # For each of three layers, of which the last ones may have no outputs.
    outputs_0: int
    outputs_1: int
    outputs_2: int
    rank_0: int
    rank_1: int
    rank_2: int
    activation: str | None
    # A tile's rows, its steps along the inputs, and the parts of a sum.
    rows: int
    depth: int
    parts: int

    @property
    def has_activation(self) -> bool:
        return self.activation is not None

    @property
    def padded_rank(self) -> int:
        return max(triton.next_power_of_2(max(self.rank_0, self.rank_1, self.rank_2)), 16)

    @property
    def part_length(self) -> int:
        return -(-self.inputs // (self.depth * self.parts)) * self.depth

    # Each layer's tiles follow the last one's. Its adapter's tile comes first.
    @property
    def start_1(self) -> int:
        return _tiles(self.outputs_0, self.rank_0)

    @property
    def start_2(self) -> int:
        return self.start_1 + _tiles(self.outputs_1, self.rank_1)

    @property
    def tiles(self) -> int:
        return self.start_2 + _tiles(self.outputs_2, self.rank_2)


def _tiles(outputs: int, rank: int) -> int:
    return (rank > 0) + -(-outputs // _TILE.value)


@triton.jit
def _sum_tile(x_ptr, w_ptr, sums_ptr, is_row, first_output, first_input, OUTPUTS: tl.constexpr, C: tl.constexpr):
    output, total = first_output + tl.arange(0, _TILE)[:, None], tl.zeros((_TILE, C.rows), tl.float32)
    w_ptr += output.to(tl.int64) * C.inputs
    for start in range(0, C.part_length, C.depth):
        step = first_input + start + tl.arange(0, C.depth)
        w = tl.load(w_ptr + step[None, :], (output < OUTPUTS) & (step[None, :] < C.inputs), 0.0)
        x = tl.load(x_ptr + step[:, None], is_row & (step[:, None] < C.inputs), 0.0)
        total = tl.dot(w.to(x.dtype), x, total, input_precision="ieee")
    tl.store(sums_ptr + tl.arange(0, _TILE)[:, None] * C.rows + tl.arange(0, C.rows)[None, :], total)


@triton.jit
def _sum_layer(
    x_ptr, w_ptr, a_ptr, sums_ptr, is_row, tile, first, OUTPUTS: tl.constexpr, RANK: tl.constexpr, C: tl.constexpr
):
    """`tile` counts from this layer's first, and may be another layer's."""
    if a_ptr is not None:
        if tile == 0:
            _sum_tile(x_ptr, a_ptr, sums_ptr, is_row, 0, first, RANK, C)
        tile -= 1
    if w_ptr is not None:  # noqa: SIM102
        if (tile >= 0) & (tile * _TILE < OUTPUTS):
            _sum_tile(x_ptr, w_ptr, sums_ptr, is_row, tile * _TILE, first, OUTPUTS, C)


@kernel
def thin_sums(
    x_ptr,
    w0_ptr,
    a0_ptr,
    w1_ptr,
    a1_ptr,
    w2_ptr,
    a2_ptr,
    sums_ptr,
    rows: tl.int32,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """The sums are [blocks of rows, tiles, parts, a tile's outputs, its rows], with one program for each part."""
    follow(OVERLAP)
    release(OVERLAP)
    program = tl.program_id(0)
    tile, first = program // C.parts % C.tiles, program % C.parts * C.part_length
    row = program // (C.parts * C.tiles) * C.rows + tl.arange(0, C.rows)[None, :]
    x_ptr += row * C.inputs
    sums_ptr += program.to(tl.int64) * (_TILE * C.rows)
    _sum_layer(x_ptr, w0_ptr, a0_ptr, sums_ptr, row < rows, tile, first, C.outputs_0, C.rank_0, C)
    _sum_layer(x_ptr, w1_ptr, a1_ptr, sums_ptr, row < rows, tile - C.start_1, first, C.outputs_1, C.rank_1, C)
    _sum_layer(x_ptr, w2_ptr, a2_ptr, sums_ptr, row < rows, tile - C.start_2, first, C.outputs_2, C.rank_2, C)


@triton.jit
def _added_up(sums_ptr, COUNT: tl.constexpr, C: tl.constexpr):
    """`COUNT` outputs within one tile."""
    sums_ptr += tl.arange(0, COUNT)[:, None] * C.rows + tl.arange(0, C.rows)[None, :]
    total = tl.load(sums_ptr)
    for part in tl.static_range(1, C.parts):
        total += tl.load(sums_ptr + part * _TILE * C.rows)
    return total


@triton.jit
def _layer(sums_ptr, bias_ptr, b_ptr, scale, first, OUTPUTS, RANK, DTYPE: tl.constexpr, C: tl.constexpr):
    """It rounds where training does, so that a token is trained on with the probability that it was sampled with."""
    output = first + tl.arange(0, _FINISHED)[:, None]
    own_ptr = sums_ptr + (first // _TILE * C.parts * _TILE + first % _TILE) * C.rows
    if b_ptr is None:
        total = _added_up(own_ptr, _FINISHED, C)
    else:
        low = tl.arange(0, C.padded_rank)[None, :]
        b = tl.load(b_ptr + output * RANK + low, (output < OUTPUTS) & (low < RANK), 0.0)
        total = _added_up(own_ptr + C.parts * C.rows * _TILE, _FINISHED, C)
        low_rank = _added_up(sums_ptr, C.padded_rank, C)
        share = tl.dot(b.to(DTYPE), (low_rank * scale).to(DTYPE), input_precision="ieee")
        total += share if C.has_activation else share.to(DTYPE).to(tl.float32)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + output, output < OUTPUTS, 0.0).to(tl.float32)
    if b_ptr is not None:
        total = total if C.has_activation else total.to(DTYPE).to(tl.float32)
    return total


@triton.jit
def _store(y_ptr, residual_ptr, y, row, rows, first, OUTPUTS):
    output = first + tl.arange(0, _FINISHED)[:, None]
    place, inside = row * OUTPUTS + output, (row < rows) & (output < OUTPUTS)
    if residual_ptr is not None:
        y += tl.load(residual_ptr + place, inside).to(tl.float32)
    tl.store(y_ptr + place, y, inside)


@kernel
def thin_results(
    x_ptr,
    sums_ptr,
    residual_ptr,
    bias0_ptr,
    b0_ptr,
    bias1_ptr,
    b1_ptr,
    bias2_ptr,
    b2_ptr,
    y0_ptr,
    y1_ptr,
    y2_ptr,
    rows: tl.int32,
    scale0: tl.float32,
    scale1: tl.float32,
    scale2: tl.float32,
    C: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    blocks = tl.cdiv(rows, C.rows)
    block, first = tl.program_id(0) % blocks, tl.program_id(0) // blocks * _FINISHED
    row = block * C.rows + tl.arange(0, C.rows)[None, :]
    per_tile: tl.constexpr = C.parts * _TILE * C.rows
    sums_ptr += block.to(tl.int64) * (C.tiles * per_tile)
    sums1_ptr, sums2_ptr = sums_ptr + C.start_1 * per_tile, sums_ptr + C.start_2 * per_tile
    second = first - tl.cdiv(C.outputs_0, _FINISHED) * _FINISHED
    third = second - tl.cdiv(C.outputs_1, _FINISHED) * _FINISHED
    if second < 0:
        y = _layer(sums_ptr, bias0_ptr, b0_ptr, scale0, first, C.outputs_0, C.rank_0, dtype, C)
        if C.has_activation:
            y, _ = value_and_slope(y, C.activation)
            if C.outputs_1 > 0:
                y *= _layer(sums1_ptr, bias1_ptr, b1_ptr, scale1, first, C.outputs_1, C.rank_1, dtype, C)
        _store(y0_ptr, residual_ptr, y, row, rows, first, C.outputs_0)
    elif third < 0:
        if y1_ptr is not None:
            y1 = _layer(sums1_ptr, bias1_ptr, b1_ptr, scale1, second, C.outputs_1, C.rank_1, dtype, C)
            _store(y1_ptr, None, y1, row, rows, second, C.outputs_1)
    elif y2_ptr is not None:
        y2 = _layer(sums2_ptr, bias2_ptr, b2_ptr, scale2, third, C.outputs_2, C.rank_2, dtype, C)
        _store(y2_ptr, None, y2, row, rows, third, C.outputs_2)


@functools.cache
def _plan(
    device: int, rows: int, inputs: int, sizes: tuple[int, ...], activation: str | None, itemsizes: tuple[int, int]
) -> tuple[Launch, Launch, _Config]:
    """`sizes` are three counts of outputs and three ranks. `itemsizes` are those of x and of the widest matrix."""
    gpu, depth = devices.gpu(device), min(_DEPTH, max(triton.next_power_of_2(inputs), 16))
    while depth > 16 and (_STAGES + 1) * depth * (rows * itemsizes[0] + _TILE.value * itemsizes[1]) > gpu.shared_memory:
        depth //= 2
    tiles, steps = sum(map(_tiles, sizes[:3], sizes[3:])), -(-inputs // depth)
    parts = max(min(_PROGRAMS_PER_PROCESSOR * gpu.processors // tiles, steps // _LEAST_STEPS, _MOST_PARTS), 1)
    parts = -(-steps // -(-steps // parts))  # None is left empty.
    config = _Config(inputs, *sizes, activation, rows, depth, parts)  # type: ignore[arg-type,call-arg]
    sums = follower(gpu, thin_sums, config, num_warps=4, num_stages=_STAGES)
    return sums, follower(gpu, thin_results, config, num_warps=4), config


def thin_products(
    x: Tensor, layers: Sequence[ThinLayer], activation: str | None, residual: Tensor | None
) -> list[Tensor]:
    (rows, inputs), missing, device = x.shape, 3 - len(layers), x.get_device()
    outputs = [len(layer.matrix) for layer in layers]
    ranks = [0 if layer.lora_a is None else len(layer.lora_a) for layer in layers]
    filled: list[Any] = [*layers, *[_NO_LAYER] * missing]
    firsts = [matrix for layer in filled for matrix in (layer[0], layer[2])]
    others = [tensor for layer in filled for tensor in (layer[1], layer[3])]
    tile_rows = min(max(triton.next_power_of_2(rows), 16), _MOST_ROWS)
    itemsizes = x.itemsize, max(matrix.itemsize for matrix in firsts if matrix is not None)
    sizes = *outputs, *[0] * missing, *ranks, *[0] * missing
    sum_parts, finish, config = _plan(device, tile_rows, inputs, sizes, activation, itemsizes)

    x, blocks = x.contiguous(), -(-rows // tile_rows)
    sums = x.new_empty((blocks * config.tiles * config.parts, _TILE.value, tile_rows), dtype=torch.float32)
    sum_parts(device, len(sums), (x, *firsts, sums), rows)

    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    results = [x.new_empty((rows, count), dtype=dtype) for count in outputs[: 1 if activation else 3]]
    tensors = x, sums, None if residual is None else residual.contiguous(), *others, *(*results, None, None)[:3]
    scales = [float(layer.scale) for layer in layers] + [0.0] * missing
    finish(device, blocks * sum(-(-y.shape[1] // _FINISHED.value) for y in results), tensors, rows, *scales)
    return results
