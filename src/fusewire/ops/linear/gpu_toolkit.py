"""The toolkit on Triton: its products here, and its passes and formats from their own modules."""

import torch
from torch import Tensor

from fusewire.ops.linear import reference_toolkit
from fusewire.ops.linear.gpu_formats import balanced_transpose, dequantize, quantize_tensor, stored_layout
from fusewire.ops.linear.gpu_passes import activate, activate_backward
from fusewire.ops.linear.toolkit import Gradients, Operand, Quantized
from fusewire.primitives.fold import fold
from fusewire.primitives.gemm_launch import run_gemm
from fusewire.runtime.precisions import FP8, FULL_SCALE, MOST_INT8_TERMS
from fusewire.runtime.tensors import dense, empty_like, gradient_for

__all__ = [
    "activate",
    "activate_backward",
    "dequantize",
    "linear_activation",
    "linear_activation_backward",
    "outer_product",
    "product",
    "quantize_tensor",
]

# Hopper keeps about 14 bits of a running fp8 sum. Longer sums are cut into pieces, added outside the tensor cores.
_MOST_FP8_TERMS = 2**14


def product(
    a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    if not a.values.numel() or not b.values.numel():
        return reference_toolkit.product(a, b, dtype, bias, addend)
    format, terms = a.values.dtype, a.values.shape[1]
    out = a.values.new_empty((len(a.values), len(b.values)), dtype=dtype) if addend is None else addend
    most = _MOST_FP8_TERMS if format is FP8 else MOST_INT8_TERMS
    limits, unit, bias = (a.limits, b.limits), FULL_SCALE[format] ** -2, dense(bias)
    if terms <= most:
        run_gemm(a.values, b.values, True, out, limits=limits, unit=unit, bias=bias, given=addend)
        return out
    total = out.new_zeros(out.shape, dtype=torch.float32) if addend is None else addend.float()
    for left, right in zip(a.values.split(most, 1), b.values.split(most, 1), strict=True):
        run_gemm(left, right, True, total, limits=limits, unit=unit, bias=bias, given=total)
        bias = None
    return out.copy_(total)


def outer_product(a: Quantized, b: Quantized, dtype: torch.dtype) -> Tensor:
    if not a.values.numel() or not b.values.numel():
        return reference_toolkit.outer_product(a, b, dtype)
    pairs = a.limits * b.limits
    top = pairs.amax()
    left, right = balanced_transpose(a.values, pairs, top, True), balanced_transpose(b.values, pairs, top, False)
    # This sum runs over all rows, so it goes to cuBLAS, which keeps it in float32 at little cost.
    unit = top.new_full((), FULL_SCALE[FP8] ** -2)
    return torch._scaled_mm(left, right.T, top, unit, out_dtype=dtype, use_fast_accum=False)


def _weight_operand(weight: Tensor, rows: int) -> tuple[Tensor, bool]:
    """A [n, k] weight as the GEMM's second operand, and whether that is K-major."""
    stored, is_transposed = stored_layout(weight)
    return stored, not is_transposed


def linear_activation(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    if not x.numel() or not weight.numel():
        return reference_toolkit.linear_activation(kind, x, weight, bias, training)
    out = x.new_empty((len(x), len(weight)))
    a = torch.empty_like(out) if training else None
    b, k_major = _weight_operand(weight, len(x))
    run_gemm(x.contiguous(), b, k_major, out, bias=dense(bias), second=a, activation=kind, short=not training)
    return out, a


def linear_activation_backward(
    kind: str, dy: Tensor, weight: Tensor, a: Tensor, bias: Tensor | None, activation: bool, overwrite: bool
) -> Gradients:
    if not dy.numel() or not weight.numel() or dy.element_size() == 4:
        return activate_backward(
            kind,
            dy @ weight,
            a,
            None,
            None,
            wide=True,
            bias=bias,
            activation=activation,
            overwrite_grad=True,
            overwrite_inputs=overwrite,
        )
    da, dbias = empty_like(a), gradient_for(bias, True)
    value = None if not activation else a if overwrite else empty_like(a)
    b, k_major = _weight_operand(weight.T, len(dy))
    partial = run_gemm(
        dy.contiguous(), b, k_major, da, given=a, second=value, activation=kind, column_sums=bias is not None
    )
    if partial is not None:
        fold(a.get_device(), partial, a.shape[1], dbias, None, always=True)
    return Gradients(Operand(da, None), Operand(None, None), dbias, value)
