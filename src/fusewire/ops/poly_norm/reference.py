"""PolyNorm in plain PyTorch: the specification, and the fallback."""

import torch
from torch import Tensor

from fusewire.runtime.tensors import widened


def poly_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    wide = widened(x, weight, bias, gate)
    x, weight = x.to(wide), weight.to(wide)

    def normalised(power: Tensor) -> Tensor:
        return power / (power.square().mean(-1, keepdim=True) + eps).sqrt()

    y = weight[0] * normalised(x**3) + weight[1] * normalised(x**2) + weight[2] * normalised(x)
    if bias is not None:
        y = y + bias.to(wide)
    if gate is not None:
        y = y * gate
    return y.to(dtype)
