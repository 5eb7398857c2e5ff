"""The three norm modules."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.ops.norm import layer_norm, rms_norm
from fusewire.ops.poly_norm import poly_norm
from fusewire.runtime import checks


class LayerNorm(nn.LayerNorm):
    """`torch.nn.LayerNorm`, whose normalised dimensions start at `axis` if that is given."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        axis: int | None = None,
    ) -> None:
        shape = list(checks.sizes("normalized_shape", normalized_shape))
        super().__init__(shape, checks.number("eps", eps, 0.0), elementwise_affine, bias, device, dtype)
        self.axis = axis

    def forward(self, input: Tensor) -> Tensor:
        return layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps, axis=self.axis)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.axis is None else f", axis={self.axis}")


class RMSNorm(nn.RMSNorm):
    """`torch.nn.RMSNorm`."""

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.normalized_shape, self.weight, self.eps)


class PolyNorm(nn.Module):
    """`fusewire.poly_norm` with its parameters, named and initialised as in Motif's checkpoints."""

    def __init__(self, eps: float = 1e-6, *, device: Any = None, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.eps = checks.number("eps", eps, 0.0)
        self.weight = nn.Parameter(torch.empty(3, device=device, dtype=dtype))
        self.bias = nn.Parameter(torch.empty(1, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        nn.init.constant_(self.weight, 1 / 3)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor, gate: Tensor | None = None) -> Tensor:
        return poly_norm(input, self.weight, self.bias, self.eps, gate=gate)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        bias = state_dict.get(f"{prefix}bias")
        if isinstance(bias, Tensor) and bias.ndim == 0:  # As Liger saves it.
            state_dict[f"{prefix}bias"] = bias.reshape(1)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def extra_repr(self) -> str:
        return f"eps={self.eps}"
