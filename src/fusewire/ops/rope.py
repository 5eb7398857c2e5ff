"""Rotary position embeddings."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewire.kernels import outputs
from fusewire.kernels.torch import rope as reference
from fusewire.ops.operator import Operator
from fusewire.runtime import checks
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.tensors import Tensors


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
    if not fits(cos.shape, q.shape):
        batch, _, length, dim = (1, 1, 1, *q.shape)[-4:]
        raise ValueError(
            f"cos must have shape ({batch} or 1, {length} or 1, an even width of at most {dim}), got {tuple(cos.shape)}"
        )
    checks.companion("sin", sin, q, cos.shape)
    return ROPE((q, k, cos, sin), ([has_heads_inside(q), has_heads_inside(k)],))


def has_heads_inside(x: Tensor) -> bool:
    """Attention layers transpose [batch, seq, heads, dim], and read results fastest in that order."""
    return x.ndim > 2 and x.stride(-3) < x.stride(-2)


def fits(table: Sequence[int], q: Sequence[int]) -> bool:
    """Whether `table` is a shape that `cos` and `sin` may have."""
    if not 1 <= len(table) <= 3:
        return False
    batch, _, length, dim = (1, 1, 1, *q)[-4:]
    batches, positions, width = (1, 1, *table)[-3:]
    return (
        (batches == 1 or batches == batch)
        and (positions == 1 or positions == length)
        and width <= dim
        and width % 2 == 0
    )


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], results: Tensors) -> None:
    q, k, cos, sin = tensors
    ctx.options = options
    # Only the tables' gradients read the inputs.
    ctx.save_for_backward(cos, sin, *((q, k) if cos.requires_grad or sin.requires_grad else ()))


def _differentiate(ctx: Any, backward: Any, needs: Sequence[bool], grads: tuple[Any, ...]) -> Tensors:
    cos, sin, *inputs = ctx.saved_tensors
    backward = reference.rope_bwd if needs_reference_backward(grads) else backward
    tables = reference.table_gradients(inputs, grads, cos, sin) if inputs else (None, None)
    gradients = *backward(*grads, cos, sin, *ctx.options), *tables
    return tuple(gradient if needed else None for gradient, needed in zip(gradients, needs, strict=True))


_SCHEMA = "(Tensor q, Tensor k, Tensor cos, Tensor sin, bool[] heads_inside) -> (Tensor, Tensor)"

ROPE = Operator(
    "rope",
    schema=_SCHEMA,
    backward_schema=_SCHEMA,
    reference=reference.rope_fwd,
    forward=lambda backend, *arguments: backend.rope_fwd(*arguments),
    backward=lambda backend, *arguments: backend.rope_bwd(*arguments),
    allocate=outputs.for_rope,
    allocate_gradients=outputs.for_rope,
    save=_save,
    differentiate=_differentiate,
)
