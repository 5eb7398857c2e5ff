"""What a linear layer saves for backward, and how it turns the incoming gradient into kernel calls."""

import functools
from collections.abc import Sequence
from typing import Any

from fusewire.ops.linear import reference
from fusewire.runtime.operator import Operator, Tensors, needs_reference_backward, reference_gradients


def refuse_higher_order(precision: str | None) -> None:
    if precision is not None:
        raise RuntimeError(f"precision {precision!r} supports neither double backward nor batched gradients: use None")


def _reference(*arguments: Any) -> Any:
    tensors, options = arguments[:5], arguments[5:]
    kind, precision = options[:2]
    return (reference.linear_activation(kind, *tensors[:3]),) if precision is None else LINEAR.emulate(tensors, options)


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], results: Tensors) -> None:
    x, weight, bias = tensors[:3]
    ctx.options = options[:3]
    _, slope, x8, x_limits, limit = results
    # Only the weight's gradient reads the input. Double backward does too, where it is supported.
    keeps_input = options[1] is None or (weight.requires_grad and x8 is None)
    ctx.save_for_backward(x if keeps_input else None, weight, bias, slope, x8, x_limits, limit)
    ctx.mark_non_differentiable(*(tensor for tensor in results[1:] if tensor is not None))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, kernels: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    saved = list(ctx.saved_tensors)
    if grads[0] is None:
        return (None,) * 5
    if needs_reference_backward(grads):
        refuse_higher_order(ctx.options[1])
        formula = functools.partial(reference.linear_activation, ctx.options[0])
        return *reference_gradients(formula, tuple(saved[:3]), needs[:3], grads[0]), None, None
    return *kernels.backward(grads[0], saved, *ctx.options[1:], needs[:3]), None, None


LINEAR: Operator = Operator(
    "fusewire.ops.linear",
    schema=(
        "(Tensor x, Tensor weight, Tensor? bias, Tensor? weight8, Tensor? weight_limits, str kind, str? precision,"
        " bool vector_wise, bool keep_quantized, bool training) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    backward_schema=(
        "(Tensor dy, Tensor?[] saved, str? precision, bool vector_wise, bool[] needs) -> (Tensor, Tensor, Tensor)"
    ),
    reference=_reference,
    allocate=reference.forward,
    allocate_gradients=reference.backward,
    save=_save,
    differentiate=_differentiate,
)
