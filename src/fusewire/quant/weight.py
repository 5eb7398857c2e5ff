"""A linear layer's weight and its three products, in any recipe."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.kernels import Backend
from fusewire.kernels.operands import FP8, Operand, QuantizedTensor
from fusewire.quant.recipe import Recipe
from fusewire.runtime.devices import has_wide_products
from fusewire.runtime.tensors import Tensors, in_dtype


class Needs(NamedTuple):
    """Which of a weight's tensors need a gradient."""

    matrix: bool
    bias: bool
    lora_a: bool
    lora_b: bool


class Weight(NamedTuple):
    """`linear(x, matrix, bias) + scale · linear(linear(x, lora_a), lora_b)`. An adapter is never quantised.

    Float32 tensors under autocast are cast where they are used, so no copy of them is kept for backward.
    """

    matrix: Tensor
    bias: Tensor | None = None
    lora_a: Any = None
    lora_b: Any = None
    scale: float = 1.0

    def formula(self, x: Tensor) -> Tensor:
        """The layer in plain operations, without quantising."""
        matrix, bias, lora_a, lora_b = (in_dtype(tensor, x.dtype) for tensor in self[:4])
        y = F.linear(x, matrix, bias)
        return y if lora_a is None else y + F.linear(F.linear(x, lora_a) * self.scale, lora_b)

    def fprop(self, backend: Backend, x: Operand, dtype: torch.dtype) -> tuple[Tensor, Any, Any]:
        """The output, then for backward: the matrix's amax if it was quantised, and the adapter's low-rank values."""
        matrix, bias, lora_a, lora_b, scale = self
        low_rank = addend = None
        if lora_a is not None:
            # The large product adds to the adapter's. The other way round, the adapter would also read the output.
            low_rank = F.linear(x.wide, in_dtype(lora_a, dtype)).mul_(scale)
            addend = F.linear(low_rank, in_dtype(lora_b, dtype))
        if x.quantized is not None:
            # An amax per row takes one pass, where one for all takes two. SwitchBack prescribes the latter for int8.
            format = x.quantized.values.dtype
            matrix8 = quantize_matrix(backend, matrix, format, by_row=format is FP8 and matrix.is_contiguous())
            return backend.product(x.quantized, matrix8, dtype, bias, addend), matrix8.amax, low_rank
        if addend is None:
            return F.linear(x.wide, in_dtype(matrix, dtype), in_dtype(bias, dtype)), None, None
        addend = addend if bias is None else addend.add_(bias)
        return addend.addmm_(x.wide, in_dtype(matrix, dtype).t()), None, low_rank

    def incoming(
        self, backend: Backend, recipe: Recipe, dy: Tensor, need_input: bool, needs: Needs
    ) -> tuple[Operand, Tensor | None]:
        """The output's gradient in the forms that `dgrad` and `wgrad` read, and the bias's gradient."""
        format = recipe.gradient_format(need_input, needs.matrix)
        if format is None and not needs.bias:
            return Operand(dy), None
        bias = self.bias if needs.bias else None
        found = backend.activate_backward("identity", dy, None, None, format, wide=True, bias=bias)
        return found.first, found.dbias

    def low_rank_gradient(self, dy: Operand, dtype: torch.dtype) -> Tensor | None:
        return None if self.lora_a is None else torch.mm(dy.wide, in_dtype(self.lora_b, dtype)).mul_(self.scale)

    def dgrad(
        self,
        backend: Backend,
        dy: Operand,
        dlow_rank: Tensor | None,
        amax: Tensor | None,
        dtype: torch.dtype,
        addend: Tensor | None = None,
        by_row: bool = False,
    ) -> Tensor:
        """The input's gradient plus `addend`, which is overwritten."""
        if dlow_rank is not None:
            lora_a = in_dtype(self.lora_a, dtype)
            addend = torch.mm(dlow_rank, lora_a) if addend is None else addend.addmm_(dlow_rank, lora_a)
        if dy.quantized is None:
            matrix = in_dtype(self.matrix, dtype)
            return torch.mm(dy.wide, matrix) if addend is None else addend.addmm_(dy.wide, matrix)
        if amax is not None and amax.shape[0] != 1:
            amax = amax.amax(0, keepdim=True) if amax.shape[0] else None
        matrix8 = quantize_matrix(backend, self.matrix.t(), dy.quantized.values.dtype, by_row, amax)
        return backend.product(dy.quantized, matrix8, dtype, addend=addend)

    def wgrad(
        self,
        backend: Backend,
        recipe: Recipe,
        dy: Operand,
        x: Operand,
        low_rank: tuple[Any, Any],
        dtype: torch.dtype,
        needs: Needs,
    ) -> Tensors:
        """The gradients of the matrix and of the adapter's two. `low_rank` is those values and their gradient."""
        matrix, dmatrix = self.matrix, None
        if needs.matrix:
            if recipe.wgrad is not None and x.quantized is None:
                x = Operand(x.wide, quantize_matrix(backend, x.wide, recipe.wgrad, by_row=True))
            if matrix.is_contiguous() or not matrix.t().is_contiguous():
                dmatrix = _outer(backend, recipe, dy, x, matrix.shape, dtype, matrix.dtype)
            else:  # In the matrix's own layout, or autograd would copy it.
                dmatrix = _outer(backend, recipe, x, dy, matrix.shape[::-1], dtype, matrix.dtype).t()
        dlora_a = _sum_over_rows(low_rank[1], x.wide, self.lora_a.dtype) if needs.lora_a else None
        return dmatrix, dlora_a, _sum_over_rows(dy.wide, low_rank[0], self.lora_b.dtype) if needs.lora_b else None


def quantize_matrix(
    backend: Backend, matrix: Tensor, format: Any, by_row: bool = False, amax: Tensor | None = None
) -> QuantizedTensor:
    """A weight is quantised anew on every use, and so is never stale."""
    if by_row:
        return backend.activate("identity", matrix, None, format).quantized
    return backend.quantize_tensor(matrix, format, amax)


def _outer(
    backend: Backend,
    recipe: Recipe,
    a: Operand,
    b: Operand,
    shape: Sequence[int],
    dtype: torch.dtype,
    result: torch.dtype,
) -> Tensor:
    if recipe.wgrad is not None:
        product = backend.outer_product(a.quantized, b.quantized, result)
        return product if product.shape == shape else product[: shape[0], : shape[1]].contiguous()
    left = backend.dequantize(a.quantized, shape[0], dtype) if a.wide is None else a.wide
    right = backend.dequantize(b.quantized, shape[1], dtype) if b.wide is None else b.wide
    return _sum_over_rows(left, right, result)


def _sum_over_rows(a: Tensor, b: Tensor, result: torch.dtype) -> Tensor:
    """`a.T @ b`."""
    if a.dtype is result:
        return torch.mm(a.t(), b)
    if result is torch.float32 and has_wide_products(a) and a.numel() and b.numel():
        return torch.mm(a.t(), b, out_dtype=result)
    return torch.mm(a.t(), b).to(result)
