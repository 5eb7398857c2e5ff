"""Triton pieces of every row kernel: addressing, masked loads and stores, and sums along a row.

`T` is a `Tiling`. A `tile` is the tuple (row numbers, offsets of their first elements, which rows exist).
"""

import triton
import triton.language as tl

from fusewire.runtime.backends import INTERPRETING

_INTERPRETING = tl.constexpr(INTERPRETING)


@triton.jit
def place(T: tl.constexpr):
    """This program's first tile, the number of programs that share the tiles, and its first column."""
    program = tl.program_id(0)
    if T.segments == 1:
        first_column = 0
    else:
        first_column = (program % T.segments).to(tl.int64) * (T.block * T.chunks)
    return program // T.segments, tl.num_programs(0) // T.segments, first_column


@triton.jit
def locate(index, rows, T: tl.constexpr):
    row = (tl.cast(index, tl.int64) * T.rows + tl.arange(0, T.rows))[:, None]
    return row, row * T.width, row < rows


@triton.jit
def columns(first_column, CHUNK: tl.constexpr, T: tl.constexpr):
    return (tl.arange(0, T.block) + CHUNK * T.block + first_column)[None, :]


@triton.jit
def inside(column, T: tl.constexpr):
    if T.width % (T.block * T.chunks) == 0:
        return tl.full(column.shape, True, tl.int1)
    else:
        return column < T.width


@triton.jit
def leading(mask, first_column):
    """`mask` in a row's first segment only, for values that are written once per row."""
    # Compared as a block: the interpreter cannot broadcast a scalar comparison into a mask.
    return mask & (tl.zeros(mask.shape, tl.int64) + first_column == 0)


@triton.jit
def load(pointer, tile, column, T: tl.constexpr, LAST_USE: tl.constexpr = False):
    """A block in float32, zero outside the tensor."""
    policy: tl.constexpr = "evict_first" if LAST_USE else ""
    mask = tile[2] & inside(column, T)
    return tl.load(pointer + (tile[1] + column), mask, other=0.0, eviction_policy=policy).to(tl.float32)


@triton.jit
def store(pointer, value, tile, column, T: tl.constexpr):
    tl.store(pointer + (tile[1] + column), value.to(pointer.dtype.element_ty), tile[2] & inside(column, T))


@triton.jit
def load_parameter(pointer, first_column, CHUNK: tl.constexpr, T: tl.constexpr, AGAIN: tl.constexpr = False):
    """One value per column. `AGAIN` stops the compiler from merging this with an earlier load."""
    policy: tl.constexpr = "evict_last" if AGAIN else ""
    column = tl.arange(0, T.block) + CHUNK * T.block + first_column
    # Loaded once per row, and with a row's alignment (grids have one axis, so this adds 0), it gets
    # the tile's layout. Any other layout would be converted through shared memory.
    pointer += tl.program_id(1) * T.width
    column = tl.broadcast_to(column[None, :], (T.rows, T.block))
    return tl.load(pointer + column, inside(column, T), other=0.0, eviction_policy=policy).to(tl.float32)


@triton.jit
def load_parameters(pointer, first_column, T: tl.constexpr):
    """All blocks of a parameter, ahead of their use. Zeros if it is absent, or left for later by `T.reload`."""
    blocks = ()
    for chunk in tl.static_range(T.chunks):
        if pointer is None or T.reload:
            blocks = blocks + (tl.zeros((1, 1), tl.float32),)
        else:
            blocks = blocks + (load_parameter(pointer, first_column, chunk, T),)
    return blocks


@triton.jit
def parameter(pointer, early, first_column, CHUNK: tl.constexpr, T: tl.constexpr, AGAIN: tl.constexpr = False):
    """One block of a parameter: from `load_parameters`, or from memory."""
    if T.reload:
        return load_parameter(pointer, first_column, CHUNK, T, AGAIN)
    else:
        return early[CHUNK]


@triton.jit
def prefetch(pointer, index, rows, T: tl.constexpr):
    """Start moving a tile of adjacent rows into L2, which costs no registers."""
    if T.prefetch and pointer is not None:
        first = tl.cast(index, tl.int64) * T.rows
        item: tl.constexpr = pointer.dtype.element_ty.primitive_bitwidth // 8
        size = (tl.maximum(tl.minimum(rows - first, T.rows), 0) * (T.width * item)).to(tl.int32) & -16
        address = (pointer + first * T.width).to(tl.int64) & -16
        tl.inline_asm_elementwise(
            "{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;"
            " @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
            "=&r,l,r",
            [address, size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )


@triton.jit
def zeros(COUNT: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    blocks = ()
    for _ in tl.static_range(COUNT):
        blocks = blocks + (tl.zeros((ROWS, COLUMNS), tl.float32),)
    return blocks


@triton.jit
def add(totals, terms, FIRST: tl.constexpr = False):
    """Two tuples added element by element. The `FIRST` terms start the totals."""
    # An empty `totals` cannot be the signal: Triton tells calls apart by their flattened arguments.
    if FIRST:
        return terms
    else:
        added = ()
        for i in tl.static_range(len(terms)):
            added = added + (totals[i] + terms[i],)
        return added


@triton.jit
def _add2(a0, a1, b0, b1):
    return a0 + b0, a1 + b1


@triton.jit
def _add3(a0, a1, a2, b0, b1, b2):
    return a0 + b0, a1 + b1, a2 + b2


@triton.jit
def _add4(a0, a1, a2, a3, b0, b1, b2, b3):
    return a0 + b0, a1 + b1, a2 + b2, a3 + b3


@triton.jit
def _sum_along_rows(terms):
    # One reduction of several blocks shares its barriers. The interpreter would run it element by element.
    if _INTERPRETING or len(terms) == 1:
        sums = ()
        for i in tl.static_range(len(terms)):
            sums = sums + (tl.sum(terms[i], 1),)
        return sums
    elif len(terms) == 2:
        return tl.reduce(terms, 1, _add2)
    elif len(terms) == 3:
        return tl.reduce(terms, 1, _add3)
    elif len(terms) == 4:
        return tl.reduce(terms, 1, _add4)
    else:
        return tl.reduce(terms[:4], 1, _add4) + _sum_along_rows(terms[4:])


@triton.jit
def collect(sums_ptr, terms, tile, T: tl.constexpr):
    """First launch for long rows: write this segment's sums to a [rows, segments, len(terms)] buffer."""
    sums = _sum_along_rows(terms)
    slot = (tile[0] * T.segments + tl.program_id(0) % T.segments) * len(terms)
    for i in tl.static_range(len(terms)):
        tl.store(sums_ptr + slot + i, sums[i][:, None], tile[2])


@triton.jit
def means(sums_ptr, terms, tile, T: tl.constexpr):
    """Each term's mean over its whole row, as a column. Long rows read the totals of `collect`."""
    found = ()
    if T.segments == 1:
        sums = _sum_along_rows(terms)
        for i in tl.static_range(len(terms)):
            found = found + (sums[i][:, None] * (1.0 / T.width),)
    else:
        for i in tl.static_range(len(terms)):
            found = found + (tl.load(sums_ptr + tile[0] * len(terms) + i, tile[2], other=0.0) * (1.0 / T.width),)
    return found


@triton.jit
def _halves(block):
    return tl.split(tl.reshape(block, (block.shape[0], block.shape[1] // 2, 2)))


@triton.jit
def _sum_last(block):
    if block.shape[1] == 1:
        return tl.reshape(block, (block.shape[0],))
    else:
        even, odd = _halves(block)
        return _sum_last(even) + _sum_last(odd)


@triton.jit
def sum_down_columns(block, T: tl.constexpr):
    """The sum of a tile's rows, as one row."""
    if T.rows == 1:
        return block
    elif T.rows <= 16:
        # Splitting moves the tile through shared memory once. `tl.sum` would shuffle every element.
        return _sum_last(tl.trans(block))[None, :]
    else:
        return tl.sum(block, 0)[None, :]


@triton.jit
def inverse_root(value, tile):
    """1 / sqrt(value), and 0 in rows past the end, which must add no NaN to a parameter's gradient."""
    return tl.where(tile[2], tl.rsqrt(value), 0.0)
