"""The toolkit's passes along rows, over a back end's one kernel: which results to allocate, and which to overwrite."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewire.ops.linear.toolkit import Gradients, Operand, Quantized
from fusewire.runtime.precisions import FP8
from fusewire.runtime.tensors import dense, empty_like, gradient_for, padded, zero_all

# Takes the kind, the activation's two inputs, the incoming gradient if there is one, and the results to fill.
Run = Callable[[str, Tensor, Tensor | None, Tensor | None, Gradients], None]

_NOTHING = Operand(None, None)


def _quantized_like(matrix: Tensor, format: torch.dtype | None) -> Quantized | None:
    if format is None:
        return None
    rows, width = matrix.shape
    return Quantized(matrix.new_empty((rows, padded(width)), dtype=format), matrix.new_empty(rows, dtype=torch.float32))


def _fill(run: Run, kind: str, a: Tensor, b: Tensor | None, grad: Tensor | None, outputs: Gradients) -> None:
    if a.numel():
        run(kind, a, b, grad, outputs)
    else:
        zero_all(outputs.dbias, *(operand.quantized.limits for operand in outputs[:2] if operand.quantized))


def activate(run: Run, kind: str, a: Tensor, b: Tensor | None, format: torch.dtype | None) -> Operand:
    result = Operand(empty_like(a) if format is None else None, _quantized_like(a, format))
    _fill(run, kind, a.contiguous(), dense(b), None, Gradients(result, _NOTHING, None, None))
    return result


def activate_backward(
    run: Run,
    kind: str,
    grad: Tensor,
    a: Tensor | None,
    b: Tensor | None,
    format: torch.dtype | None,
    *,
    wide: bool,
    bias: Tensor | None = None,
    activation: bool = False,
    activation_limits: Tensor | None = None,
    overwrite_grad: bool = False,
    overwrite_inputs: bool = False,
    quantizes_activation: bool = False,
) -> Gradients:
    """A `run` that `quantizes_activation` takes `activation_limits` too, and needs no second pass for it."""
    grad, dbias = grad.contiguous(), gradient_for(bias, True)
    first8 = _quantized_like(grad, format)
    if a is None:
        if format is not None or bias is not None:
            _fill(run, kind, grad, None, None, Gradients(Operand(None, first8), _NOTHING, dbias, None))
        return Gradients(Operand(grad if wide else None, first8), _NOTHING, dbias, None)

    a, b = a.contiguous(), dense(b)
    fuses = quantizes_activation and activation and activation_limits is not None

    def output(wanted: bool, spare: Tensor, overwrite: bool) -> Tensor | None:
        return None if not wanted else spare if overwrite else empty_like(spare)

    results = Gradients(
        Operand(output(wide, grad, overwrite_grad), first8),
        _NOTHING if b is None else Operand(output(wide, b, overwrite_inputs), _quantized_like(b, format)),
        dbias,
        output(activation, a, overwrite_inputs) if not fuses else a.new_empty((len(a), padded(a.shape[1])), dtype=FP8),
    )
    if fuses:
        _fill(functools.partial(run, activation_limits=activation_limits), kind, a, b, grad, results)  # type: ignore[call-arg]
        return results
    _fill(run, kind, a, b, grad, results)
    if results.activation is None or activation_limits is None:
        return results
    # The same values give the same limits.
    quantized: Any = activate(run, "identity", results.activation, None, FP8).quantized
    return results._replace(activation=quantized.values)
