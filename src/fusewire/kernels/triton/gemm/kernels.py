"""The GEMM main loop and its epilogues. `G` is a `Problem`, `P` a `Config`, and `E` the epilogue's `Pointers`."""

from collections import namedtuple

import triton
import triton.language as tl

from fusewire.kernels.triton.functions import value_and_slope
from fusewire.kernels.triton.overlap import follow
from fusewire.runtime.launch import kernel

Pointers = namedtuple(
    "Pointers", "a_amax_ptr b_amax_ptr bias_ptr c_ptr out_ptr aux_ptr partial_ptr c_desc out_desc aux_desc"
)


@triton.jit
def corner(tile, rows, G: tl.constexpr, P: tl.constexpr):
    """A tile's first row and column. Tiles run down bands of rows, so that programs share operands in L2."""
    tile = tl.cast(tile, tl.int32)
    per_band: tl.constexpr = P.band * ((G.n + P.n - 1) // P.n)
    first = tile // per_band * P.band
    height = tl.minimum(tl.cdiv(rows, P.m) - first, P.band)
    return (first + tile % per_band % height) * P.m, tile % per_band // height * P.n


@triton.jit
def _addresses(pointer, first_row, first_column, rows, width, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row = (tl.arange(0, ROWS) + first_row)[:, None]
    column = (tl.arange(0, COLUMNS) + first_column)[None, :]
    return pointer + row.to(tl.int64) * stride + column, (row < rows) & (column < width)


@triton.jit
def load(pointer, descriptor, first_row, first_column, rows, width, stride, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    if descriptor is not None:
        return descriptor.load([first_row, first_column])
    else:
        addresses, mask = _addresses(pointer, first_row, first_column, rows, width, stride, ROWS, COLUMNS)
        return tl.load(addresses, mask, other=0.0)


@triton.jit
def _store(pointer, descriptor, value, first_row, first_column, rows, G: tl.constexpr):
    value = value.to(pointer.dtype.element_ty)
    if descriptor is not None:
        descriptor.store([first_row, first_column], value)
    else:
        addresses, mask = _addresses(pointer, first_row, first_column, rows, G.n, G.n, value.shape[0], value.shape[1])
        tl.store(addresses, value, mask)


@triton.jit
def multiply(a_ptr, b_ptr, a_desc, b_desc, m, n, rows, G: tl.constexpr, P: tl.constexpr):
    total_type: tl.constexpr = tl.int32 if a_ptr.dtype.element_ty == tl.int8 else tl.float32
    total = tl.zeros((P.m, P.n), total_type)
    for step in range((G.k + P.k - 1) // P.k):
        k = P.k * step
        a = load(a_ptr, a_desc, m, k, rows, G.k, G.a_stride, P.m, P.k)
        if G.b_k_major:
            b = tl.trans(load(b_ptr, b_desc, n, k, G.n, G.k, G.b_stride, P.n, P.k))
        else:
            b = load(b_ptr, b_desc, k, n, G.k, G.n, G.b_stride, P.k, P.n)
        if P.m == 1:
            total += tl.sum(tl.trans(a).to(tl.float32) * b.to(tl.float32), 0)[None, :]
        elif G.is_long_fp8:
            total = tl.dot(a, b, total, max_num_imprecise_acc=P.k)
        else:
            total = tl.dot(a, b, total, input_precision=G.input_precision, out_dtype=total_type)
    return total


@triton.jit
def _slices(block, COUNT: tl.constexpr):
    """A block cut into `COUNT` runs of columns. An epilogue in slices needs less shared memory and fewer registers."""
    if COUNT == 1:
        return (block,)
    else:
        left, right = tl.split(tl.permute(tl.reshape(block, (block.shape[0], 2, block.shape[1] // 2)), (0, 2, 1)))
        return _slices(left, COUNT // 2) + _slices(right, COUNT // 2)


@triton.jit
def _prefetch(pointer, first_row, first_column, rows, G: tl.constexpr, P: tl.constexpr):
    """Start moving a tile into L2, a line of 128 bytes at a time."""
    per_line: tl.constexpr = 1024 // pointer.dtype.element_ty.primitive_bitwidth
    row = tl.minimum(tl.arange(0, P.m) + first_row, rows - 1).to(tl.int64)
    column = tl.minimum(tl.arange(0, P.n // per_line) * per_line + first_column, G.n - 1)
    address = (pointer + row[:, None] * G.n + column[None, :]).to(tl.int64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [address], tl.int32, False, 1)


@triton.jit
def finish(total, E, m, first_column, rows, G: tl.constexpr, P: tl.constexpr):
    width: tl.constexpr = P.n // P.slices
    if P.prefetch:
        _prefetch(E.c_ptr, m, first_column, rows, G, P)
    if E.a_amax_ptr is not None:
        row = tl.arange(0, P.m) + m
        row_scale = tl.load(E.a_amax_ptr + row, row < rows, other=0.0) * G.unit
        if not G.amax_per_column:
            row_scale *= tl.load(E.b_amax_ptr)
    pieces = _slices(total, P.slices)
    for i in tl.static_range(P.slices):
        n = first_column + i * width
        column = tl.arange(0, width) + n
        value = pieces[i].to(tl.float32)
        if E.a_amax_ptr is not None:
            value *= row_scale[:, None]
            if G.amax_per_column:
                value *= tl.load(E.b_amax_ptr + column, column < G.n, other=0.0)[None, :]
        if E.bias_ptr is not None:
            value += tl.load(E.bias_ptr + column, column < G.n, other=0.0).to(tl.float32)[None, :]
        if E.c_ptr is not None:
            c = load(E.c_ptr, E.c_desc, m, n, rows, G.n, G.n, P.m, width).to(tl.float32)

        if G.activation == "identity":
            if E.c_ptr is not None:
                value += c
        elif E.c_ptr is None:
            value, dact = value_and_slope(value, G.activation, G.hardware_tanh and E.aux_ptr is None)
            if E.aux_ptr is not None:
                _store(E.aux_ptr, E.aux_desc, dact, m, n, rows, G)
        else:
            value *= c
            if E.partial_ptr is not None:
                tl.store(E.partial_ptr + (m // P.m).to(tl.int64) * G.n + column, tl.sum(value, 0), column < G.n)
        _store(E.out_ptr, E.out_desc, value, m, n, rows, G)


@kernel
def gemm(
    a_ptr,
    b_ptr,
    a_amax_ptr,
    b_amax_ptr,
    bias_ptr,
    c_ptr,
    out_ptr,
    aux_ptr,
    partial_ptr,
    a_desc,
    b_desc,
    c_desc,
    out_desc,
    aux_desc,
    rows: tl.int32,
    G: tl.constexpr,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """`value = a @ b`, dequantised by the amax, plus the bias. Then, by activation and `c`:

    - "identity": `out = value + c`.
    - An activation: `out = act(value)`, and `aux = act'(value)`.
    - "dact": `out = value · c`, and `partial` takes each tile's column sums of `out`.
    """
    follow(OVERLAP)
    E = Pointers(a_amax_ptr, b_amax_ptr, bias_ptr, c_ptr, out_ptr, aux_ptr, partial_ptr, c_desc, out_desc, aux_desc)
    first, programs = tl.program_id(0), tl.num_programs(0)
    tiles = tl.cdiv(rows, P.m) * ((G.n + P.n - 1) // P.n)
    if P.residents == 0:
        m, n = corner(first, rows, G, P)
        total = multiply(a_ptr, b_ptr, a_desc, b_desc, m, n, rows, G, P)
        finish(total, E, m, n, rows, G, P)
    else:
        # A counter of its own frees the epilogue from the loads, which run ahead into the next tile.
        finished = first - programs
        for tile in tl.range(first, tiles, programs, flatten=True):
            m, n = corner(tile, rows, G, P)
            total = multiply(a_ptr, b_ptr, a_desc, b_desc, m, n, rows, G, P)
            finished += programs
            m, n = corner(finished, rows, G, P)
            finish(total, E, m, n, rows, G, P)
