"""PolyNorm for the contract tests and the benchmarks."""

import torch
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.ops.poly_norm import poly_norm


def eager_poly_norm(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, gate: Tensor | None = None, eps: float = 1e-6
) -> Tensor:
    cubic, quadratic, linear = (
        t * torch.rsqrt(t.pow(2).mean(-1, keepdim=True) + eps) for t in (input**3, input**2, input)
    )
    y = weight[0] * cubic + weight[1] * quadratic + weight[2] * linear
    if bias is not None:
        y = y + bias[0]
    return y if gate is None else y * gate


def _fused(input: Tensor, weight: Tensor, bias: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
    return poly_norm(input, weight, bias, gate=gate)


def _inputs(shape: Shape) -> dict[str, Input]:
    return {
        "input": Input(shape),
        "weight": Input((3,), parameter=True, mean=1 / 3, scale=0.1),
        "bias": Input((1,), parameter=True, optional=True),
    }


_SHAPES = ((1024, 2048), (8192, 2048), (8192, 8192), (8192, 16384))

SPECS = [
    Spec("poly_norm", _fused, eager_poly_norm, _inputs, _SHAPES),
    Spec("poly_norm.gated", _fused, eager_poly_norm, lambda shape: _inputs(shape) | {"gate": Input(shape)}, _SHAPES),
]
