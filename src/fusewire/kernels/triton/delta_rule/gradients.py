"""The gradients of queries, keys and gates, for every chunk at once. `kernels.torch.delta_rule` has the formulas.

A program serves one slot and key head, and sums over the heads that share it, so no atomics are needed. The three
kernels run in order, and each adds its terms to the gates' gradients. One kernel for all would spill registers.

No product's result is transposed in registers, which Triton 3.6 can compile wrongly for Hopper.
"""

import triton
import triton.language as tl

from fusewire.kernels.triton.delta_rule import chunks
from fusewire.kernels.triton.delta_rule.chunks import CHUNK, by_token, decay, key_tile, pair_tile, product
from fusewire.kernels.triton.overlap import follow
from fusewire.runtime.launch import kernel


@triton.jit
def _row_dots(wide, x):
    return tl.sum(wide * x.to(tl.float32), 1)


@triton.jit
def _through_norm(grad, normalized, factor_ptrs, P: tl.constexpr):
    if P.normalizes:
        grad = (grad - normalized.to(tl.float32) * _row_dots(grad, normalized)[:, None]) * tl.load(factor_ptrs)[:, None]
    return grad


@kernel
def pair_gradients(
    cu_seqlens_ptr,
    queries_ptr,
    keys_ptr,
    g_ptr,
    beta_ptr,
    errors_ptr,
    dy_ptr,
    dv_ptr,
    dqk_ptr,
    dkk_ptr,
    dlogs_ptr,
    dbeta_pairs_ptr,
    tokens: tl.int32,
    sequences: tl.int32,
    scale: tl.float32,
    P: tl.constexpr,
    DY_STRIDE: tl.constexpr,
    DV_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Through the pairs of tokens in a chunk: the gradients of `q kᵀ`, `k kᵀ`, the running sums of `g`, and beta."""
    follow(OVERLAP)
    dtype: tl.constexpr = keys_ptr.dtype.element_ty
    key_head, shared, first, count = chunks.locate_chunk(cu_seqlens_ptr, tokens, sequences, P)
    if count > 0:
        q, k = tl.load(key_tile(queries_ptr, shared, P)), tl.load(key_tile(keys_ptr, shared, P))
        # In the narrow dtype they take half the registers.
        qk, kk = product(q, tl.trans(k)).to(dtype), product(k, tl.trans(k)).to(dtype)
        dqk, dkk = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
        is_earlier = tl.arange(0, CHUNK)[None, :] < tl.arange(0, CHUNK)[:, None]
        for member in range(P.group):
            head, own = key_head * P.group + member, shared * P.group + member
            logs = chunks.running_logs(chunks.load_gate(g_ptr, first, count, head, P), P)
            beta = chunks.load_gate(beta_ptr, first, count, head, P)
            dscores, doverlaps = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32)
            for part in range(P.parts):
                errors = tl.trans(tl.load(chunks.error_tile(errors_ptr, own, part, P)))
                dy = chunks.load_values(dy_ptr, first, count, head, part, DY_STRIDE, P)
                dv = chunks.load_values(dv_ptr, first, count, head, part, DV_STRIDE, P)
                dscores, doverlaps = product(dy, errors, dscores), product(dv, errors, doverlaps)
            between = chunks.decay_between(logs)
            dscores, doverlaps = dscores * between * scale, tl.where(is_earlier, -doverlaps * between, 0.0)
            dqk += dscores * beta[None, :]
            dkk += doverlaps * beta[None, :]
            pairs = chunks.for_sums(dscores * qk.to(tl.float32) + doverlaps * kk.to(tl.float32), P)
            # A token's pair with itself has no decay. Under a strong one, its rounding would drown all other terms.
            with_itself = tl.sum(tl.where(is_earlier, 0.0, pairs), 1)
            pairs = tl.where(is_earlier, pairs, 0.0)
            with_later = tl.sum(pairs, 0)
            tl.store(by_token(dlogs_ptr, own), tl.sum(pairs * beta[None, :], 1) - with_later * beta)
            tl.store(by_token(dbeta_pairs_ptr, own), (with_later + with_itself).to(tl.float32))
        tl.store(pair_tile(dqk_ptr, shared), dqk.to(dtype))
        tl.store(pair_tile(dkk_ptr, shared), dkk.to(dtype))


@kernel
def chunk_query_gradient(
    cu_seqlens_ptr,
    queries_ptr,
    keys_ptr,
    q_factors_ptr,
    since_start_ptr,
    states_ptr,
    dy_ptr,
    dqk_ptr,
    dlogs_read_ptr,
    dq_ptr,
    tokens: tl.int32,
    sequences: tl.int32,
    scale: tl.float32,
    P: tl.constexpr,
    DY_STRIDE: tl.constexpr,
    DQ_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """`dlogs_read` gets the running sums' gradient through what the queries read from the state."""
    follow(OVERLAP)
    key_head, shared, first, count = chunks.locate_chunk(cu_seqlens_ptr, tokens, sequences, P)
    if count > 0:
        q = tl.load(key_tile(queries_ptr, shared, P))
        dq = product(tl.load(pair_tile(dqk_ptr, shared)), tl.load(key_tile(keys_ptr, shared, P)))
        for member in range(P.group):
            head, own = key_head * P.group + member, shared * P.group + member
            since_start = tl.load(by_token(since_start_ptr, own))
            read = tl.zeros((CHUNK, P.key_tile), tl.float32)
            for part in range(P.parts):
                dy = chunks.load_values(dy_ptr, first, count, head, part, DY_STRIDE, P)
                read = product(dy, tl.trans(tl.load(chunks.state_tile(states_ptr, own, part, P))), read)
            read *= (since_start * scale)[:, None]
            dq += read
            tl.store(by_token(dlogs_read_ptr, own), _row_dots(read, q))
        dq = _through_norm(dq, q, by_token(q_factors_ptr, shared), P)
        chunks.store_keys(dq_ptr, dq, first, count, key_head, DQ_STRIDE, P)


@kernel
def key_and_gate_gradients(
    cu_seqlens_ptr,
    queries_ptr,
    keys_ptr,
    k_factors_ptr,
    g_ptr,
    beta_ptr,
    states_ptr,
    errors_ptr,
    dstates_ptr,
    dv_ptr,
    dqk_ptr,
    dkk_ptr,
    dlogs_ptr,
    dbeta_pairs_ptr,
    dlogs_read_ptr,
    dk_ptr,
    dg_ptr,
    dbeta_ptr,
    tokens: tl.int32,
    sequences: tl.int32,
    P: tl.constexpr,
    DV_STRIDE: tl.constexpr,
    DK_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    key_head, shared, first, count = chunks.locate_chunk(cu_seqlens_ptr, tokens, sequences, P)
    if count > 0:
        k, dkk = tl.load(key_tile(keys_ptr, shared, P)), tl.load(pair_tile(dkk_ptr, shared))
        dk = product(tl.trans(tl.load(pair_tile(dqk_ptr, shared))), tl.load(key_tile(queries_ptr, shared, P)))
        dk = product(tl.trans(dkk), k, product(dkk, k, dk))
        for member in range(P.group):
            head, own = key_head * P.group + member, shared * P.group + member
            logs = chunks.running_logs(chunks.load_gate(g_ptr, first, count, head, P), P)
            beta, last = chunks.load_gate(beta_ptr, first, count, head, P), chunks.last_of(logs)
            since_start, until_end = decay(logs), decay(last - logs)
            read, written = tl.zeros((CHUNK,), tl.float32), tl.zeros((CHUNK,), tl.float32)
            carried = tl.zeros((P.key_tile,), tl.float32)
            for part in range(P.parts):
                state = tl.load(chunks.state_tile(states_ptr, own, part, P))
                dstate = tl.load(chunks.state_tile(dstates_ptr, own, part, P))
                dv = chunks.load_values(dv_ptr, first, count, head, part, DV_STRIDE, P)
                errors = tl.load(chunks.error_tile(errors_ptr, own, part, P))
                carried += _row_dots(state.to(tl.float32), dstate)
                # Each term is used up before the next is made, since the registers hold only one beside `dk`.
                term = product(dv, tl.trans(state))
                read += _row_dots(term, k)
                dk -= term * since_start[:, None]
                term = product(errors, tl.trans(dstate))
                written += _row_dots(term, k)
                dk += term * (until_end * beta)[:, None]
            written *= until_end
            chunks.store_gate(dbeta_ptr, tl.load(by_token(dbeta_pairs_ptr, own)) + written, first, count, head, P)

            # What a token writes decays by each later token's `g`, and the last token has none after it.
            decaying = chunks.for_sums(
                tl.where(tl.arange(1, CHUNK + 1) < tl.minimum(count, CHUNK), written * beta, 0.0), P
            )
            dlogs = tl.load(by_token(dlogs_ptr, own)) + tl.load(by_token(dlogs_read_ptr, own)) - read * since_start
            dg = tl.cumsum(dlogs - decaying, 0, reverse=True) + tl.sum(decaying) + tl.sum(carried) * decay(last)
            chunks.store_gate(dg_ptr, dg, first, count, head, P)
        dk = _through_norm(dk, k, by_token(k_factors_ptr, shared), P)
        chunks.store_keys(dk_ptr, dk, first, count, key_head, DK_STRIDE, P)
