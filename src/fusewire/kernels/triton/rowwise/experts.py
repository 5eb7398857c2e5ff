"""The passes of a mixture of experts on Triton. No tensor is empty."""

import functools
import math
from collections.abc import Callable

import triton
import triton.language as tl
from torch import Tensor

from fusewire.kernels.experts import Gate, Route
from fusewire.kernels.triton.functions import value_and_slope
from fusewire.kernels.triton.rowwise.flat import flat_launch, places
from fusewire.runtime.launch import kernel
from fusewire.runtime.tensors import dense, empty_like


@triton.jit
def _load_parts(row_ptr, live, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        column = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
        pairs = tl.load(row_ptr + column, live & (column < 2 * WIDTH), 0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(pairs, (pairs.shape[0], COLUMNS, 2)))
    else:
        column = start + tl.arange(0, COLUMNS)[None, :]
        a = tl.load(row_ptr + column, live & (column < WIDTH), 0.0).to(tl.float32)
        b = tl.load(row_ptr + WIDTH + column, live & (column < WIDTH), 0.0).to(tl.float32)
    return a, b


@triton.jit
def _store_parts(row_ptr, a, b, live, start, WIDTH: tl.constexpr, COLUMNS: tl.constexpr, INTERLEAVED: tl.constexpr):
    if INTERLEAVED:
        column = 2 * start + tl.arange(0, 2 * COLUMNS)[None, :]
        tl.store(row_ptr + column, tl.reshape(tl.join(a, b), (a.shape[0], 2 * COLUMNS)), live & (column < 2 * WIDTH))
    else:
        column = start + tl.arange(0, COLUMNS)[None, :]
        tl.store(row_ptr + column, a, live & (column < WIDTH))
        tl.store(row_ptr + WIDTH + column, b, live & (column < WIDTH))


@kernel
def _gate(
    packed_ptr,
    bias_ptr,
    experts_ptr,
    scales_ptr,
    value_ptr,
    dpacked_ptr,
    dscales_ptr,
    rows: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    KIND: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    LIMIT: tl.constexpr,
    OFFSET: tl.constexpr,
):
    """With `dpacked`, `value` holds the incoming gradient at first."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    expert = tl.load(experts_ptr + row, row < rows, -1).to(tl.int64)
    # Whatever the other rows hold is read as zeros, which every gate keeps.
    is_here = expert >= 0
    scale = tl.load(scales_ptr + row, is_here, 0.0)
    dscale = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        a, b = _load_parts(packed_ptr + row * (2 * WIDTH), is_here, start, WIDTH, COLUMNS, INTERLEAVED)
        if bias_ptr is not None:
            a_bias, b_bias = _load_parts(bias_ptr + expert * (2 * WIDTH), is_here, start, WIDTH, COLUMNS, INTERLEAVED)
            a, b = a + a_bias, b + b_bias
        if LIMIT is not None:
            a_is_cut, b_is_cut = a > LIMIT, tl.abs(b) > LIMIT
            a, b = tl.where(a_is_cut, LIMIT, a), tl.where(b_is_cut, tl.where(b < 0, -LIMIT, LIMIT), b)
        activation, slope = value_and_slope(a, KIND)
        b += OFFSET
        value, addresses = activation * b, value_ptr + row * WIDTH + column
        if dpacked_ptr is not None:
            g = tl.load(addresses, is_here & (column < WIDTH), 0.0).to(tl.float32)
            dscale += value * g
            da, db = g * scale * b * slope, g * scale * activation
            if LIMIT is not None:
                da, db = tl.where(a_is_cut, 0.0, da), tl.where(b_is_cut, 0.0, db)
            _store_parts(dpacked_ptr + row * (2 * WIDTH), da, db, row < rows, start, WIDTH, COLUMNS, INTERLEAVED)
            tl.debug_barrier()  # Another thread may be the one to overwrite what this one has read.
        tl.store(addresses, value * scale, (row < rows) & (column < WIDTH))
    if dpacked_ptr is not None:
        tl.store(dscales_ptr + row, tl.sum(dscale, 1)[:, None], row < rows)


@kernel
def _combine(
    x_ptr,
    rows_ptr,
    out_ptr,
    tokens: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
):
    token, column, inside = places(tokens, WIDTH, ROWS, COLUMNS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for choice in tl.static_range(CHOICES):
        row = tl.load(rows_ptr + token * CHOICES + choice, token < tokens, -1).to(tl.int64)
        total += tl.load(x_ptr + row * WIDTH + column, inside & (row >= 0), 0.0).to(tl.float32)
    tl.store(out_ptr + token * WIDTH + column, total, inside)


@kernel
def _spread(
    x_ptr,
    rows_ptr,
    out_ptr,
    tokens: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHOICES: tl.constexpr,
):
    """A token is read once, where a gather would read it for each of its choices."""
    token, column, inside = places(tokens, WIDTH, ROWS, COLUMNS)
    values = tl.load(x_ptr + token * WIDTH + column, inside)
    for choice in tl.static_range(CHOICES):
        row = tl.load(rows_ptr + token * CHOICES + choice, token < tokens, -1).to(tl.int64)
        tl.store(out_ptr + row * WIDTH + column, values, inside & (row >= 0))


@functools.cache
def _gate_plan(width: int, gate: Gate) -> Callable[..., None]:
    limit = gate.limit if gate.limit < math.inf else None
    return flat_launch(_gate, width, gate.kind, gate.interleaved, limit, gate.offset, whole_rows=True)


_combine_plan = functools.cache(functools.partial(flat_launch, _combine))
_spread_plan = functools.cache(functools.partial(flat_launch, _spread))


def gate_fwd(gate: Gate, packed: Tensor, bias: Tensor | None, experts: Tensor, scales: Tensor) -> Tensor:
    value = packed.new_empty((len(packed), packed.shape[1] // 2))
    tensors = packed, dense(bias), experts, scales, value, None, None
    _gate_plan(value.shape[1], gate)(packed.get_device(), len(packed), tensors)
    return value


def gate_bwd(
    gate: Gate, grad: Tensor, packed: Tensor, bias: Tensor | None, experts: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dpacked, dscales, inputs = empty_like(packed), empty_like(scales), map(dense, (packed, bias, experts, scales))
    _gate_plan(grad.shape[1], gate)(packed.get_device(), len(packed), (*inputs, grad, dpacked, dscales))
    return dpacked, dscales, grad


def combine_rows(x: Tensor, rows: Tensor) -> Tensor:
    out = x.new_empty((len(rows), x.shape[1]))
    _combine_plan(x.shape[1], rows.shape[1])(x.get_device(), len(rows), (x, rows.contiguous(), out))
    return out


def spread_rows(x: Tensor, way: Route) -> Tensor:
    out = x.new_empty((len(way.tokens), x.shape[1]))
    _spread_plan(x.shape[1], way.rows.shape[1])(x.get_device(), len(x), (x.contiguous(), way.rows.contiguous(), out))
    return out
