"""Linear layers on a few rows, where reading the weights is all the work and each launch counts.

One launch serves up to three layers with their adapters. Each program works out the adapter's low-rank values again,
from matrices that stay in the cache, which takes less time than another launch would.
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
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch, kernel

_MOST_ROWS = 64
# For a tile's columns, its depth and its stages. From a sweep on an H200, with 32 rows and adapters in float32.
_PIPELINES = {16: (128, 4), 32: (256, 3), 64: (128, 3)}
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
    padded_rank: int
    activation: str | None
    # A program's tile, and its steps along the inputs.
    rows: int
    columns: int
    depth: int

    @property
    def has_activation(self) -> bool:
        return self.activation is not None

    @property
    def tiles_0(self) -> int:
        return -(-self.outputs_0 // self.columns)

    @property
    def tiles_1(self) -> int:
        return 0 if self.activation else -(-self.outputs_1 // self.columns)

    @property
    def tiles(self) -> int:
        return self.tiles_0 + self.tiles_1 + -(-self.outputs_2 // self.columns)


@triton.jit
def _layer(x_ptr, w_ptr, bias_ptr, a_ptr, b_ptr, scale, row, rows, column, OUTPUTS, RANK, C: tl.constexpr):
    low, is_column = tl.arange(0, C.padded_rank), column < OUTPUTS
    total, low_rank = tl.zeros((C.rows, C.columns), tl.float32), tl.zeros((C.rows, C.padded_rank), tl.float32)
    x_ptr += row * C.inputs
    w_ptr += column.to(tl.int64) * C.inputs
    for start in range(0, C.inputs, C.depth):
        step = start + tl.arange(0, C.depth)
        x = tl.load(x_ptr + step[None, :], (row < rows) & (step[None, :] < C.inputs), 0.0)
        w = tl.load(w_ptr + step[:, None], is_column & (step[:, None] < C.inputs), 0.0)
        total = tl.dot(x, w.to(x.dtype), total, input_precision="ieee")
        if a_ptr is not None:
            inside = (low[None, :] < RANK) & (step[:, None] < C.inputs)
            a = tl.load(a_ptr + low[None, :] * C.inputs + step[:, None], inside, 0.0)
            low_rank = tl.dot(x, a.to(x.dtype), low_rank, input_precision="ieee")
    if a_ptr is not None:
        dtype: tl.constexpr = x_ptr.dtype.element_ty
        b = tl.load(b_ptr + column * RANK + low[:, None], is_column & (low[:, None] < RANK), 0.0)
        total = tl.dot((low_rank * scale).to(dtype), b.to(dtype), total, input_precision="ieee")
    if bias_ptr is not None:
        total += tl.load(bias_ptr + column, is_column, 0.0).to(tl.float32)
    return total


@kernel
def thin_product(
    x_ptr,
    residual_ptr,
    w0_ptr,
    bias0_ptr,
    a0_ptr,
    b0_ptr,
    w1_ptr,
    bias1_ptr,
    a1_ptr,
    b1_ptr,
    w2_ptr,
    bias2_ptr,
    a2_ptr,
    b2_ptr,
    y0_ptr,
    y1_ptr,
    y2_ptr,
    rows: tl.int32,
    scale0: tl.float32,
    scale1: tl.float32,
    scale2: tl.float32,
    C: tl.constexpr,
):
    # Programs that read the same weights are neighbours.
    blocks = tl.cdiv(rows, C.rows)
    tile, row = tl.program_id(0) // blocks, tl.program_id(0) % blocks * C.rows + tl.arange(0, C.rows)[:, None]
    column = tile * C.columns + tl.arange(0, C.columns)[None, :]
    if tile < C.tiles_0:
        y = _layer(x_ptr, w0_ptr, bias0_ptr, a0_ptr, b0_ptr, scale0, row, rows, column, C.outputs_0, C.rank_0, C)
        place, inside = row * C.outputs_0 + column, (row < rows) & (column < C.outputs_0)
        if C.has_activation:
            y, _ = value_and_slope(y, C.activation)
            if w1_ptr is not None:
                y *= _layer(
                    x_ptr, w1_ptr, bias1_ptr, a1_ptr, b1_ptr, scale1, row, rows, column, C.outputs_1, C.rank_1, C
                )
        if residual_ptr is not None:
            y += tl.load(residual_ptr + place, inside).to(tl.float32)
        tl.store(y0_ptr + place, y, inside)
    elif tile < C.tiles_0 + C.tiles_1:
        if y1_ptr is not None:
            own = column - C.tiles_0 * C.columns
            y1 = _layer(x_ptr, w1_ptr, bias1_ptr, a1_ptr, b1_ptr, scale1, row, rows, own, C.outputs_1, C.rank_1, C)
            tl.store(y1_ptr + row * C.outputs_1 + own, y1, (row < rows) & (own < C.outputs_1))
    elif y2_ptr is not None:
        last = column - (C.tiles_0 + C.tiles_1) * C.columns
        y2 = _layer(x_ptr, w2_ptr, bias2_ptr, a2_ptr, b2_ptr, scale2, row, rows, last, C.outputs_2, C.rank_2, C)
        tl.store(y2_ptr + row * C.outputs_2 + last, y2, (row < rows) & (last < C.outputs_2))


@functools.cache
def _plan(
    device: int, rows: int, inputs: int, sizes: tuple[int, ...], activation: str | None, itemsizes: tuple[int, int, int]
) -> tuple[Launch, _Config]:
    """`sizes` are three counts of outputs and three ranks. `itemsizes` are those of x, a matrix and an adapter."""
    gpu, rank = devices.gpu(device), max(triton.next_power_of_2(max(sizes[3:])), 16)
    outputs = sizes[0] if activation else sum(sizes[:3])
    # The widest tile that still gives nearly every processor one.
    columns = next((width for width in (64, 32) if outputs >= 0.7 * width * gpu.processors), 16)
    step_bytes = rows * itemsizes[0] + columns * itemsizes[1] + rank * itemsizes[2]
    deepest, stages = _PIPELINES[columns]
    depth = min(deepest, max(triton.next_power_of_2(inputs), 16))
    while depth > 16 and (stages + 1) * depth * step_bytes > gpu.shared_memory:
        depth //= 2
    config = _Config(inputs, *sizes, rank, activation, rows, columns, depth)  # type: ignore[arg-type,call-arg]
    return Launch(thin_product, config, num_warps=4, num_stages=stages), config


def thin_products(
    x: Tensor, layers: Sequence[ThinLayer], activation: str | None, residual: Tensor | None
) -> list[Tensor]:
    (rows, inputs), missing, device = x.shape, 3 - len(layers), x.get_device()
    outputs = [len(layer.matrix) for layer in layers]
    ranks = [0 if layer.lora_a is None else len(layer.lora_a) for layer in layers]
    adapters = max(0 if layer.lora_a is None else layer.lora_a.itemsize for layer in layers)
    tile_rows = min(max(triton.next_power_of_2(rows), 16), _MOST_ROWS)
    sizes, itemsizes = (*outputs, *[0] * missing, *ranks, *[0] * missing), (x.itemsize, layers[0].matrix.itemsize)
    launch, config = _plan(device, tile_rows, inputs, sizes, activation, (*itemsizes, adapters))
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    results = [x.new_empty((rows, count), dtype=dtype) for count in outputs[: 1 if activation else 3]]
    weights: list[Any] = [tensor for layer in (*layers, *[_NO_LAYER] * missing) for tensor in layer[:4]]
    tensors = x.contiguous(), None if residual is None else residual.contiguous(), *weights, *(*results, None, None)[:3]
    scales = [float(layer.scale) for layer in layers] + [0.0] * missing
    launch(device, config.tiles * -(-rows // tile_rows), tensors, rows, *scales)
    return results
