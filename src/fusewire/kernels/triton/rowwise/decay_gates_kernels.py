"""Triton kernels of a gated delta net's two gates. A row is one token's heads."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusewire.kernels.triton.overlap import release
from fusewire.kernels.triton.rowwise import rows as R
from fusewire.kernels.triton.rowwise.fold import store_partial
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.launch import kernel

_INTERPRETING = tl.constexpr(INTERPRETING)


@triton.jit
def _exp(x):
    """Exact to float32, unlike `tl.exp`. The delta rule sums these decays over many tokens."""
    if _INTERPRETING:
        return tl.exp(x)
    else:
        return libdevice.exp(x)


@triton.jit
def _sigmoid(x):
    return 1.0 / (1.0 + _exp(-x))


@triton.jit
def _softplus(x):
    small = _exp(-tl.abs(x))
    if _INTERPRETING:
        rest = tl.where(small < 1e-8, small, tl.log(1.0 + small.to(tl.float64)).to(tl.float32))
    else:
        rest = libdevice.log1p(small)
    return tl.maximum(x, 0.0) + rest


@triton.jit
def _load(pointer, stride, tile, column, T: tl.constexpr):
    return R.load(pointer, (tile[0], tile[0] * stride, tile[2]), column, T)


@kernel
def decay_gates_forward(
    a_ptr,
    b_ptr,
    a_log_ptr,
    dt_bias_ptr,
    g_ptr,
    beta_ptr,
    sums_ptr,
    rows: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
):
    index, _, first_column = R.place(T)
    tile, column = R.locate(index, rows, T), R.columns(first_column, 0, T)
    a, b = _load(a_ptr, a_stride, tile, column, T), _load(b_ptr, b_stride, tile, column, T)
    rate = -_exp(R.load_parameter(a_log_ptr, first_column, 0, T))
    R.store(g_ptr, rate * _softplus(a + R.load_parameter(dt_bias_ptr, first_column, 0, T)), tile, column, T)
    R.store(beta_ptr, _sigmoid(b), tile, column, T)


@kernel
def decay_gates_backward(
    a_ptr,
    b_ptr,
    dg_ptr,
    dbeta_ptr,
    a_log_ptr,
    dt_bias_ptr,
    da_ptr,
    db_ptr,
    da_log_ptr,
    ddt_bias_ptr,
    partial_ptr,
    sums_ptr,
    rows: tl.int64,
    a_stride: tl.int64,
    b_stride: tl.int64,
    dg_stride: tl.int64,
    dbeta_stride: tl.int64,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    if partial_ptr is not None:
        release(OVERLAP)
    walker, walkers, first_column = R.place(T)
    column = R.columns(first_column, 0, T)
    rate = -_exp(R.load_parameter(a_log_ptr, first_column, 0, T))
    dt_bias = R.load_parameter(dt_bias_ptr, first_column, 0, T)
    da_log, ddt_bias = R.zeros(2, T.rows, T.block)

    for index in range(walker, tl.cdiv(rows, T.rows).to(tl.int32), walkers):
        tile = R.locate(index, rows, T)
        step = _load(a_ptr, a_stride, tile, column, T) + dt_bias
        dsoftplus = _load(dg_ptr, dg_stride, tile, column, T) * rate
        beta = _sigmoid(_load(b_ptr, b_stride, tile, column, T))
        dbeta = _load(dbeta_ptr, dbeta_stride, tile, column, T)
        da = dsoftplus * _sigmoid(step)
        da_log += dsoftplus * _softplus(step)
        ddt_bias += da
        if da_ptr is not None:
            R.store(da_ptr, da, tile, column, T)
        if db_ptr is not None:
            R.store(db_ptr, dbeta * beta * (1.0 - beta), tile, column, T)

    inside = R.inside(column, T)
    if da_log_ptr is not None:
        total = R.sum_down_columns(da_log, T)
        store_partial(partial_ptr, da_log_ptr, total, column, inside, walker, walkers, 0, 2 * T.width)
    if ddt_bias_ptr is not None:
        total = R.sum_down_columns(ddt_bias, T)
        store_partial(partial_ptr, ddt_bias_ptr, total, column, inside, walker, walkers, T.width, 2 * T.width)
