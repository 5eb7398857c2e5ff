"""Two layers on one input, the second with an adapter, for the contract tests and the benchmarks."""

import functools
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.bench.specs.linear import ERROR_BOUNDS, bias_input, emulated_linear, weight_input
from fusewire.ops.projections import project
from fusewire.quant.weight import Weight

_RANK, _SCALE = 16, 0.5


def _inputs(shape: Shape, features: int) -> dict[str, Input]:
    layer = {"weight": weight_input(features, shape[-1]), "bias": bias_input(features)}
    return {
        "input": Input(shape),
        **layer,
        "lora_a": weight_input(_RANK, shape[-1]),
        "lora_b": weight_input(features, _RANK),
    }


def _fused(
    input: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Tensor | None = None, *, precision: str | None
) -> tuple[Tensor, ...]:
    return project(input, [Weight(weight, bias), Weight(weight, None, lora_a, lora_b, _SCALE)], precision)


def _eager(
    input: Tensor, weight: Tensor, lora_a: Tensor, lora_b: Tensor, bias: Tensor | None = None, *, linear: Any = F.linear
) -> tuple[Tensor, ...]:
    return linear(input, weight, bias), linear(input, weight, None) + F.linear(F.linear(input, lora_a), lora_b) * _SCALE


# In 16 bits the node has no kernel of its own to test or time: it only orders torch's products.
SPECS = [
    Spec(
        f"projections.{precision}",
        functools.partial(_fused, precision=precision),
        _eager,
        _inputs,
        ((16384, 2048, 2048),),
        products=4,
        emulation=functools.partial(_eager, linear=functools.partial(emulated_linear, precision=precision)),
        error_bound=ERROR_BOUNDS[precision],
    )
    for precision in ("int8", "fp8-all")
]
