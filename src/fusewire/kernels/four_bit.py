"""A frozen matrix in bitsandbytes' 4-bit format, as it is stored."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.kernels.operands import QuantizedTensor


class Format(NamedTuple):
    """All that is not a tensor. It is the same for the layers of one shape in a model."""

    shape: tuple[int, int]
    # "nf4" or "fp4".
    kind: str
    block: int
    # That of the scales' own quantising, or 0 if they are float32.
    scale_block: int
    # The dtype that the matrix had, and that of the layer's products if it is not the input's.
    dtype: torch.dtype
    compute_dtype: torch.dtype | None

    @property
    def nbytes(self) -> int:
        """Those of the whole matrix's packed values."""
        return (self.shape[0] * self.shape[1] + 1) // 2


class FourBitMatrix(NamedTuple):
    """It is expanded for each product and dropped after it, so the allocator reuses one buffer for all the layers."""

    format: Format
    values: Tensor
    scales: Tensor
    # Where the scales are nested: their own scales, the table of their values, and their mean.
    outer_scales: Any
    code: Any
    offset: Any
    # Which half of its rows is meant, if not all.
    half: int | None = None

    @property
    def shape(self) -> tuple[int, int]:
        outputs, inputs = self.format.shape
        return outputs // (1 if self.half is None else 2), inputs


def expand(matrix: FourBitMatrix, dtype: torch.dtype) -> Tensor:
    """By bitsandbytes' own kernels, which define the values."""
    format, scales, kernels = matrix.format, matrix.scales, torch.ops.bitsandbytes
    if format.scale_block:
        scales = kernels.dequantize_blockwise(
            scales, matrix.outer_scales, matrix.code, format.scale_block, torch.float32
        )
        scales += matrix.offset
    first = dtype if format.dtype is torch.float32 else format.dtype
    whole = kernels.dequantize_4bit(matrix.values.view(-1, 1), scales, format.block, format.kind, format.shape, first)
    return (whole if matrix.half is None else whole.chunk(2)[matrix.half]).to(dtype)


def requantize(
    quantize_tensor: Callable[..., QuantizedTensor],
    matrix: FourBitMatrix,
    dtype: torch.dtype,
    format: torch.dtype,
    transposes: bool,
) -> QuantizedTensor:
    """`Backend.requantize` in two passes."""
    expanded = expand(matrix, dtype)
    return quantize_tensor(expanded.t() if transposes else expanded, format)
