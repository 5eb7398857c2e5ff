"""Triton kernels of LayerNorm (`CENTER`) and RMSNorm, with an optional dropout and residual before them.

Backward recomputes the statistics from the row that it has to read anyway, so forward saves none.
Sums are taken about a pivot near the mean, and the `shift` that remains is removed afterwards: rows far
from zero lose no digits.
"""

import triton
import triton.language as tl

from fusewire.kernels.triton.overlap import release
from fusewire.kernels.triton.quantize.rounding import amax_of, magnitude, quantized
from fusewire.kernels.triton.rowwise import rows as R
from fusewire.kernels.triton.rowwise.dropout import drop
from fusewire.kernels.triton.rowwise.fold import store_partial
from fusewire.runtime.launch import kernel


@triton.jit
def _load_sum(x_ptr, residual_ptr, seed_ptr, sum_ptr, tile, column, threshold, scale, T: tl.constexpr):
    x = R.load(x_ptr, tile, column, T)
    if seed_ptr is not None:
        x = drop(x, seed_ptr, tile[0], column, threshold, scale)
    if residual_ptr is not None:
        # Normalise the sum as it is stored, since that is what backward sees.
        x = (x + R.load(residual_ptr, tile, column, T)).to(sum_ptr.dtype.element_ty).to(tl.float32)
    return x


@triton.jit
def _load_terms(x_ptr, addend_ptr, tile, column, T: tl.constexpr, LAST_USE: tl.constexpr = False):
    x = R.load(x_ptr, tile, column, T, LAST_USE)
    if addend_ptr is not None:
        x += R.load(addend_ptr, tile, column, T, LAST_USE)
    return x


@triton.jit
def _pivot(blocks, T: tl.constexpr):
    """The mean of the row's leading blocks."""
    total = blocks[0]
    for chunk in tl.static_range(1, len(blocks)):
        total += blocks[chunk]
    count: tl.constexpr = min(T.width, len(blocks) * T.block)
    return tl.sum(total, 1)[:, None] * (1.0 / count)


@triton.jit
def _deviation(x, pivot, column, T: tl.constexpr, CENTER: tl.constexpr):
    if CENTER:
        x = tl.where(R.inside(column, T), x - pivot, 0.0)
    return x


@triton.jit
def _variance(means, CENTER: tl.constexpr):
    variance = means[0]
    if CENTER:
        variance -= means[1] * means[1]
        variance = tl.where(variance < 0, 0.0, variance)  # Unlike `maximum`, this keeps a NaN.
    return variance


@triton.jit
def _within_sample(program, programs, samples):
    """This program's sample, its place among that sample's programs, and their number."""
    count = programs // samples
    return (program // count).to(tl.int64), program % count, count


@kernel
def forward(
    x_ptr,
    residual_ptr,
    weight_ptr,
    bias_ptr,
    seed_ptr,
    y_ptr,
    sum_ptr,
    mean_ptr,
    std_ptr,
    narrow_ptr,
    y8_ptr,
    amax_ptr,
    sums_ptr,
    rows: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    threshold: tl.int32,
    scale: tl.float32,
    samples: tl.int32,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
    CENTER: tl.constexpr,
):
    """`narrow` takes a copy of `y`. `y8` takes that in 8 bits, for rows of one segment that need no padding."""
    index, tiles, first_column = R.place(T)
    if T.by_sample:
        sample, index, tiles = _within_sample(index, tiles, samples)
        x_ptr, y_ptr = x_ptr + sample * rows * T.width, y_ptr + sample * rows * T.width
        weight_ptr, bias_ptr = weight_ptr + sample * T.width, bias_ptr + sample * T.width
    tile = R.locate(index, rows, T)
    R.prefetch(x_ptr, index + T.lead, rows, T)
    blocks = ()
    for chunk in tl.static_range(T.chunks):
        column = R.columns(first_column, chunk, T)
        blocks = blocks + (_load_sum(x_ptr, residual_ptr, seed_ptr, sum_ptr, tile, column, threshold, scale, T),)
    weights = R.load_parameters(weight_ptr, first_column, T)
    biases = R.load_parameters(bias_ptr, first_column, T)

    if not CENTER:
        pivot = 0.0
    elif T.segments == 1:
        pivot = _pivot(blocks, T)
    else:
        leading = _load_sum(x_ptr, residual_ptr, seed_ptr, sum_ptr, tile, R.columns(0, 0, T), threshold, scale, T)
        pivot = _pivot((leading,), T)

    terms = ()
    for chunk in tl.static_range(T.chunks):
        column = R.columns(first_column, chunk, T)
        if sum_ptr is not None and not COLLECT:
            R.store(sum_ptr, blocks[chunk], tile, column, T)
        d = _deviation(blocks[chunk], pivot, column, T, CENTER)
        if CENTER:
            terms = R.add(terms, (d * d, d), chunk == 0)
        else:
            terms = R.add(terms, (d * d,), chunk == 0)

    if COLLECT:
        R.collect(sums_ptr, terms, tile, T)
    else:
        means = R.means(sums_ptr, terms, tile, T)
        variance = _variance(means, CENTER) + eps
        rstd = tl.rsqrt(variance)
        if mean_ptr is not None:
            tl.store(mean_ptr + tile[0], pivot + means[1], R.leading(tile[2], first_column))
            tl.store(std_ptr + tile[0], tl.sqrt_rn(variance), R.leading(tile[2], first_column))
        results = ()
        largest = tl.zeros((T.rows, T.block), tl.int32)
        for chunk in tl.static_range(T.chunks):
            column = R.columns(first_column, chunk, T)
            d = _deviation(blocks[chunk], pivot, column, T, CENTER)
            if CENTER:
                d -= means[1]
            y = d * rstd
            if weight_ptr is not None:
                y *= R.parameter(weight_ptr, weights, first_column, chunk, T) + offset
            if bias_ptr is not None:
                y += R.parameter(bias_ptr, biases, first_column, chunk, T)
            R.store(y_ptr, y, tile, column, T)
            y = y.to(y_ptr.dtype.element_ty)
            if narrow_ptr is not None:
                y = y.to(tl.float32).to(narrow_ptr.dtype.element_ty)
                R.store(narrow_ptr, y, tile, column, T)
            if y8_ptr is not None:
                y = tl.where(R.inside(column, T), y.to(tl.float32), 0.0)
                results = results + (y,)
                largest = tl.maximum(largest, magnitude(y))
        if y8_ptr is not None:
            amax = amax_of(tl.max(largest, 1)[:, None], y8_ptr.dtype.element_ty)
            tl.store(amax_ptr + tile[0], amax, tile[2])
            for chunk in tl.static_range(T.chunks):
                y8 = quantized(results[chunk], amax, y8_ptr.dtype.element_ty)
                R.store(y8_ptr, y8, tile, R.columns(first_column, chunk, T), T)


@kernel
def backward(
    x_ptr,
    addend_ptr,
    dy_ptr,
    second_dy_ptr,
    dsum_ptr,
    weight_ptr,
    seed_ptr,
    dx_ptr,
    dresidual_ptr,
    dweight_ptr,
    dbias_ptr,
    partial_ptr,
    sums_ptr,
    rows: tl.int64,
    eps: tl.float32,
    offset: tl.float32,
    threshold: tl.int32,
    scale: tl.float32,
    samples: tl.int32,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
    CENTER: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    release(OVERLAP)
    walker, walkers, first_column = R.place(T)
    if T.by_sample:
        sample, walker, walkers = _within_sample(walker, walkers, samples)
        first, sums = sample * rows * T.width, sample * walkers * 2 * T.width
        x_ptr, dy_ptr, dx_ptr, weight_ptr = x_ptr + first, dy_ptr + first, dx_ptr + first, weight_ptr + sample * T.width
        dweight_ptr, dbias_ptr, partial_ptr = dweight_ptr + sums, dbias_ptr + sums, partial_ptr + sums
    weights = R.load_parameters(weight_ptr, first_column, T)
    dweight = R.zeros(T.chunks, T.rows, T.block)
    dbias = R.zeros(T.chunks, T.rows, T.block)

    for index in tl.range(walker, tl.cdiv(rows, T.rows).to(tl.int32), walkers, num_stages=T.stages):
        tile = R.locate(index, rows, T)
        R.prefetch(x_ptr, index + walkers, rows, T)
        R.prefetch(addend_ptr, index + walkers, rows, T)
        R.prefetch(dy_ptr, index + walkers, rows, T)
        R.prefetch(second_dy_ptr, index + walkers, rows, T)
        R.prefetch(dsum_ptr, index + walkers, rows, T)
        xs = ()
        dys = ()
        for chunk in tl.static_range(T.chunks):
            column = R.columns(first_column, chunk, T)
            xs = xs + (_load_terms(x_ptr, addend_ptr, tile, column, T),)
            dys = dys + (_load_terms(dy_ptr, second_dy_ptr, tile, column, T),)

        if not CENTER:
            pivot = 0.0
        elif T.segments == 1 and not T.reload:
            pivot = _pivot(xs, T)
        else:
            pivot = _pivot((_load_terms(x_ptr, addend_ptr, tile, R.columns(0, 0, T), T),), T)

        terms = ()
        for chunk in tl.static_range(T.chunks):
            column = R.columns(first_column, chunk, T)
            d = _deviation(xs[chunk], pivot, column, T, CENTER)
            g = dys[chunk]
            if weight_ptr is not None:
                g *= R.parameter(weight_ptr, weights, first_column, chunk, T) + offset
            if CENTER:
                terms = R.add(terms, (d * d, d, g, g * d), chunk == 0)
            else:
                terms = R.add(terms, (d * d, g * d), chunk == 0)

        if COLLECT:
            R.collect(sums_ptr, terms, tile, T)
        else:
            means = R.means(sums_ptr, terms, tile, T)
            rstd = R.inverse_root(_variance(means, CENTER) + eps, tile)
            if CENTER:
                slope = (means[3] - means[1] * means[2]) * rstd * rstd
            else:
                slope = means[1] * rstd * rstd

            weight_terms = ()
            bias_terms = ()
            for chunk in tl.static_range(T.chunks):
                column = R.columns(first_column, chunk, T)
                if T.reload:
                    x = _load_terms(x_ptr, addend_ptr, tile, column, T, True)
                    dy = _load_terms(dy_ptr, second_dy_ptr, tile, column, T, True)
                else:
                    x, dy = xs[chunk], dys[chunk]
                d = _deviation(x, pivot, column, T, CENTER)
                g = dy
                if weight_ptr is not None:
                    g *= R.parameter(weight_ptr, weights, first_column, chunk, T, True) + offset
                normalised = d * rstd
                if CENTER:
                    normalised -= means[1] * rstd
                    dx = g * rstd - (normalised * slope + means[2] * rstd)
                    if T.width == 1:  # A fused multiply-add would leave rounding noise where the answer is 0.
                        dx *= 0.0
                else:
                    dx = g * rstd - normalised * slope
                weight_terms = weight_terms + (dy * normalised,)
                bias_terms = bias_terms + (dy,)

                if dsum_ptr is not None:
                    dx += R.load(dsum_ptr, tile, column, T)
                if dresidual_ptr is not None:
                    R.store(dresidual_ptr, dx, tile, column, T)
                if dx_ptr is not None:
                    if seed_ptr is not None:
                        dx = drop(dx, seed_ptr, tile[0], column, threshold, scale)
                    R.store(dx_ptr, dx, tile, column, T)
            if dweight_ptr is not None:
                dweight = R.add(dweight, weight_terms)
            if dbias_ptr is not None:
                dbias = R.add(dbias, bias_terms)

    if not COLLECT:
        split: tl.constexpr = T.width * (dweight_ptr is not None)
        stride: tl.constexpr = split + T.width * (dbias_ptr is not None)
        for chunk in tl.static_range(T.chunks):
            column = R.columns(first_column, chunk, T)
            mask = R.inside(column, T)
            if dweight_ptr is not None:
                total = R.sum_down_columns(dweight[chunk], T)
                store_partial(partial_ptr, dweight_ptr, total, column, mask, walker, walkers, 0, stride)
            if dbias_ptr is not None:
                total = R.sum_down_columns(dbias[chunk], T)
                store_partial(partial_ptr, dbias_ptr, total, column, mask, walker, walkers, split, stride)
