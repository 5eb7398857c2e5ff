"""What the projections save for backward, and how they turn the incoming gradients into kernel calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.blocks.projections import reference
from fusewire.blocks.projections.steps import MOST_LAYERS, TENSORS
from fusewire.ops.linear.autograd import refuse_higher_order
from fusewire.runtime.operator import Operator, Tensors, needs_reference_backward, reference_gradients


def _reference(*arguments: Any) -> Any:
    tensors, options = arguments[:TENSORS], arguments[TENSORS:]
    return reference.project(tensors, options[0]) if options[1] is None else PROJECTIONS.emulate(tensors, options)


def _save(ctx: Any, tensors: Tensors, options: tuple[Any, ...], results: Tensors) -> None:
    scales, precision, needs = options
    ctx.options = scales, precision
    # Only the weights' and adapters' gradients read the input. Double backward does too, where it is supported.
    keeps_input = precision is None or any(needs[3::4]) or (precision != "fp8-all" and any(needs[1::4]))
    ctx.save_for_backward(tensors[0] if keeps_input else None, *tensors[1:], *results[MOST_LAYERS:])
    ctx.mark_non_differentiable(*(tensor for tensor in results[MOST_LAYERS:] if tensor is not None))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, kernels: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    scales, precision = ctx.options
    saved, grads = list(ctx.saved_tensors), grads[:MOST_LAYERS]
    given = tuple(grad for grad in grads if grad is not None)
    if not given:
        return (None,) * TENSORS
    if not needs_reference_backward(given):
        return kernels.backward(list(grads), saved, scales, precision, needs)
    refuse_higher_order(precision)

    def joined(*tensors: Tensor | None) -> Tensor:
        return torch.cat(
            [y for y, g in zip(reference.project(tensors, scales), grads, strict=False) if g is not None], -1
        )

    used = [need and (index == 0 or grads[(index - 1) // 4] is not None) for index, need in enumerate(needs)]
    return tuple(reference_gradients(joined, tuple(saved[:TENSORS]), used, torch.cat(given, -1)))


_LAYERS = ", ".join(f"Tensor? {name}{i}" for i in range(MOST_LAYERS) for name in ("weight", "bias", "down", "up"))
_OPTIONS = "float[] scales, str? precision, bool[] needs"

PROJECTIONS: Operator = Operator(
    "fusewire.blocks.projections",
    schema=f"(Tensor x, {_LAYERS}, {_OPTIONS}) -> ({', '.join(['Tensor'] * (3 * MOST_LAYERS + 2))})",
    backward_schema=f"(Tensor?[] grads, Tensor?[] saved, {_OPTIONS}) -> ({', '.join(['Tensor'] * TENSORS)})",
    reference=_reference,
    allocate=reference.forward,
    allocate_gradients=reference.backward,
    save=_save,
    differentiate=_differentiate,
)
