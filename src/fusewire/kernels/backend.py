"""What a back end provides. The operators are written once, over this, and `kernels.torch` specifies the results."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from fusewire.kernels.attention import Attention
from fusewire.kernels.decoding import Decoding
from fusewire.kernels.experts import Gate, Route
from fusewire.kernels.four_bit import FourBitMatrix
from fusewire.kernels.operands import Gradients, Operand, QuantizedTensor
from fusewire.runtime.tensors import Tensors


class Backend(Attention, Decoding, Protocol):
    """A `format` is an 8-bit dtype. A `kind` is "identity", "gelu", "gelu_tanh", "quick_gelu" or "silu"."""

    NAME: str
    # Whether its kernels compile on first use. Its launches can then be left out for a rehearsal.
    COMPILES: bool
    # Whether `norm_bwd` takes its input as two terms (`addend`), and its output's gradient too (`second_dy`).
    NORM_SUMS_TERMS: bool
    # `outputs.py` has the arguments and results of these six.
    norm_fwd: Callable[..., Tensors]
    norm_bwd: Callable[..., Tensors]
    poly_norm_fwd: Callable[..., Tensor]
    poly_norm_bwd: Callable[..., Tensors]
    rope_fwd: Callable[..., tuple[Tensor, Tensor]]
    rope_bwd: Callable[..., tuple[Tensor, Tensor]]
    # A gated delta net's parts. The modules of these names in `kernels.torch` have the arguments and results.
    conv_fwd: Callable[..., Any]
    conv_bwd: Callable[..., Any]
    decay_gates_fwd: Callable[..., Any]
    decay_gates_bwd: Callable[..., Any]
    delta_rule_fwd: Callable[..., Any]
    delta_rule_bwd: Callable[..., Any]
    gated_norm_fwd: Callable[..., Any]
    gated_norm_bwd: Callable[..., Any]
    # The passes of the loss.
    softmax: Callable[..., Tensor]
    scaled: Callable[[Tensor, Tensor, torch.dtype], Tensor]
    # Work on lists of tensors.
    measure: Callable[..., Tensor]
    clip: Callable[..., None]
    zero_if: Callable[..., None]
    update_scale: Callable[..., None]
    adamw: Callable[..., Any]

    def has_epilogues(self, x: Tensor, dtype: torch.dtype, *widths: int) -> bool:
        """Whether the products of `kernels.cuda` take these rows, with results in `dtype` and these other widths."""

    def can_quantize(self, width: int, inner: int) -> bool:
        """Whether `norm_fwd` takes `copies`, to which it writes its result in a narrower dtype and in 8 bits."""

    def serves_lora_b(self, dy: Tensor, lora_b: Tensor) -> bool:
        """Whether the next function exists, and pays for these tensors."""

    def lora_b_backward(self, dy: Tensor, low_rank: Tensor, lora_b: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """`scale · dy @ lora_b`, and `dy.T @ low_rank` in the dtype of `lora_b`."""

    def cast_all(self, tensors: Sequence[Tensor | None], dtype: torch.dtype) -> list[Tensor | None]:
        """Up to six tensors, each in its own layout. All but the first may be None."""

    def cast_gradient(
        self, grad: Tensor, dtype: torch.dtype, format: torch.dtype | None, bias: Tensor | None
    ) -> tuple[Operand, Tensor | None]:
        """The gradient in `dtype` and in any `format`, and that of any `bias`."""

    def modulated_norm_fwd(
        self, x: Tensor, scale: Tensor, shift: Tensor, center: bool, eps: float, dtype: torch.dtype
    ) -> Tensor:
        """`norm(x) · scale + shift`, of [samples, rows, width] and twice [samples, width]. No tensor is empty."""

    def modulated_norm_bwd(
        self, x: Tensor, dy: Tensor, scale: Tensor, shift: Tensor, center: bool, eps: float
    ) -> Tensors:
        """The gradients of all three."""

    def activate(
        self, kind: str, a: Tensor, b: Tensor | None, format: torch.dtype | None, wide: bool = False
    ) -> Operand:
        """`act(a) · b`, quantised by row if there is a format. Without one, or with `wide`, as it is."""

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

        For the kind "dact", `a` is the activation's derivative itself.
        """

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        """`a + b`, of one shape and any two dtypes."""

    def dropout_add(self, x: Tensor, seed: Tensor, p: float, addend: Tensor | None = None) -> Tensor:
        """`dropout(x) + addend`, with the mask of the norms' kernels. It may overwrite the addend."""

    def dropped_fprop(self, x: Tensor, lora_a: Tensor, seed: Tensor, p: float, scale: float) -> Tensor:
        """`scale · dropout(x) @ lora_a.T`, in the dtype of `x`."""

    def dropped_dgrad(self, dlow_rank: Tensor, lora_a: Tensor, seed: Tensor, p: float, addend: Tensor | None) -> Tensor:
        """`dropout(dlow_rank @ lora_a) + addend`. It may overwrite the addend."""

    def dropped_wgrad(self, dlow_rank: Tensor, x: Tensor, seed: Tensor, p: float) -> Tensor:
        """`dlow_rank.T @ dropout(x)`, in their dtype or in float32."""

    def gather_rows(self, x: Tensor, index: Tensor, out: Tensor) -> Tensor:
        """Fill the contiguous `out` with `x.flatten(0, 1)[index]`, and with zeros where the index is -1."""

    def gate_and_keep(
        self, kind: str, a: Tensor, b: Tensor
    ) -> tuple[QuantizedTensor, QuantizedTensor, QuantizedTensor]:
        """`a`, `b` and `act(a) · b`, each in fp8 by row."""

    def kept_gate_backward(
        self, kind: str, grad: Tensor, a: QuantizedTensor, b: QuantizedTensor, activation: bool
    ) -> tuple[QuantizedTensor, QuantizedTensor, QuantizedTensor | None]:
        """From the kept `a` and `b`, in fp8 by row: their gradients, and if asked for `act(a) · b` again."""

    def quantize_tensor(self, matrix: Tensor, format: torch.dtype, amax: Tensor | None = None) -> QuantizedTensor:
        """A matrix of any strides, or a stack of them, with one amax each, which is found if it is not given."""

    def dequantize(self, matrix: QuantizedTensor, width: int, dtype: torch.dtype) -> Tensor: ...

    def expand(self, matrix: FourBitMatrix, dtype: torch.dtype) -> Tensor:
        """The values that bitsandbytes computes with."""

    def requantize(
        self, matrix: FourBitMatrix, dtype: torch.dtype, format: torch.dtype, transposes: bool
    ) -> QuantizedTensor:
        """`quantize_tensor` of those values, or of their transpose."""

    def product(
        self,
        a: QuantizedTensor,
        b: QuantizedTensor,
        dtype: torch.dtype,
        bias: Tensor | None = None,
        addend: Tensor | None = None,
    ) -> Tensor:
        """`a @ b.T + bias + addend`. It may overwrite the addend."""

    def outer_product(self, a: QuantizedTensor, b: QuantizedTensor, dtype: torch.dtype) -> Tensor:
        """`a.T @ b` in fp8, padding included.

        A scale along a sum cannot be applied after it. So each pair of rows is first scaled by its share
        of the largest pair's amax, half in each operand, which keeps both well inside fp8's range.
        Layers that read one input cannot share its scaled copy, since their outliers lie in different rows.
        """

    def linear_activation(
        self, kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`act(x @ weight.T + bias)` and, if `training`, the activation's derivative there."""

    def dact_product(
        self, dy: Tensor, weight: Tensor, dact: Tensor, bias: Tensor | None, overwrite: bool
    ) -> tuple[Tensor, Tensor | None]:
        """`(dy @ weight) · dact`, and its column sums in `bias`'s dtype. It may `overwrite` `dact`."""

    def grouped_product(self, x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
        """Each expert's rows of `x` times its matrix, as [inputs, outputs]. Rows past the last end are not written."""

    def grouped_outer(self, a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
        """For each expert, `a.T @ b` over its rows. One without rows gets zeros."""

    def grouped_product8(
        self, x: QuantizedTensor, matrices: QuantizedTensor, ends: Tensor, dtype: torch.dtype
    ) -> Tensor:
        """`product` of each expert's rows and its matrix, which has one amax or one for each of its rows."""

    def grouped_outer8(
        self, a: QuantizedTensor, b: QuantizedTensor, ends: Tensor, dtype: torch.dtype, most_rows: int
    ) -> Tensor:
        """`outer_product` of each expert's rows. One without rows gets zeros."""

    def gate_fwd(self, gate: Gate, packed: Tensor, bias: Tensor | None, experts: Tensor, scales: Tensor) -> Tensor:
        """The gate of `packed + bias[experts]`, times each row's scale. A row whose expert is -1 gives zeros."""

    def gate_bwd(
        self, gate: Gate, grad: Tensor, packed: Tensor, bias: Tensor | None, experts: Tensor, scales: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The gradients of `gate_fwd` for `packed` and the scales, and its result again. It may overwrite `grad`."""

    def combine_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        """`x[rows].sum(1)`, to which a row of -1 adds nothing."""

    def spread_rows(self, x: Tensor, way: Route) -> Tensor:
        """`x[way.tokens]`. The row of a token of -1 is left undefined."""
