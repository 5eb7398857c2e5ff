"""The formulas that a norm module may compute, each able to run on a module's own parameters."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.kernels import torch as reference
from fusewire.ops.feeding import Feeding
from fusewire.ops.norm import normalize
from fusewire.ops.poly_norm import poly_norm_as
from fusewire.patching.layers import tensor_of


@dataclass(frozen=True)
class Formula:
    """`weight` and `bias` name parameters. `eps` names an attribute, or is the value written in the module's code."""

    kind: str
    weight: str | None
    bias: str | None
    eps: str | float
    weight_offset: float = 0.0
    axis: int | None = None

    @property
    def label(self) -> str:
        notes = [f"{self.weight_offset:g} + weight"] * bool(self.weight_offset) + ["axis 1"] * bool(self.axis)
        return f"{self.kind} ({', '.join(notes)})" if notes else self.kind

    def arguments(self, module: nn.Module) -> tuple[Any, Any, Any]:
        """The module's weight, bias and epsilon as they are now."""
        return (
            tensor_of(module, self.weight) if self.weight else None,
            tensor_of(module, self.bias) if self.bias else None,
            getattr(module, self.eps) if isinstance(self.eps, str) else self.eps,
        )

    def run(
        self,
        module: nn.Module,
        x: Tensor,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        residual: Tensor | None = None,
        dropout_p: float = 0.0,
        feeding: Feeding | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The result, and the residual sum if there is one."""
        weight, bias, eps = self.arguments(module)
        if self.kind == "poly_norm":
            return poly_norm_as(dtype, x, weight, bias, eps, None), None
        return normalize(
            x,
            residual,
            shape,
            weight,
            bias,
            eps,
            self.kind == "layer_norm",
            axis=self.axis,
            weight_offset=self.weight_offset,
            dropout_p=float(dropout_p),
            dtype=dtype,
            feeding=feeding,
        )[:2]

    def reference(self, module: nn.Module, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        """`run` in float32, whichever back end is forced."""
        weight, bias, eps = self.arguments(module)
        eps = torch.finfo(torch.float32).eps if eps is None else eps
        if self.kind == "poly_norm":
            return reference.poly_norm_fwd(x, weight, bias, None, eps, x.dtype)
        inner = 1 if self.axis is None else math.prod(x.shape[self.axis + len(shape) :])
        options = (math.prod(shape), inner, self.kind == "layer_norm", eps, self.weight_offset, 0.0, x.dtype, None)
        return reference.norm_fwd(x, None, weight, bias, None, *options)[0]
