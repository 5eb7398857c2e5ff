"""What a norm inside a block can do for its neighbours, in the passes that it makes anyway."""

from typing import Any

import torch
from torch import Tensor

from fusewire.kernels.operands import Operand, QuantizedTensor
from fusewire.ops import sharing
from fusewire.runtime.tensors import Tensors


class Feeding:
    """A variant of the norm's kernels, for one call.

    A `fork` returns the input again in place of the residual sum. A residual add that reads this alias sends
    its gradient through the norm's backward, which spares autograd a pass to add the two. With a `format`,
    forward also writes the 8-bit copy that the next layers read.

    `keeps_terms` saves a float32 sum's two terms for backward in place of the sum. That takes half the memory
    where one term is 16-bit, and the other is saved anyway.
    """

    def __init__(self, fork: bool, format: torch.dtype | None, keeps_terms: bool = False) -> None:
        self.keeps_terms = keeps_terms
        self.fork = fork
        self._format = format
        self._quantized: QuantizedTensor | None = None

    def __call__(self, kernels: Any) -> "Feeding":
        self._kernels, self.norm_bwd = kernels, kernels.norm_bwd
        self.keeps_terms &= hasattr(kernels, "can_quantize")
        return self

    def norm_fwd(self, x: Tensor, *arguments: Any) -> Tensors:
        width, inner = arguments[4:6]
        can_quantize = getattr(self._kernels, "can_quantize", None)
        if self._format is None or can_quantize is None or not can_quantize(width, inner) or x.shape[-1] != width:
            y, total, mean, std = self._kernels.norm_fwd(x, *arguments)
        else:
            self._quantized = QuantizedTensor.empty(x, x.numel() // width, width, self._format)
            y, total, mean, std = self._kernels.norm_fwd(x, *arguments, quantized=self._quantized)
        return y, x if self.fork else total, mean, std

    def hand_over(self, y: Tensor) -> None:
        """Offer the 8-bit copy to `y`'s readers. Autograd keeps this object, which must not keep the copy."""
        quantized, self._quantized = self._quantized, None
        if quantized is not None:
            sharing.once("quantize", y, self._format, lambda: Operand(None, quantized))
