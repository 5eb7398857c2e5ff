"""The three products of one linear layer, in any precision, over a back end's toolkit."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.ops.linear import sharing
from fusewire.ops.linear.toolkit import Operand, Quantized, Toolkit
from fusewire.runtime.tensors import as_rows


def operand(kit: Toolkit, input: Tensor, format: torch.dtype | None) -> Operand:
    """A layer's input as rows. Its 8-bit form may come from a sibling layer, or from the norm that made it."""
    if format is None:
        return Operand(as_rows(input), None)
    return sharing.once("quantize", input, format, lambda: kit.activate("identity", as_rows(input), None, format))


def quantize_weight(
    kit: Toolkit, weight: Tensor, format: Any, vector_wise: bool = False, limit: Tensor | None = None
) -> Quantized:
    """A weight as the second operand of a product. It is quantised anew on every use, and so is never stale."""
    if vector_wise:
        return kit.activate("identity", weight, None, format).quantized  # type: ignore[return-value]
    return kit.quantize_tensor(weight, format, limit)


def output(
    kit: Toolkit, x: Any, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, addend: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """`x @ weight.T + bias + addend` for an `Operand`, and the weight's limit if it was quantised."""
    if x.quantized is not None:
        weight8 = kit.quantize_tensor(weight, x.quantized.values.dtype)
        return kit.product(x.quantized, weight8, dtype, bias, addend), weight8.limits
    if addend is None:
        return F.linear(x.wide, weight, bias), None
    return (addend if bias is None else addend.add_(bias)).addmm_(x.wide, weight.T), None


def input_gradient(
    kit: Toolkit,
    dy: Any,
    weight: Tensor,
    limit: Tensor | None,
    dtype: torch.dtype,
    addend: Tensor | None = None,
    vector_wise: bool = False,
) -> Tensor:
    """`dy @ weight + addend` for an `Operand`. The addend is overwritten."""
    if dy.quantized is None:
        return dy.wide @ weight if addend is None else addend.addmm_(dy.wide, weight)
    weight8 = quantize_weight(kit, weight.T, dy.quantized.values.dtype, vector_wise, limit)
    return kit.product(dy.quantized, weight8, dtype, addend=addend)


def weight_gradient(kit: Toolkit, dy: Operand, x: Operand, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`dy.T @ x`, in fp8 unless `dy` is at hand in a wider form."""
    if not weight.is_contiguous() and weight.T.is_contiguous():
        # In the weight's own layout, or autograd would copy it.
        return _outer(kit, x, dy, weight.T.shape, dtype, dy.wide is None).T
    return _outer(kit, dy, x, weight.shape, dtype, dy.wide is None)


def _outer(kit: Toolkit, a: Any, b: Any, shape: torch.Size, dtype: torch.dtype, in_fp8: bool) -> Tensor:
    if in_fp8:
        return kit.outer_product(a.quantized, b.quantized, dtype)[: shape[0], : shape[1]].contiguous()
    left, right = (
        kit.dequantize(operand.quantized, width, dtype) if operand.wide is None else operand.wide
        for operand, width in zip((a, b), shape, strict=True)
    )
    return left.T @ right
