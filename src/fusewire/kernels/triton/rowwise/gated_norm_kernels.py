"""Triton kernels of the gated RMS norm. A row is one head of one token. Backward computes its norm again.

Each input has a stride for its tokens and one for its heads, in units of `UNIT` elements.
"""

import triton
import triton.language as tl

from fusewire.kernels.triton.functions import sigmoid_and_slope, value_and_slope
from fusewire.kernels.triton.overlap import release
from fusewire.kernels.triton.rowwise import rows as R
from fusewire.kernels.triton.rowwise.fold import store_partial
from fusewire.runtime.launch import kernel


@triton.jit
def _strided(tile, token_stride, head_stride, HEADS: tl.constexpr, UNIT: tl.constexpr):
    """The same rows in a tensor with these strides."""
    return tile[0], (tile[0] // HEADS * token_stride + tile[0] % HEADS * head_stride) * UNIT, tile[2]


@triton.jit
def _opening_and_slope(gate, ACTIVATION: tl.constexpr):
    if ACTIVATION == "sigmoid":
        return sigmoid_and_slope(gate)
    else:
        return value_and_slope(gate, ACTIVATION)


@kernel
def gated_norm_forward(
    x_ptr,
    gate_ptr,
    weight_ptr,
    y_ptr,
    sums_ptr,
    rows: tl.int64,
    eps: tl.float32,
    x_token_stride: tl.int64,
    x_head_stride: tl.int64,
    gate_token_stride: tl.int64,
    gate_head_stride: tl.int64,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
    HEADS: tl.constexpr,
    UNIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    index, _, first_column = R.place(T)
    tile = R.locate(index, rows, T)
    x_tile = _strided(tile, x_token_stride, x_head_stride, HEADS, UNIT)
    gate_tile = _strided(tile, gate_token_stride, gate_head_stride, HEADS, UNIT)
    gated = ()
    terms = ()
    for chunk in tl.static_range(T.chunks):
        column = R.columns(first_column, chunk, T)
        x = R.load(x_ptr, x_tile, column, T)
        opening = _opening_and_slope(R.load(gate_ptr, gate_tile, column, T), ACTIVATION)[0]
        gated = gated + (x * R.load_parameter(weight_ptr, first_column, chunk, T) * opening,)
        terms = R.add(terms, (x * x,), chunk == 0)

    if COLLECT:
        R.collect(sums_ptr, terms, tile, T)
    else:
        inverse = R.inverse_root(R.means(sums_ptr, terms, tile, T)[0] + eps, tile)
        for chunk in tl.static_range(T.chunks):
            R.store(y_ptr, gated[chunk] * inverse, tile, R.columns(first_column, chunk, T), T)


@kernel
def gated_norm_backward(
    x_ptr,
    dy_ptr,
    gate_ptr,
    weight_ptr,
    dx_ptr,
    dgate_ptr,
    dweight_ptr,
    partial_ptr,
    sums_ptr,
    rows: tl.int64,
    eps: tl.float32,
    x_token_stride: tl.int64,
    x_head_stride: tl.int64,
    dy_token_stride: tl.int64,
    dy_head_stride: tl.int64,
    gate_token_stride: tl.int64,
    gate_head_stride: tl.int64,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
    HEADS: tl.constexpr,
    UNIT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    if partial_ptr is not None:
        release(OVERLAP)
    walker, walkers, first_column = R.place(T)
    weights = R.load_parameters(weight_ptr, first_column, T)
    dweights = R.zeros(T.chunks, T.rows, T.block)

    for index in tl.range(walker, tl.cdiv(rows, T.rows).to(tl.int32), walkers, num_stages=T.stages):
        tile = R.locate(index, rows, T)
        x_tile = _strided(tile, x_token_stride, x_head_stride, HEADS, UNIT)
        dy_tile = _strided(tile, dy_token_stride, dy_head_stride, HEADS, UNIT)
        gate_tile = _strided(tile, gate_token_stride, gate_head_stride, HEADS, UNIT)
        held = ()
        terms = ()
        for chunk in tl.static_range(T.chunks):
            column = R.columns(first_column, chunk, T)
            x, dy = R.load(x_ptr, x_tile, column, T), R.load(dy_ptr, dy_tile, column, T)
            opening, slope = _opening_and_slope(R.load(gate_ptr, gate_tile, column, T), ACTIVATION)
            dscaled = dy * opening
            held = held + ((x, dscaled, dy * slope),)
            terms = R.add(terms, (x * x, dscaled * weights[chunk] * x), chunk == 0)

        if COLLECT:
            R.collect(sums_ptr, terms, tile, T)
        else:
            means = R.means(sums_ptr, terms, tile, T)
            inverse = R.inverse_root(means[0] + eps, tile)
            shares = ()
            for chunk in tl.static_range(T.chunks):
                column = R.columns(first_column, chunk, T)
                x, dscaled, dsloped = held[chunk]
                normed = x * inverse
                if dx_ptr is not None:
                    dx = (dscaled * weights[chunk] - normed * (means[1] * inverse)) * inverse
                    R.store(dx_ptr, dx, tile, column, T)
                if dgate_ptr is not None:
                    R.store(dgate_ptr, dsloped * normed * weights[chunk], tile, column, T)
                shares = shares + (dscaled * normed,)
            dweights = R.add(dweights, shares)

    if partial_ptr is not None and not COLLECT:
        for chunk in tl.static_range(T.chunks):
            column, dweight = R.columns(first_column, chunk, T), R.sum_down_columns(dweights[chunk], T)
            store_partial(partial_ptr, dweight_ptr, dweight, column, R.inside(column, T), walker, walkers, 0, T.width)
