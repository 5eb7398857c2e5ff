"""Carrying the state through a sequence's chunks, and its gradient back. `kernels.torch.delta_rule` has the formulas.

The state's columns do not depend on each other, so each program holds one part of them in its registers.
Both kernels begin with the fields of a `launch._Solved`. Any pointer to a state or a result may be None.
"""

import triton
import triton.language as tl

from fusewire.kernels.triton.delta_rule import chunks
from fusewire.kernels.triton.delta_rule.chunks import CHUNK, by_token, key_tile, pair_tile, product
from fusewire.kernels.triton.overlap import follow
from fusewire.runtime.launch import kernel


@triton.jit
def _locate(P: tl.constexpr):
    """This program's sequence, head and part. Neighbours read the same queries and keys, so they share the cache."""
    program = tl.program_id(0)
    return program // (P.parts * P.heads), program // P.parts % P.heads, program % P.parts


@triton.jit
def _callers_state(pointer, sequence, head, part, P: tl.constexpr):
    row, column = tl.arange(0, P.key_tile)[:, None], part * P.value_tile + tl.arange(0, P.value_tile)[None, :]
    pointer += (sequence.to(tl.int64) * P.heads + head) * (P.key_width * P.value_width)
    return pointer + (row * P.value_width + column), (row < P.key_width) & (column < P.value_width)


@triton.jit
def _load_state(pointer, sequence, head, part, P: tl.constexpr):
    state = tl.zeros((P.key_tile, P.value_tile), tl.float32)
    if pointer is not None:
        addresses, mask = _callers_state(pointer, sequence, head, part, P)
        state = tl.load(addresses, mask, 0.0).to(tl.float32)
    return state


@triton.jit
def _store_state(pointer, state, sequence, head, part, P: tl.constexpr):
    if pointer is not None:
        addresses, mask = _callers_state(pointer, sequence, head, part, P)
        tl.store(addresses, state.to(pointer.dtype.element_ty), mask)


@triton.jit
def _load_decays(since_start_ptr, written_ptr, own):
    """The share of the state that outlasts the chunk, then two columns."""
    surviving = tl.load(since_start_ptr + own * CHUNK + CHUNK - 1)
    return surviving, tl.load(by_token(since_start_ptr, own))[:, None], tl.load(by_token(written_ptr, own))[:, None]


@kernel
def carry_state(
    cu_seqlens_ptr,
    queries_ptr,
    keys_ptr,
    scores_ptr,
    inverses_ptr,
    since_start_ptr,
    written_ptr,
    v_ptr,
    initial_ptr,
    y_ptr,
    final_ptr,
    states_ptr,
    errors_ptr,
    tokens: tl.int32,
    scale: tl.float32,
    P: tl.constexpr,
    V_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    dtype: tl.constexpr = keys_ptr.dtype.element_ty
    sequence, head, part = _locate(P)
    first_slot, start, length = chunks.find_sequence(cu_seqlens_ptr, sequence, tokens)
    state = _load_state(initial_ptr, sequence, head, part, P)
    for chunk in tl.range(tl.cdiv(length, CHUNK), num_stages=P.stages):
        first, count = start + chunk * CHUNK, length - chunk * CHUNK
        own, shared = (first_slot + chunk) * P.heads + head, (first_slot + chunk) * P.key_heads + head // P.group
        surviving, since_start, written = _load_decays(since_start_ptr, written_ptr, own)
        k = tl.load(key_tile(keys_ptr, shared, P))
        v = chunks.load_values(v_ptr, first, count, head, part, V_STRIDE, P)
        before = state.to(dtype)
        if states_ptr is not None:
            tl.store(chunks.state_tile(states_ptr, own, part, P), before)
        unexplained = v.to(tl.float32) - since_start * product(k, before)
        if y_ptr is not None:
            y = product(tl.load(key_tile(queries_ptr, shared, P)), before) * (since_start * scale)
        errors = product(tl.load(pair_tile(inverses_ptr, own)), unexplained.to(dtype))
        if y_ptr is not None:
            y = product(tl.load(pair_tile(scores_ptr, own)), errors.to(dtype), y)
        state = product(tl.trans(k), (errors * written).to(dtype), state * surviving)
        if errors_ptr is not None:
            tl.store(chunks.error_tile(errors_ptr, own, part, P), errors.to(dtype))
        if y_ptr is not None:
            chunks.store_values(y_ptr, y, first, count, head, part, P.heads * P.value_width, P)
    _store_state(final_ptr, state, sequence, head, part, P)


@kernel
def carry_gradient(
    cu_seqlens_ptr,
    queries_ptr,
    keys_ptr,
    scores_ptr,
    inverses_ptr,
    since_start_ptr,
    written_ptr,
    dy_ptr,
    dfinal_ptr,
    dv_ptr,
    dinitial_ptr,
    dstates_ptr,
    tokens: tl.int32,
    scale: tl.float32,
    P: tl.constexpr,
    DY_STRIDE: tl.constexpr,
    DV_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """`dstates` gets the gradient of the state after each chunk."""
    follow(OVERLAP)
    dtype: tl.constexpr = keys_ptr.dtype.element_ty
    sequence, head, part = _locate(P)
    first_slot, start, length = chunks.find_sequence(cu_seqlens_ptr, sequence, tokens)
    grad, steps = _load_state(dfinal_ptr, sequence, head, part, P), tl.cdiv(length, CHUNK)
    for step in tl.range(steps, num_stages=P.stages):
        chunk = steps - 1 - step
        first, count = start + chunk * CHUNK, length - chunk * CHUNK
        own, shared = (first_slot + chunk) * P.heads + head, (first_slot + chunk) * P.key_heads + head // P.group
        surviving, since_start, written = _load_decays(since_start_ptr, written_ptr, own)
        k = tl.load(key_tile(keys_ptr, shared, P))
        dy = chunks.load_values(dy_ptr, first, count, head, part, DY_STRIDE, P)
        after = grad.to(dtype)
        tl.store(chunks.state_tile(dstates_ptr, own, part, P), after)
        derrors = product(tl.trans(tl.load(pair_tile(scores_ptr, own))), dy, written * product(k, after))
        dv = product(tl.trans(tl.load(pair_tile(inverses_ptr, own))), derrors.to(dtype))
        q = tl.load(key_tile(queries_ptr, shared, P))
        grad = product(tl.trans(q), (dy.to(tl.float32) * (since_start * scale)).to(dtype), grad * surviving)
        grad = product(tl.trans(k), (dv * -since_start).to(dtype), grad)
        chunks.store_values(dv_ptr, dv, first, count, head, part, DV_STRIDE, P)
    _store_state(dinitial_ptr, grad, sequence, head, part, P)
