"""What SwiGLU saves for backward, and how it turns the incoming gradient into a kernel call."""

from collections.abc import Sequence
from typing import Any

from fusewire.ops.swiglu import reference
from fusewire.runtime.operator import Operator, Tensors, needs_reference_backward, reference_gradients
from fusewire.runtime.tensors import empty_like


def _differentiate(ctx: Any, kernels: Any, needs: Sequence[bool], grads: tuple[Any, ...]) -> Tensors:
    saved = ctx.saved_tensors
    if needs_reference_backward(grads):
        return tuple(reference_gradients(reference.swiglu, saved, needs, grads[0]))
    return kernels.backward(grads[0], *saved)


SWIGLU = Operator(
    "fusewire.ops.swiglu",
    schema="(Tensor gate, Tensor up) -> Tensor",
    backward_schema="(Tensor dy, Tensor gate, Tensor up) -> (Tensor, Tensor)",
    reference=reference.swiglu,
    allocate=lambda gate, up: empty_like(gate),
    allocate_gradients=lambda dy, gate, up: (empty_like(gate), empty_like(up)),
    save=lambda ctx, tensors, options, result: ctx.save_for_backward(*tensors),
    differentiate=_differentiate,
)
