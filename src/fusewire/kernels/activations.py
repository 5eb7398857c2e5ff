"""An activation's passes over a back end's one kernel: which results to allocate, and which to overwrite."""

from collections.abc import Callable

import torch
from torch import Tensor

from fusewire.kernels.operands import Gradients, Operand, QuantizedTensor
from fusewire.runtime.tensors import dense, empty_like, gradient_for, zero_all

# Takes the kind, the activation's two inputs, the incoming gradient if there is one, and the results to fill.
Run = Callable[[str, Tensor, Tensor | None, Tensor | None, Gradients], None]

_NOTHING = Operand(None, None)


def _quantized_like(matrix: Tensor, format: torch.dtype | None) -> QuantizedTensor | None:
    return None if format is None else QuantizedTensor.empty(matrix, matrix.shape[0], matrix.shape[1], format)


def _fill(run: Run, kind: str, a: Tensor, b: Tensor | None, grad: Tensor | None, outputs: Gradients) -> None:
    if a.numel():
        run(kind, a, b, grad, outputs)
    else:
        zero_all(outputs.dbias, *(operand.quantized.amax for operand in outputs[:2] if operand.quantized))


def activate(
    run: Run, kind: str, a: Tensor, b: Tensor | None, format: torch.dtype | None, wide: bool = False
) -> Operand:
    result = Operand(empty_like(a) if wide or format is None else None, _quantized_like(a, format))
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
    overwrite_grad: bool = False,
    overwrite_inputs: bool = False,
) -> Gradients:
    grad, dbias = grad.contiguous(), gradient_for(bias, True)
    first8 = _quantized_like(grad, format)
    if a is None:
        if format is not None or bias is not None:
            _fill(run, kind, grad, None, None, Gradients(Operand(None, first8), _NOTHING, dbias, None))
        return Gradients(Operand(grad if wide else None, first8), _NOTHING, dbias, None)

    a, b = a.contiguous(), dense(b)

    def output(wanted: bool, spare: Tensor, overwrite: bool) -> Tensor | None:
        return None if not wanted else spare if overwrite else empty_like(spare)

    results = Gradients(
        Operand(output(wide, grad, overwrite_grad), first8),
        _NOTHING if b is None else Operand(output(wide, b, overwrite_inputs), _quantized_like(b, format)),
        dbias,
        output(activation, a, overwrite_inputs),
    )
    _fill(run, kind, a, b, grad, results)
    return results


def cast_gradient(
    run: Run, grad: Tensor, dtype: torch.dtype, format: torch.dtype | None, bias: Tensor | None
) -> tuple[Operand, Tensor | None]:
    """The gradient in `dtype` and in any `format`, and that of any `bias`, in one pass."""
    result, dbias = Operand(empty_like(grad, dtype), _quantized_like(grad, format)), gradient_for(bias, True)
    _fill(run, "identity", grad.contiguous(), None, None, Gradients(result, _NOTHING, dbias, None))
    return result, dbias
