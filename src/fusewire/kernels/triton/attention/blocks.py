"""Finding, loading and storing an attention program's rows. `P` is a `configs.Config`."""

import triton
import triton.language as tl


@triton.jit
def locate(tiles_ptr, HEADS: tl.constexpr, P: tl.constexpr):
    """This program's head and first row, its sequence's start and end, and the number of that sequence's first tile."""
    pieces: tl.constexpr = P.tile // P.rows
    piece = tl.program_id(0) // HEADS
    tiles_ptr += piece // pieces * 4
    first, start, end = tl.load(tiles_ptr), tl.load(tiles_ptr + 1), tl.load(tiles_ptr + 2)
    number = tl.load(tiles_ptr + 3) - (first - start) // P.tile
    return tl.program_id(0) % HEADS, first + piece % pieces * P.rows, start, end, number


@triton.jit
def source(descriptor, pointer, STRIDE: tl.constexpr, P: tl.constexpr):
    """What `load` reads from."""
    if P.is_described:
        return descriptor
    else:
        return pointer, STRIDE


@triton.jit
def load(origin, head, first, end, ROWS: tl.constexpr, P: tl.constexpr, CLIPS: tl.constexpr = False):
    """[ROWS, width]. The rows from `end` on are zeros if it `CLIPS`, and otherwise they may be anything."""
    row = tl.arange(0, ROWS)[:, None]
    if P.is_described:
        x = origin.load([first, head * P.width])
        if CLIPS:
            x = tl.where(row < end - first, x, tl.zeros_like(x))
    else:
        pointer, stride = origin
        pointer += first.to(tl.int64) * stride + head * P.width
        x = tl.load(pointer + (row.to(tl.int64) * stride + tl.arange(0, P.width)[None, :]), row < end - first, 0.0)
    return x


@triton.jit
def store(pointer, values, head, first, end, HEADS: tl.constexpr, P: tl.constexpr):
    row = tl.arange(0, P.rows)[:, None]
    pointer += (first.to(tl.int64) * HEADS + head) * P.width
    offsets = row * (HEADS * P.width) + tl.arange(0, P.width)[None, :]
    tl.store(pointer + offsets, values.to(pointer.dtype.element_ty), row < end - first)


@triton.jit
def by_query(head, position, number, ROWS: tl.constexpr, P: tl.constexpr):
    """Offsets in a [tiles, heads, queries] tensor, from this position on in the sequence whose tiles start there."""
    line = (number + position // P.tile).to(tl.int64) * P.heads + head
    return line * P.tile + tl.multiple_of(position % P.tile, ROWS) + tl.arange(0, ROWS)


@triton.jit
def steps(rows, P: tl.constexpr, HEADS: tl.constexpr = 1):
    """If a loop might not run at all, ptxas waits for each of its products before it starts the next."""
    return tl.maximum(tl.cdiv(rows, P.step) * HEADS, 1)


@triton.jit
def keys_seen(first, start, end, window, P: tl.constexpr):
    """The row at which the steps of these queries begin, and the number of steps."""
    begin = start
    if P.has_window:
        begin += tl.maximum(first - start - window, 0) // P.step * P.step
    return begin, steps(tl.minimum(first + P.rows, end) - begin, P)


@triton.jit
def reads_past_the_end(first, end, P: tl.constexpr):
    """Whether the steps of these queries may take in keys of the next sequence."""
    return first + (P.rows if P.rows > P.step else P.step) > end


@triton.jit
def is_spoilt(x):
    return not tl.abs(tl.sum(x)) < float("inf")
