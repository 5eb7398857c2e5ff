"""A norm over an inner axis, such as the channels of [batch, channels, height, width]. `P` is a `channels.Config`.

Neighbouring rows are adjacent in memory, so a program takes many rows and walks along them twice, the second time from
the cache. Each thread keeps sums of its own on the way, which are added across threads only once for each tile.
Where a tile fits in the registers, backward holds it there and walks once.
"""

import triton
import triton.language as tl

from fusewire.kernels.triton.overlap import release
from fusewire.runtime.launch import kernel


@triton.jit
def _locate(index, rows, inner, P: tl.constexpr):
    """The tile's row numbers, the offsets of their first elements, which exist, and the step along a row."""
    row = tl.cast(index, tl.int64) * P.rows + tl.arange(0, P.rows)
    # Rounding changes nothing, but shows the compiler that neighbouring rows load as one vector.
    step, live = inner // P.vector * P.vector, row < rows // P.vector * P.vector
    return row, (row // step * (step * P.width) + row % step)[None, :], live[None, :], step


@triton.jit
def _columns(first, P: tl.constexpr):
    column = (tl.arange(0, P.block) + first)[:, None]
    return column, tl.full(column.shape, True, tl.int1) if P.width % P.block == 0 else column < P.width


@triton.jit
def _load(pointer, tile, first, P: tl.constexpr, LAST_USE: tl.constexpr = False):
    policy: tl.constexpr = "evict_first" if LAST_USE else ""
    column, inside = _columns(first, P)
    return tl.load(pointer + tile[1] + column * tile[3], tile[2] & inside, 0.0, eviction_policy=policy).to(tl.float32)


@triton.jit
def _store(pointer, value, tile, first, P: tl.constexpr):
    column, inside = _columns(first, P)
    tl.store(pointer + tile[1] + column * tile[3], value, tile[2] & inside, eviction_policy="evict_first")


@triton.jit
def _parameter(pointer, first, P: tl.constexpr):
    column, inside = _columns(first, P)
    return tl.load(pointer + column, inside, 0.0).to(tl.float32)


@triton.jit
def _deviation(x, pivot, first, P: tl.constexpr):
    return tl.where(_columns(first, P)[1], x - pivot, 0.0)


@triton.jit
def _mean(sums, P: tl.constexpr):
    return tl.sum(sums, 0)[None, :] * (1.0 / P.width)


@triton.jit
def _pivot(x_ptr, tile, P: tl.constexpr):
    """Sums are taken about the first block's mean, so that rows far from zero lose no digits."""
    return tl.sum(_load(x_ptr, tile, 0, P), 0)[None, :] * (1.0 / min(P.width, P.block)) if P.center else 0.0


@triton.jit
def _shift_and_variance(sums, squares, P: tl.constexpr):
    shift = _mean(sums, P) if P.center else 0.0
    variance = _mean(squares, P) - shift * shift
    return shift, tl.where(variance < 0, 0.0, variance)  # Unlike `maximum`, this keeps a NaN.


@kernel
def forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    y_ptr,
    mean_ptr,
    std_ptr,
    rows: tl.int64,
    inner: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    P: tl.constexpr,
):
    tile = _locate(tl.program_id(0), rows, inner, P)
    pivot, sums, squares = (
        _pivot(x_ptr, tile, P),
        tl.zeros((P.block, P.rows), tl.float32),
        tl.zeros((P.block, P.rows), tl.float32),
    )
    for first in tl.range(0, P.width, P.block, num_stages=P.stages, loop_unroll_factor=P.unroll):
        d = _deviation(_load(x_ptr, tile, first, P), pivot, first, P)
        sums, squares = sums + d, squares + d * d
    shift, variance = _shift_and_variance(sums, squares, P)
    if mean_ptr is not None:
        tl.store(mean_ptr + tile[0][None, :], pivot + shift, tile[2])
        tl.store(std_ptr + tile[0][None, :], tl.sqrt_rn(variance + eps), tile[2])
    rstd = tl.rsqrt(variance + eps)
    for first in tl.range(0, P.width, P.block, num_stages=P.stages, loop_unroll_factor=P.unroll):
        y = (_load(x_ptr, tile, first, P, True) - pivot - shift) * rstd
        if weight_ptr is not None:
            y *= _parameter(weight_ptr, first, P) + offset
        if bias_ptr is not None:
            y += _parameter(bias_ptr, first, P)
        _store(y_ptr, y, tile, first, P)


@triton.jit
def _add_partial(pointer, terms, first, is_later, P: tl.constexpr):
    column, inside = _columns(first, P)
    tl.store(pointer + column, tl.sum(terms, 1)[:, None] + tl.load(pointer + column, inside & is_later, 0.0), inside)


@kernel
def backward(
    x_ptr,
    dy_ptr,
    weight_ptr,
    dx_ptr,
    partial_ptr,
    rows: tl.int64,
    inner: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    P: tl.constexpr,
    WEIGHT: tl.constexpr,
    BIAS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Each program has a row of `partial` for its share of the `WEIGHT`'s gradient and then the `BIAS`'s."""
    release(OVERLAP)
    own = tl.program_id(0).to(tl.int64) * (WEIGHT + BIAS) * P.width
    for index in range(tl.program_id(0), tl.cdiv(rows, P.rows).to(tl.int32), tl.num_programs(0)):
        tile, zeros = _locate(index, rows, inner, P), tl.zeros((P.block, P.rows), tl.float32)
        pivot, sums, squares, grads, products = _pivot(x_ptr, tile, P), zeros, zeros, zeros, zeros
        for first in tl.range(0, P.width, P.block, num_stages=P.stages, loop_unroll_factor=P.unroll):
            d, g = _deviation(_load(x_ptr, tile, first, P), pivot, first, P), _load(dy_ptr, tile, first, P)
            if weight_ptr is not None:
                g *= _parameter(weight_ptr, first, P) + offset
            sums, squares, grads, products = sums + d, squares + d * d, grads + g, products + g * d
        shift, variance = _shift_and_variance(sums, squares, P)
        # Rows past the end must add no NaN to a parameter's gradient.
        rstd = tl.where(tile[2], tl.rsqrt(variance + eps), 0.0)
        mean_grad = _mean(grads, P) if P.center else 0.0
        slope = (_mean(products, P) - shift * mean_grad) * rstd * rstd
        is_later = tl.full((P.block, 1), index, tl.int32) >= tl.num_programs(0)
        for first in tl.range(0, P.width, P.block, num_stages=P.stages, loop_unroll_factor=P.unroll):
            normalised = (_load(x_ptr, tile, first, P, True) - pivot - shift) * rstd
            dy = _load(dy_ptr, tile, first, P, True)
            g = dy if weight_ptr is None else dy * (_parameter(weight_ptr, first, P) + offset)
            if dx_ptr is not None:
                dx = g * rstd - (normalised * slope + mean_grad * rstd)
                # A fused multiply-add would leave rounding noise where the answer is 0.
                _store(dx_ptr, dx * 0.0 if P.center and P.width == 1 else dx, tile, first, P)
            if WEIGHT:
                _add_partial(partial_ptr + own, dy * normalised, first, is_later, P)
            if BIAS:
                _add_partial(partial_ptr + own + WEIGHT * P.width, dy, first, is_later, P)
        tl.debug_barrier()  # Other threads may be the ones to read those partial sums.


@triton.jit
def _within_threads(terms, P: tl.constexpr):
    return tl.sum(tl.reshape(terms, (P.block, P.rows // P.vector, P.vector)), 2)


@kernel
def held_backward(
    x_ptr,
    dy_ptr,
    weight_ptr,
    dx_ptr,
    partial_ptr,
    rows: tl.int64,
    inner: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    P: tl.constexpr,
    WEIGHT: tl.constexpr,
    BIAS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """`backward`, with the parameters' gradients in the registers too, until the program's last tile is done."""
    release(OVERLAP)
    chunks: tl.constexpr = (P.width + P.block - 1) // P.block
    totals = ()
    for _ in tl.static_range(2 * chunks):
        totals = totals + (tl.zeros((P.block, P.rows // P.vector), tl.float32),)
    for index in tl.range(
        tl.program_id(0), tl.cdiv(rows, P.rows).to(tl.int32), tl.num_programs(0), num_stages=P.stages
    ):
        tile, zeros = _locate(index, rows, inner, P), tl.zeros((P.block, P.rows), tl.float32)
        held, sums, grads, squares, products = (), zeros, zeros, zeros, zeros
        for chunk in tl.static_range(chunks):
            x, dy = _load(x_ptr, tile, chunk * P.block, P, True), _load(dy_ptr, tile, chunk * P.block, P, True)
            gain = 1.0 if weight_ptr is None else _parameter(weight_ptr, chunk * P.block, P) + offset
            held, sums, grads = held + ((x, dy, gain),), sums + x, grads + dy * gain
        mean = _mean(sums, P) if P.center else 0.0
        mean_grad = _mean(grads, P) if P.center else 0.0
        for chunk in tl.static_range(chunks):
            d = _deviation(held[chunk][0], mean, chunk * P.block, P)
            squares, products = squares + d * d, products + held[chunk][1] * held[chunk][2] * d
        rstd = tl.where(tile[2], tl.rsqrt(_mean(squares, P) + eps), 0.0)
        slope, earlier, totals = _mean(products, P) * rstd * rstd, totals, ()
        for chunk in tl.static_range(chunks):
            normalised, dy = _deviation(held[chunk][0], mean, chunk * P.block, P) * rstd, held[chunk][1]
            if dx_ptr is not None:
                dx = dy * held[chunk][2] * rstd - (normalised * slope + mean_grad * rstd)
                _store(dx_ptr, dx, tile, chunk * P.block, P)
            dweight, dbias = _within_threads(dy * normalised, P), _within_threads(dy, P)
            totals = totals + (earlier[2 * chunk] + dweight, earlier[2 * chunk + 1] + dbias)
    own = tl.program_id(0).to(tl.int64) * (WEIGHT + BIAS) * P.width
    for chunk in tl.static_range(chunks):
        column, inside = _columns(chunk * P.block, P)
        if WEIGHT:
            tl.store(partial_ptr + own + column, tl.sum(totals[2 * chunk], 1)[:, None], inside)
        if BIAS:
            tl.store(partial_ptr + own + WEIGHT * P.width + column, tl.sum(totals[2 * chunk + 1], 1)[:, None], inside)
