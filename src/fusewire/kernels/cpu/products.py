"""Products on the CPU: C++ passes around torch's matrix products."""

import torch
from torch import Tensor

from fusewire.kernels.cpu.matmul import fresh, multiply, sums_of_products
from fusewire.kernels.operands import FULL_SCALE, QuantizedTensor
from fusewire.kernels.torch import linear as reference
from fusewire.runtime import native
from fusewire.runtime.tensors import dense, empty_like, gradient_for


def _in_place_of(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix if matrix.dtype is dtype else empty_like(matrix, dtype)


def product(
    a: QuantizedTensor, b: QuantizedTensor, dtype: torch.dtype, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    if not a.values.numel() or not b.values.numel():
        return reference.product(a, b, dtype, bias, addend)
    memory = fresh(a.values, len(a.values), len(b.values), torch.float32)
    sums, out = sums_of_products(a.values, b.values, memory), _in_place_of(memory, dtype)
    unit, amax = FULL_SCALE[a.values.dtype] ** -2, b.amax.contiguous()
    native.kernels.rescale(sums, a.amax.contiguous(), unit, amax, dense(bias), dense(addend), out, out.shape[1])
    return out


def linear_activation(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    if not x.numel() or not weight.numel():
        return reference.linear_activation(kind, x, weight, bias, training)
    a = multiply(x, weight.T)
    value = _in_place_of(a, x.dtype)
    dact = torch.empty_like(value) if training else None
    native.kernels.activate(kind, a, dense(bias), None, value, dact, None, None, a.shape[1])
    return value, dact


def dact_product(
    dy: Tensor, weight: Tensor, dact: Tensor, bias: Tensor | None, overwrite: bool
) -> tuple[Tensor, Tensor | None]:
    if not dy.numel() or not weight.numel():
        return reference.dact_product(dy, weight, dact, bias, overwrite)
    grad, dbias = multiply(dy, weight), gradient_for(bias, True)
    da = _in_place_of(grad, dy.dtype)
    native.kernels.activate_backward("dact", grad, dact.contiguous(), None, da, *[None] * 6, dbias, grad.shape[1])
    return da, dbias
