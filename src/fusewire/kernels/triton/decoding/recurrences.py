"""The causal convolution and the gated delta rule for one new token in each row. Both update their state in place."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from fusewire.kernels.decoding import Movable
from fusewire.kernels.delta_rule import NORM_EPS
from fusewire.kernels.triton.functions import value_and_slope
from fusewire.runtime.launch import Launch, kernel

_CHANNELS, _STATE_TILE = 512, 4096
_NORM_EPS = tl.constexpr(NORM_EPS)


@kernel
def conv_step(
    x_ptr,
    weight_ptr,
    bias_ptr,
    address_ptr,
    y_ptr,
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
):
    across: tl.constexpr = (CHANNELS + BLOCK - 1) // BLOCK
    row, channel = tl.program_id(0) // across, tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    state_ptr = tl.multiple_of(tl.load(address_ptr).to(tl.pointer_type(x_ptr.dtype.element_ty)), 16)
    state_ptr, inside = state_ptr + row * ((WIDTH - 1) * CHANNELS) + channel, channel < CHANNELS
    newer = tl.load(x_ptr + row * CHANNELS + channel, inside)
    total = newer.to(tl.float32) * tl.load(weight_ptr + channel * WIDTH + (WIDTH - 1), inside).to(tl.float32)
    for age in tl.static_range(1, WIDTH):
        older = tl.load(state_ptr + (WIDTH - 1 - age) * CHANNELS, inside)
        total += older.to(tl.float32) * tl.load(weight_ptr + channel * WIDTH + (WIDTH - 1 - age), inside).to(tl.float32)
        tl.debug_barrier()  # Another thread may be the one that stores what this one has loaded.
        tl.store(state_ptr + (WIDTH - 1 - age) * CHANNELS, newer, inside)
        newer = older
    if bias_ptr is not None:
        total += tl.load(bias_ptr + channel, inside).to(tl.float32)
    if ACTIVATION is not None:
        total, _ = value_and_slope(total, ACTIVATION)
    tl.store(y_ptr + row * CHANNELS + channel, total, inside)


@triton.jit
def _normalized(pointer, inside):
    x = tl.load(pointer, inside, 0.0).to(tl.float32)
    return (x * tl.rsqrt(tl.sum(x * x) + _NORM_EPS))[:, None]


@kernel
def delta_rule_step(
    q_ptr,
    k_ptr,
    v_ptr,
    g_ptr,
    beta_ptr,
    address_ptr,
    y_ptr,
    q_stride: tl.int64,
    k_stride: tl.int64,
    v_stride: tl.int64,
    scale: tl.float32,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PADDED_K: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    across: tl.constexpr = (V + COLUMNS - 1) // COLUMNS
    pair, column = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    row, head, key = pair // HEADS, pair % HEADS, tl.arange(0, PADDED_K)
    q = _normalized(q_ptr + row * q_stride + head // GROUP * K + key, key < K)
    k = _normalized(k_ptr + row * k_stride + head // GROUP * K + key, key < K)
    v = tl.load(v_ptr + row * v_stride + head * V + column, column < V, 0.0).to(tl.float32)
    state_ptr = tl.multiple_of(tl.load(address_ptr).to(tl.pointer_type(tl.float32)), 16) + pair.to(tl.int64) * (K * V)
    state_ptr, inside = state_ptr + key[:, None] * V + column[None, :], (key[:, None] < K) & (column[None, :] < V)
    state = tl.load(state_ptr, inside, 0.0) * tl.exp(tl.load(g_ptr + pair).to(tl.float32))
    state += k * (tl.load(beta_ptr + pair).to(tl.float32) * (v - tl.sum(k * state, 0)))[None, :]
    tl.store(state_ptr, state, inside)
    tl.store(y_ptr + pair * V + column, tl.sum(q * state, 0) * scale, column < V)


@functools.cache
def _conv_plan(channels: int, width: int, activation: str | None) -> Launch:
    return Launch(conv_step, channels, width, activation, _CHANNELS, num_warps=4)


def decode_conv(x: Tensor, weight: Tensor, bias: Tensor | None, state: Movable, activation: str | None) -> Tensor:
    y, launch = x.new_empty(x.shape), _conv_plan(*weight.shape, activation)
    programs = len(x) * -(-x.shape[1] // _CHANNELS)
    launch(x.get_device(), programs, (x.contiguous(), weight.contiguous(), bias, state.address, y))
    return y


@functools.cache
def _delta_rule_plan(heads: int, group: int, key_width: int, width: int) -> tuple[Launch, int]:
    """The launch, and its programs for one head."""
    padded = triton.next_power_of_2(key_width)
    columns = min(max(_STATE_TILE // padded, 4), triton.next_power_of_2(width))
    return Launch(delta_rule_step, heads, group, key_width, width, padded, columns, num_warps=4), -(-width // columns)


def decode_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Movable) -> Tensor:
    (rows, heads, width), key_width = v.shape, k.shape[2]
    q, k, v = [x if x[0].is_contiguous() else x.contiguous() for x in (q, k, v)]
    launch, across = _delta_rule_plan(heads, heads // k.shape[1], key_width, width)
    y = v.new_empty(v.shape)
    tensors = q, k, v, g.contiguous(), beta.contiguous(), state.address, y
    launch(v.get_device(), rows * heads * across, tensors, q.stride(0), k.stride(0), v.stride(0), key_width**-0.5)
    return y
