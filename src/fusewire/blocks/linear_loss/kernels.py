"""The loss's softmax pass in Triton: one program per row, which reads it twice, the second time from L2."""

import triton
import triton.language as tl

from fusewire.primitives.activations import LOG2_E, tanh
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


@kernel
def softmax(
    logits_ptr,
    target_ptr,
    weight_ptr,
    gain_ptr,
    loss_ptr,
    gain_stride: tl.int64,
    ignore_index: tl.int64,
    smoothing: tl.float32,
    softcap: tl.float32,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
    SMOOTH: tl.constexpr,
    CAPPED: tl.constexpr,
):
    """A lane is 8 adjacent columns of one thread. It keeps a maximum of its own, so the loop needs no barrier."""
    block: tl.constexpr = LANES * 8
    blocks: tl.constexpr = (STRIDE + block - 1) // block
    row = tl.program_id(0).to(tl.int64)
    logits_ptr += row * STRIDE
    offsets = tl.arange(0, LANES)[:, None] * 8 + tl.arange(0, 8)[None, :]
    label = tl.load(target_ptr + row)

    if (label == ignore_index) | (label < 0) | (label >= CLASSES):
        tl.store(loss_ptr + row, 0.0)
        if gain_ptr is not None:
            for index in range(blocks):
                column = offsets + index * block
                tl.store(logits_ptr + column, tl.zeros((LANES, 8), logits_ptr.dtype.element_ty), column < STRIDE)
    else:
        labelled, _ = _capped(tl.load(logits_ptr + label).to(tl.float32), softcap, CAPPED)
        tops = tl.full((LANES,), _LOWEST, tl.float32)
        sums = tl.zeros((LANES,), tl.float32)
        spreads = tl.zeros((LANES,), tl.float32)
        masses = tl.zeros((LANES,), tl.float32)
        for index in range(blocks):
            column = offsets + index * block
            z, _slope = _capped(
                tl.load(logits_ptr + column, column < STRIDE, other=0.0).to(tl.float32), softcap, CAPPED
            )
            if SMOOTH:
                weights = tl.where(column < CLASSES, _weights(weight_ptr, column, CLASSES), 0.0)
                spreads += tl.sum(weights * (labelled - z), 1)
                masses += tl.sum(weights, 1)
            z = tl.where(column < CLASSES, z, float("-inf"))
            higher = tl.maximum(tops, tl.max(z, 1))
            sums = sums * tl.exp2((tops - higher) * LOG2_E) + tl.sum(tl.exp2((z - higher[:, None]) * LOG2_E), 1)
            tops = higher
        top = tl.max(tops, 0)
        total = tl.sum(sums * tl.exp2((tops - top) * LOG2_E), 0)

        hard = (1.0 - smoothing) * _weights(weight_ptr, label, CLASSES)
        soft = smoothing / CLASSES
        mass = hard + soft * tl.sum(masses, 0) if SMOOTH else hard
        loss = mass * (tl.log(total) + (top - labelled))
        if SMOOTH:
            loss += soft * tl.sum(spreads, 0)
        tl.store(loss_ptr + row, loss)

        if gain_ptr is not None:
            gain = tl.load(gain_ptr + row * gain_stride)
            share = tl.div_rn(mass, total)
            tl.debug_barrier()  # Every thread has read the label's logit.
            # Backwards: the blocks read last are the likeliest to be in the cache.
            for index in range(blocks):
                column = offsets + (blocks - 1 - index) * block
                stored = tl.load(logits_ptr + column, column < STRIDE, other=0.0, eviction_policy="evict_first")
                z, slope = _capped(stored.to(tl.float32), softcap, CAPPED)
                gradient = tl.exp2((z - top) * LOG2_E) * share - tl.where(column == label.to(tl.int32), hard, 0.0)
                if SMOOTH:
                    gradient -= soft * _weights(weight_ptr, column, CLASSES)
                gradient = tl.where(column < CLASSES, gradient * slope * gain, 0.0)
                tl.store(logits_ptr + column, gradient.to(logits_ptr.dtype.element_ty), column < STRIDE)
