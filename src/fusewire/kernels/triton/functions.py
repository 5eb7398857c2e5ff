"""Activations and their slopes in Triton, on float32 blocks."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusewire.runtime.backends import INTERPRETING

_INTERPRETING = tl.constexpr(INTERPRETING)
LOG2_E = tl.constexpr(1.4426950408889634)
_ROOT_2_OVER_PI = tl.constexpr(0.7978845608028654)
_CUBIC = tl.constexpr(0.044715)
_QUICK = tl.constexpr(1.702)


@triton.jit
def _reciprocal(x):
    if _INTERPRETING:
        return 1.0 / x
    else:
        return libdevice.fast_dividef(tl.full(x.shape, 1.0, tl.float32), x)


@triton.jit
def _sigmoid(x):
    return _reciprocal(1.0 + tl.exp2(x * -LOG2_E))


@triton.jit
def sigmoid_and_slope(x):
    value = _sigmoid(x)
    return value, value * (1.0 - value)


@triton.jit
def tanh(x):
    if _INTERPRETING:
        return (1.0 - 2.0 / (tl.exp(2.0 * x.to(tl.float64)) + 1.0)).to(tl.float32)
    else:
        return libdevice.tanh(x)


@triton.jit
def _gelu(x):
    # Abramowitz and Stegun's 7.1.26, good to 1e-7: half the cost of `erf`, and the slope shares its exponential.
    bell = tl.exp2(x * x * (-0.5 * LOG2_E))
    t = _reciprocal(1.0 + 0.2316419 * tl.abs(x))
    tail = ((((0.5307027145 * t - 0.7265760135) * t + 0.7107068705) * t - 0.142248368) * t + 0.127414796) * t * bell
    cdf = tl.where(x < 0, tail, 1.0 - tail)
    return x * cdf, cdf + x * bell * (0.5 * _ROOT_2_OVER_PI)


@triton.jit
def _gelu_tanh(x, HARDWARE_TANH: tl.constexpr):
    square = x * x
    inner = x * (square * (_CUBIC * _ROOT_2_OVER_PI) + _ROOT_2_OVER_PI)
    if HARDWARE_TANH:  # 11 bits: for 16-bit results only.
        gate = 0.5 * tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, True, 1) + 0.5
    else:
        gate = _sigmoid(2 * inner)
    value = x * gate
    return value, gate + value * (1.0 - gate) * (square * (6 * _CUBIC * _ROOT_2_OVER_PI) + 2 * _ROOT_2_OVER_PI)


@triton.jit
def value_and_slope(x, KIND: tl.constexpr, HARDWARE_TANH: tl.constexpr = False):
    """`KIND` is "gelu", "gelu_tanh", "quick_gelu" or "silu". The compiler drops a slope that is not used."""
    if KIND == "gelu":
        return _gelu(x)
    elif KIND == "gelu_tanh":
        return _gelu_tanh(x, HARDWARE_TANH)
    else:
        steepness: tl.constexpr = _QUICK if KIND == "quick_gelu" else 1.0
        gate = _sigmoid(x * steepness)
        value = x * gate
        return value, gate + value * steepness * (1.0 - gate)
