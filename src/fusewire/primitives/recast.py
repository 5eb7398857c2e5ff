"""Kernels that copy a matrix into another format or layout, and the maximum that scales a whole tensor."""

import triton
import triton.language as tl

from fusewire.primitives.overlap import follow
from fusewire.primitives.quantize import limit_of, magnitude, quantized
from fusewire.runtime.launch import kernel

# In float32 values: cuBLAS wants each scale on 16 bytes.
TOP_STRIDE = tl.constexpr(4)


@kernel
def largest(source_ptr, partial_ptr, COUNT: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr):
    """Each program's largest magnitude, as a float."""
    follow(OVERLAP)
    found = tl.zeros((BLOCK,), tl.int32)
    for block in range(tl.program_id(0), (COUNT + BLOCK - 1) // BLOCK, tl.num_programs(0)):
        index = tl.cast(block, tl.int64) * BLOCK + tl.arange(0, BLOCK)
        found = tl.maximum(found, magnitude(tl.load(source_ptr + index, index < COUNT, other=0.0).to(tl.float32)))
    tl.store(partial_ptr + tl.program_id(0), tl.max(found).to(tl.float32, bitcast=True))


@kernel
def multiply_pairs(
    x_ptr,
    first_ptr,
    second_ptr,
    third_ptr,
    pairs_ptr,
    top_ptr,
    rows: tl.int64,
    constant: tl.float32,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program per layer: its gradient's limits times the input's, and their maximum or NaN.

    The maxima lie `TOP_STRIDE` apart, and are followed by a constant that cuBLAS wants on the device.
    """
    follow(OVERLAP)
    layer = tl.program_id(0)
    found = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, rows, BLOCK):
        index = tl.arange(0, BLOCK) + start
        inside = index < rows
        limits = tl.load(first_ptr + index, inside, other=0.0)
        if second_ptr is not None:
            limits = tl.where(layer == 1, tl.load(second_ptr + index, inside, other=0.0), limits)
        if third_ptr is not None:
            limits = tl.where(layer == 2, tl.load(third_ptr + index, inside, other=0.0), limits)
        pairs = limits * tl.load(x_ptr + index, inside, other=0.0)
        tl.store(pairs_ptr + layer * rows + index, pairs, inside)
        found = tl.maximum(found, magnitude(pairs))
    tl.store(top_ptr + layer * TOP_STRIDE, tl.max(found).to(tl.float32, bitcast=True))
    tl.store(top_ptr + tl.num_programs(0) * TOP_STRIDE, constant, layer == 0)


@triton.jit
def _balance(pairs_ptr, top_ptr, row, rows, LAYER: tl.constexpr, LAYERS: tl.constexpr):
    """The input's factor if `LAYER` is -1, else that layer's. `reference_toolkit.outer_products` defines them."""
    own = tl.zeros(row.shape, tl.int32)
    highest = tl.zeros(row.shape, tl.int32)
    for layer in tl.static_range(LAYERS):
        pairs = tl.load(pairs_ptr + layer * rows + row, row < rows, other=0.0)
        share = tl.div_rn(pairs, tl.load(top_ptr + layer * TOP_STRIDE))
        exponent = tl.where(share > 0, share.to(tl.int32, bitcast=True) >> 23, 0)
        highest = tl.maximum(highest, exponent)
        if layer == LAYER:
            own = exponent
    half = (highest - 127) >> 1
    exponent = tl.where(highest > 0, half + 127, 0) if LAYER < 0 else tl.where(own > 0, own - half, 0)
    return (exponent << 23).to(tl.float32, bitcast=True)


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
    LAYERS: tl.constexpr,
    TRANSPOSE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Copy [rows, WIDTH] into [rows, OUT_WIDTH], or if transposing into [OUT_WIDTH, out_stride], padding with zeros.

    - "copy" changes no value.
    - "quantize" takes its limit from `DETAIL` maxima in `factor`, and writes it to `top`.
    - "dequantize" multiplies each row by its limit in `factor`, over the full scale `DETAIL`.
    - "scale" multiplies by the one value in `factor`.
    - "balance" multiplies each row by its factor as operand `DETAIL` of `LAYERS` weight gradients.
    """
    follow(OVERLAP)
    across: tl.constexpr = (OUT_WIDTH + BLOCK - 1) // BLOCK
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    # Adding 0 at run time hides which columns are padding: ptxas crashes on fp8 conversions of known zeros.
    width = WIDTH + tl.program_id(1) * WIDTH if WIDTH % 16 != 0 else WIDTH
    mask = (row < rows)[:, None] & (column < width)[None, :]
    value = tl.load(source_ptr + row[:, None] * STRIDE + column[None, :], mask, other=0.0).to(tl.float32)
    out_type: tl.constexpr = out_ptr.dtype.element_ty

    if MODE == "quantize":
        limit = limit_of(tl.max(magnitude(tl.load(factor_ptr + tl.arange(0, DETAIL)))), out_type)
        tl.store(top_ptr, limit, tl.program_id(0) == 0)
        value = quantized(value, limit, out_type)
    elif MODE == "dequantize":
        value *= (tl.load(factor_ptr + row, row < rows, other=0.0) * (1.0 / DETAIL))[:, None]
    elif MODE == "scale":
        value *= tl.load(factor_ptr)
    elif MODE == "balance":
        value *= _balance(factor_ptr, top_ptr, row, rows, DETAIL, LAYERS)[:, None]

    if TRANSPOSE:
        # `out_stride` is a multiple of 16, and rounding it tells the compiler so.
        stride = out_stride // 16 * 16
        mask = (column < OUT_WIDTH)[:, None] & (row < stride)[None, :]
        tl.store(out_ptr + column[:, None] * stride + row[None, :], tl.trans(value.to(out_type)), mask)
    else:
        mask = (row < rows)[:, None] & (column < OUT_WIDTH)[None, :]
        tl.store(out_ptr + row[:, None] * OUT_WIDTH + column[None, :], value.to(out_type), mask)
