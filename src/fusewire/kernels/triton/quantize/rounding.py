"""Quantising in Triton. `fusewire.kernels.operands` defines the formats and their amax."""

import triton
import triton.language as tl

from fusewire.kernels import operands

_FP8_CARRY = tl.constexpr(operands.FP8_CARRY)
_EXPONENT_BITS = tl.constexpr(operands.EXPONENT_BITS)
_LEAST_AMAX = tl.constexpr(operands.LEAST_AMAX)
# An fp8 value times its amax times this is the number that it stands for.
FP8_UNIT = tl.constexpr(1 / operands.FULL_SCALE[operands.FP8])


@triton.jit
def magnitude(x):
    """|x| as integers, which order as the floats do and put NaN on top: a float maximum would drop it."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def amax_of(largest, FORMAT: tl.constexpr):
    """The amax for the largest `magnitude`. It is infinite for NaN, which keeps the products non-finite."""
    bits = tl.minimum(largest, _EXPONENT_BITS)
    if tl.int8 != FORMAT:
        bits = (bits + _FP8_CARRY) & _EXPONENT_BITS
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def quantized(x, amax, FORMAT: tl.constexpr):
    full_scale: tl.constexpr = 127.0 if tl.int8 == FORMAT else 256.0
    scaled = x * tl.div_rn(tl.full(amax.shape, full_scale, tl.float32), tl.maximum(amax, _LEAST_AMAX))
    if tl.int8 == FORMAT:
        # Adding 1.5 · 2²³ rounds ties to even into the low bits. The minimum keeps that addition from
        # fusing with the product, which would round differently from the reference.
        return (tl.minimum(scaled, 127.0) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        return scaled.to(FORMAT)
