"""What PolyNorm saves for backward, and how it turns the incoming gradient into a kernel call."""

from collections.abc import Sequence
from typing import Any

from fusewire.ops.poly_norm import outputs, reference
from fusewire.runtime.operator import Operator, Tensors, needs_reference_backward, reference_gradients


def _save(ctx: Any, tensors: Tensors, options: tuple[Any, ...], result: object) -> None:
    ctx.options = options
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, kernels: Any, needs: Sequence[bool], grads: tuple[Any, ...]) -> Tensors:
    x, weight, bias, gate = saved = ctx.saved_tensors
    if needs_reference_backward(grads):
        return tuple(reference_gradients(lambda *t: reference.poly_norm(*t, *ctx.options), saved, needs, grads[0]))
    return kernels.backward(x, grads[0], weight, bias, gate, ctx.options[0], needs)


POLY_NORM = Operator(
    "fusewire.ops.poly_norm",
    schema="(Tensor x, Tensor weight, Tensor? bias, Tensor? gate, float eps, ScalarType dtype) -> Tensor",
    backward_schema=(
        "(Tensor x, Tensor dy, Tensor weight, Tensor? bias, Tensor? gate, float eps, bool[] needs)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    reference=reference.poly_norm,
    allocate=outputs.allocate,
    allocate_gradients=outputs.allocate_gradients,
    save=_save,
    differentiate=_differentiate,
)
