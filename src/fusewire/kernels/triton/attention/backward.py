"""Attention's backward kernels, each of which computes the weights again. `P` is a `configs.Config`."""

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
    steps,
    store,
)
from fusewire.kernels.triton.attention.scores import masked, rates, scores_of
from fusewire.kernels.triton.functions import LOG2_E
from fusewire.kernels.triton.overlap import follow
from fusewire.runtime.launch import kernel


@triton.jit
def _weight_gradients(a, b, lead, window, KEY_AXIS: tl.constexpr, P: tl.constexpr):
    """Triton has each warp group compute all of a product that feeds another, unless a branch lies between them."""
    dweights = tl.dot(a, tl.trans(b))
    if P.shares_rows:
        dweights = masked(dweights, lead, window, 0.0, KEY_AXIS, P)
    return dweights


@triton.jit
def _score_gradients(scores, weights, centred, P: tl.constexpr):
    """Up to the scale. `centred` are the weights' gradients less their weighted mean."""
    if P.has_cap:
        weights *= 1.0 - scores * scores
    return weights * centred


@triton.jit
def _sum_over_keys(q, dy, mean, log_sum, keys, values, own, span, rule, P: tl.constexpr, CLIPS: tl.constexpr):
    first, start, end = span
    squeeze, rate, window = rule
    dq = tl.zeros((P.rows, P.width), tl.float32)
    begin, count = keys_seen(first, start, end, window, P)
    for turn in tl.range(count, num_stages=1 if CLIPS else None):
        key = begin + turn * P.step
        k, v = load(keys, own, key, end, P.step, P, CLIPS), load(values, own, key, end, P.step, P, CLIPS)
        dweights = _weight_gradients(dy, v, first - key, window, 1, P)
        scores = scores_of(q, k, squeeze, P)
        weights = tl.exp2(masked(scores, first - key, window, float("-inf"), 1, P) * rate - log_sum[:, None])
        dq = tl.dot(_score_gradients(scores, weights, dweights - mean[:, None], P).to(k.dtype), k, dq)
    return dq


@kernel
def query_gradient(
    q_ptr,
    k_ptr,
    v_ptr,
    dy_ptr,
    tiles_ptr,
    log_sums_ptr,
    means_ptr,
    y_ptr,
    sinks_ptr,
    dq_ptr,
    dsinks_ptr,
    q_descriptor,
    k_descriptor,
    v_descriptor,
    dy_descriptor,
    y_descriptor,
    scale: tl.float32,
    cap: tl.float32,
    window: tl.int32,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """It also writes `means`: for each query, the weighted mean of its weights' gradients.

    `dsinks` gets each program's share of its sink's gradient.
    """
    follow(OVERLAP)
    head, first, start, end, number = locate(tiles_ptr, P.heads, P)
    if start < end:
        q = load(source(q_descriptor, q_ptr, P.q_stride, P), head, first, end, P.rows, P)
        dy = load(source(dy_descriptor, dy_ptr, P.dy_stride, P), head, first, end, P.rows, P)
        y = load(source(y_descriptor, y_ptr, P.heads * P.width, P), head, first, end, P.rows, P)
        mean = tl.where(tl.arange(0, P.rows) < end - first, tl.sum(dy.to(tl.float32) * y.to(tl.float32), 1), 0.0)
        places = by_query(head, first - start, number, P.rows, P)
        tl.store(means_ptr + places, mean)
        log_sum = tl.load(log_sums_ptr + places)
        if sinks_ptr is not None:
            sunk = tl.exp2(tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E - log_sum)
            tl.store(dsinks_ptr + tl.program_id(0), -tl.sum(sunk * mean))
        keys, values = source(k_descriptor, k_ptr, P.k_stride, P), source(v_descriptor, v_ptr, P.v_stride, P)
        squeeze, rate = rates(scale, cap, P)
        own, span, rule = head // P.group, (first, start, end), (squeeze, rate, window)
        dq = _sum_over_keys(q, dy, mean, log_sum, keys, values, own, span, rule, P, False)
        if P.is_described:  # noqa: SIM102 (Triton would evaluate both sides of an `and`.)
            if reads_past_the_end(first, end, P):  # noqa: SIM102
                if is_spoilt(dq):
                    dq = _sum_over_keys(q, dy, mean, log_sum, keys, values, own, span, rule, P, True)
        store(dq_ptr, dq * scale, head, first, end, P.heads, P)
    elif sinks_ptr is not None:
        tl.store(dsinks_ptr + tl.program_id(0), 0.0)


@triton.jit
def _statistic(origin, head, position, number, P: tl.constexpr):
    """[1, step] of the log-sums or the means."""
    if P.describes_statistics:
        return origin.load([(number + position // P.tile) * P.heads + head, position % P.tile])
    else:
        return tl.load(origin + by_query(head, position, number, P.step, P))[None, :]


@triton.jit
def _sum_over_queries(k, v, origins, team, span, rule, P: tl.constexpr, CLIPS: tl.constexpr):
    """The compiler drops the work for a result that is not used."""
    queries, grads, log_sums, means = origins
    first, start, end, number = span
    squeeze, rate, window = rule
    dk, dv = tl.zeros((P.rows, P.width), tl.float32), tl.zeros((P.rows, P.width), tl.float32)
    begin, stop = (first - start) // P.step, end
    if P.has_window:
        stop = first + tl.minimum(end - first, window + P.rows)
    for turn in tl.range(steps(stop - start - begin * P.step, P, P.team_size), num_stages=1 if CLIPS else None):
        head = team * P.team_size + tl.cast(turn, tl.int32) % P.team_size
        position = (begin + turn // P.team_size) * P.step
        row = start + position
        q, dy = load(queries, head, row, end, P.step, P, CLIPS), load(grads, head, row, end, P.step, P, CLIPS)
        scores = scores_of(k, q, squeeze, P)
        weights = tl.exp2(scores * rate - _statistic(log_sums, head, position, number, P))
        weights = masked(weights, row - first, window, 0.0, 0, P)
        centred = _weight_gradients(v, dy, row - first, window, 0, P) - _statistic(means, head, position, number, P)
        dscores = _score_gradients(scores, weights, centred, P)
        dv = tl.dot(weights.to(dy.dtype), dy, dv)
        dk = tl.dot(dscores.to(q.dtype), q, dk)
    return dk, dv


@triton.jit
def _write_gradients(dk_ptr, dv_ptr, keys, values, origins, team, span, rule, scale, P: tl.constexpr):
    """One of the pointers may be None."""
    first, _, end, _ = span
    own = team // P.teams
    k = load(keys, own, first, end, P.rows, P)
    v = k if dk_ptr is None else load(values, own, first, end, P.rows, P)
    dk, dv = _sum_over_queries(k, v, origins, team, span, rule, P, False)
    if P.is_described:  # noqa: SIM102
        if is_spoilt(dv if dk_ptr is None else dk):  # Whatever reaches `dv` reaches `dk` too.
            dk, dv = _sum_over_queries(k, v, origins, team, span, rule, P, True)
    if dk_ptr is not None:
        store(dk_ptr, dk * scale, team, first, end, P.heads // P.team_size, P)
    if dv_ptr is not None:
        store(dv_ptr, dv, team, first, end, P.heads // P.team_size, P)


@kernel
def key_gradients(
    q_ptr,
    k_ptr,
    v_ptr,
    dy_ptr,
    tiles_ptr,
    log_sums_ptr,
    means_ptr,
    dk_ptr,
    dv_ptr,
    q_descriptor,
    k_descriptor,
    v_descriptor,
    dy_descriptor,
    log_sums_descriptor,
    means_descriptor,
    scale: tl.float32,
    cap: tl.float32,
    window: tl.int32,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """A program sums over one team of query heads. With two `roles` it writes `dk` or else `dv`."""
    follow(OVERLAP)
    task, first, start, end, number = locate(tiles_ptr, P.heads // P.team_size * P.roles, P)
    if first < end:
        keys, values = source(k_descriptor, k_ptr, P.k_stride, P), source(v_descriptor, v_ptr, P.v_stride, P)
        origins = (
            source(q_descriptor, q_ptr, P.q_stride, P),
            source(dy_descriptor, dy_ptr, P.dy_stride, P),
            log_sums_descriptor if P.describes_statistics else log_sums_ptr,
            means_descriptor if P.describes_statistics else means_ptr,
        )
        squeeze, rate = rates(scale, cap, P)
        team, span, rule = task // P.roles, (first, start, end, number), (squeeze, rate, window)
        if P.roles == 1:
            _write_gradients(dk_ptr, dv_ptr, keys, values, origins, team, span, rule, scale, P)
        elif task % 2 == 0:
            _write_gradients(dk_ptr, None, keys, values, origins, team, span, rule, scale, P)
        else:
            _write_gradients(None, dv_ptr, keys, values, origins, team, span, rule, scale, P)
