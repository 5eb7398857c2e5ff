"""Starting the gated delta rule's kernels. `kernels.torch.delta_rule` has the arguments and the results."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewire.kernels.delta_rule import CHUNK, DeltaRuleGradients, DeltaRuleKept, DeltaRuleResult, count_slots
from fusewire.kernels.torch import delta_rule as reference
from fusewire.kernels.triton.delta_rule import carry, gradients, solve
from fusewire.kernels.triton.delta_rule.plans import MOST_ROW_STRIDE, Sizes, plan, sizes_for
from fusewire.runtime.tensors import dense, empty_like, gradient_for, in_dtype


class _Call(NamedTuple):
    device: int
    sizes: Sizes
    tokens: int
    sequences: int
    slots: int
    scale: float


class _Rows(NamedTuple):
    """A tensor whose heads lie side by side in each token's row."""

    tensor: Tensor
    stride: int


class _Solved(NamedTuple):
    """All that does not depend on the state. It is quick to make, so backward makes it again."""

    cu_seqlens: Tensor
    # [slots, key heads, CHUNK, key tile] each, normalised if that was asked for.
    queries: Tensor
    keys: Tensor
    # [slots, heads, CHUNK, CHUNK] each. The scores include the scale and beta.
    scores: Tensor
    inverses: Tensor
    # [slots, heads, CHUNK] each: the decay since the chunk's start, and that until its end times beta.
    since_start: Tensor
    written: Tensor
    # [slots, key heads, CHUNK] each: what the normalisation multiplied by.
    q_factors: Tensor
    k_factors: Tensor

    @property
    def for_carrying(self) -> tuple[Tensor, ...]:
        return self.cu_seqlens, self.queries, self.keys, self.scores, self.inverses, self.since_start, self.written


def _describe(v: Tensor, cu_seqlens: Tensor | None, sizes: Sizes, scale: float) -> _Call:
    batch = v.shape[0] if v.ndim == 4 else 1
    tokens, sequences = batch * v.shape[-3], batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    return _Call(v.get_device(), sizes, tokens, sequences, count_slots(tokens, sequences), scale)


def _row_stride(x: Tensor) -> int | None:
    """None unless the kernels can address the tensor where it lies."""
    *_, length, heads, width = x.shape
    if x.is_contiguous():
        return heads * width
    # The stride of a dimension of size 1 means nothing.
    stride = x.stride(-3 if length > 1 else 0)
    is_one_run = x.ndim == 3 or x.shape[0] == 1 or x.stride(0) == length * stride
    are_heads_adjacent = (width == 1 or x.stride(-1) == 1) and (heads == 1 or x.stride(-2) == width)
    return stride if is_one_run and are_heads_adjacent and heads * width <= stride <= MOST_ROW_STRIDE else None


def _readable(x: Tensor) -> _Rows:
    stride = _row_stride(x)
    return _readable(x.contiguous()) if stride is None else _Rows(x, stride)


def _writable(like: Tensor, destination: Tensor | None) -> _Rows:
    if destination is None or destination.dtype is not like.dtype or _row_stride(destination) is None:
        destination = empty_like(like)
    return _readable(destination)


def _delivered(rows: _Rows, destination: Tensor | None) -> Tensor:
    return rows.tensor if destination is None or destination is rows.tensor else destination.copy_(rows.tensor)


def _solve(call: _Call, q: Tensor, k: Tensor, g: Tensor, beta: Tensor, cu_seqlens: Tensor | None) -> _Solved:
    sizes, slots = call.sizes, call.slots
    if cu_seqlens is None:
        cu_seqlens = torch.arange(0, call.tokens + 1, q.shape[-3], dtype=torch.int32, device=q.device)
    solved = _Solved(
        cu_seqlens.contiguous(),
        *[q.new_empty((slots, sizes.key_heads, CHUNK, sizes.key_tile)) for _ in range(2)],
        *[q.new_empty((slots, sizes.heads, CHUNK, CHUNK)) for _ in range(2)],
        *[q.new_empty((slots, sizes.heads, CHUNK), dtype=torch.float32) for _ in range(2)],
        *[q.new_empty((slots, sizes.key_heads, CHUNK), dtype=torch.float32) for _ in range(2)],
    )
    queries, keys = _readable(q), _readable(k)
    launch = plan(call.device, solve.solve_chunks, sizes, queries.stride, keys.stride)
    tensors = *solved, queries.tensor, keys.tensor, g, beta
    launch(call.device, slots * sizes.key_heads, tensors, call.tokens, call.sequences, call.scale)
    return solved


def _carry_state(
    call: _Call, solved: _Solved, v: Tensor, initial: Tensor | None, y: Tensor | None, final: Tensor | None, keep: bool
) -> DeltaRuleKept | None:
    sizes, values, kept = call.sizes, _readable(v), None
    if keep:
        tiles = call.slots, sizes.heads, sizes.parts
        kept = DeltaRuleKept(*[v.new_empty((*tiles, rows, sizes.value_tile)) for rows in (sizes.key_tile, CHUNK)])
    launch = plan(call.device, carry.carry_state, sizes, values.stride)
    tensors = *solved.for_carrying, values.tensor, dense(initial), y, final, *(kept or (None, None))
    launch(call.device, call.sequences * sizes.heads * sizes.parts, tensors, call.tokens, call.scale)
    return kept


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
    sizes = sizes_for(q, k, v, normalize_qk)
    if sizes is None:
        return reference.delta_rule_fwd(q, k, v, g, beta, cu_seqlens, initial_state, scale, normalize_qk, return_state)
    call = _describe(v, cu_seqlens, sizes, scale)
    solved = _solve(call, q, k, g.contiguous(), beta.contiguous(), cu_seqlens)
    state_shape = call.sequences, sizes.heads, sizes.key_width, sizes.value_width
    y, final = empty_like(v), v.new_empty(state_shape, dtype=torch.float32) if return_state else None
    return DeltaRuleResult(y, final, _carry_state(call, solved, v, initial_state, y, final, keep))


def _carry_gradient(
    call: _Call, solved: _Solved, dy: _Rows, dfinal: Tensor | None, dv: _Rows, dinitial: Tensor | None, dstates: Tensor
) -> None:
    launch = plan(call.device, carry.carry_gradient, call.sizes, dy.stride, dv.stride)
    tensors = *solved.for_carrying, dy.tensor, dense(dfinal), dv.tensor, dinitial, dstates
    launch(call.device, call.sequences * call.sizes.heads * call.sizes.parts, tensors, call.tokens, call.scale)


def _chunk_gradients(
    call: _Call, solved: _Solved, kept: DeltaRuleKept, g: Tensor, beta: Tensor, dstates: Tensor, *rows: _Rows
) -> tuple[Tensor, Tensor]:
    """`rows` are `dy` and `dv`, which are read, and `dq` and `dk`, which are filled. Returns the gates' gradients."""
    dy, dv, dq, dk = rows
    device, sizes, tokens, sequences, slots, scale = call
    programs, keys = slots * sizes.key_heads, (solved.cu_seqlens, solved.queries, solved.keys)
    dqk, dkk = (solved.keys.new_empty((programs, CHUNK, CHUNK)) for _ in range(2))
    dlogs = empty_like(solved.since_start, torch.float64 if sizes.is_float32 else torch.float32)
    dbeta_pairs, dlogs_read, dg, dbeta = map(empty_like, (solved.since_start, solved.since_start, g, beta))
    dpairs = dqk, dkk, dlogs, dbeta_pairs

    launch = plan(device, gradients.pair_gradients, sizes, dy.stride, dv.stride)
    launch(device, programs, (*keys, g, beta, kept.errors, dy.tensor, dv.tensor, *dpairs), tokens, sequences, scale)

    launch = plan(device, gradients.chunk_query_gradient, sizes, dy.stride, dq.stride)
    for_queries = solved.q_factors, solved.since_start, kept.states, dy.tensor, dqk, dlogs_read
    launch(device, programs, (*keys, *for_queries, dq.tensor), tokens, sequences, scale)

    launch = plan(device, gradients.key_and_gate_gradients, sizes, dv.stride, dk.stride)
    for_keys = solved.k_factors, g, beta, *kept, dstates, dv.tensor, *dpairs, dlogs_read
    launch(device, programs, (*keys, *for_keys, dk.tensor, dg, dbeta), tokens, sequences)
    return dg, dbeta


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
    sizes = sizes_for(q, k, v, normalize_qk)
    if sizes is None:
        inputs = q, k, v, g, beta, cu_seqlens, initial_state
        return reference.delta_rule_bwd(*inputs, dy, dstate, None, scale, normalize_qk, into)
    call, g, beta = _describe(v, cu_seqlens, sizes, scale), g.contiguous(), beta.contiguous()
    solved = _solve(call, q, k, g, beta, cu_seqlens)
    kept = kept or _carry_state(call, solved, v, initial_state, None, None, keep=True)
    assert kept is not None
    destinations = into or (None, None, None)
    dq, dk, dv = map(_writable, (q, k, v), destinations)
    incoming, dinitial, dstates = (
        _readable(in_dtype(dy, v.dtype)),
        gradient_for(initial_state, True),
        empty_like(kept.states),
    )
    _carry_gradient(call, solved, incoming, dstate, dv, dinitial, dstates)
    dg, dbeta = _chunk_gradients(call, solved, kept, g, beta, dstates, incoming, dv, dq, dk)
    delivered = [_delivered(rows, destination) for rows, destination in zip((dq, dk, dv), destinations, strict=True)]
    return DeltaRuleGradients(delivered[0], delivered[1], delivered[2], dg, dbeta, dinitial)
