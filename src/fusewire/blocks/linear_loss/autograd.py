"""What the linear loss saves for backward, and how it turns the incoming gradient into kernel calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.blocks.linear_loss import reference, steps
from fusewire.runtime.operator import (
    Operator,
    Tensors,
    is_plain,
    needs_formula,
    needs_reference_backward,
    reference_gradients,
    take_saved,
)

_OPTIONS = "int ignore_index, float smoothing, float? softcap, bool summed, bool[] needs"


def _formula(tensors: Sequence[Any], options: tuple[Any, ...]) -> Tensor:
    return reference.loss(*tensors, *options[:3], "sum" if options[3] else "none")  # type: ignore[call-arg]


def _reference(*arguments: Any) -> Any:
    """Chunked as well, wherever the gradient need not be a formula's."""
    tensors, options = arguments[:5], arguments[5:]
    if needs_formula() or any(t is not None and (t.dtype is torch.float64 or not is_plain(t)) for t in tensors):
        return (_formula(tensors, options),)
    return LINEAR_LOSS.emulate(tensors, options)


def _save(ctx: Any, tensors: Tensors, options: tuple[Any, ...], results: Tensors) -> None:
    ctx.options = options[:4]
    ctx.save_for_backward(*tensors, *results[1:])
    ctx.mark_non_differentiable(*(tensor for tensor in results[1:] if tensor is not None))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, kernels: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    if grads[0] is None:
        return (None,) * 5
    if needs_reference_backward(grads):
        saved = ctx.saved_tensors[:5]
        return tuple(reference_gradients(lambda *tensors: _formula(tensors, ctx.options), saved, needs, grads[0]))
    return *kernels.backward(grads[0], take_saved(ctx)[0], *ctx.options, needs[:3]), None, None


LINEAR_LOSS: Operator = Operator(
    "fusewire.blocks.linear_loss",
    schema=(
        f"(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, {_OPTIONS})"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    backward_schema=f"(Tensor dy, Tensor?[] saved, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    reference=_reference,
    allocate=steps.allocate,
    allocate_gradients=steps.allocate_gradients,
    save=_save,
    differentiate=_differentiate,
)
