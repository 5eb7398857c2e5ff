"""Triton kernels over a table of tensors: one program per chunk, whichever tensor that is in.

`like_ptr` only gives the tensors' dtype. A whole, aligned chunk takes a path with vector loads and no masks.
"""

import triton
import triton.language as tl

from fusewire.kernels import tables
from fusewire.kernels.torch import multi_tensor as reference
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.launch import kernel

CHUNK = tl.constexpr(tables.CHUNK)
# The block of the masked path. It is small, or that path would set the registers of the whole kernel.
RAGGED = tl.constexpr(1024 if INTERPRETING else 256)
_CLIP_EPS = tl.constexpr(reference.CLIP_EPS)


@triton.jit
def locate(layout_ptr, count, chunk):
    """A chunk's tensor, its first element there, and the elements from that one to the tensor's end."""
    tensor = tl.load(layout_ptr + 2 * count + chunk)
    start = (chunk - tl.load(layout_ptr + count + tensor)) * CHUNK
    return tensor, start, tl.load(layout_ptr + tensor) - start


@triton.jit
def block(address, like_ptr, start, remaining, BLOCK: tl.constexpr):
    """The pointers and the mask of a block, from element `start` of the tensor at `address`."""
    pointer = address.to(tl.pointer_type(like_ptr.dtype.element_ty)) + start
    index = tl.arange(0, BLOCK)
    if BLOCK == RAGGED:
        return pointer + index, index < remaining
    else:
        return tl.multiple_of(pointer, 16) + index, tl.full((BLOCK,), True, tl.int1)


@triton.jit
def extent(remaining, BLOCK: tl.constexpr):
    """The elements in this chunk."""
    if BLOCK == RAGGED:
        return tl.minimum(remaining, CHUNK).to(tl.int32)
    else:
        return CHUNK


@triton.jit
def is_whole(addresses, remaining):
    return (addresses % 16 == 0) & (remaining >= CHUNK)


@triton.jit
def clip_factor(statistics_ptr, max_norm):
    factor = tl.div_rn(tl.cast(max_norm, tl.float32), tl.sqrt_rn(tl.load(statistics_ptr)) + _CLIP_EPS)
    return tl.where(factor > 1, 1.0, factor)


@triton.jit
def store_sums(partial_ptr, squares, faults):
    """`faults` sums the values times 0, so it is NaN exactly if one of them is not finite."""
    tl.store(partial_ptr + 2 * tl.program_id(0), tl.sum(squares))
    tl.store(partial_ptr + 2 * tl.program_id(0) + 1, tl.sum(faults))


@triton.jit
def _scale_chunk(address, like_ptr, partial_ptr, start, remaining, factor, WRITE: tl.constexpr, BLOCK: tl.constexpr):
    squares, faults = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for offset in range(0, extent(remaining, BLOCK), BLOCK):
        pointers, mask = block(address, like_ptr, start + offset, remaining - offset, BLOCK)
        value = tl.load(pointers, mask, other=0.0).to(tl.float32) * factor
        if WRITE:
            stored = value.to(like_ptr.dtype.element_ty)
            if factor != 1:
                tl.store(pointers, stored, mask)
            value = stored.to(tl.float32)
        squares += value * value
        faults += value * 0.0
    if partial_ptr is not None:
        store_sums(partial_ptr, squares, faults)


@triton.jit
def _scale(layout_ptr, pointers_ptr, like_ptr, partial_ptr, count, factor, WRITE: tl.constexpr):
    tensor, start, remaining = locate(layout_ptr, count, tl.program_id(0))
    address = tl.load(pointers_ptr + tensor)
    if is_whole(address, remaining):
        _scale_chunk(address, like_ptr, partial_ptr, start, remaining, factor, WRITE, CHUNK)
    else:
        _scale_chunk(address, like_ptr, partial_ptr, start, remaining, factor, WRITE, RAGGED)


@kernel
def measure(
    layout_ptr,
    pointers_ptr,
    like_ptr,
    factor_ptr,
    partial_ptr,
    count: tl.int64,
    DIVIDE: tl.constexpr,
    WRITE: tl.constexpr,
):
    factor = tl.full((), 1.0, tl.float32)
    if factor_ptr is not None:
        given = tl.load(factor_ptr).to(tl.float32)
        factor = tl.div_rn(factor, given) if DIVIDE else given
    _scale(layout_ptr, pointers_ptr, like_ptr, partial_ptr, count, factor, WRITE)


@kernel
def clip(layout_ptr, pointers_ptr, like_ptr, statistics_ptr, count: tl.int64, max_norm: tl.float32):
    factor = clip_factor(statistics_ptr, max_norm)
    if factor != 1:
        _scale(layout_ptr, pointers_ptr, like_ptr, None, count, factor, True)


@kernel
def total(partial_ptr, statistics_ptr, chunks: tl.int64):
    """One program adds up the chunks' pairs, in a fixed order."""
    column = tl.arange(0, 2)
    sums = tl.zeros((4096, 2), tl.float32)
    for first in range(0, chunks, 4096):
        row = (tl.arange(0, 4096) + first)[:, None]
        sums += tl.load(partial_ptr + 2 * row + column[None, :], row < chunks, other=0.0)
    found = tl.sum(sums, 0)
    tl.store(statistics_ptr + column, tl.where(column == 0, found, (found != found).to(tl.float32)))


@kernel
def zero_if(layout_ptr, pointers_ptr, like_ptr, found_inf_ptr, count: tl.int64, chunks: tl.int64):
    """Programs loop over the chunks, so that few have to start when there is nothing to do."""
    if tl.load(found_inf_ptr) != 0:
        for chunk in range(tl.program_id(0), chunks, tl.num_programs(0)):
            tensor, start, remaining = locate(layout_ptr, count, chunk)
            address = tl.load(pointers_ptr + tensor)
            if is_whole(address, remaining):
                tl.store(block(address, like_ptr, start, remaining, CHUNK)[0], 0)
            else:
                for offset in range(0, extent(remaining, RAGGED), RAGGED):
                    pointers, mask = block(address, like_ptr, start + offset, remaining - offset, RAGGED)
                    tl.store(pointers, 0, mask)


@kernel
def update_scale(
    found_inf_ptr,
    scale_ptr,
    good_ptr,
    bad_ptr,
    growth_interval: tl.int32,
    backoff_interval: tl.int32,
    growth_factor: tl.float64,
    backoff_factor: tl.float64,
    min_scale: tl.float32,
):
    overflow = tl.load(found_inf_ptr) != 0
    scale = tl.load(scale_ptr)
    good = tl.where(overflow, 0, tl.load(good_ptr) + 1)
    bad = tl.where(overflow, tl.load(bad_ptr) + 1, 0)
    grown = (scale.to(tl.float64) * growth_factor).to(tl.float32)
    shrunk = tl.maximum((scale.to(tl.float64) * backoff_factor).to(tl.float32), min_scale)
    scale = tl.where((good >= growth_interval) & (grown < float("inf")), grown, scale)
    tl.store(scale_ptr, tl.where(bad >= backoff_interval, shrunk, scale))
    tl.store(good_ptr, tl.where(good >= growth_interval, 0, good))
    tl.store(bad_ptr, tl.where(bad >= backoff_interval, 0, bad))
