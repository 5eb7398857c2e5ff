"""Reading bitsandbytes' 4 bits. A byte holds two values, the first in its high half, and a word holds eight."""

import triton
import triton.language as tl

from fusewire.kernels.triton.overlap import follow
from fusewire.kernels.triton.quantize.rounding import amax_of, magnitude, quantized
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.launch import kernel

# The programs that look for the largest scale.
MAXIMA = tl.constexpr(2 if INTERPRETING else 256)


@triton.jit
def _scales(pointers, block, mask, P: tl.constexpr):
    scales_ptr, outer_ptr, code_ptr, offset_ptr = pointers
    scales = tl.load(scales_ptr + block, mask, other=0)
    if P.scale_block:
        outer = tl.load(outer_ptr + block // P.scale_block, mask, other=0.0)
        # bitsandbytes rounds between the product and the sum, so the two must not become one instruction.
        scales = tl.fma(tl.load(code_ptr + scales.to(tl.int32)), outer, tl.zeros_like(outer)) + tl.load(offset_ptr)
    return scales


@triton.jit
def _rounded(value, ROUNDINGS: tl.constexpr):
    for index in tl.static_range(len(ROUNDINGS)):
        value = value.to(ROUNDINGS[index]).to(tl.float32)
    return value


@kernel
def largest_scales(
    scales_ptr,
    outer_ptr,
    code_ptr,
    offset_ptr,
    partial_ptr,
    first_row: tl.int64,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A block's largest value is stored as 1 or -1, so the largest scale is the largest magnitude in the matrix."""
    follow(OVERLAP)
    start, end = first_row * P.inputs // P.block, tl.cdiv((first_row + P.outputs) * P.inputs, P.block)
    found = tl.zeros((2048,), tl.int32)
    for first in range(start + tl.program_id(0) * 2048, end, MAXIMA * 2048):
        block = first + tl.arange(0, 2048)
        scales = _scales((scales_ptr, outer_ptr, code_ptr, offset_ptr), block, block < end, P)
        found = tl.maximum(found, tl.where(block < end, magnitude(scales), 0))
    tl.store(partial_ptr + tl.program_id(0), tl.max(found).to(tl.float32, bitcast=True))


@triton.jit
def _values(words, scales, table_ptr, maxima_ptr, amax_ptr, FORMAT: tl.constexpr, ROUNDINGS: tl.constexpr):
    """Eight for each word. With the `maxima` of `largest_scales` they are in 8 bits, and their amax is written."""
    codes = words[:, None] >> ((tl.arange(0, 8) ^ 1) * 4)[None, :] & 15
    values = _rounded(tl.load(table_ptr + codes) * scales[:, None], ROUNDINGS)
    if maxima_ptr is not None:
        amax = amax_of(tl.max(magnitude(_rounded(tl.load(maxima_ptr + tl.arange(0, MAXIMA)), ROUNDINGS))), FORMAT)
        tl.store(amax_ptr, amax, tl.program_id(0) == 0)
        values = quantized(values, amax, FORMAT)
    return values.to(FORMAT)


@kernel
def expand(
    words_ptr,
    scales_ptr,
    outer_ptr,
    code_ptr,
    offset_ptr,
    table_ptr,
    maxima_ptr,
    amax_ptr,
    out_ptr,
    first_row: tl.int64,
    P: tl.constexpr,
    ROUNDINGS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program takes one run of whole blocks, whatever the rows are."""
    follow(OVERLAP)
    count: tl.constexpr = P.rows * P.columns // 8
    total: tl.constexpr = P.outputs * P.inputs // 8
    done, word = tl.program_id(0).to(tl.int64) * count, tl.arange(0, count)
    inside = tl.full((count,), True, tl.int1) if total % count == 0 else word < total - done
    first = first_row * (P.inputs // 8) + done
    words = tl.load(words_ptr + tl.multiple_of(first, P.block // 8) + word, inside, other=0)
    block = (first // (P.block // 8)).to(tl.uint32) + word // (P.block // 8)
    scales = _scales((scales_ptr, outer_ptr, code_ptr, offset_ptr), block, inside, P)
    values = _values(words, scales, table_ptr, maxima_ptr, amax_ptr, out_ptr.dtype.element_ty, ROUNDINGS)
    tl.store(out_ptr + done * 8 + (word[:, None] * 8 + tl.arange(0, 8)[None, :]), values, inside[:, None])


@kernel
def expand_transposed(
    words_ptr,
    scales_ptr,
    outer_ptr,
    code_ptr,
    offset_ptr,
    table_ptr,
    maxima_ptr,
    amax_ptr,
    out_ptr,
    first_row: tl.int64,
    P: tl.constexpr,
    ROUNDINGS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    across: tl.constexpr = (P.inputs + P.columns - 1) // P.columns
    row = (tl.program_id(0) // across).to(tl.int64) * P.rows + tl.arange(0, P.rows)
    first_column = tl.program_id(0) % across * P.columns
    word = first_column // 8 + tl.arange(0, P.columns // 8)[None, :]
    mask = (row[:, None] < P.outputs) & (word < P.inputs // 8)
    place = (first_row + row[:, None]) * (P.inputs // 8) + word
    words = tl.reshape(tl.load(words_ptr + place, mask, other=0), (P.rows * P.columns // 8,))
    scales = tl.reshape(
        _scales((scales_ptr, outer_ptr, code_ptr, offset_ptr), place // (P.block // 8), mask, P), words.shape
    )
    values = _values(words, scales, table_ptr, maxima_ptr, amax_ptr, out_ptr.dtype.element_ty, ROUNDINGS)
    column, values = first_column + tl.arange(0, P.columns)[:, None], tl.trans(tl.reshape(values, (P.rows, P.columns)))
    mask = (column < P.inputs) & (row[None, :] < P.outputs)
    tl.store(out_ptr + column.to(tl.int64) * P.outputs + row[None, :], values, mask)
