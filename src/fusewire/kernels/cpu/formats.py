"""Whole matrices into 8 bits and back, on the C++ kernels."""

import functools
import math

import torch
from torch import Tensor

from fusewire.kernels import four_bit
from fusewire.kernels.operands import FP8, FULL_SCALE, QuantizedTensor
from fusewire.kernels.torch import linear as reference
from fusewire.runtime import native
from fusewire.runtime.tensors import is_transposed, padded


def quantize_tensor(matrix: Tensor, format: torch.dtype, amax: Tensor | None = None) -> QuantizedTensor:
    if not matrix.numel():
        return reference.quantize_tensor(matrix, format, amax)
    transposed, width, is_known = is_transposed(matrix), matrix.shape[-1], amax is not None
    stored = matrix.mT if transposed else matrix.contiguous()
    values = matrix.new_empty((*matrix.shape[:-1], padded(width)), dtype=format)
    amax = matrix.new_empty(math.prod(matrix.shape[:-2]), dtype=torch.float32) if amax is None else amax
    each = zip(stored, amax[:, None], values, strict=True) if matrix.ndim == 3 else [(stored, amax, values)]
    for source, limit, out in each:
        if not is_known:
            native.kernels.find_limit(source, limit, format is FP8)
        native.kernels.quantize_matrix(source, limit, out, width, transposed)
    return QuantizedTensor(values, amax)


def scaled(matrix: Tensor, factors: Tensor | None, dtype: torch.dtype, unit: float = 1.0, width: int = -1) -> Tensor:
    """The first `width` columns times `unit` and the factors, one per row or one for all, as a new tensor."""
    out = matrix.new_empty((len(matrix), matrix.shape[1] if width < 0 else width), dtype=dtype)
    if out.numel():
        native.kernels.rescale(matrix.contiguous(), factors, unit, None, None, None, out, out.shape[1])
    return out


def dequantize(matrix: QuantizedTensor, width: int, dtype: torch.dtype) -> Tensor:
    return scaled(matrix.values, matrix.amax.contiguous(), dtype, 1 / FULL_SCALE[matrix.values.dtype], width)


requantize = functools.partial(four_bit.requantize, quantize_tensor)
