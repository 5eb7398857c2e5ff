"""What a back end provides for linear layers. The layers and the MLPs are written once, over this."""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fusewire.runtime.tensors import padded


class Quantized(NamedTuple):
    """8-bit rows padded with zeros to a multiple of 16, and a float32 limit per row or one for all."""

    values: Tensor
    limits: Tensor

    @staticmethod
    def empty(like: Tensor, rows: int, width: int, format: torch.dtype) -> "Quantized":
        """Unfilled rows on `like`'s device, with a limit each."""
        return Quantized(like.new_empty((rows, padded(width)), dtype=format), like.new_empty(rows, dtype=torch.float32))

    def for_saving(self) -> tuple[Tensor, Tensor]:
        """As new tensors, the values as int8: torch's tracing tools have few kernels for fp8."""
        return self.values.view(torch.int8).detach(), self.limits.detach()

    @staticmethod
    def restored(values: Tensor, limits: Tensor, format: Any) -> "Quantized":
        return Quantized(values.view(format), limits)


class Operand(NamedTuple):
    """A matrix in the forms that its products need."""

    wide: Tensor | None
    quantized: Quantized | None


class Gradients(NamedTuple):
    """The gradients of an activation's two inputs and of the first one's bias, and the activation itself."""

    first: Operand
    second: Operand
    dbias: Tensor | None
    activation: Tensor | None


class Toolkit(Protocol):
    """All tensors are matrices, and a `format` is an 8-bit dtype.

    A `kind` is "identity", "gelu", "gelu_tanh", "quick_gelu" or "silu".
    """

    def activate(self, kind: str, a: Tensor, b: Tensor | None, format: torch.dtype | None) -> Operand:
        """`act(a) · b`: quantised by row if there is a format, else as it is."""

    def activate_backward(
        self,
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
        """The gradients of `activate`, `wide` and in `format`. A `bias` asks for its gradient.

        For the kind "slope", `a` is the activation's slope itself.
        """

    def gate_and_keep(self, kind: str, a: Tensor, b: Tensor) -> tuple[Quantized, Quantized, Quantized]:
        """`a`, `b` and `act(a) · b`, each in fp8 by row."""

    def kept_gate_backward(
        self, kind: str, grad: Tensor, a: Quantized, b: Quantized, activation: bool
    ) -> tuple[Quantized, Quantized, Quantized | None]:
        """From the kept `a` and `b`, in fp8 by row: their gradients, and if asked for `act(a) · b` again."""

    def quantize_tensor(self, matrix: Tensor, format: torch.dtype, limit: Tensor | None = None) -> Quantized:
        """A matrix of any strides with one limit, which is found if it is not given."""

    def dequantize(self, matrix: Quantized, width: int, dtype: torch.dtype) -> Tensor: ...

    def product(
        self, a: Quantized, b: Quantized, dtype: torch.dtype, bias: Tensor | None = None, addend: Tensor | None = None
    ) -> Tensor:
        """`a @ b.T + bias + addend`. It may overwrite the addend."""

    def outer_product(self, a: Quantized, b: Quantized, dtype: torch.dtype) -> Tensor:
        """`a.T @ b` in fp8, padding included.

        Limits along a sum cannot be applied after it. So each pair of rows is first scaled by its share
        of the largest pair's limits, half in each operand, which keeps both well inside fp8's range.
        Layers that read one input cannot share its scaled copy, since their outliers lie in different rows.
        """

    def linear_activation(
        self, kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`act(x @ weight.T + bias)` and, if `training`, the activation's slope there."""

    def slope_product(
        self, dy: Tensor, weight: Tensor, slope: Tensor, bias: Tensor | None, overwrite: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`(dy @ weight) · slope`, and its column sums in `bias`'s dtype. It may `overwrite` the slope."""
