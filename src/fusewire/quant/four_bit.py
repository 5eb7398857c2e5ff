"""A frozen matrix in bitsandbytes' 4-bit format, as it is stored."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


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

    def dense(self, dtype: torch.dtype) -> Tensor:
        """By bitsandbytes' own kernels, so that the values are the ones that it computes with."""
        format, scales, kernels = self.format, self.scales, torch.ops.bitsandbytes
        if format.scale_block:
            scales = kernels.dequantize_blockwise(
                scales, self.outer_scales, self.code, format.scale_block, torch.float32
            )
            scales += self.offset
        first = dtype if format.dtype is torch.float32 else format.dtype
        values = self.values.view(-1, 1)
        matrix = kernels.dequantize_4bit(values, scales, format.block, format.kind, format.shape, first).to(dtype)
        return matrix if self.half is None else matrix.chunk(2)[self.half]
