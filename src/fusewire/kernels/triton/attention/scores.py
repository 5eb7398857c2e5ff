"""Attention's scores: their soft cap, and which of them count. `P` is a `configs.Config`."""

import triton
import triton.language as tl

from fusewire.kernels.triton.functions import LOG2_E, tanh
from fusewire.runtime.backends import INTERPRETING

_INTERPRETING = tl.constexpr(INTERPRETING)


@triton.jit
def rates(scale, cap, P: tl.constexpr):
    """The factor of a product under the cap's tanh, and the one that makes a score an exponent of 2."""
    return scale / cap, (cap if P.has_cap else scale) * LOG2_E


@triton.jit
def scores_of(a, b, squeeze, P: tl.constexpr):
    scores = tl.dot(a, tl.trans(b))
    if P.has_cap:
        if _INTERPRETING:
            scores = tanh(scores * squeeze)
        else:  # It has 11 bits, as many as a score in float16.
            scores = tl.inline_asm_elementwise(
                "tanh.approx.f32 $0, $1;", "=f,f", [scores * squeeze], tl.float32, True, 1
            )
    return scores


@triton.jit
def masked(x, lead, window, FILL: tl.constexpr, KEY_AXIS: tl.constexpr, P: tl.constexpr):
    """`FILL` where a query does not see a key. The first query lies `lead` rows after the first key."""
    keys: tl.constexpr = x.shape[KEY_AXIS]
    queries: tl.constexpr = x.shape[1 - KEY_AXIS]
    is_cut = lead < keys - 1
    if P.has_window:
        is_cut |= lead + (queries - 1) > window
    if is_cut:
        key = tl.expand_dims(tl.arange(0, keys), 1 - KEY_AXIS)
        query = tl.expand_dims(tl.arange(0, queries), KEY_AXIS) + lead
        is_seen = key <= query
        if P.has_window:
            is_seen &= key >= query - window
        x = tl.where(is_seen, x, FILL)
    return x
