"""Random bits in Triton. `fusewire.kernels.torch.hashing` defines them."""

import triton
import triton.language as tl

from fusewire.kernels.torch import hashing

_FIRST = tl.constexpr(hashing.FIRST_MULTIPLIER)
_SECOND = tl.constexpr(hashing.SECOND_MULTIPLIER)
_STEP = tl.constexpr(hashing.STEP)


@triton.jit
def _multiplied(bits):
    bits = (bits ^ (bits >> 16)) * _FIRST
    return (bits ^ (bits >> 13)) * _SECOND


@triton.jit
def mix(bits):
    bits = _multiplied(bits)
    return bits ^ (bits >> 16)


@triton.jit
def sequence(key, position):
    return mix(key + position.to(tl.uint32) * _STEP)


@triton.jit
def reaches(key, position, limit):
    """`sequence(key, position) >= limit`, with one shift less.

    The last shift brings in the word's upper half. That matters only in a tie, where it is the limit's upper half.
    """
    return _multiplied(key + position.to(tl.uint32) * _STEP) ^ (limit >> 16) >= limit
