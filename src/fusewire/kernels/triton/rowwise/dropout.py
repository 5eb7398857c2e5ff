"""Dropout in Triton. `fusewire.kernels.torch.dropout` defines the mask."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from fusewire.kernels.torch.dropout import threshold_and_scale
from fusewire.kernels.triton.hashing import mix, reaches
from fusewire.kernels.triton.rowwise.flat import flat_launch, places
from fusewire.runtime.launch import kernel
from fusewire.runtime.tensors import empty_like


@triton.jit
def is_kept(seed, row, column, threshold):
    key = mix(mix((row ^ seed).to(tl.uint32)) + (seed >> 32).to(tl.uint32))
    return reaches(key, column, tl.cast(threshold, tl.uint32) << 8)


@triton.jit
def drop(value, seed_ptr, row, column, threshold, scale):
    # A product, as in torch, so that a dropped infinity still reaches the loss scaler as NaN.
    return value * tl.where(is_kept(tl.load(seed_ptr), row, column, threshold), scale, 0.0)


@kernel
def _dropout_add(
    x_ptr,
    addend_ptr,
    seed_ptr,
    y_ptr,
    rows: tl.int64,
    threshold: tl.int32,
    scale: tl.float32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    offsets = row * WIDTH + column
    y = drop(tl.load(x_ptr + offsets, inside).to(tl.float32), seed_ptr, row, column, threshold, scale)
    if addend_ptr is not None:
        y += tl.load(addend_ptr + offsets, inside).to(tl.float32)
    tl.store(y_ptr + offsets, y, inside)


_plan = functools.cache(functools.partial(flat_launch, _dropout_add))


def dropout_add(x: Tensor, seed: Tensor, p: float, addend: Tensor | None = None) -> Tensor:
    addend = addend if addend is None else addend.contiguous()
    y = empty_like(x) if addend is None else addend
    if x.numel():
        rows = x.numel() // x.shape[-1]
        _plan(x.shape[-1])(x.get_device(), rows, (x.contiguous(), addend, seed, y), *threshold_and_scale(p))
    return y
