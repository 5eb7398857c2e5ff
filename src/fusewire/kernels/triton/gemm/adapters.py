"""A LoRA adapter's thin products. Its dropout is inside them, so that no dropped copy is written.

A sum over a long dimension is cut into parts, to fill the GPU, and a second launch adds those up.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewire.kernels import adapters
from fusewire.kernels.torch.dropout import threshold_and_scale
from fusewire.kernels.triton.overlap import follow, follower
from fusewire.kernels.triton.rowwise.dropout import dropout_add, is_kept
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch, kernel

# At higher ranks the library's products gain more than a dropped copy costs, or than a second reading of `dy` does.
_MOST_RANK, _MOST_SECOND_RANK = 64, 16
# The rows and columns of a tile, the tiles in one part of a sum, and the warps.
_TILES = {"fprop": (64, 64, 8, 4), "dgrad": (64, 64, 1, 4), "wgrad": (32, 128, 8, 4), "second": (128, 64, 8, 4)}
_TOTALS = 256


@dataclass(frozen=True)
class _Config:
    width: int
    rank: int
    rows: int
    columns: int
    tiles: int

    @property
    def padded_rank(self) -> int:
        return max(triton.next_power_of_2(self.rank), 16)


@kernel
def _fprop(x_ptr, a_ptr, seed_ptr, parts_ptr, rows: tl.int64, threshold: tl.int32, scale: tl.float32, C: tl.constexpr):
    parts: tl.constexpr = (C.width + C.columns * C.tiles - 1) // (C.columns * C.tiles)
    part, seed, low = tl.program_id(0) % parts, tl.load(seed_ptr), tl.arange(0, C.padded_rank)[None, :]
    row = (tl.program_id(0) // parts).to(tl.int64) * C.rows + tl.arange(0, C.rows)[:, None]
    total = tl.zeros((C.rows, C.padded_rank), tl.float32)
    for tile in range(C.tiles):
        column = (part * C.tiles + tile) * C.columns + tl.arange(0, C.columns)
        x = tl.load(x_ptr + row * C.width + column[None, :], (row < rows) & (column[None, :] < C.width), 0.0)
        a = tl.load(a_ptr + low * C.width + column[:, None], (low < C.rank) & (column[:, None] < C.width), 0.0)
        x = tl.where(is_kept(seed, row, column[None, :], threshold), x, tl.zeros_like(x))
        total = tl.dot(x, a.to(x.dtype), total)
    tl.store(parts_ptr + (part * rows + row) * C.rank + low, total * scale, (row < rows) & (low < C.rank))


@kernel
def _dgrad(
    dlow_ptr,
    a_ptr,
    seed_ptr,
    addend_ptr,
    dx_ptr,
    rows: tl.int64,
    threshold: tl.int32,
    scale: tl.float32,
    C: tl.constexpr,
):
    across: tl.constexpr = (C.width + C.columns - 1) // C.columns
    row = (tl.program_id(0) // across).to(tl.int64) * C.rows + tl.arange(0, C.rows)[:, None]
    column, low = tl.program_id(0) % across * C.columns + tl.arange(0, C.columns)[None, :], tl.arange(0, C.padded_rank)
    dlow = tl.load(dlow_ptr + row * C.rank + low[None, :], (row < rows) & (low[None, :] < C.rank), 0.0)
    a = tl.load(a_ptr + low[:, None] * C.width + column, (low[:, None] < C.rank) & (column < C.width), 0.0)
    offsets, inside = row * C.width + column, (row < rows) & (column < C.width)
    dx = tl.dot(dlow, a.to(dlow.dtype)) * tl.where(is_kept(tl.load(seed_ptr), row, column, threshold), scale, 0.0)
    if addend_ptr is not None:
        dx += tl.load(addend_ptr + offsets, inside).to(tl.float32)
    tl.store(dx_ptr + offsets, dx, inside)


@kernel
def _wgrad(
    dlow_ptr, x_ptr, seed_ptr, parts_ptr, rows: tl.int64, threshold: tl.int32, scale: tl.float32, C: tl.constexpr
):
    across: tl.constexpr = (C.width + C.columns - 1) // C.columns
    part, seed, low = (tl.program_id(0) // across).to(tl.int64), tl.load(seed_ptr), tl.arange(0, C.padded_rank)[:, None]
    column = tl.program_id(0) % across * C.columns + tl.arange(0, C.columns)[None, :]
    total = tl.zeros((C.padded_rank, C.columns), tl.float32)
    for tile in range(C.tiles):
        row = (part * C.tiles + tile) * C.rows + tl.arange(0, C.rows)
        x = tl.load(x_ptr + row[:, None] * C.width + column, (row[:, None] < rows) & (column < C.width), 0.0)
        dlow = tl.load(dlow_ptr + row[None, :] * C.rank + low, (row[None, :] < rows) & (low < C.rank), 0.0)
        total = tl.dot(dlow, tl.where(is_kept(seed, row[:, None], column, threshold), x, tl.zeros_like(x)), total)
    tl.store(parts_ptr + (part * C.rank + low) * C.width + column, total * scale, (low < C.rank) & (column < C.width))


@kernel
def _second(dy_ptr, low_ptr, b_ptr, low_parts_ptr, b_parts_ptr, rows: tl.int64, scale: tl.float32, C: tl.constexpr):
    """Backward through the second matrix: the gradients of its input and of itself, from one reading of `dy`."""
    parts: tl.constexpr = (C.width + C.columns * C.tiles - 1) // (C.columns * C.tiles)
    part, down, low = tl.program_id(0) % parts, (tl.program_id(0) // parts).to(tl.int64), tl.arange(0, C.padded_rank)
    row, low = down * C.rows + tl.arange(0, C.rows)[:, None], low[None, :]
    values = tl.load(low_ptr + row * C.rank + low, (row < rows) & (low < C.rank), 0.0)
    total = tl.zeros((C.rows, C.padded_rank), tl.float32)
    for tile in range(C.tiles):
        column = (part * C.tiles + tile) * C.columns + tl.arange(0, C.columns)
        dy = tl.load(dy_ptr + row * C.width + column[None, :], (row < rows) & (column[None, :] < C.width), 0.0)
        offsets, inside = column[:, None] * C.rank + low, (column[:, None] < C.width) & (low < C.rank)
        total = tl.dot(dy, tl.load(b_ptr + offsets, inside, 0.0).to(dy.dtype), total)
        tl.store(b_parts_ptr + down * (C.width * C.rank) + offsets, tl.dot(tl.trans(dy), values), inside)
    tl.store(low_parts_ptr + (part * rows + row) * C.rank + low, total * scale, (row < rows) & (low < C.rank))


@kernel
def _add_parts(
    parts_ptr,
    total_ptr,
    parts: tl.int32,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    index, totals = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK), tl.zeros((8, BLOCK), tl.float32)
    for first in range(0, parts, 8):
        part = first + tl.arange(0, 8)[:, None]
        inside = (part < parts) & (index < rows * WIDTH)[None, :]
        totals += tl.load(parts_ptr + part * rows * WIDTH + index[None, :], inside, 0.0)
    tl.store(total_ptr + index, tl.sum(totals, 0), index < rows * WIDTH)


@functools.cache
def _total_plan(device: int, width: int) -> Launch:
    return follower(devices.gpu(device), _add_parts, width, _TOTALS, num_warps=2)


def _total(parts: Tensor, dtype: torch.dtype) -> Tensor:
    (count, rows, width), device = parts.shape, parts.get_device()
    total = parts.new_empty((rows, width), dtype=dtype)
    _total_plan(device, width)(device, -(-rows * width // _TOTALS), (parts, total), count, rows)
    return total


@functools.cache
def _plan(product: str, width: int, rank: int) -> tuple[Launch, _Config]:
    *tile, warps = _TILES[product]
    function = {"fprop": _fprop, "dgrad": _dgrad, "wgrad": _wgrad, "second": _second}[product]
    config = _Config(width, rank, *tile)
    return Launch(function, config, num_warps=warps), config


def _is_served(x: Tensor, width: int, rank: int) -> bool:
    has_dot = devices.gpu(x.get_device()).has_fast_dot
    return x.itemsize == 2 and 0 < rank <= _MOST_RANK and min(x.shape[0], width) > 0 and has_dot


def serves_lora_b(dy: Tensor, lora_b: Tensor) -> bool:
    return lora_b.shape[1] <= _MOST_SECOND_RANK and _is_served(dy, *lora_b.shape)


def dropped_fprop(x: Tensor, lora_a: Tensor, seed: Tensor, p: float, scale: float) -> Tensor:
    rows, (rank, width), (threshold, gain) = x.shape[0], lora_a.shape, threshold_and_scale(p)
    if not _is_served(x, width, rank):
        return adapters.dropped_fprop(dropout_add, x, lora_a, seed, p, scale)
    launch, config = _plan("fprop", width, rank)
    parts = x.new_empty((-(-width // (config.columns * config.tiles)), rows, rank), dtype=torch.float32)
    tensors = x.contiguous(), lora_a.contiguous(), seed, parts
    launch(x.get_device(), -(-rows // config.rows) * parts.shape[0], tensors, rows, threshold, gain * scale)
    return _total(parts, x.dtype)


def dropped_dgrad(dlow_rank: Tensor, lora_a: Tensor, seed: Tensor, p: float, addend: Any) -> Tensor:
    rows, (rank, width) = dlow_rank.shape[0], lora_a.shape
    if not _is_served(dlow_rank, width, rank):
        return adapters.dropped_dgrad(dropout_add, dlow_rank, lora_a, seed, p, addend)
    (launch, config), addend = _plan("dgrad", width, rank), addend if addend is None else addend.contiguous()
    dx = dlow_rank.new_empty((rows, width)) if addend is None else addend
    programs, tensors = (
        -(-rows // config.rows) * -(-width // config.columns),
        (dlow_rank.contiguous(), lora_a.contiguous(), seed, addend, dx),
    )
    launch(dx.get_device(), programs, tensors, rows, *threshold_and_scale(p))
    return dx


def dropped_wgrad(dlow_rank: Tensor, x: Tensor, seed: Tensor, p: float) -> Tensor:
    (rows, width), rank = x.shape, dlow_rank.shape[1]
    if not _is_served(x, width, rank):
        return adapters.dropped_wgrad(dropout_add, dlow_rank, x, seed, p)
    launch, config = _plan("wgrad", width, rank)
    parts = x.new_empty((-(-rows // (config.rows * config.tiles)), rank, width), dtype=torch.float32)
    tensors = dlow_rank.contiguous(), x.contiguous(), seed, parts
    launch(x.get_device(), parts.shape[0] * -(-width // config.columns), tensors, rows, *threshold_and_scale(p))
    return _total(parts, torch.float32)


def lora_b_backward(dy: Tensor, low_rank: Tensor, lora_b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """`scale · dy @ lora_b`, and `dy.T @ low_rank` in the dtype of `lora_b`, where `serves_lora_b` holds."""
    (rows, width), rank = dy.shape, low_rank.shape[1]
    launch, config = _plan("second", width, rank)
    low_parts = dy.new_empty((-(-width // (config.columns * config.tiles)), rows, rank), dtype=torch.float32)
    b_parts = low_parts.new_empty((-(-rows // config.rows), width, rank))
    tensors = dy.contiguous(), low_rank.contiguous(), lora_b.contiguous(), low_parts, b_parts
    launch(dy.get_device(), len(low_parts) * len(b_parts), tensors, rows, scale)
    return _total(low_parts, dy.dtype), _total(b_parts, lora_b.dtype)
