"""The stacked weights of a layer of experts and their three products, in any recipe."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.kernels import Backend
from fusewire.kernels.operands import FP8, Matrix, Operand, QuantizedTensor
from fusewire.quant.recipe import Recipe
from fusewire.quant.weight import quantize_matrix
from fusewire.runtime.tensors import in_dtype, is_transposed


class ExpertWeights(NamedTuple):
    """`matrices` are [experts, outputs, inputs], `ends` say where each expert's rows end, and rows are in `dtype`.

    In 8 bits each expert is a layer of its own.
    """

    backend: Backend
    recipe: Recipe
    matrices: Tensor
    ends: Tensor
    dtype: torch.dtype
    tokens: int

    def for_fprop(self) -> tuple[Any, Tensor | None]:
        """The matrices as `product` reads them, and for backward each one's amax if they are quantised."""
        matrices, format = self.matrices, self.recipe.fprop
        if format is None:
            return in_dtype(matrices, self.dtype), None
        if format is not FP8 or not matrices.is_contiguous():
            quantized = self.backend.quantize_tensor(matrices, format)
            return quantized, quantized.amax
        values, amax = quantize_matrix(self.backend, matrices.flatten(0, 1), format, by_row=True)
        amax = amax.view(matrices.shape[:2])
        return QuantizedTensor(values.view(*amax.shape, -1), amax), amax.amax(1)

    def for_dgrad(self, amax: Tensor | None) -> Matrix:
        flipped, format = self.matrices.mT, self.recipe.dgrad
        return in_dtype(flipped, self.dtype) if format is None else self.backend.quantize_tensor(flipped, format, amax)

    def product(self, x: Operand, matrices: Matrix) -> Tensor:
        if isinstance(matrices, QuantizedTensor):
            return self.backend.grouped_product8(x.quantized, matrices, self.ends, self.dtype)
        return self.backend.grouped_product(x.wide, matrices.mT, self.ends)

    def wgrad(self, dy: Operand, x: Operand) -> Tensor:
        if is_transposed(self.matrices):  # In the matrices' own layout, or autograd would copy it.
            return self._outer(x, dy, *self.matrices.mT.shape[1:]).mT
        return self._outer(dy, x, *self.matrices.shape[1:])

    def _outer(self, a: Operand, b: Operand, rows: int, columns: int) -> Tensor:
        if self.recipe.wgrad is None:
            return in_dtype(self.backend.grouped_outer(a.wide, b.wide, self.ends), self.matrices.dtype)
        padded = self.backend.grouped_outer8(a.quantized, b.quantized, self.ends, self.matrices.dtype, self.tokens)
        return padded if padded.shape[1:] == (rows, columns) else padded[:, :rows, :columns].contiguous()
