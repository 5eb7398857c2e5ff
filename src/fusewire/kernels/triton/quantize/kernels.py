"""Kernels that copy a matrix into another format or layout, and the maximum that scales a whole tensor."""

import triton.language as tl

from fusewire.kernels.triton.overlap import follow
from fusewire.kernels.triton.quantize.rounding import amax_of, magnitude, quantized
from fusewire.runtime.launch import kernel


@kernel
def largest(
    source_ptr, partial_ptr, COUNT: tl.constexpr, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    """Each program's largest magnitude, as a float. `PROGRAMS` share each run of `COUNT` elements."""
    follow(OVERLAP)
    source_ptr += (tl.program_id(0) // PROGRAMS).to(tl.int64) * COUNT
    found = tl.zeros((BLOCK,), tl.int32)
    for block in range(tl.program_id(0) % PROGRAMS, (COUNT + BLOCK - 1) // BLOCK, PROGRAMS):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        found = tl.maximum(found, magnitude(tl.load(source_ptr + index, index < COUNT, other=0.0).to(tl.float32)))
    tl.store(partial_ptr + tl.program_id(0), tl.max(found).to(tl.float32, bitcast=True))


@kernel
def recast(
    source_ptr,
    factor_ptr,
    top_ptr,
    out_ptr,
    rows: tl.int64,
    out_stride: tl.int64,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    MODE: tl.constexpr,
    DETAIL: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Copy [rows, WIDTH] into [rows, OUT_WIDTH], or if transposing into [OUT_WIDTH, out_stride], padding with zeros.

    - "copy" changes no value.
    - "quantize" takes its amax from `DETAIL` maxima in `factor`, and writes it to `top`. It also takes a stack of
      matrices, each with maxima of its own.
    - "dequantize" multiplies each row by its amax in `factor`, over the full scale `DETAIL`.
    - "scale" multiplies by the one value in `factor`.
    """
    follow(OVERLAP)
    across: tl.constexpr = (OUT_WIDTH + BLOCK - 1) // BLOCK
    # `out_stride` is a multiple of 16 when transposing, and rounding it tells the compiler so.
    program, stride = tl.program_id(0), out_stride // 16 * 16
    if MODE == "quantize":
        per_matrix = tl.cdiv(rows, ROWS).to(tl.int32) * across
        matrix, program = (program // per_matrix).to(tl.int64), program % per_matrix
        source_ptr += matrix * rows * STRIDE
        out_ptr += matrix * OUT_WIDTH * (stride if TRANSPOSE else rows)
    row = (program // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = program % across * BLOCK + tl.arange(0, BLOCK)
    # Adding 0 at run time hides which columns are padding: ptxas crashes on fp8 conversions of known zeros.
    width = WIDTH + tl.program_id(1) * WIDTH if WIDTH % 16 != 0 else WIDTH
    mask = (row < rows)[:, None] & (column < width)[None, :]
    value = tl.load(source_ptr + row[:, None] * STRIDE + column[None, :], mask, other=0.0).to(tl.float32)
    out_type: tl.constexpr = out_ptr.dtype.element_ty

    if MODE == "quantize":
        amax = amax_of(tl.max(magnitude(tl.load(factor_ptr + matrix * DETAIL + tl.arange(0, DETAIL)))), out_type)
        tl.store(top_ptr + matrix, amax, program == 0)
        value = quantized(value, amax, out_type)
    elif MODE == "dequantize":
        value *= (tl.load(factor_ptr + row, row < rows, other=0.0) * (1.0 / DETAIL))[:, None]
    elif MODE == "scale":
        value *= tl.load(factor_ptr)

    if TRANSPOSE:
        mask = (column < OUT_WIDTH)[:, None] & (row < stride)[None, :]
        tl.store(out_ptr + column[:, None] * stride + row[None, :], tl.trans(value.to(out_type)), mask)
    else:
        mask = (row < rows)[:, None] & (column < OUT_WIDTH)[None, :]
        tl.store(out_ptr + row[:, None] * OUT_WIDTH + column[None, :], value.to(out_type), mask)
