"""Kernels whose tiles each belong to one expert. None needs a table: a program finds its expert from `ends`.

Expert `e`'s tiles of `ROWS` rows are numbered from `start // ROWS + e` on, which leaves room for a ragged last one.
"""

import triton
import triton.language as tl

from fusewire.kernels.triton.gemm.kernels import Pointers, corner, finish, load, multiply
from fusewire.kernels.triton.quantize.balancing import balance, scaled_transpose
from fusewire.kernels.triton.quantize.rounding import magnitude
from fusewire.runtime.launch import kernel


@triton.jit
def _span(ends_ptr, expert):
    return tl.load(ends_ptr + expert - 1, expert > 0, 0), tl.load(ends_ptr + expert)


@triton.jit
def _locate(ends_ptr, tile, ROWS: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr):
    """A tile's expert, its first row, and the end of the expert's rows, which may come before that."""
    index = tl.arange(0, BLOCK)
    firsts = tl.load(ends_ptr + index, index < GROUPS, 0) // ROWS + index + 1
    expert = tl.sum(((firsts <= tile) & (index < GROUPS - 1)).to(tl.int32))
    start, end = _span(ends_ptr, expert)
    return expert, start + (tile - start // ROWS - expert) * ROWS, end


@kernel
def grouped_gemm(
    a_ptr,
    b_ptr,
    a_amax_ptr,
    b_amax_ptr,
    out_ptr,
    ends_ptr,
    tiles_down: tl.int32,
    G: tl.constexpr,
    P: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
    B_STRIDE: tl.constexpr,
):
    m, n = corner(tl.program_id(0), tiles_down * P.m, G, P)
    expert, row, end = _locate(ends_ptr, m // P.m, P.m, GROUPS, BLOCK)
    if row < end:
        total = multiply(a_ptr, b_ptr + expert.to(tl.int64) * B_STRIDE, None, None, row, n, end, G, P)
        if b_amax_ptr is None:
            finish(total, Pointers(None, None, None, None, out_ptr, None, None, None, None, None), row, n, end, G, P)
        else:
            own_ptr = b_amax_ptr + expert * (G.n if G.amax_per_column else 1)
            E = Pointers(a_amax_ptr, own_ptr, None, None, out_ptr, None, None, None, None, None)
            finish(total, E, row, n, end, G, P)


@kernel
def grouped_outer_gemm(a_ptr, b_ptr, tops_ptr, out_ptr, ends_ptr, a_desc, b_desc, G: tl.constexpr, P: tl.constexpr):
    """`a.T @ b` over each expert's rows, as [G.k, G.n]. With `tops`, both come from `balanced_tiles`."""
    per_expert: tl.constexpr = ((G.k + P.m - 1) // P.m) * ((G.n + P.n - 1) // P.n)
    expert = tl.program_id(0) // per_expert
    m, n = corner(tl.program_id(0) % per_expert, G.k, G, P)
    start, end = _span(ends_ptr, expert)
    total = tl.zeros((P.m, P.n), tl.float32)
    if tops_ptr is None:
        for row in range(start, end, P.k):
            a = load(a_ptr, None, row, m, end, G.k, G.a_stride, P.k, P.m)
            b = load(b_ptr, None, row, n, end, G.n, G.b_stride, P.k, P.n)
            total = tl.dot(tl.trans(a), b, total, input_precision=G.input_precision)
    else:
        first = start // P.k + expert
        for tile in range(first, first + tl.cdiv(end - start, P.k)):
            a = load(a_ptr, a_desc, m + tile * G.k, 0, (tile + 1) * G.k, P.k, P.k, P.m, P.k)
            b = load(b_ptr, b_desc, n + tile * G.n, 0, (tile + 1) * G.n, P.k, P.k, P.n, P.k)
            total += tl.dot(a, tl.trans(b))
        total *= tl.load(tops_ptr + expert) * G.unit
    own_ptr = out_ptr + expert.to(tl.int64) * G.k * G.n
    finish(total, Pointers(None, None, None, None, own_ptr, None, None, None, None, None), m, n, G.k, G, P)


@kernel
def largest_pairs(a_ptr, b_ptr, ends_ptr, tops_ptr, BLOCK: tl.constexpr):
    """For each expert, the largest product of two rows' amax, or NaN."""
    start, end = _span(ends_ptr, tl.program_id(0))
    found = tl.zeros((BLOCK,), tl.int32)
    for first in range(start, end, BLOCK):
        row = tl.arange(0, BLOCK) + first
        found = tl.maximum(
            found, magnitude(tl.load(a_ptr + row, row < end, 0.0) * tl.load(b_ptr + row, row < end, 0.0))
        )
    tl.store(tops_ptr + tl.program_id(0), tl.max(found).to(tl.float32, bitcast=True))


@kernel
def balanced_tiles(
    source_ptr,
    a_amax_ptr,
    b_amax_ptr,
    tops_ptr,
    ends_ptr,
    out_ptr,
    WIDTH: tl.constexpr,
    UPPER: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUPS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """An operand of the fp8 outer product: each tile of rows as a [WIDTH, ROWS] matrix, padded with zeros."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    tile, first_column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    expert, first, end = _locate(ends_ptr, tile, ROWS, GROUPS, BLOCK)
    if first < end:
        row, column = tl.arange(0, ROWS) + first, tl.arange(0, COLUMNS) + first_column
        pairs = tl.load(a_amax_ptr + row, row < end, 0.0) * tl.load(b_amax_ptr + row, row < end, 0.0)
        factor = balance(tl.div_rn(pairs, tl.load(tops_ptr + expert)), UPPER)
        values = scaled_transpose(source_ptr + first.to(tl.int64) * WIDTH, factor, end - first, column, WIDTH)
        addresses = out_ptr + (tile.to(tl.int64) * WIDTH + column[:, None]) * ROWS + tl.arange(0, ROWS)[None, :]
        tl.store(addresses, values, (column < WIDTH)[:, None])
