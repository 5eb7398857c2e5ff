"""The stacked weights of a layer of experts and their three products, in any recipe."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewire.kernels import Backend
from fusewire.kernels.torch.experts import groups
from fusewire.quant.recipe import Recipe
from fusewire.quant.weight import quantize_matrix
from fusewire.runtime.tensors import in_dtype, is_transposed


class ExpertWeights(NamedTuple):
    """`matrices` are [experts, outputs, inputs], and `ends` say where each expert's rows end.

    In 8 bits each expert is a layer of its own, with one scale for its matrix.
    """

    backend: Backend
    recipe: Recipe
    matrices: Tensor
    ends: Tensor

    def fprop(self, x: Tensor) -> Tensor:
        return self._product(x, self.matrices.mT, self.recipe.fprop)

    def dgrad(self, dy: Tensor) -> Tensor:
        return self._product(dy, self.matrices, self.recipe.dgrad)

    def wgrad(self, dy: Tensor, x: Tensor) -> Tensor:
        if is_transposed(self.matrices):  # In the matrices' own layout, or autograd would copy it.
            return self._outer(x, dy).mT
        return self._outer(dy, x)

    def _product(self, x: Tensor, matrices: Tensor, format: torch.dtype | None) -> Tensor:
        backend = self.backend
        if format is None:
            return backend.grouped_product(x, in_dtype(matrices, x.dtype), self.ends)
        out = x.new_empty((len(x), matrices.shape[2]))
        for expert, rows in groups(self.ends):
            if rows.start < rows.stop:
                x8 = quantize_matrix(backend, x[rows], format, by_row=True)
                out[rows] = backend.product(x8, quantize_matrix(backend, matrices[expert].t(), format), x.dtype)
        return out

    def _outer(self, a: Tensor, b: Tensor) -> Tensor:
        backend, format, dtype = self.backend, self.recipe.wgrad, self.matrices.dtype
        if format is None:
            return in_dtype(backend.grouped_outer(a, b, self.ends), dtype)
        out = a.new_zeros((len(self.ends), a.shape[1], b.shape[1]), dtype=dtype)
        for expert, rows in groups(self.ends):
            if rows.start < rows.stop:
                a8, b8 = (quantize_matrix(backend, each[rows], format, by_row=True) for each in (a, b))
                out[expert] = backend.outer_product(a8, b8, dtype)[: a.shape[1], : b.shape[1]]
        return out
