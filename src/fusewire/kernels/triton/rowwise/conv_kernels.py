"""The causal convolution in Triton.

A program takes a block of channels and walks a span of tokens, with the last few inputs in registers as a `window`.
It cuts its span into pieces at the sequences' bounds and starts each piece with a new window, so no value of one
sequence, finite or not, meets another's. `P` is the plan in `conv.py`. Strides come in units of `P.unit` elements,
which shows the compiler how far they are aligned.
"""

import triton
import triton.language as tl

from fusewire.kernels.triton.functions import value_and_slope
from fusewire.kernels.triton.overlap import release
from fusewire.kernels.triton.rowwise.fold import store_partial
from fusewire.runtime.launch import kernel

_BOUNDS_AT_ONCE = tl.constexpr(128)


@triton.jit
def _place(P: tl.constexpr):
    """The number of this program's span or sequence, and its channels."""
    channel = tl.program_id(0) % P.blocks * P.block + tl.arange(0, P.block)
    return (tl.program_id(0) // P.blocks).to(tl.int64), channel


@triton.jit
def _mask(channel, row, low, high, P: tl.constexpr):
    """The channels that exist, if `row` is in [low, high)."""
    # Compared as a block: the interpreter cannot broadcast a scalar comparison into a mask.
    rows = tl.zeros_like(channel) + row
    mask = rows < high
    if low is not None:
        mask &= rows >= low
    if P.channels % P.block != 0:
        mask &= channel < P.channels
    return mask


@triton.jit
def _load(pointer, mask):
    return tl.load(pointer, mask, other=0.0).to(tl.float32)


@triton.jit
def _store(pointer, value, mask):
    tl.store(pointer, value.to(pointer.dtype.element_ty), mask)


@triton.jit
def _sequence_of(token, cu_seqlens_ptr, sequences, length):
    if cu_seqlens_ptr is None:
        return token // length
    else:
        ended = tl.zeros((_BOUNDS_AT_ONCE,), tl.int32)
        for first in range(0, sequences.to(tl.int32), _BOUNDS_AT_ONCE):
            sequence = first + tl.arange(0, _BOUNDS_AT_ONCE)
            exists = sequence < sequences
            ended += (exists & (tl.load(cu_seqlens_ptr + 1 + sequence, exists, other=0) <= token)).to(tl.int32)
        return tl.sum(ended).to(tl.int64)


@triton.jit
def _bound(index, low, high, cu_seqlens_ptr, sequences, length):
    """Where the sequence `index` starts, kept within [low, high] so that wrong bounds cause no stray access."""
    if cu_seqlens_ptr is None:
        return index * length
    else:
        bound = tl.load(cu_seqlens_ptr + tl.minimum(index, sequences)).to(tl.int64)
        return tl.where(index > sequences, high, tl.minimum(tl.maximum(bound, low), high))


@triton.jit
def _state_slot(state_ptr, sequence, sequences, slot, channel, P: tl.constexpr):
    """The address of one row of a state, and a mask that is empty if there is no such row."""
    slots = tl.where(sequence < sequences, P.history, 0)
    return state_ptr + (sequence * P.history + slot) * P.channels + channel, _mask(channel, slot, 0, slots, P)


@triton.jit
def _window_before(token, start, x_ptr, x_stride, initial_ptr, sequence, sequences, channel, P: tl.constexpr):
    """The inputs before `token`, oldest first. One unused block precedes them, which the next input pushes out."""
    window = (tl.zeros((P.block,), tl.float32),)
    for slot in tl.static_range(P.history):
        earlier = token - P.history + slot
        x = _load(x_ptr + earlier * x_stride + channel, _mask(channel, earlier, start, token, P))
        if initial_ptr is not None:
            pointer, mask = _state_slot(initial_ptr, sequence, sequences, earlier - start + P.history, channel, P)
            x = tl.where(mask, _load(pointer, mask), x)
        window = window + (x,)
    return window


@triton.jit
def _pushed(window, newest):
    if len(window) == 1:
        return (newest,)
    else:
        return window[1:] + (newest,)


@triton.jit
def _parameters(weight_ptr, bias_ptr, channel, P: tl.constexpr):
    taps = ()
    for tap in tl.static_range(P.width):
        taps = taps + (_load(weight_ptr + channel.to(tl.int64) * P.width + tap, channel < P.channels),)
    if bias_ptr is None:
        bias = tl.zeros((P.block,), tl.float32)
    else:
        bias = _load(bias_ptr + channel, channel < P.channels)
    return taps, bias


@triton.jit
def _weighted_sum(window, taps, total):
    for tap in tl.static_range(len(taps)):
        total += window[tap] * taps[tap]
    return total


@triton.jit
def _load_rows(pointer, stride, step, count, channel, P: tl.constexpr):
    """The next `P.rows` of `count` rows, loaded ahead of any store so that they are in flight together."""
    rows = ()
    for i in tl.static_range(P.rows):
        rows = rows + (tl.load(pointer + i * stride + channel, _mask(channel, step + i, None, count, P), other=0.0),)
    return rows


@kernel
def conv_forward(
    x_ptr,
    weight_ptr,
    bias_ptr,
    cu_seqlens_ptr,
    initial_ptr,
    y_ptr,
    tokens: tl.int64,
    sequences: tl.int64,
    length: tl.int64,
    span: tl.int64,
    x_units: tl.int64,
    P: tl.constexpr,
):
    walker, channel = _place(P)
    first, x_stride = walker * span, x_units * P.unit
    stop = tl.minimum(first + span, tokens)
    taps, bias = _parameters(weight_ptr, bias_ptr, channel, P)
    sequence = _sequence_of(first, cu_seqlens_ptr, sequences, length)
    start = _bound(sequence, 0, first, cu_seqlens_ptr, sequences, length)

    while first < stop:
        end = _bound(sequence + 1, first, tokens, cu_seqlens_ptr, sequences, length)
        count = (tl.minimum(end, stop) - first).to(tl.int32)
        window = _window_before(first, start, x_ptr, x_stride, initial_ptr, sequence, sequences, channel, P)
        for step in tl.range(0, count, P.rows, num_stages=P.stages):
            xs = _load_rows(x_ptr + (first + step) * x_stride, x_stride, step, count, channel, P)
            y_row = y_ptr + (first + step) * P.channels + channel
            for i in tl.static_range(P.rows):
                window = _pushed(window, xs[i].to(tl.float32))
                y = _weighted_sum(window, taps, bias)
                if P.silu:
                    y = value_and_slope(y, "silu")[0]
                _store(y_row + i * P.channels, y, _mask(channel, step + i, None, count, P))
        first, start, sequence = end, end, sequence + 1


@kernel
def conv_final_state(
    x_ptr,
    cu_seqlens_ptr,
    initial_ptr,
    state_ptr,
    tokens: tl.int64,
    sequences: tl.int64,
    length: tl.int64,
    x_units: tl.int64,
    P: tl.constexpr,
):
    sequence, channel = _place(P)
    start = _bound(sequence, 0, tokens, cu_seqlens_ptr, sequences, length)
    end = _bound(sequence + 1, start, tokens, cu_seqlens_ptr, sequences, length)
    window = _window_before(end, start, x_ptr, x_units * P.unit, initial_ptr, sequence, sequences, channel, P)
    for slot in tl.static_range(P.history):
        pointer, mask = _state_slot(state_ptr, sequence, sequences, slot, channel, P)
        _store(pointer, window[slot + 1], mask)


@triton.jit
def _with_products(totals, window, grad):
    added = ()
    for tap in tl.static_range(len(window)):
        added = added + (totals[tap] + window[tap] * grad,)
    return added


@triton.jit
def _store_weight_gradient(partial_ptr, dweight_ptr, dtaps, channel, walker, walkers, P: tl.constexpr):
    # The taps are gathered into one block, since each alone would fill only a part of every memory sector.
    tap = tl.arange(0, P.padded_width)[None, :]
    dweight = tl.zeros((P.block, P.padded_width), tl.float32)
    for i in tl.static_range(P.width):
        dweight = tl.where(tap == i, dtaps[i][:, None], dweight)
    place, mask = channel[:, None] * P.width + tap, (channel[:, None] < P.channels) & (tap < P.width)
    store_partial(partial_ptr, dweight_ptr, dweight, place, mask, walker, walkers, 0, P.partial_sums)


@kernel
def conv_backward(
    x_ptr,
    dy_ptr,
    dstate_ptr,
    weight_ptr,
    bias_ptr,
    cu_seqlens_ptr,
    initial_ptr,
    dx_ptr,
    dweight_ptr,
    dbias_ptr,
    dinitial_ptr,
    partial_ptr,
    tokens: tl.int64,
    sequences: tl.int64,
    length: tl.int64,
    span: tl.int64,
    x_units: tl.int64,
    dy_units: tl.int64,
    P: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """An input's gradient is complete `P.history` tokens later, so the walk goes that far past each piece."""
    release(OVERLAP)
    walker, channel = _place(P)
    first, x_stride, dy_stride = walker * span, x_units * P.unit, dy_units * P.unit
    stop = tl.minimum(first + span, tokens)
    taps, bias = _parameters(weight_ptr, bias_ptr, channel, P)
    sequence = _sequence_of(first, cu_seqlens_ptr, sequences, length)
    start = _bound(sequence, 0, first, cu_seqlens_ptr, sequences, length)
    zero = tl.zeros((P.block,), tl.float32)
    zeros, reversed_taps = (), ()
    for tap in tl.static_range(P.width):
        zeros, reversed_taps = zeros + (zero,), (taps[tap],) + reversed_taps
    dtaps, dbias = zeros, zero

    while first < stop:
        end = _bound(sequence + 1, first, tokens, cu_seqlens_ptr, sequences, length)
        count = (tl.minimum(end, stop) - first).to(tl.int32)
        readable = (tl.minimum(end, stop + P.history) - first).to(tl.int32)
        window = _window_before(first, start, x_ptr, x_stride, initial_ptr, sequence, sequences, channel, P)
        grads = zeros
        for step in tl.range(0, count + P.history, P.rows, num_stages=P.stages):
            xs = _load_rows(x_ptr + (first + step) * x_stride, x_stride, step, readable, channel, P)
            dys = _load_rows(dy_ptr + (first + step) * dy_stride, dy_stride, step, readable, channel, P)
            for i in tl.static_range(P.rows):
                window = _pushed(window, xs[i].to(tl.float32))
                grad = dys[i].to(tl.float32)
                if P.silu:
                    grad *= value_and_slope(_weighted_sum(window, taps, bias), "silu")[1]
                grads = _pushed(grads, grad)
                if partial_ptr is not None:
                    # The tokens past the piece are another program's to count.
                    own = tl.where(step + i < count, grad, 0.0)
                    dbias += own
                    dtaps = _with_products(dtaps, window, own)

                dx, lagging = _weighted_sum(grads, reversed_taps, zero), step + i - P.history
                if dstate_ptr is not None:
                    pointer, mask = _state_slot(dstate_ptr, sequence, sequences, first + step + i - end, channel, P)
                    dx += _load(pointer, mask)
                if dx_ptr is not None:
                    dx_row = dx_ptr + (first + step) * P.channels + channel
                    _store(dx_row + (i - P.history) * P.channels, dx, _mask(channel, lagging, 0, count, P))
                if dinitial_ptr is not None:
                    slot = tl.where(first == start, step + i, -1)
                    pointer, mask = _state_slot(dinitial_ptr, sequence, sequences, slot, channel, P)
                    _store(pointer, dx, mask)
        first, start, sequence = end, end, sequence + 1

    walkers = tl.num_programs(0) // P.blocks
    if dweight_ptr is not None:
        _store_weight_gradient(partial_ptr, dweight_ptr, dtaps, channel, walker, walkers, P)
    if dbias_ptr is not None:
        offset: tl.constexpr = P.channels * P.width
        store_partial(
            partial_ptr, dbias_ptr, dbias, channel, channel < P.channels, walker, walkers, offset, P.partial_sums
        )
