"""The dropout mask in Triton. `fusewire.runtime.dropout` defines it."""

import triton
import triton.language as tl

from fusewire.runtime import dropout

_FIRST = tl.constexpr(dropout.FIRST_MULTIPLIER)
_SECOND = tl.constexpr(dropout.SECOND_MULTIPLIER)
_COLUMN_STEP = tl.constexpr(dropout.COLUMN_STEP)


@triton.jit
def _mix(bits):
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 13)) * _SECOND
    return bits ^ (bits >> 16)


@triton.jit
def drop(value, seed_ptr, row, column, threshold, scale):
    seed = tl.load(seed_ptr)
    key = _mix(_mix((row ^ seed).to(tl.uint32)) + (seed >> 32).to(tl.uint32))
    bits = _mix(key + column.to(tl.uint32) * _COLUMN_STEP)
    # A product, as in torch, so that a dropped infinity still reaches the loss scaler as NaN.
    return value * tl.where((bits >> 8).to(tl.int32) >= threshold, scale, 0.0)
