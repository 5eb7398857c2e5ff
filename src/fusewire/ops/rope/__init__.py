"""Rotary position embeddings."""

from torch import Tensor

from fusewire.ops.rope.autograd import ROPE
from fusewire.runtime import checks


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`(q, k)` rotated as by transformers' `apply_rotary_pos_emb`, each in its own dtype.

    `q` and `k` are [batch, heads, seq, dim], and may differ in heads. `cos` and `sin` are [batch, seq, width],
    where batch and seq may be 1. Leading dimensions may be left out. Elements past `width` pass unchanged.
    """
    checks.floating("q", q)
    if not 1 <= q.ndim <= 4:
        raise ValueError(f"q must have from 1 to 4 dimensions, as in [batch, heads, seq, dim], got {tuple(q.shape)}")
    checks.companion("k", k, q, None)
    if k.ndim != q.ndim or k.shape[:-3] != q.shape[:-3] or k.shape[-2:] != q.shape[-2:]:
        raise ValueError(f"k must have the shape of q, {tuple(q.shape)}, but for its heads, got {tuple(k.shape)}")
    checks.companion("cos", cos, q, None)
    if not fits(cos, q):
        batch, _, length, dim = (1, 1, 1, *q.shape)[-4:]
        raise ValueError(
            f"cos must have shape ({batch} or 1, {length} or 1, an even width of at most {dim}), got {tuple(cos.shape)}"
        )
    checks.companion("sin", sin, q, cos.shape)
    # Attention layers transpose [batch, seq, heads, dim], and read results fastest in that order.
    layouts = [x.ndim > 2 and x.stride(-3) < x.stride(-2) for x in (q, k)]
    return ROPE((q, k, cos, sin), (layouts,))


def fits(table: Tensor, q: Tensor) -> bool:
    """Whether `table` has a shape that `cos` and `sin` may have."""
    if not 1 <= table.ndim <= 3:
        return False
    batch, _, length, dim = (1, 1, 1, *q.shape)[-4:]
    batches, positions, width = (1, 1, *table.shape)[-3:]
    return (
        (batches == 1 or batches == batch)
        and (positions == 1 or positions == length)
        and width <= dim
        and width % 2 == 0
    )
