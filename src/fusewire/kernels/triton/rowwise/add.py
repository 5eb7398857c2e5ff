"""The sum of a 16-bit tensor and a float32 one, which torch loads element by element."""

import functools

import triton.language as tl
from torch import Tensor

from fusewire.kernels.triton.rowwise.flat import flat_launch, places
from fusewire.runtime.launch import kernel
from fusewire.runtime.tensors import empty_like, promoted


@kernel
def _add(a_ptr, b_ptr, sum_ptr, rows: tl.int64, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    offsets = row * WIDTH + column
    a, b = tl.load(a_ptr + offsets, inside), tl.load(b_ptr + offsets, inside)
    tl.store(sum_ptr + offsets, a.to(tl.float32) + b.to(tl.float32), inside)


_plan = functools.cache(functools.partial(flat_launch, _add))


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, of one shape."""
    if a.dtype is b.dtype or not (a.ndim and a.numel() and a.is_contiguous() and b.is_contiguous()):
        return a + b
    total = empty_like(a, promoted(a.dtype, b.dtype))
    _plan(a.shape[-1])(a.get_device(), a.numel() // a.shape[-1], (a, b, total))
    return total
