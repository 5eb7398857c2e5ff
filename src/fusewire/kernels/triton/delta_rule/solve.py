"""All that does not depend on the state, for every chunk at once. `kernels.torch.delta_rule` has the formulas."""

import triton
import triton.language as tl

from fusewire.kernels import delta_rule
from fusewire.kernels.triton.delta_rule import chunks
from fusewire.kernels.triton.delta_rule.chunks import CHUNK, by_token, decay, key_tile, pair_tile, product
from fusewire.kernels.triton.overlap import follow
from fusewire.runtime.launch import kernel

_NORM_EPS = tl.constexpr(delta_rule.NORM_EPS)
_LEVELS = tl.constexpr(delta_rule.CHUNK.bit_length() - 1)


@triton.jit
def _normalized(x, factor_ptrs, P: tl.constexpr):
    if P.normalizes:
        wide = x.to(tl.float32)
        factor = tl.rsqrt(tl.sum(wide * wide, 1) + _NORM_EPS)
        tl.store(factor_ptrs, factor)
        x = (wide * factor[:, None]).to(x.dtype)
    return x


@triton.jit
def _invert(lower, P: tl.constexpr):
    """The inverse of the identity plus this strictly lower triangle, from diagonal blocks that double in size.

    Two blocks with the inverses A and B, and with L between them, are joined by the corner -B L A. That is as stable
    as substitution, whereas a series of powers loses every digit once keys are alike.
    """
    # The entries are of the order of 1, so float16 has the range, and it has three more bits than bfloat16.
    dtype: tl.constexpr = tl.float32 if P.is_float32 else tl.float16
    # The highest bit in which row and column differ is the level at which an entry joins a block.
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    negated = (-lower).to(dtype)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, negated, 0.0)).to(dtype)
    # Products in float32 are long runs of plain instructions, which take seconds to compile when unrolled.
    for level in tl.range(1, _LEVELS, loop_unroll_factor=1 if P.is_float32 else _LEVELS - 1):
        corners = product(product(inverse, negated).to(dtype), inverse)
        inverse = tl.where(apart >> level == 1, corners.to(dtype), inverse)
    return inverse


@kernel
def solve_chunks(
    cu_seqlens_ptr,
    queries_ptr,
    keys_ptr,
    scores_ptr,
    inverses_ptr,
    since_start_ptr,
    written_ptr,
    q_factors_ptr,
    k_factors_ptr,
    q_ptr,
    k_ptr,
    g_ptr,
    beta_ptr,
    tokens: tl.int32,
    sequences: tl.int32,
    scale: tl.float32,
    P: tl.constexpr,
    Q_STRIDE: tl.constexpr,
    K_STRIDE: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Fills a `launch._Solved`, whose fields are the first pointers."""
    follow(OVERLAP)
    key_head, shared, first, count = chunks.locate_chunk(cu_seqlens_ptr, tokens, sequences, P)
    if count > 0:
        q = chunks.load_keys(q_ptr, first, count, key_head, Q_STRIDE, P)
        k = chunks.load_keys(k_ptr, first, count, key_head, K_STRIDE, P)
        q, k = _normalized(q, by_token(q_factors_ptr, shared), P), _normalized(k, by_token(k_factors_ptr, shared), P)
        tl.store(key_tile(queries_ptr, shared, P), q)
        tl.store(key_tile(keys_ptr, shared, P), k)
        is_earlier = tl.arange(0, CHUNK)[None, :] < tl.arange(0, CHUNK)[:, None]
        qk, kk = product(q, tl.trans(k)) * scale, tl.where(is_earlier, product(k, tl.trans(k)), 0.0)
        for member in range(P.group):
            head, own = key_head * P.group + member, shared * P.group + member
            logs = chunks.running_logs(chunks.load_gate(g_ptr, first, count, head, P), P)
            beta = chunks.load_gate(beta_ptr, first, count, head, P)
            tl.store(by_token(since_start_ptr, own), decay(logs))
            tl.store(by_token(written_ptr, own), decay(chunks.last_of(logs) - logs) * beta)
            weights = chunks.decay_between(logs) * beta[None, :]
            tl.store(pair_tile(scores_ptr, own), (qk * weights).to(q.dtype))
            tl.store(pair_tile(inverses_ptr, own), _invert(kk * weights, P).to(q.dtype))
