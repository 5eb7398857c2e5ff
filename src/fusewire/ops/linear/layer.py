"""The three products of one linear layer, in any precision, over a back end's toolkit."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.ops.linear import sharing
from fusewire.ops.linear.toolkit import Operand, Quantized, Toolkit
from fusewire.runtime.precisions import FP8, has_wide_products
from fusewire.runtime.tensors import as_rows, in_dtype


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
    """`x @ weight.T + bias + addend` for an `Operand`, and the weight's limits if it was quantised."""
    if x.quantized is not None:
        # A limit per row takes one pass, where one for all takes two. SwitchBack prescribes the latter for int8.
        format = x.quantized.values.dtype
        weight8 = quantize_weight(kit, weight, format, vector_wise=format is FP8 and weight.is_contiguous())
        return kit.product(x.quantized, weight8, dtype, bias, addend), weight8.limits
    weight = in_dtype(weight, dtype)
    if addend is None:
        return F.linear(x.wide, weight, in_dtype(bias, dtype)), None
    return (addend if bias is None else addend.add_(bias)).addmm_(x.wide, weight.t()), None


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
        weight = in_dtype(weight, dtype)
        return torch.mm(dy.wide, weight) if addend is None else addend.addmm_(dy.wide, weight)
    if limit is not None and limit.shape[0] != 1:
        limit = limit.amax(0, keepdim=True) if limit.shape[0] else None
    weight8 = quantize_weight(kit, weight.t(), dy.quantized.values.dtype, vector_wise, limit)
    return kit.product(dy.quantized, weight8, dtype, addend=addend)


def weight_gradient(kit: Toolkit, dy: Operand, x: Operand, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`dy.T @ x` in the weight's dtype, computed in fp8 unless `dy` is at hand in a wider form."""
    if not weight.is_contiguous() and weight.t().is_contiguous():
        # In the weight's own layout, or autograd would copy it.
        return _outer(kit, x, dy, weight.shape[::-1], dtype, weight.dtype, dy.wide is None).t()
    return _outer(kit, dy, x, weight.shape, dtype, weight.dtype, dy.wide is None)


def _outer(
    kit: Toolkit, a: Any, b: Any, shape: Sequence[int], dtype: torch.dtype, result: torch.dtype, in_fp8: bool
) -> Tensor:
    if in_fp8:
        product = kit.outer_product(a.quantized, b.quantized, result)
        return product if product.shape == shape else product[: shape[0], : shape[1]].contiguous()
    left = kit.dequantize(a.quantized, shape[0], dtype) if a.wide is None else a.wide
    right = kit.dequantize(b.quantized, shape[1], dtype) if b.wide is None else b.wide
    if result is torch.float32 and dtype is not result and has_wide_products(left) and left.numel() and right.numel():
        return torch.mm(left.t(), right, out_dtype=result)
    return in_dtype(torch.mm(left.t(), right), result)
