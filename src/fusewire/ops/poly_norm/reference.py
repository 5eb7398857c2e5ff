"""PolyNorm in plain PyTorch: the specification, and the fallback."""

import torch
from torch import Tensor

from fusewire.runtime.tensors import widened


def poly_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    wide = widened(x, weight, bias, gate)
    x, weight = x.to(wide), weight.to(wide)

    def term(factor: Tensor, power: Tensor) -> Tensor:
        return power * (factor * (power.square().sum(-1, keepdim=True) / max(x.shape[-1], 1) + eps).rsqrt())

    y = term(weight[0], x**3) + term(weight[1], x**2) + term(weight[2], x)
    if bias is not None:
        y = y + bias.to(wide)
    if gate is not None:
        y = y * gate
    return y.to(dtype)
