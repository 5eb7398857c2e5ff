"""The MLPs for the contract tests and the benchmarks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.bench.specs.linear import ERROR_BOUNDS, bias_input, emulated_linear, rounded, weight_input
from fusewire.ops.mlp import gelu_mlp, swiglu_mlp


def _gelu_inputs(shape: Shape, features: int) -> dict[str, Input]:
    first = {"w1": weight_input(features, shape[-1]), "b1": bias_input(features)}
    return {"input": Input(shape), **first, "w2": weight_input(shape[-1], features), "b2": bias_input(shape[-1])}


def _swiglu_inputs(shape: Shape, features: int) -> dict[str, Input]:
    first = weight_input(features, shape[-1])
    return {"input": Input(shape), "w_gate": first, "w_up": first, "w_down": weight_input(shape[-1], features)}


def _fused_gelu(
    input: Tensor, w1: Tensor, w2: Tensor, b1: Tensor | None = None, b2: Tensor | None = None, *, precision: str | None
) -> Tensor:
    return gelu_mlp(input, w1, b1, w2, b2, precision=precision)


def eager_gelu_mlp(
    input: Tensor, w1: Tensor, w2: Tensor, b1: Tensor | None = None, b2: Tensor | None = None, *, linear: Any = F.linear
) -> Tensor:
    return linear(F.gelu(linear(input, w1, b1)), w2, b2)


def eager_swiglu_mlp(input: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor) -> Tensor:
    return F.linear(F.silu(F.linear(input, w_gate)) * F.linear(input, w_up), w_down)


def _emulated_gelu(*, precision: str, **inputs: Any) -> Tensor:
    return eager_gelu_mlp(**inputs, linear=functools.partial(emulated_linear, precision=precision))


def _emulated_swiglu(input: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, precision: str) -> Tensor:
    halves = [emulated_linear(input, weight, precision=precision) for weight in (w_gate, w_up)]

    def finish(gate: Tensor, up: Tensor) -> Tensor:
        # The gated product is rounded once, as in the 8-bit block.
        return emulated_linear((F.silu(gate.float()) * up).to(halves[0].dtype), w_down, precision=precision)

    if precision != "fp8-all":
        return finish(*halves)
    # The gradients are those at the halves as they are kept.
    kept = finish(*(rounded(half.detach(), "fp8", True) + (half - half.detach()) for half in halves))
    return finish(*halves).detach() + (kept - kept.detach())


def _specs(
    name: str,
    fused: Callable[..., Tensor],
    eager: Callable[..., Tensor],
    emulation: Callable[..., Tensor],
    inputs: Any,
    shapes: tuple[Shape, ...],
    layers: int,
) -> Iterator[Spec]:
    yield Spec(name, functools.partial(fused, precision=None), eager, inputs, shapes, products=layers)
    for precision, bound in ERROR_BOUNDS.items():
        yield Spec(
            f"{name}.{precision}",
            functools.partial(fused, precision=precision),
            eager,
            inputs,
            shapes,
            products=layers,
            emulation=functools.partial(emulation, precision=precision),
            # The layers' errors are independent, and add as squares.
            error_bound=bound * layers**0.5,
        )


_GELU_SHAPES = (16384, 768, 3072), (16384, 2048, 8192)
_SWIGLU_SHAPES = (16384, 2048, 8192), (16384, 4096, 14336)
SPECS = [
    *_specs("gelu_mlp", _fused_gelu, eager_gelu_mlp, _emulated_gelu, _gelu_inputs, _GELU_SHAPES, 2),
    *_specs("swiglu_mlp", swiglu_mlp, eager_swiglu_mlp, _emulated_swiglu, _swiglu_inputs, _SWIGLU_SHAPES, 3),
]
