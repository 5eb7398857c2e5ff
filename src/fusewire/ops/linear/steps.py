"""Forward and backward of a linear layer, with a GELU or in 8 bits, over a back end's toolkit."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewire.ops.linear import layer
from fusewire.ops.linear.toolkit import Operand, Quantized, Toolkit
from fusewire.runtime.autocast import disabled
from fusewire.runtime.operator import Tensors
from fusewire.runtime.precisions import FORMATS
from fusewire.runtime.tensors import as_rows, with_leading


def forward(
    kit: Toolkit,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight8: Tensor | None,
    weight_limits: Tensor | None,
    kind: str,
    precision: str | None,
    vector_wise: bool,
    keep_quantized: bool,
    training: bool,
) -> Tensors:
    """The result, then for backward: the activation's slope, the 8-bit input and its limits, the weight's limit."""
    rows, format = as_rows(x), FORMATS[precision]
    with disabled(x):
        if format is None:
            y, slope = kit.linear_activation(kind, rows, weight, bias, training)
            return with_leading(y, x), slope, None, None, None
        x8: Any = layer.operand(kit, x, format).quantized
        if weight8 is not None and weight_limits is not None:
            quantized, limit = Quantized(weight8, weight_limits), None
        else:
            quantized = layer.quantize_weight(kit, weight, format, vector_wise)
            limit = None if vector_wise else quantized.limits
        y = kit.product(x8, quantized, x.dtype, bias)
    kept = x8.for_saving() if keep_quantized else (None, None)
    return with_leading(y, x), None, *kept, limit


def backward(
    kit: Toolkit,
    dy: Tensor,
    saved: list[Any],
    precision: str | None,
    vector_wise: bool,
    needs: Sequence[bool],
) -> Tensors:
    x, weight, bias, slope, x8, x_limits, limit = saved
    all_fp8 = precision == "fp8-all"
    format = FORMATS[precision] if needs[0] or (all_fp8 and needs[1]) else None
    dx = dweight = None
    with disabled(dy):
        grad, _, dbias, _ = kit.activate_backward(
            "identity" if slope is None else "slope",
            as_rows(dy),
            slope,
            None,
            format,
            wide=not all_fp8,
            bias=bias if needs[2] else None,
        )
        if needs[0]:
            dx = with_leading(layer.input_gradient(kit, grad, weight, limit, dy.dtype, vector_wise=vector_wise), dy)
        if needs[1]:
            operand = (
                Operand(as_rows(x), None)
                if x8 is None
                else Operand(None, Quantized.restored(x8, x_limits, FORMATS[precision]))
            )
            dweight = layer.weight_gradient(kit, grad, operand, weight, dy.dtype)
    return dx, dweight, dbias
