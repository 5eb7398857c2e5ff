"""Products and activations in plain PyTorch: the specification of every 8-bit step, and its emulation on any device."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.kernels import four_bit
from fusewire.kernels.operands import (
    EXPONENT_BITS,
    FP8,
    FP8_CARRY,
    FULL_SCALE,
    LEAST_AMAX,
    Gradients,
    Operand,
    QuantizedTensor,
)
from fusewire.runtime.tensors import padded, widened

# float32 sums this many products of int8 values exactly, even in TF32.
_EXACT_TERMS = 1024
APPROXIMATE = {"gelu": "none", "gelu_tanh": "tanh"}
_QUICK = 1.702


def apply(kind: str, a: Tensor) -> Tensor:
    if kind in APPROXIMATE:
        return F.gelu(a, approximate=APPROXIMATE[kind])
    return a if kind == "identity" else F.silu(a) if kind == "silu" else a * torch.sigmoid(_QUICK * a)


def through(kind: str, grad: Tensor, a: Tensor) -> Tensor:
    """`grad` times the activation's slope at `a`."""
    if kind in APPROXIMATE:
        return torch.ops.aten.gelu_backward(grad, a, approximate=APPROXIMATE[kind])
    return grad * a if kind == "dact" else torch.ops.aten.silu_backward(grad, a if kind == "silu" else _QUICK * a)


def _amax_of(magnitudes: Tensor, format: torch.dtype) -> Tensor:
    largest = F.pad(magnitudes, (0, 1)).amax(-1).float().nan_to_num(torch.inf, torch.inf)
    return (
        largest
        if format is torch.int8
        else ((largest.view(torch.int32) + FP8_CARRY) & EXPONENT_BITS).view(torch.float32)
    )


def _quantize(matrix: Tensor, amax: Tensor, format: torch.dtype) -> QuantizedTensor:
    # A number over a tensor would be a reciprocal and a product, and round twice.
    scaled = matrix.float() * (torch.full_like(amax, FULL_SCALE[format]) / amax.clamp_min(LEAST_AMAX))[..., None]
    if format is torch.int8:
        scaled = scaled.nan_to_num(127.0).round()
    width = matrix.shape[-1]
    return QuantizedTensor(F.pad(scaled, (0, padded(width) - width)).to(format).contiguous(), amax)


def _by_row(matrix: Tensor, format: torch.dtype) -> QuantizedTensor:
    return _quantize(matrix, _amax_of(matrix.abs(), format), format)


def _operand(matrix: Tensor, format: torch.dtype | None, wide: bool) -> Operand:
    quantized = None if format is None else _by_row(matrix, format)
    return Operand(matrix.contiguous() if wide else None, quantized)


def _activation(kind: str, a: Tensor, b: Tensor | None) -> Tensor:
    value = apply(kind, a.to(widened(a)))
    return (value if b is None else value * b).to(a.dtype)


def activate(kind: str, a: Tensor, b: Tensor | None, format: torch.dtype | None, wide: bool = False) -> Operand:
    return _operand(_activation(kind, a, b), format, wide or format is None)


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
    dtype, sum_dtype = grad.dtype, widened(grad)
    first, second = grad, Operand(None, None)
    if a is not None:
        g, x = grad.to(sum_dtype), a.to(sum_dtype)
        first = through(kind, g if b is None else g * b, x).to(dtype)
        if b is not None:
            second = _operand((g * apply(kind, x)).to(dtype), format, wide)
    value = activate(kind, a, b, None).wide if activation and a is not None else None
    return Gradients(
        _operand(first, format, wide),
        second,
        None if bias is None else first.sum(0, dtype=sum_dtype).to(bias.dtype),
        value,
    )


def gate_and_keep(kind: str, a: Tensor, b: Tensor) -> tuple[QuantizedTensor, QuantizedTensor, QuantizedTensor]:
    return _by_row(a, FP8), _by_row(b, FP8), _by_row(_activation(kind, a, b), FP8)


def kept_gate_backward(
    kind: str, grad: Tensor, a: QuantizedTensor, b: QuantizedTensor, activation: bool
) -> tuple[QuantizedTensor, QuantizedTensor, QuantizedTensor | None]:
    dtype, g = grad.dtype, grad.to(widened(grad))
    x, y = (dequantize(kept, grad.shape[1], g.dtype) for kept in (a, b))
    value = apply(kind, x)
    da, db = through(kind, g * y, x), g * value
    # Rounding has raised some of a and b, so their product might no longer fit in float16.
    return _by_row(da.to(dtype), FP8), _by_row(db.to(dtype), FP8), _by_row(value * y, FP8) if activation else None


def quantize_tensor(matrix: Tensor, format: torch.dtype, amax: Tensor | None = None) -> QuantizedTensor:
    if amax is None:
        amax = _amax_of(matrix.abs().flatten(-2), format).reshape(-1)
    return QuantizedTensor(_quantize(matrix, amax.view(*matrix.shape[:-2], 1), format).values, amax)


def dequantize(matrix: QuantizedTensor, width: int, dtype: torch.dtype) -> Tensor:
    return (matrix.values[:, :width].float() * (matrix.amax * (1 / FULL_SCALE[matrix.values.dtype]))[:, None]).to(dtype)


def _sums(a: Tensor, b: Tensor) -> Tensor:
    if a.dtype is FP8 or a.is_meta or a.shape[1] <= _EXACT_TERMS:
        return a.float() @ b.float().T
    pieces = zip(a.split(_EXACT_TERMS, 1), b.split(_EXACT_TERMS, 1), strict=True)
    return sum((left.float() @ right.float().T).long() for left, right in pieces).float()  # type: ignore[union-attr]


def product(
    a: QuantizedTensor, b: QuantizedTensor, dtype: torch.dtype, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    out = _sums(a.values, b.values) * (a.amax * FULL_SCALE[a.values.dtype] ** -2)[:, None] * b.amax
    for term in (bias, addend):
        if term is not None:
            out = out + term
    return out.to(dtype)


def outer_product(a: QuantizedTensor, b: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    pairs = a.amax * b.amax
    top = F.pad(pairs, (0, 1)).amax()
    share = pairs / top
    exponent = (share.view(torch.int32) >> 23 & 255) - 127

    def balanced(values: Tensor, upper: int) -> Tensor:
        factor = torch.where(share > 0, (((exponent + upper) >> 1) + 127 << 23).view(torch.float32), 0.0)
        return (values.float() * factor[:, None]).to(FP8).float()

    return (balanced(a.values, 1).T @ balanced(b.values, 0) * (top * FULL_SCALE[FP8] ** -2)).to(dtype)


def linear_activation(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    a = F.linear(x, weight, bias)
    return apply(kind, a), through(kind, torch.ones_like(a), a) if training else None


def dact_product(
    dy: Tensor, weight: Tensor, dact: Tensor, bias: Tensor | None, overwrite: bool
) -> tuple[Tensor, Tensor | None]:
    da = dy @ weight * dact
    return da, None if bias is None else da.sum(0, dtype=widened(da)).to(bias.dtype)


requantize = functools.partial(four_bit.requantize, quantize_tensor)
