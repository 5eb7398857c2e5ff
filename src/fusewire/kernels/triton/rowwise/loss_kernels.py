"""The loss's softmax pass in Triton: one program per row, which reads it twice, the second time from L2."""

import triton
import triton.language as tl

from fusewire.kernels.triton.functions import LOG2_E, tanh
from fusewire.runtime.launch import kernel

# Finite, so that a lane that has met only -inf gives exp(-inf), and not exp(-inf + inf).
_LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def _capped(z, softcap, CAPPED: tl.constexpr):
    """The logits, and their slope."""
    slope = 1.0
    if CAPPED:
        squashed = tanh(z / softcap)
        z, slope = squashed * softcap, 1.0 - squashed * squashed
    return z, slope


@triton.jit
def _weights(weight_ptr, column, CLASSES: tl.constexpr):
    if weight_ptr is None:
        return 1.0
    else:
        return tl.load(weight_ptr + column, column < CLASSES, other=0.0)


@triton.jit
def _columns(start, LANES: tl.constexpr):
    return tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :] + start


@triton.jit
def _load(pointer, column, P: tl.constexpr, EDGE: tl.constexpr, POLICY: tl.constexpr):
    if EDGE:
        return tl.load(pointer + column, column < P.stride, other=0.0, eviction_policy=POLICY).to(tl.float32)
    else:
        return tl.load(pointer + column, eviction_policy=POLICY).to(tl.float32)


@triton.jit
def _moment(exponent, moments, sums):
    """A sum of `e · log2(e)`, after each `e` is multiplied by `exp2(exponent)`. The `e` add up to `sums`."""
    # Bounded, so that a masked logit gives 0, and not 0 · -inf.
    return (moments + sums * tl.maximum(exponent, -256.0)) * tl.exp2(exponent)


@triton.jit
def _measure(logits_ptr, weight_ptr, row, softcap, rate, P: tl.constexpr, EDGE: tl.constexpr):
    """Per lane: the largest logit, and the sum of exponentials about it.

    Then for smoothing two sums over the classes, and for the statistics the exponentials' `_moment` and whether
    any class comes before the label in `argmax`'s order.
    """
    label, uncapped, labelled = row
    lanes: tl.constexpr = P.lanes
    tops = tl.full((lanes,), _LOWEST, tl.float32)
    sums = tl.zeros((lanes,), tl.float32)
    spreads = tl.zeros((lanes,), tl.float32)
    masses = tl.zeros((lanes,), tl.float32)
    moments = tl.zeros((lanes,), tl.float32)
    beaten = tl.zeros((lanes,), tl.int32)
    for start in range(P.body if EDGE else 0, P.stride if EDGE else P.body, lanes * 8):
        column = _columns(start, lanes)
        z = _load(logits_ptr, column, P, EDGE, "")
        if P.stats:
            behind = tl.where(column < label, z < uncapped, z <= uncapped)
            if EDGE:
                behind |= column >= P.classes
            beaten |= tl.max(tl.where(behind, 0, 1), 1)
        z, _slope = _capped(z, softcap, P.capped)
        if P.smooth:
            weights = tl.where(column < P.classes, _weights(weight_ptr, column, P.classes), 0.0)
            spreads += tl.sum(weights * (labelled - z), 1)
            masses += tl.sum(weights, 1)
        if EDGE:
            z = tl.where(column < P.classes, z, float("-inf"))
        higher = tl.maximum(tops, tl.max(z, 1))
        shift, exponent = (tops - higher) * rate, (z - higher[:, None]) * rate
        if P.stats:
            moments = _moment(shift, moments, sums) + tl.sum(tl.maximum(exponent, -256.0) * tl.exp2(exponent), 1)
        sums = sums * tl.exp2(shift) + tl.sum(tl.exp2(exponent), 1)
        tops = higher
    return tops, sums, spreads, masses, moments, beaten


@triton.jit
def _differentiate(logits_ptr, weight_ptr, row, softcap, rate, P: tl.constexpr, EDGE: tl.constexpr):
    """Last block first, as it is the likeliest to be in the cache. The label's own term is added later."""
    top, share, soft = row
    lanes: tl.constexpr = P.lanes
    first: tl.constexpr = P.body if EDGE else 0
    blocks: tl.constexpr = ((P.stride if EDGE else P.body) - first + lanes * 8 - 1) // (lanes * 8)
    for index in range(blocks):
        column = _columns(first + (blocks - 1 - index) * (lanes * 8), lanes)
        z, slope = _capped(_load(logits_ptr, column, P, EDGE, "evict_first"), softcap, P.capped)
        gradient = tl.exp2((z - top) * rate) * share
        if P.smooth:
            gradient -= soft * _weights(weight_ptr, column, P.classes)
        gradient *= slope
        if EDGE:
            gradient = tl.where(column < P.classes, gradient, 0.0)
            tl.store(logits_ptr + column, gradient.to(logits_ptr.dtype.element_ty), column < P.stride)
        else:
            tl.store(logits_ptr + column, gradient.to(logits_ptr.dtype.element_ty))


@kernel
def softmax(
    logits_ptr,
    target_ptr,
    weight_ptr,
    gain_ptr,
    loss_ptr,
    entropy_ptr,
    correct_ptr,
    gain_stride: tl.int64,
    ignore_index: tl.int64,
    smoothing: tl.float32,
    softcap: tl.float32,
    inverse_temperature: tl.float32,
    P: tl.constexpr,
):
    """A lane is 8 adjacent columns of one thread. It keeps a maximum of its own, so the loops need no barrier.

    A row's `body` goes in whole blocks without masks, and the `EDGE` that remains with them.
    The temperature joins the factor that `exp2` needs anyway, so it costs nothing.
    """
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * P.stride
    label = tl.load(target_ptr + row)
    rate = inverse_temperature * LOG2_E

    if (label == ignore_index) | (label < 0) | (label >= P.classes):
        tl.store(loss_ptr + row, 0.0)
        if P.stats:
            tl.store(entropy_ptr + row, 0.0)
            tl.store(correct_ptr + row, False)
        if gain_ptr is not None:
            for start in range(0, P.stride, P.lanes * 8):
                column = _columns(start, P.lanes)
                tl.store(logits_ptr + column, tl.zeros((P.lanes, 8), logits_ptr.dtype.element_ty), column < P.stride)
    else:
        uncapped = tl.load(logits_ptr + label).to(tl.float32)
        labelled, slope = _capped(uncapped, softcap, P.capped)
        body = _measure(logits_ptr, weight_ptr, (label.to(tl.int32), uncapped, labelled), softcap, rate, P, False)
        edge = _measure(logits_ptr, weight_ptr, (label.to(tl.int32), uncapped, labelled), softcap, rate, P, True)
        top = tl.maximum(tl.max(body[0], 0), tl.max(edge[0], 0))
        body_shift, edge_shift = (body[0] - top) * rate, (edge[0] - top) * rate
        total = tl.sum(body[1] * tl.exp2(body_shift), 0) + tl.sum(edge[1] * tl.exp2(edge_shift), 0)
        if P.stats:
            moment = tl.sum(_moment(body_shift, body[4], body[1]) + _moment(edge_shift, edge[4], edge[1]), 0)
            tl.store(entropy_ptr + row, tl.log(total) - tl.div_rn(moment, total * LOG2_E))
            tl.store(correct_ptr + row, tl.max(body[5] | edge[5], 0) == 0)

        weight = _weights(weight_ptr, label, P.classes)
        hard, soft = (1.0 - smoothing) * weight, smoothing / P.classes
        mass = hard + soft * (tl.sum(body[3], 0) + tl.sum(edge[3], 0)) if P.smooth else hard
        loss = mass * (tl.log(total) + (top - labelled) * inverse_temperature)
        if P.smooth:
            loss += soft * inverse_temperature * (tl.sum(body[2], 0) + tl.sum(edge[2], 0))
        tl.store(loss_ptr + row, loss)

        if gain_ptr is not None:
            gain = tl.load(gain_ptr + row * gain_stride)
            share = tl.div_rn(mass, total)
            own = (tl.exp2((labelled - top) * rate) * share - hard - soft * weight) * slope * gain
            tl.debug_barrier()  # Every thread has read the label's logit.
            _differentiate(logits_ptr, weight_ptr, (top, share * gain, soft * gain), softcap, rate, P, True)
            _differentiate(logits_ptr, weight_ptr, (top, share * gain, soft * gain), softcap, rate, P, False)
            tl.debug_barrier()
            tl.store(logits_ptr + label, own.to(logits_ptr.dtype.element_ty))
