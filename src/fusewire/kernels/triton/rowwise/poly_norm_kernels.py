"""Triton kernels of PolyNorm.

Within a row the result is a cubic in x, and its gradient a quintic, so each pass takes the row's sums and
then evaluates a polynomial. Backward recomputes the three norms from the row that it has to read anyway.
"""

import triton
import triton.language as tl

from fusewire.kernels.triton.overlap import release
from fusewire.kernels.triton.rowwise import rows as R
from fusewire.kernels.triton.rowwise.fold import store_partial
from fusewire.runtime.launch import kernel


@triton.jit
def _parameters(weight_ptr, bias_ptr):
    """The factors of N(x), N(x²) and N(x³), and the bias."""
    if bias_ptr is None:
        bias = 0.0
    else:
        bias = tl.load(bias_ptr).to(tl.float32)
    w1, w2, w3 = tl.load(weight_ptr + 2), tl.load(weight_ptr + 1), tl.load(weight_ptr)
    return w1.to(tl.float32), w2.to(tl.float32), w3.to(tl.float32), bias


@triton.jit
def _inverse_norms(means, eps, tile):
    return (
        R.inverse_root(means[0] + eps, tile),
        R.inverse_root(means[1] + eps, tile),
        R.inverse_root(means[2] + eps, tile),
    )


@kernel
def forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    gate_ptr,
    y_ptr,
    sums_ptr,
    rows: tl.int64,
    eps: tl.float32,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
):
    index, _, first_column = R.place(T)
    tile = R.locate(index, rows, T)
    R.prefetch(x_ptr, index + T.lead, rows, T)
    w1, w2, w3, bias = _parameters(weight_ptr, bias_ptr)
    xs = ()
    terms = ()
    for chunk in tl.static_range(T.chunks):
        x = R.load(x_ptr, tile, R.columns(first_column, chunk, T), T)
        square = x * x
        cube = square * x
        xs = xs + (x,)
        terms = R.add(terms, (square, square * square, cube * cube), chunk == 0)

    if COLLECT:
        R.collect(sums_ptr, terms, tile, T)
    else:
        r1, r2, r3 = _inverse_norms(R.means(sums_ptr, terms, tile, T), eps, tile)
        a1, a2, a3 = w1 * r1, w2 * r2, w3 * r3
        for chunk in tl.static_range(T.chunks):
            column = R.columns(first_column, chunk, T)
            x = xs[chunk]
            y = ((a3 * x + a2) * x + a1) * x + bias
            if gate_ptr is not None:
                y *= R.load(gate_ptr, tile, column, T)
            R.store(y_ptr, y, tile, column, T)


@triton.jit
def _load_inputs(x_ptr, dy_ptr, gate_ptr, tile, column, T: tl.constexpr, LAST_USE: tl.constexpr):
    """x, the incoming gradient, and the gradient of the ungated result."""
    dy = R.load(dy_ptr, tile, column, T, LAST_USE)
    g = dy
    if gate_ptr is not None:
        g *= R.load(gate_ptr, tile, column, T, LAST_USE)
    return R.load(x_ptr, tile, column, T, LAST_USE), dy, g


@kernel
def backward(
    x_ptr,
    dy_ptr,
    weight_ptr,
    bias_ptr,
    gate_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
    dgate_ptr,
    partial_ptr,
    sums_ptr,
    rows: tl.int64,
    eps: tl.float32,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    release(OVERLAP)
    walker, walkers, first_column = R.place(T)
    w1, w2, w3, bias = _parameters(weight_ptr, bias_ptr)
    totals = R.zeros(4, T.rows, 1)

    for index in tl.range(walker, tl.cdiv(rows, T.rows).to(tl.int32), walkers, num_stages=T.stages):
        tile = R.locate(index, rows, T)
        R.prefetch(x_ptr, index + walkers, rows, T)
        R.prefetch(dy_ptr, index + walkers, rows, T)
        R.prefetch(gate_ptr, index + walkers, rows, T)
        held = ()
        terms = ()
        for chunk in tl.static_range(T.chunks):
            x, dy, g = _load_inputs(x_ptr, dy_ptr, gate_ptr, tile, R.columns(first_column, chunk, T), T, False)
            square = x * x
            cube = square * x
            held = held + ((x, dy, g),)
            terms = R.add(terms, (square, square * square, cube * cube, g * x, g * square, g * cube, g), chunk == 0)

        if COLLECT:
            R.collect(sums_ptr, terms, tile, T)
        else:
            means = R.means(sums_ptr, terms, tile, T)
            r1, r2, r3 = _inverse_norms(means, eps, tile)
            a1, a2, a3 = w1 * r1, w2 * r2, w3 * r3
            # The mean of g·N(xᵏ) comes first: r³ alone would underflow for large rows.
            p1, p2, p3 = means[3] * r1, means[4] * r2, means[5] * r3
            c1, c2, c3 = a1 * p1 * r1, 2 * a2 * p2 * r2, 3 * a3 * p3 * r3
            totals = R.add(totals, (p3, p2, p1, means[6]))
            for chunk in tl.static_range(T.chunks):
                column = R.columns(first_column, chunk, T)
                if T.reload:
                    x, dy, g = _load_inputs(x_ptr, dy_ptr, gate_ptr, tile, column, T, True)
                else:
                    x, dy, g = held[chunk]
                if dx_ptr is not None:
                    dx = g * ((3 * a3 * x + 2 * a2) * x + a1) - ((c3 * x * x + c2) * x * x + c1) * x
                    R.store(dx_ptr, dx, tile, column, T)
                if dgate_ptr is not None:
                    R.store(dgate_ptr, dy * (((a3 * x + a2) * x + a1) * x + bias), tile, column, T)

    if partial_ptr is not None and not COLLECT:
        slot = tl.arange(0, 4)
        total = tl.zeros((4,), tl.float32)
        for i in tl.static_range(4):
            total = tl.where(slot == i, tl.sum(totals[i]) * T.width, total)
        # Every segment of a long row has found the same totals.
        weights, last = R.leading(slot < 3, first_column), R.leading(slot == 3, first_column)
        if dweight_ptr is not None:
            store_partial(partial_ptr, dweight_ptr, total, slot, weights, walker, walkers, 0, 4)
        if dbias_ptr is not None:
            store_partial(partial_ptr, dbias_ptr, total, slot - 3, last, walker, walkers, 3, 4)
