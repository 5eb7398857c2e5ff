"""PolyNorm in plain PyTorch: the specification, and the fallback."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.kernels.torch.gradients import gradients_of
from fusewire.runtime.tensors import Tensors, widened


def poly_norm_fwd(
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


def poly_norm_bwd(
    x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, needs: Sequence[bool]
) -> Tensors:
    return gradients_of(lambda *t: poly_norm_fwd(*t, eps=eps, dtype=dy.dtype), (x, weight, bias, gate), needs, dy)  # type: ignore[misc]
