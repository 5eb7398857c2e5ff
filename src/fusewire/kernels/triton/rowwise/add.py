"""The sum of a 16-bit tensor and a float32 one, which torch loads element by element."""

import functools
import math

import triton.language as tl
from torch import Tensor

from fusewire.runtime.launch import Launch, kernel
from fusewire.runtime.tensors import empty_like, promoted

_BLOCK = 1024


@kernel
def _add(a_ptr, b_ptr, sum_ptr, units: tl.int64, UNIT: tl.constexpr, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < units * UNIT
    a, b = tl.load(a_ptr + index, inside), tl.load(b_ptr + index, inside)
    tl.store(sum_ptr + index, a.to(tl.float32) + b.to(tl.float32), inside)


@functools.cache
def _plan(unit: int) -> Launch:
    return Launch(_add, unit, _BLOCK, num_warps=8)


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, of one shape."""
    if a.dtype is b.dtype or not (a.ndim and a.numel() and a.is_contiguous() and b.is_contiguous()):
        return a + b
    total = empty_like(a, promoted(a.dtype, b.dtype))
    # Told how far the count divides, the compiler loads whole vectors.
    unit = math.gcd(a.shape[-1], 16)
    _plan(unit)(a.get_device(), -(-a.numel() // _BLOCK), (a, b, total), a.numel() // unit)
    return total
