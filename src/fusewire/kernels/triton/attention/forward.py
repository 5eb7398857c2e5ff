"""Attention's forward kernel. `P` is a `configs.Config`."""

import triton
import triton.language as tl

from fusewire.kernels.triton.attention.blocks import (
    by_query,
    is_spoilt,
    keys_seen,
    load,
    locate,
    reads_past_the_end,
    source,
    store,
)
from fusewire.kernels.triton.attention.scores import masked, rates, scores_of
from fusewire.kernels.triton.functions import LOG2_E
from fusewire.kernels.triton.overlap import follow
from fusewire.runtime.launch import kernel

# A window may hide all of a query's first step, and infinity less infinity would be a NaN.
_LOWEST = tl.constexpr(-3e38)


@triton.jit
def _attend(q, keys, values, sinks_ptr, head, span, rule, P: tl.constexpr, CLIPS: tl.constexpr):
    first, start, end = span
    squeeze, rate, window = rule
    top, total = tl.full((P.rows,), _LOWEST, tl.float32), tl.zeros((P.rows,), tl.float32)
    if sinks_ptr is not None:  # A sink is a first key, whose value is zero.
        sink = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        top, total = tl.maximum(top, sink, propagate_nan=tl.PropagateNan.ALL), total + 1.0
    y = tl.zeros((P.rows, P.width), tl.float32)
    begin, count = keys_seen(first, start, end, window, P)
    for turn in tl.range(count, num_stages=1 if CLIPS else None):
        key = begin + turn * P.step
        scores = scores_of(q, load(keys, head // P.group, key, end, P.step, P), squeeze, P)
        scores = masked(scores, first - key, window, float("-inf"), 1, P)
        higher = tl.maximum(top, tl.max(scores, 1) * rate)
        weights, decay = tl.exp2(scores * rate - higher[:, None]), tl.exp2(top - higher)
        top, total = higher, total * decay + tl.sum(weights, 1)
        y = tl.dot(weights.to(q.dtype), load(values, head // P.group, key, end, P.step, P, CLIPS), y * decay[:, None])
    return y, top, total


@kernel
def attention(
    q_ptr,
    k_ptr,
    v_ptr,
    tiles_ptr,
    sinks_ptr,
    y_ptr,
    log_sums_ptr,
    q_descriptor,
    k_descriptor,
    v_descriptor,
    scale: tl.float32,
    cap: tl.float32,
    window: tl.int32,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """`log_sums` are to the base 2, and include the sinks."""
    follow(OVERLAP)
    head, first, start, end, number = locate(tiles_ptr, P.heads, P)
    if start < end:
        q = load(source(q_descriptor, q_ptr, P.q_stride, P), head, first, end, P.rows, P)
        keys, values = source(k_descriptor, k_ptr, P.k_stride, P), source(v_descriptor, v_ptr, P.v_stride, P)
        squeeze, rate = rates(scale, cap, P)
        span, rule = (first, start, end), (squeeze, rate, window)
        y, top, total = _attend(q, keys, values, sinks_ptr, head, span, rule, P, False)
        if P.is_described:  # noqa: SIM102 (Triton would evaluate both sides of an `and`.)
            if reads_past_the_end(first, end, P):  # noqa: SIM102
                if is_spoilt(y):
                    y, top, total = _attend(q, keys, values, sinks_ptr, head, span, rule, P, True)
        store(y_ptr, y * (1.0 / total)[:, None], head, first, end, P.heads, P)
        log_sum = tl.where(tl.arange(0, P.rows) < end - first, top + tl.log2(total), float("inf"))
        tl.store(log_sums_ptr + by_query(head, first - start, number, P.rows, P), log_sum)
