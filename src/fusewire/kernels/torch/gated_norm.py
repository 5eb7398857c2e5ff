"""The gated RMS norm of each head in plain PyTorch: the specification, and what serves the CPU.

`x` and `gate` are [tokens, heads, width], and `weight` is [width]. `activation` is "silu" or "sigmoid". Tensors may
have any strides and floating-point dtypes. Results are new and contiguous.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu

from fusewire.runtime.tensors import widened


class GatedNormGradients(NamedTuple):
    """Each has the shape and dtype of its tensor, and is None unless it is needed."""

    x: Tensor | None
    gate: Tensor | None
    weight: Tensor | None


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def gated_norm_formula(
    x: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str, dtype: torch.dtype
) -> Tensor:
    """`rms_norm(x) · weight · activation(gate)`, computed in float32 and rounded once, to `dtype`."""
    wide = widened(x, gate, weight)
    x, gate = x.to(wide), gate.to(wide)
    y = x * _inverse_rms(x, eps) * weight.to(wide) * (silu(gate) if activation == "silu" else gate.sigmoid())
    return y.to(dtype).contiguous()


gated_norm_fwd = gated_norm_formula


def gated_norm_bwd(
    x: Tensor, dy: Tensor, gate: Tensor, weight: Tensor, eps: float, activation: str, needs: Sequence[bool]
) -> GatedNormGradients:
    """`needs` has a flag for each field of `GatedNormGradients`."""
    wide = widened(x, gate, weight)
    values, grad, logits, scale = (tensor.to(wide) for tensor in (x, dy, gate, weight))
    inverse, sigmoid = _inverse_rms(values, eps), logits.sigmoid()
    normed, opening = values * inverse, logits * sigmoid if activation == "silu" else sigmoid
    dscaled = grad * opening

    dx = dgate = dweight = None
    if needs[0]:
        dnormed = dscaled * scale
        dx = ((dnormed - normed * (dnormed * normed).mean(-1, keepdim=True)) * inverse).to(x.dtype).contiguous()
    if needs[1]:
        slope = opening * (1 - sigmoid) + sigmoid if activation == "silu" else opening * (1 - sigmoid)
        dgate = (grad * normed * scale * slope).to(gate.dtype).contiguous()
    if needs[2]:
        dweight = (dscaled * normed).sum((0, 1)).to(weight.dtype)
    return GatedNormGradients(dx, dgate, dweight)
