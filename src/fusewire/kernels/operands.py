"""The 8-bit number formats, and a matrix in the forms that products read."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.runtime.tensors import padded

FP8 = torch.float8_e4m3fn
# A row's amax is the magnitude that maps to this 8-bit value. In int8 it is the row's largest magnitude.
# In fp8 it is the power of two that keeps the row within 448, so that rescaling never rounds again.
FULL_SCALE = {torch.int8: 127.0, FP8: 256.0}
# Added to a float32's bits, this carries into the exponent if the mantissa exceeds 448 / 256.
FP8_CARRY = 0x1FFFFF
EXPONENT_BITS = 0x7F800000
# A smaller amax would overflow the factor that its row is quantised with.
LEAST_AMAX = 2.0**-118
# In a matrix that an epilogue has quantised, each run of this many columns of a row has an amax of its own.
AMAX_BLOCK = 128
# Tensor cores keep about 14 bits of a running fp8 sum. Longer sums are added up outside them.
MOST_FAST_FP8_TERMS = 2**14
# The most products of two int8 values that an int32 can surely sum.
MOST_INT8_TERMS = 2**17


class QuantizedTensor(NamedTuple):
    """8-bit rows padded with zeros to a multiple of 16, and a float32 amax per row or one for all.

    Hopper's epilogues see only a part of each row, so their amax is [blocks of `AMAX_BLOCK` columns, rows].
    """

    values: Tensor
    amax: Tensor

    @staticmethod
    def empty(like: Tensor, rows: int, width: int, format: torch.dtype) -> "QuantizedTensor":
        """Unfilled rows on `like`'s device, with an amax each."""
        values = like.new_empty((rows, padded(width)), dtype=format)
        return QuantizedTensor(values, like.new_empty(rows, dtype=torch.float32))

    def for_saving(self) -> tuple[Tensor, Tensor]:
        """As new tensors, the values as int8: torch's tracing tools have few kernels for fp8."""
        return self.values.view(torch.int8).detach(), self.amax.detach()


Matrix = Tensor | QuantizedTensor


class Operand(NamedTuple):
    """A matrix in 16 bits or more, in 8 bits, or in both. A form that is absent is None."""

    wide: Any
    quantized: Any = None

    @staticmethod
    def of(matrix: Matrix | None) -> "Operand":
        return Operand(None, matrix) if isinstance(matrix, QuantizedTensor) else Operand(matrix)

    @property
    def narrowest(self) -> Any:
        return self.wide if self.quantized is None else self.quantized

    def for_saving(self) -> tuple[Any, Tensor | None]:
        return (self.wide, None) if self.quantized is None else self.quantized.for_saving()

    @staticmethod
    def restored(values: Any, amax: Tensor | None, format: Any) -> "Operand":
        """From the two results of `for_saving`."""
        return Operand(values) if amax is None else Operand(None, QuantizedTensor(values.view(format), amax))


class Gradients(NamedTuple):
    """The gradients of an activation's two inputs and of the first one's bias, and the activation itself."""

    first: Operand
    second: Operand
    dbias: Tensor | None
    activation: Tensor | None
