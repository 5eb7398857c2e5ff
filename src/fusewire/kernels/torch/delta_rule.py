"""The gated delta rule in plain PyTorch, chunk by chunk: the specification, and what serves the CPU.

`kernels.delta_rule` describes the tensors. Token by token, with `S` the state of one head:

    S = exp(g) · S;   error = v - Sᵀk;   S = S + beta · k ⊗ error;   output = scale · Sᵀq

Within a chunk, each error depends linearly on the earlier ones, so one triangular inverse gives them all:

    errors = (I + overlaps · beta)⁻¹ (v - since_start · k S)
    output = since_start · q S + scores (beta · errors)
    next S = exp(Σg) · S + (until_end · k)ᵀ (beta · errors)
"""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from fusewire.kernels.delta_rule import (
    CHUNK,
    LEAST_KEY_WIDTH,
    NORM_EPS,
    SHORT_CHUNK,
    DeltaRuleGradients,
    DeltaRuleKept,
    DeltaRuleResult,
    count_slots,
)
from fusewire.runtime.tensors import widened


class _Slots(NamedTuple):
    """Where the chunks lie. A lane is a row of the batch, and its slots are worked through in order."""

    # [lanes, slots, chunk]: the token at each place, or the number of tokens where there is none.
    tokens: Tensor
    # [tokens] or [batch, seq]: the place of each token.
    places: Tensor
    # [lanes, slots] each: a slot's sequence, and whether it is that sequence's first or last.
    sequences: Tensor
    is_first: Tensor
    is_last: Tensor
    # [sequences] each, counted over all lanes.
    firsts: Tensor
    lasts: Tensor


class _Chunks(NamedTuple):
    """All that does not depend on the state, as [lanes, slots, key heads, heads of each or 1, chunk, columns]."""

    # Normalised if that was asked for, and `q` scaled.
    q: Tensor
    k: Tensor
    # The factors that made them so.
    q_factor: Tensor
    k_factor: Tensor
    v: Tensor
    beta: Tensor
    # The decay from the chunk's start to a token, from a token to its end, and from a column's token to a row's.
    since_start: Tensor
    until_end: Tensor
    between: Tensor
    # The decayed products of queries with keys, and of keys with earlier keys.
    scores: Tensor
    overlaps: Tensor
    inverse: Tensor


def _find_slots(k: Tensor, v: Tensor, cu_seqlens: Tensor | None) -> _Slots:
    lanes, length = v.shape[0] if v.ndim == 4 else 1, v.shape[-3]
    chunk = max(1, min(CHUNK if k.shape[-1] >= LEAST_KEY_WIDTH else SHORT_CHUNK, length))
    token = torch.arange(lanes * length, device=v.device)
    if cu_seqlens is None:
        slots = max(1, (length + chunk - 1) // chunk)
        sequence = torch.arange(lanes + 1, device=v.device)
        bounds, firsts = sequence * length, sequence * slots
    else:
        slots, bounds = count_slots(length, cu_seqlens.shape[0] - 1, chunk), cu_seqlens.long().contiguous()
        firsts = bounds // chunk + torch.arange(bounds.shape[0], device=v.device)
    slot = torch.arange(lanes * slots, device=v.device).view(lanes, slots)
    sequences = torch.searchsorted(firsts[1:], slot, right=True)
    starts = bounds[sequences] + (slot - firsts[sequences]) * chunk
    tokens = starts[..., None] + torch.arange(chunk, device=v.device)
    tokens = torch.where(tokens < bounds[sequences + 1, None], tokens, lanes * length)
    places = token + (firsts * chunk - bounds)[torch.searchsorted(bounds[1:], token, right=True)]
    places, lasts = places.view(v.shape[:-2]), firsts[1:] - 1
    return _Slots(tokens, places, sequences, slot == firsts[sequences], slot == lasts[sequences], firsts[:-1], lasts)


def _by_key_head(x: Tensor, dim: int, key_heads: int) -> Tensor:
    return x.reshape(*x.shape[:dim], key_heads, x.shape[dim] // max(key_heads, 1), *x.shape[dim + 1 :])


def _to_chunks(x: Tensor, slots: _Slots, key_heads: int, dtype: torch.dtype) -> Tensor:
    """Places without a token hold zeros, which leave the state as it is."""
    rows = x.reshape(slots.places.numel(), *x.shape[-2:])
    rows = torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))])
    return _by_key_head(rows[slots.tokens].transpose(2, 3).to(dtype).contiguous(), 2, key_heads)


def _to_tokens(chunks: Tensor, slots: _Slots, like: Tensor) -> Tensor:
    rows = chunks.to(like.dtype).permute(0, 1, 4, 2, 3, 5)
    return rows.reshape(slots.tokens.numel(), *like.shape[slots.places.ndim :]).contiguous()[slots.places]


def _pick_states(states: list[Tensor], slots: Tensor) -> Tensor:
    stacked = torch.stack(states, 1)
    lanes, count, key_heads, group, *widths = stacked.shape
    return stacked.reshape(lanes * count, key_heads * group, *widths).index_select(0, slots)


def _restarted(state: Tensor, restarts: Tensor, given: Tensor | None, sequences: Tensor) -> Tensor:
    """A choice and not a product, so that a NaN stays in its sequence."""
    fresh = 0.0 if given is None else given[sequences].to(state.dtype).reshape(state.shape)
    return torch.where(restarts[:, None, None, None, None], fresh, state)


def _norm_factor(x: Tensor, normalize: bool) -> Tensor:
    return (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() if normalize else x.new_ones(())


def _solve_chunks(
    inputs: tuple[Tensor, ...], slots: _Slots, scale: float, normalize_qk: bool, dtype: torch.dtype
) -> _Chunks:
    q, k, v, g, beta = inputs
    q, k, v, g, beta = (_to_chunks(x, slots, q.shape[-2], dtype) for x in (q, k, v, g[..., None], beta[..., None]))
    q_factor, k_factor = scale * _norm_factor(q, normalize_qk), _norm_factor(k, normalize_qk)
    q, k = q * q_factor, k * k_factor
    # Each span is summed by itself. A difference of running sums would lose a weak decay that follows a strong one.
    between = g.expand(*g.shape[:-1], g.shape[-2]).tril(-1).cumsum(-2).exp().tril()
    scores, overlaps = (q @ k.mT) * between, (k @ k.mT).tril(-1) * between
    identity = torch.eye(g.shape[-2], dtype=dtype, device=v.device)
    inverse = torch.linalg.solve_triangular(overlaps * beta.mT, identity, upper=False, unitriangular=True)
    since_start, until_end = g.cumsum(-2).exp(), between[..., -1:, :].mT
    return _Chunks(q, k, q_factor, k_factor, v, beta, since_start, until_end, between, scores, overlaps, inverse)


def _zero_state(chunks: _Chunks) -> Tensor:
    lanes, _, key_heads, group, _, width = chunks.v.shape
    return chunks.v.new_zeros((lanes, key_heads, group, chunks.k.shape[-1], width))


def _carry_state(chunks: _Chunks, slots: _Slots, initial_state: Tensor | None) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The state before each chunk, the errors, and the state after each chunk."""
    state, before, errors, after = _zero_state(chunks), [], [], []
    parts = (chunks.k, chunks.v, chunks.inverse, chunks.since_start, chunks.until_end * chunks.beta)
    for slot, (k, v, inverse, since_start, written) in enumerate(zip(*[x.unbind(1) for x in parts], strict=True)):
        state = _restarted(state, slots.is_first[:, slot], initial_state, slots.sequences[:, slot])
        before.append(state)
        errors.append(inverse @ (v - since_start * (k @ state)))
        state = since_start[..., -1:, :] * state + k.mT @ (written * errors[-1])
        after.append(state)
    return torch.stack(before, 1), torch.stack(errors, 1), after


def _without_autocast(x: Tensor) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if x.is_meta else torch.autocast(x.device.type, enabled=False)


def delta_rule_fwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    scale: float,
    normalize_qk: bool,
    return_state: bool = False,
    keep: bool = False,
) -> DeltaRuleResult:
    """`keep` says that a backward pass will follow, which is faster if it is given the result's `kept`."""
    with _without_autocast(v):
        slots = _find_slots(k, v, cu_seqlens)
        chunks = _solve_chunks((q, k, v, g, beta), slots, scale, normalize_qk, widened(q, k, v, g, beta, initial_state))
        states, errors, after = _carry_state(chunks, slots, initial_state)
        output = chunks.since_start * (chunks.q @ states) + chunks.scores @ (chunks.beta * errors)
    return DeltaRuleResult(
        _to_tokens(output, slots, v), _pick_states(after, slots.lasts) if return_state else None, None
    )


def _carry_gradient(
    chunks: _Chunks, slots: _Slots, dy: Tensor, dstate: Tensor | None
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The gradients of the state after each chunk, of the values, and of the state before each chunk."""
    grad, after, dv, before = _zero_state(chunks), [], [], []
    dwrites, dreads = chunks.scores.mT @ dy, chunks.q.mT @ (chunks.since_start * dy)
    for slot in reversed(range(dy.shape[1])):
        k, since_start = chunks.k[:, slot], chunks.since_start[:, slot]
        grad = _restarted(grad, slots.is_last[:, slot], dstate, slots.sequences[:, slot])
        after.append(grad)
        derrors = chunks.beta[:, slot] * (dwrites[:, slot] + chunks.until_end[:, slot] * (k @ grad))
        dv.append(chunks.inverse[:, slot].mT @ derrors)
        grad = since_start[..., -1:, :] * grad + dreads[:, slot] - k.mT @ (since_start * dv[-1])
        before.append(grad)
    return torch.stack(after[::-1], 1), torch.stack(dv[::-1], 1), before[::-1]


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True)


def _through_norm(grad: Tensor, x: Tensor, factor: Tensor, normalize: bool, length: float = 1.0) -> Tensor:
    """`x` is the result: the input times `factor`, which gives it this length if it was normalised."""
    grad = grad.sum(3, keepdim=True)
    return factor * (grad - x * _row_dots(grad, x) / length**2 if normalize and length else grad)


def delta_rule_bwd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    dy: Tensor,
    dstate: Tensor | None,
    kept: DeltaRuleKept | None,
    scale: float,
    normalize_qk: bool,
    into: tuple[Tensor, Tensor, Tensor] | None = None,
) -> DeltaRuleGradients:
    """`dstate` is the final state's gradient. Without `kept`, the states are computed again.

    The gradients of `q`, `k` and `v` are written `into` any tensors given, which must not overlap another argument.
    """
    with _without_autocast(v):
        slots, wide = _find_slots(k, v, cu_seqlens), widened(q, k, v, g, beta, initial_state)
        chunks = _solve_chunks((q, k, v, g, beta), slots, scale, normalize_qk, wide)
        states, errors, _ = _carry_state(chunks, slots, initial_state)
        dy = _to_chunks(dy, slots, q.shape[-2], wide)
        dstates, dv, dbefore = _carry_gradient(chunks, slots, dy, dstate)

        # Through the state, which queries read, and keys both read and write. Beta is left out of all that it scales.
        dq = chunks.since_start * (dy @ states.mT)
        dk_read = -chunks.since_start * (dv @ states.mT)
        dk_written = chunks.until_end * (errors @ dstates.mT)
        read, written = _row_dots(dq, chunks.q) + _row_dots(dk_read, chunks.k), _row_dots(dk_written, chunks.k)
        carried = chunks.since_start[..., -1:, :] * (states * dstates).sum((-2, -1), keepdim=True)

        # Through the pairs of tokens within a chunk.
        dscores, doverlaps = dy @ errors.mT, -(dv @ errors.mT).tril(-1)
        pairs, weights = dscores * chunks.scores + doverlaps * chunks.overlaps, chunks.between * chunks.beta.mT
        dqk, dkk = dscores * weights, doverlaps * weights
        dq = dq + dqk @ chunks.k
        dk = dk_read + chunks.beta * dk_written + dqk.mT @ chunks.q + (dkk + dkk.mT) @ chunks.k
        dbeta = written + pairs.sum(-2)[..., None]

        # A token's decay acts on all that was written before it, and is read by it, after it or in a later chunk.
        later = (pairs.flip(-2).cumsum(-2).flip(-2) + written.mT).tril(-1)
        dg = later @ chunks.beta + read.flip(-2).cumsum(-2).flip(-2) + carried

    dq = _through_norm(dq, chunks.q, chunks.q_factor, normalize_qk, scale)
    dk = _through_norm(dk, chunks.k, chunks.k_factor, normalize_qk)
    dq, dk, dv, dg, dbeta = (
        _to_tokens(grad, slots, x) for grad, x in ((dq, q), (dk, k), (dv, v), (dg, g), (dbeta, beta))
    )
    if into is not None:
        dq, dk, dv = into[0].copy_(dq), into[1].copy_(dk), into[2].copy_(dv)
    dinitial = None if initial_state is None else _pick_states(dbefore, slots.firsts).to(initial_state.dtype)
    return DeltaRuleGradients(dq, dk, dv, dg, dbeta, dinitial)
