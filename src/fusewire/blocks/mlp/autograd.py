"""What an MLP saves for backward, and how it turns the incoming gradient into kernel calls."""

import functools
from collections.abc import Sequence
from typing import Any

from fusewire.blocks.mlp import reference
from fusewire.ops.linear.autograd import refuse_higher_order
from fusewire.runtime.operator import Operator, Tensors, needs_reference_backward, reference_gradients, take_saved


def _reference(*arguments: Any) -> Any:
    tensors, options = arguments[:6], arguments[6:]
    kind, precision, _ = options
    return (reference.mlp(kind, *tensors),) if precision is None else MLP.emulate(tensors, options)


def _save(ctx: Any, tensors: Tensors, options: tuple[Any, ...], results: Tensors) -> None:
    kind, precision, needs = options
    ctx.options = kind, precision
    # Only the first layers' gradients read the input. Double backward does too, where it is supported.
    keeps_input = precision is None or (precision != "fp8-all" and (needs[1] or needs[3]))
    ctx.save_for_backward(tensors[0] if keeps_input else None, *tensors[1:], *results[1:])
    ctx.mark_non_differentiable(*(tensor for tensor in results[1:] if tensor is not None))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, kernels: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    kind, precision = ctx.options
    if grads[0] is None:
        return (None,) * 6
    if needs_reference_backward(grads):
        refuse_higher_order(precision)
        return tuple(
            reference_gradients(functools.partial(reference.mlp, kind), ctx.saved_tensors[:6], needs, grads[0])
        )
    saved, last_use = take_saved(ctx)
    return kernels.backward(grads[0], saved, kind, precision, needs, last_use)


MLP: Operator = Operator(
    "fusewire.blocks.mlp",
    schema=(
        "(Tensor input, Tensor w_a, Tensor? bias_a, Tensor? w_b, Tensor w_out, Tensor? bias_out,"
        f" str kind, str? precision, bool[] needs) -> ({', '.join(['Tensor'] * 10)})"
    ),
    backward_schema=(
        "(Tensor dy, Tensor?[] saved, str kind, str? precision, bool[] needs, bool last_use)"
        f" -> ({', '.join(['Tensor'] * 6)})"
    ),
    reference=_reference,
    allocate=reference.forward,
    allocate_gradients=reference.backward,
    save=_save,
    differentiate=_differentiate,
)
