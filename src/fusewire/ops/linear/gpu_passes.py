"""The toolkit's passes along rows, on Triton."""

import functools

import torch
from torch import Tensor

from fusewire.ops.linear.toolkit import Gradients, Operand, Quantized
from fusewire.primitives import row_plans
from fusewire.primitives.fold import overlaps
from fusewire.primitives.row_launch import RowLaunch
from fusewire.primitives.row_pass import row_pass
from fusewire.runtime import devices
from fusewire.runtime.tensors import dense, empty_like, gradient_for, padded, zero_all

_NOTHING = Operand(None, None)


@functools.cache
def _plan(device: int, width: int, item: int, kind: str, inputs: int, quantizes: bool, sums: bool) -> RowLaunch:
    gpu = devices.gpu(device)
    tiling = row_plans.activation(gpu, width, item, inputs, quantizes, sums)
    return RowLaunch(row_pass, device, tiling, kind, overlaps(gpu), terms=2 * quantizes, combine=torch.amax)


def _quantized_like(matrix: Tensor, format: torch.dtype | None) -> Quantized | None:
    if format is None:
        return None
    rows, width = matrix.shape
    return Quantized(matrix.new_empty((rows, padded(width)), dtype=format), matrix.new_empty(rows, dtype=torch.float32))


def _run(kind: str, a: Tensor, b: Tensor | None, g: Tensor | None, outputs: Gradients) -> None:
    first, second, dbias, activation = outputs
    first8, second8 = first.quantized or (None, None), second.quantized or (None, None)
    if not a.numel():
        zero_all(dbias, first8[1], second8[1])
        return
    device, (rows, width) = a.get_device(), a.shape
    inputs = 1 + (b is not None) + (g is not None)
    launch = _plan(device, width, a.element_size(), kind, inputs, first.quantized is not None, dbias is not None)
    tensors = (a, b, g, first.wide, second.wide, activation, *first8, *second8, dbias)
    launch.with_gradients(tensors, dbias, None, width, width, rows)


def activate(kind: str, a: Tensor, b: Tensor | None, format: torch.dtype | None) -> Operand:
    result = Operand(empty_like(a) if format is None else None, _quantized_like(a, format))
    _run(kind, a.contiguous(), dense(b), None, Gradients(result, _NOTHING, None, None))
    return result


def activate_backward(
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
            _run(kind, grad, None, None, Gradients(Operand(None, first8), _NOTHING, dbias, None))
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
    _run(kind, a, b, grad, results)
    return results
