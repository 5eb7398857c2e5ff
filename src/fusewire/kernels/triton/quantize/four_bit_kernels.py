"""Reading bitsandbytes' 4 bits. A byte holds two values, the first in its high half, and a word holds eight."""

import triton
import triton.language as tl

from fusewire.kernels.triton.overlap import follow
from fusewire.kernels.triton.quantize.rounding import amax_of, magnitude, quantized
from fusewire.runtime.launch import kernel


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
    for first in range(start + tl.program_id(0) * 2048, end, P.maxima * 2048):
        block = first + tl.arange(0, 2048)
        scales = _scales((scales_ptr, outer_ptr, code_ptr, offset_ptr), block, block < end, P)
        found = tl.maximum(found, tl.where(block < end, magnitude(scales), 0))
    tl.store(partial_ptr + tl.program_id(0), tl.max(found).to(tl.float32, bitcast=True))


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
    """With the `maxima` of `largest_scales` it writes 8 bits, and their amax."""
    follow(OVERLAP)
    across: tl.constexpr = (P.inputs + P.columns - 1) // P.columns
    row = (tl.program_id(0) // across).to(tl.int64) * P.rows + tl.arange(0, P.rows)[:, None]
    first_column = tl.program_id(0) % across * P.columns
    word = first_column // 8 + tl.arange(0, P.columns // 8)[None, :]
    mask, place = (row < P.outputs) & (word < P.inputs // 8), (first_row + row) * (P.inputs // 8) + word
    words = tl.load(words_ptr + place, mask, other=0)
    scales = _scales((scales_ptr, outer_ptr, code_ptr, offset_ptr), place // (P.block // 8), mask, P)
    codes = words[:, :, None] >> ((tl.arange(0, 8) ^ 1) * 4)[None, None, :] & 15
    value = _rounded(tl.load(table_ptr + codes) * scales[:, :, None], ROUNDINGS)

    out_type: tl.constexpr = out_ptr.dtype.element_ty
    if maxima_ptr is not None:
        amax = amax_of(tl.max(magnitude(_rounded(tl.load(maxima_ptr + tl.arange(0, P.maxima)), ROUNDINGS))), out_type)
        tl.store(amax_ptr, amax, tl.program_id(0) == 0)
        value = quantized(value, amax, out_type)
    if P.transposes:
        column = first_column + tl.arange(0, P.columns)[:, None]
        value, row = tl.trans(tl.reshape(value.to(out_type), (P.rows, P.columns))), tl.trans(row)
        tl.store(out_ptr + column.to(tl.int64) * P.outputs + row, value, (column < P.inputs) & (row < P.outputs))
    else:
        out_ptr += (row * P.inputs + word * 8)[:, :, None] + tl.arange(0, 8)[None, None, :]
        tl.store(out_ptr, value.to(out_type), mask[:, :, None])
