"""A LoRA adapter's thin products with its dropout inside them, so that no dropped copy is written.

The two that sum over a long dimension cut it into parts, to fill the GPU, and torch adds those up.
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
from fusewire.kernels.triton.rowwise.dropout import dropout_add, is_kept
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch, kernel

_MOST_RANK = 64
# The rows and columns of a tile, the tiles in one part of a sum, and the warps.
_TILES = {"fprop": (64, 64, 8, 4), "dgrad": (64, 64, 1, 4), "wgrad": (32, 128, 8, 4)}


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


@functools.cache
def _plan(product: str, width: int, rank: int) -> tuple[Launch, _Config]:
    *tile, warps = _TILES[product]
    config, function = _Config(width, rank, *tile), {"fprop": _fprop, "dgrad": _dgrad, "wgrad": _wgrad}[product]
    return Launch(function, config, num_warps=warps), config


def _is_served(x: Tensor, width: int, rank: int) -> bool:
    """At higher ranks the library's products gain more than the dropped copy costs."""
    has_dot = devices.gpu(x.get_device()).has_fast_dot
    return x.itemsize == 2 and 0 < rank <= _MOST_RANK and min(x.shape[0], width) > 0 and has_dot


def dropped_fprop(x: Tensor, lora_a: Tensor, seed: Tensor, p: float, scale: float) -> Tensor:
    rows, (rank, width), (threshold, gain) = x.shape[0], lora_a.shape, threshold_and_scale(p)
    if not _is_served(x, width, rank):
        return adapters.dropped_fprop(dropout_add, x, lora_a, seed, p, scale)
    launch, config = _plan("fprop", width, rank)
    parts = x.new_empty((-(-width // (config.columns * config.tiles)), rows, rank), dtype=torch.float32)
    tensors = x.contiguous(), lora_a.contiguous(), seed, parts
    launch(x.get_device(), -(-rows // config.rows) * parts.shape[0], tensors, rows, threshold, gain * scale)
    return parts.sum(0).to(x.dtype)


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
    return parts.sum(0)
