"""Forward and backward of layers that share an input, over a back end's toolkit.

An adapter's product comes first, and the layer's large product adds to it. The other way round, the adapter
would have to read the result as well as write it.
"""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewire.ops.linear import layer
from fusewire.ops.linear.toolkit import Operand, Quantized, Toolkit
from fusewire.runtime.autocast import disabled
from fusewire.runtime.operator import Tensors
from fusewire.runtime.precisions import FORMATS
from fusewire.runtime.tensors import as_rows, with_leading

MOST_LAYERS = 3
# The input, then each layer's weight, bias, and its adapter's two matrices.
TENSORS = 1 + 4 * MOST_LAYERS


def forward(kit: Toolkit, input: Tensor, *arguments: Any) -> Tensors:
    """The results, then for backward: the adapters' hidden values, the weights' limits, the 8-bit input."""
    *parameters, scales, precision, needs = arguments
    absent: list[Tensor | None] = [None] * MOST_LAYERS
    results, hiddens, limits = absent.copy(), absent.copy(), absent.copy()
    with disabled(input):
        x: Any = layer.operand(kit, input, FORMATS[precision])
        for index, scale in enumerate(scales):
            weight, bias, down, up = parameters[4 * index : 4 * index + 4]
            addend = None
            if down is not None:
                hiddens[index] = hidden = F.linear(as_rows(input), down).mul_(scale)
                addend = F.linear(hidden, up)
            y, limits[index] = layer.output(kit, x, weight, bias, input.dtype, addend)
            results[index] = with_leading(y, input)
    x8 = x.quantized.for_saving() if precision == "fp8-all" and any(needs[1::4]) else (None, None)
    return *results, *hiddens, *limits, *x8


def backward(
    kit: Toolkit,
    grads: list[Any],
    saved: list[Any],
    scales: Sequence[float],
    precision: str | None,
    needs: Sequence[bool],
) -> Tensors:
    input, hiddens, limits = saved[0], saved[TENSORS : TENSORS + MOST_LAYERS], saved[TENSORS + MOST_LAYERS : -2]
    x8, x_limits = saved[-2:]
    format, all_fp8 = FORMATS[precision], precision == "fp8-all"
    gradients: list[Any] = [None] * TENSORS
    like = next(grad for grad in grads if grad is not None)
    dx, dtype = None, like.dtype
    with disabled(like):
        for index, scale in enumerate(scales):
            if grads[index] is None:
                continue
            first = 1 + 4 * index
            weight, bias, down, up = saved[first : first + 4]
            need_weight, need_bias, need_down, need_up = needs[first : first + 4]
            dy = as_rows(grads[index])
            grad, _, gradients[first + 1], _ = kit.activate_backward(
                "identity",
                dy,
                None,
                None,
                format if needs[0] or (all_fp8 and need_weight) else None,
                wide=not all_fp8,
                bias=bias if need_bias else None,
            )
            if need_up:
                gradients[first + 3] = dy.T @ hiddens[index]
            if down is not None and (need_down or needs[0]):
                dhidden = (dy @ up).mul_(scale)
                gradients[first + 2] = dhidden.T @ as_rows(input) if need_down else None
                if needs[0]:
                    dx = dhidden @ down if dx is None else dx.addmm_(dhidden, down)
            if needs[0]:
                dx = layer.input_gradient(kit, grad, weight, limits[index], dtype, addend=dx)
            if need_weight:
                x = (
                    Operand(None, Quantized.restored(x8, x_limits, format))
                    if all_fp8
                    else Operand(as_rows(input), None)
                )
                gradients[first] = layer.weight_gradient(kit, grad, x, weight, dtype)
    gradients[0] = None if dx is None else with_leading(dx, like)
    return tuple(gradients)
