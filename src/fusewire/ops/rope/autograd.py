"""What the rotation saves for backward, and how it turns the incoming gradients into a kernel call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewire.ops.rope import outputs, reference
from fusewire.runtime.operator import Operator, Tensors, needs_reference_backward


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], results: Tensors) -> None:
    q, k, cos, sin = tensors
    ctx.options = options
    # Only the tables' gradients read the inputs.
    ctx.save_for_backward(cos, sin, *((q, k) if cos.requires_grad or sin.requires_grad else ()))


def _differentiate(ctx: Any, kernels: Any, needs: Sequence[bool], grads: tuple[Any, ...]) -> Tensors:
    cos, sin, *inputs = ctx.saved_tensors
    if needs_reference_backward(grads):
        rotated = tuple(reference.rotate(grad, cos, sin, transpose=True) for grad in grads)
    else:
        rotated = kernels.backward(*grads, cos, sin, *ctx.options)
    tables: tuple[Tensor | None, ...] = reference.table_gradients(inputs, grads, cos, sin) if inputs else (None, None)
    return tuple(gradient if needed else None for gradient, needed in zip((*rotated, *tables), needs, strict=True))


_SCHEMA = "(Tensor q, Tensor k, Tensor cos, Tensor sin, bool[] heads_inside) -> (Tensor, Tensor)"

ROPE = Operator(
    "fusewire.ops.rope",
    schema=_SCHEMA,
    backward_schema=_SCHEMA,
    reference=reference.rope,
    allocate=outputs.allocate,
    allocate_gradients=outputs.allocate,
    save=_save,
    differentiate=_differentiate,
)
