"""PolyNorm on the C++ kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.kernels.outputs import for_poly_norm, for_poly_norm_gradients
from fusewire.runtime import native
from fusewire.runtime.tensors import Tensors, dense, zero_all


def poly_norm_fwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    y = for_poly_norm(x, weight, bias, gate, eps, dtype)
    if x.numel():
        native.kernels.poly_norm_forward(x.contiguous(), weight.contiguous(), bias, dense(gate), y, x.shape[-1], eps)
    return y


def poly_norm_bwd(
    x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, needs: Sequence[bool]
) -> Tensors:
    gradients = for_poly_norm_gradients(x, dy, weight, bias, gate, eps, needs)
    if x.numel():
        native.kernels.poly_norm_backward(
            x.contiguous(), dy.contiguous(), weight.contiguous(), bias, dense(gate), *gradients, x.shape[-1], eps
        )
    else:
        zero_all(*gradients[1:3])
    return gradients
