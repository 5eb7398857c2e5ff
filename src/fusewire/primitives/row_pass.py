"""One pass along rows that applies an activation or its gradient, quantises, and sums a bias's gradient."""

import triton
import triton.language as tl

from fusewire.primitives import rows as R
from fusewire.primitives.activations import value_and_slope
from fusewire.primitives.fold import release_fold, store_partial
from fusewire.primitives.quantize import limit_of, magnitude, quantized
from fusewire.runtime.launch import kernel


@triton.jit
def _results(a_ptr, b_ptr, g_ptr, tile, column, T: tl.constexpr, KIND: tl.constexpr, AGAIN: tl.constexpr):
    """The first and second results, and the activation, each rounded as if it had been stored."""
    a = R.load(a_ptr, tile, column, T, AGAIN)
    if KIND == "identity":
        return a, a, a
    elif KIND == "slope":
        return (a * R.load(g_ptr, tile, column, T, AGAIN)).to(a_ptr.dtype.element_ty).to(tl.float32), a, a
    else:
        value, slope = value_and_slope(a, KIND)
        activation = value
        if b_ptr is not None:
            b = R.load(b_ptr, tile, column, T, AGAIN)
            activation *= b
            slope *= b
        first, second = activation, activation
        if g_ptr is not None:
            g = R.load(g_ptr, tile, column, T, AGAIN)
            first, second = g * slope, g * value
        dtype: tl.constexpr = a_ptr.dtype.element_ty
        return first.to(dtype).to(tl.float32), second.to(dtype).to(tl.float32), activation


@triton.jit
def _row_limit(sums_ptr, largest, tile, SLOT: tl.constexpr, T: tl.constexpr, FORMAT: tl.constexpr):
    if T.segments == 1:
        return limit_of(tl.max(largest, 1)[:, None], FORMAT)
    else:
        return tl.load(sums_ptr + tile[0] * 2 + SLOT, tile[2], other=0.0)


@triton.jit
def _store_quantized(pointer, value, limit, tile, column, T: tl.constexpr):
    padded: tl.constexpr = (T.width + 15) // 16 * 16
    value = quantized(value, limit, pointer.dtype.element_ty)
    tl.store(pointer + tile[0] * padded + column, value, tile[2] & (column < padded))


@kernel
def row_pass(
    a_ptr,
    b_ptr,
    g_ptr,
    first_ptr,
    second_ptr,
    activation_ptr,
    activation_limit_ptr,
    first8_ptr,
    first_limit_ptr,
    second8_ptr,
    second_limit_ptr,
    dbias_ptr,
    partial_ptr,
    sums_ptr,
    rows: tl.int64,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
    KIND: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Without `g`, `first` is act(a) · b. With it, `first` and `second` are the gradients of a and b.

    `dbias` sums `first` down its columns. An output may share an input's memory: a tile has at least one
    vector per thread, so no element is held by two.
    """
    if dbias_ptr is not None:
        release_fold(OVERLAP)
    walker, walkers, first_column = R.place(T)
    if T.width % 16 != 0:
        # Subtracting 0 at run time hides which columns are padding: ptxas garbles fp8 conversions of known zeros.
        first_column -= tl.program_id(1) * T.block
    dbias = R.zeros(T.chunks, T.rows, T.block)
    for index in tl.range(walker, tl.cdiv(rows, T.rows).to(tl.int32), walkers, num_stages=T.stages):
        tile = R.locate(index, rows, 1, T)
        R.prefetch(a_ptr, index + walkers, rows, T)
        R.prefetch(b_ptr, index + walkers, rows, T)
        R.prefetch(g_ptr, index + walkers, rows, T)
        held = ()
        first_largest = tl.zeros((T.rows, T.block), tl.int32)
        second_largest = tl.zeros((T.rows, T.block), tl.int32)
        for chunk in tl.static_range(T.chunks):
            results = _results(a_ptr, b_ptr, g_ptr, tile, R.columns(first_column, chunk, T), T, KIND, False)
            held = held + (results,)
            first_largest = tl.maximum(first_largest, magnitude(results[0]))
            second_largest = tl.maximum(second_largest, magnitude(results[1]))

        if COLLECT:
            slot = sums_ptr + (tile[0] * T.segments + tl.program_id(0) % T.segments) * 2
            tl.store(slot, limit_of(tl.max(first_largest, 1)[:, None], first8_ptr.dtype.element_ty), tile[2])
            tl.store(slot + 1, limit_of(tl.max(second_largest, 1)[:, None], first8_ptr.dtype.element_ty), tile[2])
        else:
            if first8_ptr is not None:
                first_limit = _row_limit(sums_ptr, first_largest, tile, 0, T, first8_ptr.dtype.element_ty)
                tl.store(first_limit_ptr + tile[0], first_limit, R.leading(tile[2], first_column))
            if second8_ptr is not None:
                second_limit = _row_limit(sums_ptr, second_largest, tile, 1, T, second8_ptr.dtype.element_ty)
                tl.store(second_limit_ptr + tile[0], second_limit, R.leading(tile[2], first_column))
            firsts = ()
            for chunk in tl.static_range(T.chunks):
                column = R.columns(first_column, chunk, T)
                if T.reload:
                    first, second, activation = _results(a_ptr, b_ptr, g_ptr, tile, column, T, KIND, True)
                else:
                    first, second, activation = held[chunk]
                firsts = firsts + (first,)
                if first_ptr is not None:
                    R.store(first_ptr, first, tile, column, T)
                if second_ptr is not None:
                    R.store(second_ptr, second, tile, column, T)
                if activation_limit_ptr is not None:
                    limit = tl.load(activation_limit_ptr + tile[0], tile[2], other=1.0)
                    activation = activation.to(a_ptr.dtype.element_ty).to(tl.float32)
                    _store_quantized(activation_ptr, activation, limit, tile, column, T)
                elif activation_ptr is not None:
                    R.store(activation_ptr, activation, tile, column, T)
                if first8_ptr is not None:
                    _store_quantized(first8_ptr, first, first_limit, tile, column, T)
                if second8_ptr is not None:
                    _store_quantized(second8_ptr, second, second_limit, tile, column, T)
            if dbias_ptr is not None:
                dbias = R.add(dbias, firsts)

    if dbias_ptr is not None and not COLLECT:
        for chunk in tl.static_range(T.chunks):
            column = R.columns(first_column, chunk, T)
            total = R.sum_down_columns(dbias[chunk], T)
            store_partial(partial_ptr, dbias_ptr, total, column, R.inside(column, T), walker, walkers, 0, T.width)
