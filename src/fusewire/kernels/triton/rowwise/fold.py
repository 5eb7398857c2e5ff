"""The second pass of a parameter gradient: per-program partial sums, added in a fixed order.

A row of the partial sums holds `FIRST` values of one gradient and then `SECOND` of another.
"""

import functools

import triton
import triton.language as tl

from fusewire.kernels.triton.overlap import follow, follower
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch, kernel


@triton.jit
def store_partial(partial_ptr, gradient_ptr, value, column, mask, program, programs, START, STRIDE):
    """Write one program's share of a gradient. If no other shares the rows, write the gradient itself."""
    if programs == 1:
        tl.store(gradient_ptr + column, value.to(gradient_ptr.dtype.element_ty), mask)
    else:
        tl.store(partial_ptr + program.to(tl.int64) * STRIDE + START + column, value, mask)


@kernel
def _fold(
    partial_ptr,
    first_ptr,
    second_ptr,
    count: tl.int32,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    column = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    totals = tl.zeros((ROWS, BLOCK), tl.float32)
    follow(OVERLAP)
    for first_row in range(0, count, ROWS):
        row = first_row + tl.arange(0, ROWS)[:, None]
        mask = (row < count) & (column < FIRST + SECOND)[None, :]
        totals += tl.load(partial_ptr + row.to(tl.int64) * (FIRST + SECOND) + column[None, :], mask, other=0.0)
    total = tl.sum(totals, 0)
    if first_ptr is not None:
        tl.store(first_ptr + column, total.to(first_ptr.dtype.element_ty), column < FIRST)
    if second_ptr is not None:
        mask = (column >= FIRST) & (column < FIRST + SECOND)
        tl.store(second_ptr + column - FIRST, total.to(second_ptr.dtype.element_ty), mask)


@functools.cache
def fold_plan(device: int, first: int, second: int) -> tuple[Launch, int]:
    """The launch, which takes the partial sums, both gradients and the row count, and its number of programs."""
    total = first + second
    block = min(triton.next_power_of_2(total), 8 if total <= 2048 else 32)
    # Only narrow rows have many programs, and so many partial sums.
    rows = 1024 if total <= 64 else 256
    launch = follower(devices.gpu(device), _fold, first, second, rows, block, num_warps=8)
    return launch, -(-total // block)
