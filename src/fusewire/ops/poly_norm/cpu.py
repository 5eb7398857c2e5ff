"""PolyNorm on the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.ops.poly_norm.outputs import allocate, allocate_gradients
from fusewire.runtime import native
from fusewire.runtime.operator import Tensors
from fusewire.runtime.tensors import dense, zero_all


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    y = allocate(x, weight, bias, gate, eps, dtype)
    if x.numel():
        native.kernels.poly_norm_forward(x.contiguous(), weight.contiguous(), bias, dense(gate), y, x.shape[-1], eps)
    return y


def backward(
    x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, needs: Sequence[bool]
) -> Tensors:
    gradients = allocate_gradients(x, dy, weight, bias, gate, eps, needs)
    if x.numel():
        native.kernels.poly_norm_backward(
            x.contiguous(), dy.contiguous(), weight.contiguous(), bias, dense(gate), *gradients, x.shape[-1], eps
        )
    else:
        zero_all(*gradients[1:3])
    return gradients
