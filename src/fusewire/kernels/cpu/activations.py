"""Activations and quantising by row, on the C++ kernels."""

import functools

from torch import Tensor

from fusewire.kernels import activations
from fusewire.kernels.operands import Gradients
from fusewire.runtime import native


def _run(kind: str, a: Tensor, b: Tensor | None, grad: Tensor | None, outputs: Gradients) -> None:
    first, second, dbias, activation = outputs
    first8, second8, width = first.quantized or (None, None), second.quantized or (None, None), a.shape[1]
    if grad is None and dbias is None:
        native.kernels.activate(kind, a, None, b, first.wide, None, *first8, width)
    else:
        inputs = (a, None, None) if grad is None else (grad, a, b)
        results = (first.wide, second.wide, activation, *first8, *second8, dbias)
        native.kernels.activate_backward(kind, *inputs, *results, width)


activate = functools.partial(activations.activate, _run)
activate_backward = functools.partial(activations.activate_backward, _run)
