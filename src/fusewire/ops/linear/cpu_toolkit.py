"""The toolkit on the CPU: C++ passes around torch's matrix products."""

import torch
from torch import Tensor

from fusewire.ops.linear import reference_toolkit
from fusewire.ops.linear.cpu_formats import dequantize, quantize_tensor
from fusewire.ops.linear.cpu_passes import activate, activate_backward
from fusewire.ops.linear.cpu_products import fresh, multiply, sums_of_products
from fusewire.ops.linear.reference_toolkit import gate_and_keep, kept_gate_backward, outer_product
from fusewire.ops.linear.toolkit import Quantized
from fusewire.runtime import native
from fusewire.runtime.precisions import FULL_SCALE
from fusewire.runtime.tensors import dense, empty_like, gradient_for

__all__ = [
    "activate",
    "activate_backward",
    "dequantize",
    "gate_and_keep",
    "kept_gate_backward",
    "linear_activation",
    "outer_product",
    "product",
    "quantize_tensor",
    "slope_product",
]


def _in_place_of(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    return matrix if matrix.dtype is dtype else empty_like(matrix, dtype)


def product(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    if not a.values.numel() or not b.values.numel():
        return reference_toolkit.product(a, b, dtype, bias, addend)
    memory = fresh(a.values, len(a.values), len(b.values), torch.float32)
    sums, out = sums_of_products(a.values, b.values, memory), _in_place_of(memory, dtype)
    unit, limits = FULL_SCALE[a.values.dtype] ** -2, b.limits.contiguous()
    native.kernels.rescale(sums, a.limits.contiguous(), unit, limits, dense(bias), dense(addend), out, out.shape[1])
    return out


def linear_activation(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    if not x.numel() or not weight.numel():
        return reference_toolkit.linear_activation(kind, x, weight, bias, training)
    a = multiply(x, weight.T)
    value = _in_place_of(a, x.dtype)
    slope = torch.empty_like(value) if training else None
    native.kernels.activate(kind, a, dense(bias), None, value, slope, None, None, a.shape[1])
    return value, slope


def slope_product(
    dy: Tensor, weight: Tensor, slope: Tensor, bias: Tensor | None, overwrite: bool
) -> tuple[Tensor, Tensor | None]:
    if not dy.numel() or not weight.numel():
        return reference_toolkit.slope_product(dy, weight, slope, bias, overwrite)
    grad, dbias = multiply(dy, weight), gradient_for(bias, True)
    da = _in_place_of(grad, dy.dtype)
    native.kernels.activate_backward("slope", grad, slope.contiguous(), None, da, *[None] * 6, dbias, grad.shape[1])
    return da, dbias
