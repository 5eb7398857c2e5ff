"""One pass along rows that applies an activation or its gradient, quantises, and sums a bias's gradient."""

import triton
import triton.language as tl

from fusewire.kernels.triton.functions import value_and_slope
from fusewire.kernels.triton.overlap import follow, release
from fusewire.kernels.triton.quantize.rounding import FP8_UNIT, amax_of, magnitude, quantized
from fusewire.kernels.triton.rowwise import rows as R
from fusewire.kernels.triton.rowwise.fold import store_partial
from fusewire.runtime.launch import kernel


@triton.jit
def _padded_addresses(pointer, tile, column, T: tl.constexpr):
    padded: tl.constexpr = (T.width + 15) // 16 * 16
    return pointer + tile[0] * padded + column, tile[2] & (column < padded)


@triton.jit
def _load(pointer, amax_ptr, tile, column, T: tl.constexpr, AGAIN: tl.constexpr):
    if amax_ptr is None:
        return R.load(pointer, tile, column, T, AGAIN)
    else:
        addresses, mask = _padded_addresses(pointer, tile, column, T)
        value = tl.load(addresses, mask, other=0.0, eviction_policy="evict_first" if AGAIN else "")
        return value.to(tl.float32) * (tl.load(amax_ptr + tile[0], tile[2], other=0.0) * FP8_UNIT)


@triton.jit
def _rounded(value, like_ptr):
    return value.to(like_ptr.dtype.element_ty).to(tl.float32)


@triton.jit
def _results(
    a_ptr,
    a_amax_ptr,
    b_ptr,
    b_amax_ptr,
    g_ptr,
    first_ptr,
    tile,
    column,
    T: tl.constexpr,
    KIND: tl.constexpr,
    THREE_RESULTS: tl.constexpr,
    AGAIN: tl.constexpr,
):
    """The first and second results, and the activation, each rounded as if it had been stored.

    In backward the activation is not rounded: from inputs that were kept in fp8, it might not fit in float16.
    """
    a = _load(a_ptr, a_amax_ptr, tile, column, T, AGAIN)
    if KIND == "identity":
        if first_ptr is not None:
            a = _rounded(a, first_ptr)
        return a, a, a
    elif KIND == "dact":
        return _rounded(a * R.load(g_ptr, tile, column, T, AGAIN), a_ptr), a, a
    else:
        value, slope = value_and_slope(a, KIND)
        activation = value
        if b_ptr is not None:
            b = _load(b_ptr, b_amax_ptr, tile, column, T, AGAIN)
            activation *= b
            slope *= b
        if g_ptr is not None:
            g = R.load(g_ptr, tile, column, T, AGAIN)
            return _rounded(g * slope, g_ptr), _rounded(g * value, g_ptr), activation
        elif THREE_RESULTS:
            return a, b, _rounded(activation, a_ptr)
        else:
            return _rounded(activation, a_ptr), a, a


@triton.jit
def _row_amax(
    amax_ptr, sums_ptr, largest, tile, first_column, SLOT: tl.constexpr, T: tl.constexpr, FORMAT: tl.constexpr
):
    """A result's amax, which is stored too."""
    if T.segments == 1:
        amax = amax_of(tl.max(largest[SLOT], 1)[:, None], FORMAT)
    else:
        amax = tl.load(sums_ptr + tile[0] * 3 + SLOT, tile[2], other=0.0)
    tl.store(amax_ptr + tile[0], amax, R.leading(tile[2], first_column))
    return amax


@triton.jit
def _store_quantized(pointer, value, amax, tile, column, T: tl.constexpr):
    addresses, mask = _padded_addresses(pointer, tile, column, T)
    tl.store(addresses, quantized(value, amax, pointer.dtype.element_ty), mask)


@triton.jit
def _from_the_end(turn, tiles):
    """The last rows come first: a product has just left them in L2, and the next one starts where this pass ends."""
    return tl.where(turn < tiles, tiles - 1 - turn, turn)


@kernel
def row_pass(
    a_ptr,
    a_amax_ptr,
    b_ptr,
    b_amax_ptr,
    g_ptr,
    first_ptr,
    second_ptr,
    activation_ptr,
    first8_ptr,
    first_amax_ptr,
    second8_ptr,
    second_amax_ptr,
    activation8_ptr,
    activation_amax_ptr,
    dbias_ptr,
    partial_ptr,
    sums_ptr,
    rows: tl.int64,
    T: tl.constexpr,
    COLLECT: tl.constexpr,
    KIND: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """With `g`, `first` and `second` are the gradients of a and b, and `activation` is act(a) · b.

    Without `g`, `first` is act(a) · b, or if `activation8` takes that, `first` and `second` are a and b themselves.
    An input with an amax is in fp8. `dbias` sums `first` down its columns. An output may share an input's
    memory: a tile has at least one vector per thread, so no element is held by two.
    """
    follow(OVERLAP)
    if dbias_ptr is not None:
        release(OVERLAP)
    three_results: tl.constexpr = activation8_ptr is not None
    walker, walkers, first_column = R.place(T)
    if T.width % 16 != 0:
        # Subtracting 0 at run time hides which columns are padding: ptxas garbles fp8 conversions of known zeros.
        first_column -= tl.program_id(1) * T.block
    dbias = R.zeros(T.chunks, T.rows, T.block)
    tiles = tl.cdiv(rows, T.rows).to(tl.int32)
    for turn in tl.range(walker, tiles, walkers, num_stages=T.stages):
        tile = R.locate(_from_the_end(turn, tiles), rows, T)
        ahead = _from_the_end(turn + walkers, tiles)
        R.prefetch(a_ptr, ahead, rows, T)
        R.prefetch(b_ptr, ahead, rows, T)
        R.prefetch(g_ptr, ahead, rows, T)
        held = ()
        zero = tl.zeros((T.rows, T.block), tl.int32)
        largest = zero, zero, zero
        for chunk in tl.static_range(T.chunks):
            column = R.columns(first_column, chunk, T)
            found = _results(
                a_ptr, a_amax_ptr, b_ptr, b_amax_ptr, g_ptr, first_ptr, tile, column, T, KIND, three_results, False
            )
            held = held + (found,)
            largest = (
                tl.maximum(largest[0], magnitude(found[0])),
                tl.maximum(largest[1], magnitude(found[1])),
                tl.maximum(largest[2], magnitude(found[2])),
            )

        if COLLECT:
            slot = sums_ptr + (tile[0] * T.segments + tl.program_id(0) % T.segments) * 3
            for i in tl.static_range(3):
                tl.store(slot + i, amax_of(tl.max(largest[i], 1)[:, None], first8_ptr.dtype.element_ty), tile[2])
        else:
            if first8_ptr is not None:
                first_amax = _row_amax(
                    first_amax_ptr, sums_ptr, largest, tile, first_column, 0, T, first8_ptr.dtype.element_ty
                )
            if second8_ptr is not None:
                second_amax = _row_amax(
                    second_amax_ptr, sums_ptr, largest, tile, first_column, 1, T, first8_ptr.dtype.element_ty
                )
            if three_results:
                activation_amax = _row_amax(
                    activation_amax_ptr, sums_ptr, largest, tile, first_column, 2, T, first8_ptr.dtype.element_ty
                )
            firsts = ()
            for chunk in tl.static_range(T.chunks):
                column = R.columns(first_column, chunk, T)
                if T.reload:
                    first, second, activation = _results(
                        a_ptr,
                        a_amax_ptr,
                        b_ptr,
                        b_amax_ptr,
                        g_ptr,
                        first_ptr,
                        tile,
                        column,
                        T,
                        KIND,
                        three_results,
                        True,
                    )
                else:
                    first, second, activation = held[chunk]
                firsts = firsts + (first,)
                if first_ptr is not None:
                    R.store(first_ptr, first, tile, column, T)
                if second_ptr is not None:
                    R.store(second_ptr, second, tile, column, T)
                if activation_ptr is not None:
                    R.store(activation_ptr, activation, tile, column, T)
                if first8_ptr is not None:
                    _store_quantized(first8_ptr, first, first_amax, tile, column, T)
                if second8_ptr is not None:
                    _store_quantized(second8_ptr, second, second_amax, tile, column, T)
                if three_results:
                    _store_quantized(activation8_ptr, activation, activation_amax, tile, column, T)
            if dbias_ptr is not None:
                dbias = R.add(dbias, firsts)

    if dbias_ptr is not None and not COLLECT:
        for chunk in tl.static_range(T.chunks):
            column = R.columns(first_column, chunk, T)
            total = R.sum_down_columns(dbias[chunk], T)
            store_partial(partial_ptr, dbias_ptr, total, column, R.inside(column, T), walker, walkers, 0, T.width)
