"""Triton kernels of AdamW.

`slots_ptr` has a row of `SLOT_COLUMNS` per tensor, and `groups_ptr` a row of `GROUP_COLUMNS` per parameter
group, with numbers as the bits of float64. `rates_ptr` has three float32 per tensor, from `prepare`.
"""

import triton
import triton.language as tl

from fusewire.kernels.triton import hashing
from fusewire.kernels.triton.multi_tensor.kernels import (
    CHUNK,
    RAGGED,
    block,
    clip_factor,
    extent,
    is_whole,
    locate,
    store_sums,
)
from fusewire.runtime.launch import kernel

SLOT_COLUMNS = tl.constexpr(8)
GROUP_COLUMNS = tl.constexpr(8)
PARAM, EXP_AVG, EXP_AVG_SQ, MAX_EXP_AVG_SQ, STEP, GROUP, PLACE, FULL_SIZE = map(tl.constexpr, range(8))
LR, BETA1, BETA2, EPS, WEIGHT_DECAY, MAXIMIZE, STOCHASTIC_ROUNDING, LR_ADDRESS = map(tl.constexpr, range(8))
_WHOLE = tl.constexpr(2048)


@triton.jit
def _number(group, COLUMN: tl.constexpr):
    return tl.load(group + COLUMN).to(tl.float64, bitcast=True)


@triton.jit
def _step_pointer(slot):
    return tl.load(slot + STEP).to(tl.pointer_type(tl.float32))


@triton.jit
def _correction(beta, step):
    return 1 - tl.exp(tl.log(beta) * step.to(tl.float64))


@triton.jit
def _verdict(scale_ptr, found_inf_ptr, statistics_ptr, max_norm, CLIP: tl.constexpr):
    """Whether to take the step, and the gradients' factor."""
    proceed, factor = tl.full((), True, tl.int1), tl.full((), 1.0, tl.float32)
    if scale_ptr is not None:
        factor = tl.div_rn(factor, tl.load(scale_ptr).to(tl.float32))
    if found_inf_ptr is not None:
        proceed &= tl.load(found_inf_ptr) == 0
    if statistics_ptr is not None:
        proceed &= tl.load(statistics_ptr + 1) == 0
        if CLIP:
            proceed &= tl.load(statistics_ptr) < float("inf")
            factor *= clip_factor(statistics_ptr, max_norm)
    return proceed, factor


@triton.jit
def _if_present(mask, address):
    """Outside the groups with `amsgrad`, the largest second moment has address 0."""
    return mask & (tl.zeros(mask.shape, tl.int64) + address != 0)


@triton.jit
def _load(address, like_ptr, start, remaining, BLOCK: tl.constexpr):
    pointers, mask = block(address, like_ptr, start, remaining, BLOCK)
    return tl.load(pointers, _if_present(mask, address), other=0.0).to(tl.float32)


@triton.jit
def _second_moments(addresses, grad, group, like_ptr, start, remaining, BLOCK: tl.constexpr, AMSGRAD: tl.constexpr):
    beta2 = _number(group, BETA2)
    second = _load(addresses[3], like_ptr, start, remaining, BLOCK) * beta2.to(tl.float32)
    second += grad * grad * (1 - beta2).to(tl.float32)
    if AMSGRAD:
        largest = _load(addresses[4], like_ptr, start, remaining, BLOCK)
        return second, tl.where(largest > second, largest, second)
    else:
        return second, second


@triton.jit
def _open(layout_ptr, slots_ptr, grads_ptr, groups_ptr, count):
    """This program's chunk: its tensor's rows, the addresses of gradient, parameter and moments, and its extent."""
    tensor, start, remaining = locate(layout_ptr, count, tl.program_id(0))
    slot = slots_ptr + tensor * SLOT_COLUMNS
    grad, param, first = tl.load(grads_ptr + tensor), tl.load(slot + PARAM), tl.load(slot + EXP_AVG)
    second, largest = tl.load(slot + EXP_AVG_SQ), tl.load(slot + MAX_EXP_AVG_SQ)
    whole = is_whole(grad | param | first | second | largest, remaining)
    group = groups_ptr + tl.load(slot + GROUP) * GROUP_COLUMNS
    return tensor, slot, group, (grad, param, first, second, largest), start, remaining, whole


@triton.jit
def _ratio_chunk(
    addresses, slot, group, like_ptr, start, remaining, factor, BLOCK: tl.constexpr, AMSGRAD: tl.constexpr
):
    inverse = (1 / _correction(_number(group, BETA2), tl.load(_step_pointer(slot)) + 1)).to(tl.float32)
    least = (_number(group, EPS) * _number(group, EPS)).to(tl.float32)
    sums = tl.zeros((BLOCK,), tl.float32)
    for offset in range(0, extent(remaining, BLOCK), BLOCK):
        grad = _load(addresses[0], like_ptr, start + offset, remaining - offset, BLOCK) * factor
        divisor = _second_moments(addresses, grad, group, like_ptr, start + offset, remaining - offset, BLOCK, AMSGRAD)[
            1
        ]
        ratio = grad * grad / tl.maximum(divisor * inverse, least)
        sums += tl.where(ratio == ratio, ratio, 0.0)
    return tl.sum(sums)


@kernel
def ratios(
    layout_ptr,
    slots_ptr,
    grads_ptr,
    groups_ptr,
    like_ptr,
    scale_ptr,
    found_inf_ptr,
    statistics_ptr,
    partial_ptr,
    count: tl.int64,
    max_norm: tl.float32,
    CLIP: tl.constexpr,
    AMSGRAD: tl.constexpr,
):
    """StableAdamW: each chunk's sum of g² over the new, corrected second moment."""
    _, factor = _verdict(scale_ptr, found_inf_ptr, statistics_ptr, max_norm, CLIP)
    _, slot, group, addresses, start, remaining, whole = _open(layout_ptr, slots_ptr, grads_ptr, groups_ptr, count)
    if whole:
        found = _ratio_chunk(addresses, slot, group, like_ptr, start, remaining, factor, _WHOLE, AMSGRAD)
    else:
        found = _ratio_chunk(addresses, slot, group, like_ptr, start, remaining, factor, RAGGED, AMSGRAD)
    tl.store(partial_ptr + tl.program_id(0), found)


@triton.jit
def _tensor_sum(layout_ptr, partial_ptr, count):
    tensor = tl.program_id(0)
    first, chunks = tl.load(layout_ptr + count + tensor), tl.cdiv(tl.load(layout_ptr + tensor), CHUNK)
    sums = tl.zeros((512,), tl.float32)
    for offset in range(0, chunks, 512):
        index = tl.arange(0, 512) + offset
        sums += tl.load(partial_ptr + first + index, index < chunks, other=0.0)
    return tl.sum(sums)


@kernel
def tensor_sums(layout_ptr, partial_ptr, sums_ptr, count: tl.int64):
    tl.store(sums_ptr + tl.program_id(0), _tensor_sum(layout_ptr, partial_ptr, count))


@kernel
def prepare(
    layout_ptr,
    slots_ptr,
    groups_ptr,
    scale_ptr,
    found_inf_ptr,
    statistics_ptr,
    partial_ptr,
    sums_ptr,
    rates_ptr,
    count: tl.int64,
    max_norm: tl.float32,
    CLIP: tl.constexpr,
):
    """One warp per tensor counts the step, and works out its decay, its rate and its second moment's correction.

    StableAdamW's ratios come per chunk in `partial`, or per tensor in `sums`.
    """
    if _verdict(scale_ptr, found_inf_ptr, statistics_ptr, max_norm, CLIP)[0]:
        tensor = tl.program_id(0)
        slot = slots_ptr + tensor * SLOT_COLUMNS
        group = groups_ptr + tl.load(slot + GROUP) * GROUP_COLUMNS
        lr, lr_address = _number(group, LR), tl.load(group + LR_ADDRESS)
        if lr_address != 0:
            lr = tl.load(lr_address.to(tl.pointer_type(tl.float32))).to(tl.float64)
        if partial_ptr is not None or sums_ptr is not None:
            ratio_sum = _tensor_sum(layout_ptr, partial_ptr, count) if sums_ptr is None else tl.load(sums_ptr + tensor)
            size = tl.maximum(tl.load(slot + FULL_SIZE), 1).to(tl.float32)
            lr /= tl.maximum(tl.sqrt_rn(ratio_sum / size), 1.0).to(tl.float64)
        step = tl.load(_step_pointer(slot)) + 1
        tl.store(_step_pointer(slot), step)
        tl.store(rates_ptr + 3 * tensor, (1 - lr * _number(group, WEIGHT_DECAY)).to(tl.float32))
        tl.store(rates_ptr + 3 * tensor + 1, (lr / _correction(_number(group, BETA1), step)).to(tl.float32))
        tl.store(rates_ptr + 3 * tensor + 2, (1 / tl.sqrt(_correction(_number(group, BETA2), step))).to(tl.float32))


@triton.jit
def _store(
    address,
    value,
    slot,
    group,
    like_ptr,
    start,
    remaining,
    BLOCK: tl.constexpr,
    ROLE: tl.constexpr,
    ROUND: tl.constexpr,
):
    if ROUND:
        step, salt = tl.load(_step_pointer(slot)).to(tl.uint32), (4 * tl.load(slot + PLACE) + ROLE).to(tl.uint32)
        noise = hashing.sequence(hashing.mix(hashing.mix(step) + salt), start + tl.arange(0, BLOCK)) & 0xFFFF
        rounded = ((value.to(tl.uint32, bitcast=True) + noise) >> 16 << 16).to(tl.float32, bitcast=True)
        value = tl.where((tl.load(group + STOCHASTIC_ROUNDING) != 0) & (tl.abs(value) < float("inf")), rounded, value)
    pointers, mask = block(address, like_ptr, start, remaining, BLOCK)
    tl.store(pointers, value.to(like_ptr.dtype.element_ty), _if_present(mask, address))


@triton.jit
def _update_chunk(
    addresses,
    slot,
    group,
    rates,
    like_ptr,
    partial_ptr,
    chunk_start,
    chunk_remaining,
    factor,
    BLOCK: tl.constexpr,
    AMSGRAD: tl.constexpr,
    ROUND: tl.constexpr,
):
    decay, rate, correction = tl.load(rates), tl.load(rates + 1), tl.load(rates + 2)
    beta1, eps = _number(group, BETA1), _number(group, EPS).to(tl.float32)
    factor = tl.where(tl.load(group + MAXIMIZE) != 0, -factor, factor)
    squares, faults = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for offset in range(0, extent(chunk_remaining, BLOCK), BLOCK):
        start, remaining = chunk_start + offset, chunk_remaining - offset
        grad = _load(addresses[0], like_ptr, start, remaining, BLOCK) * factor
        param = _load(addresses[1], like_ptr, start, remaining, BLOCK)
        first = _load(addresses[2], like_ptr, start, remaining, BLOCK)
        second, divisor = _second_moments(addresses, grad, group, like_ptr, start, remaining, BLOCK, AMSGRAD)
        first = first * beta1.to(tl.float32) + grad * (1 - beta1).to(tl.float32)
        param = param * decay - rate * first / (tl.sqrt_rn(divisor) * correction + eps)
        _store(addresses[1], param, slot, group, like_ptr, start, remaining, BLOCK, 0, ROUND)
        _store(addresses[2], first, slot, group, like_ptr, start, remaining, BLOCK, 1, ROUND)
        _store(addresses[3], second, slot, group, like_ptr, start, remaining, BLOCK, 2, ROUND)
        if AMSGRAD:
            _store(addresses[4], divisor, slot, group, like_ptr, start, remaining, BLOCK, 3, ROUND)
        squares += grad * grad
        faults += grad * 0.0
    if partial_ptr is not None:
        store_sums(partial_ptr, squares, faults)


@kernel
def update(
    layout_ptr,
    slots_ptr,
    grads_ptr,
    groups_ptr,
    like_ptr,
    scale_ptr,
    found_inf_ptr,
    statistics_ptr,
    rates_ptr,
    partial_ptr,
    count: tl.int64,
    max_norm: tl.float32,
    CLIP: tl.constexpr,
    AMSGRAD: tl.constexpr,
    ROUND: tl.constexpr,
):
    """The step itself. Given `partial`, it also measures the gradients."""
    proceed, factor = _verdict(scale_ptr, found_inf_ptr, statistics_ptr, max_norm, CLIP)
    tensor, slot, group, addresses, start, remaining, whole = _open(layout_ptr, slots_ptr, grads_ptr, groups_ptr, count)
    rates = rates_ptr + 3 * tensor
    if proceed & whole:
        _update_chunk(
            addresses, slot, group, rates, like_ptr, partial_ptr, start, remaining, factor, _WHOLE, AMSGRAD, ROUND
        )
    elif proceed:
        _update_chunk(
            addresses, slot, group, rates, like_ptr, partial_ptr, start, remaining, factor, RAGGED, AMSGRAD, ROUND
        )
