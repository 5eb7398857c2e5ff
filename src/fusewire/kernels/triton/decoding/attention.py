"""Attention of one new token in each row over its cached keys.

A program serves the query heads of one key head. Where those are too few to fill the GPU, each row's keys are divided
among several programs, and a second launch joins their results.
"""

import functools
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewire.kernels.attention import ScoreRule
from fusewire.kernels.decoding import Movable
from fusewire.kernels.triton.functions import LOG2_E, tanh
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch, kernel

_PROGRAMS_PER_PROCESSOR, _MOST_PARTS, _TILE_BYTES = 3, 32, 2**14
# It stands for minus infinity, where that would give NaN.
_LOWEST = tl.constexpr(-1e30)


@dataclass(frozen=True)
class _Config:
    key_heads: int
    group: int
    width: int
    parts: int
    keys: int
    has_cap: bool

    @property
    def padded_group(self) -> int:
        return max(triton.next_power_of_2(self.group), 16)

    @property
    def padded_width(self) -> int:
        return max(triton.next_power_of_2(self.width), 16)


@triton.jit
def _exponents(products, scale, cap, C: tl.constexpr):
    return (cap * tanh(products * (scale / cap)) if C.has_cap else products * scale) * LOG2_E


@kernel
def attend_to_cache(
    q_ptr,
    k_ptr,
    v_ptr,
    sinks_ptr,
    address_ptr,
    slots_ptr,
    y_ptr,
    log_sums_ptr,
    rows: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    cap: tl.float32,
    C: tl.constexpr,
):
    part, pair = tl.program_id(0) % C.parts, tl.program_id(0) // C.parts
    row, key_head = pair // C.key_heads, pair % C.key_heads
    head, column = tl.arange(0, C.padded_group), tl.arange(0, C.padded_width)[None, :]
    is_head, is_column = head < C.group, column < C.width
    q = tl.load(q_ptr + (pair * C.group + head[:, None]) * C.width + column, is_head[:, None] & is_column, 0.0)
    half: tl.constexpr = C.key_heads * C.width
    cache_ptr = tl.multiple_of(tl.load(address_ptr).to(tl.pointer_type(k_ptr.dtype.element_ty)), 16)
    cache_ptr += tl.load(slots_ptr + row).to(tl.int64) * (2 * half) + key_head * C.width
    count = tl.load(slots_ptr + rows + row)
    seen = tl.minimum(count * tl.load(slots_ptr + 2 * rows + row), window)

    # The first part takes the new token from its inputs, so no program reads a slot that another one writes.
    largest, total = tl.full((C.padded_group,), _LOWEST, tl.float32), tl.zeros((C.padded_group,), tl.float32)
    y = tl.zeros((C.padded_group, C.padded_width), tl.float32)
    if part == 0:
        k = tl.load(k_ptr + pair * C.width + column, is_column, 0.0)
        v = tl.load(v_ptr + pair * C.width + column, is_column, 0.0)
        tl.store(cache_ptr + count.to(tl.int64) * (2 * half) + column, k, is_column)
        tl.store(cache_ptr + count.to(tl.int64) * (2 * half) + half + column, v, is_column)
        own = _exponents(tl.sum(q.to(tl.float32) * k.to(tl.float32), 1), scale, cap, C)
        largest = own
        if sinks_ptr is not None:
            sink = tl.load(sinks_ptr + key_head * C.group + head, is_head, 0.0).to(tl.float32) * LOG2_E
            largest = tl.maximum(own, sink)
            total = tl.exp2(sink - largest)
        total += tl.exp2(own - largest)
        y = tl.exp2(own - largest)[:, None] * v.to(tl.float32)

    share = tl.cdiv(tl.cdiv(seen, C.parts), C.keys) * C.keys
    begin = count - seen + part * share
    end = tl.minimum(begin + share, count)
    for start in range(begin, end, C.keys):
        key = start + tl.arange(0, C.keys)
        places, inside = cache_ptr + key[:, None].to(tl.int64) * (2 * half) + column, (key[:, None] < end) & is_column
        keys, values = tl.load(places, inside, 0.0), tl.load(places + half, inside, 0.0)
        scores = _exponents(tl.dot(q, tl.trans(keys), input_precision="ieee"), scale, cap, C)
        scores = tl.where(key[None, :] < end, scores, float("-inf"))
        higher = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(largest - higher)
        y = tl.dot(weights.to(values.dtype), values, y * shrink[:, None], input_precision="ieee")
        total, largest = total * shrink + tl.sum(weights, 1), higher

    place, total = (pair * C.group + head) * C.parts + part, tl.where(total == 0, 1.0, total)
    tl.store(y_ptr + place[:, None] * C.width + column, y / total[:, None], is_head[:, None] & is_column)
    if log_sums_ptr is not None:
        tl.store(log_sums_ptr + place, largest + tl.log2(total), is_head)


@kernel
def join_attention(parts_ptr, log_sums_ptr, y_ptr, C: tl.constexpr):
    part, column = tl.program_id(0) * C.parts + tl.arange(0, C.parts), tl.arange(0, C.padded_width)
    log_sums = tl.load(log_sums_ptr + part)
    weights = tl.exp2(log_sums - tl.max(log_sums))
    parts = tl.load(parts_ptr + part[:, None] * C.width + column[None, :], column[None, :] < C.width, 0.0)
    y = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(y_ptr + tl.program_id(0) * C.width + column, y, column < C.width)


@functools.cache
def _plan(key_heads: int, group: int, width: int, parts: int, itemsize: int, has_cap: bool) -> tuple[Launch, Launch]:
    row_bytes = triton.next_power_of_2(width) * itemsize
    config = _Config(key_heads, group, width, parts, min(max(_TILE_BYTES // row_bytes, 16), 64), has_cap)
    stages = 3 if config.keys * row_bytes <= _TILE_BYTES else 1
    return Launch(attend_to_cache, config, num_warps=4, num_stages=stages), Launch(join_attention, config, num_warps=2)


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cache: Movable, slots: Tensor, rule: ScoreRule
) -> Tensor:
    (rows, heads, width), key_heads, device = q.shape, k.shape[1], q.get_device()
    wanted = -(-_PROGRAMS_PER_PROCESSOR * devices.gpu(device).processors // (rows * key_heads))
    parts = min(triton.next_power_of_2(wanted), _MOST_PARTS)
    attend, join = _plan(key_heads, heads // key_heads, width, parts, q.itemsize, rule.soft_cap is not None)
    y = q.new_empty(q.shape)
    shares = y if parts == 1 else q.new_empty((rows, heads, parts, width), dtype=torch.float32)
    log_sums = None if parts == 1 else shares.new_empty(shares.shape[:3])
    tensors = q.contiguous(), k.contiguous(), v.contiguous(), sinks, cache.address, slots, shares, log_sums
    window = 2**31 - 1 if rule.window is None else rule.window
    attend(device, rows * key_heads * parts, tensors, rows, window, rule.scale, rule.soft_cap or 1.0)
    if parts > 1:
        join(device, rows * heads, (shares, log_sums, y))
    return y
