"""The MLPs for the contract tests and the benchmarks."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewire.blocks.mlp import gelu_mlp, swiglu_mlp
from fusewire.ops.linear.cases import ERROR_BOUNDS, bias_input, emulated_linear, weight_input
from fusewire.ops.spec import Input, Shape, Spec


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


def eager_swiglu_mlp(input: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, linear: Any = F.linear) -> Tensor:
    gate, up = linear(input, w_gate), linear(input, w_up)
    # An emulation rounds the gated product once, as the 8-bit block does.
    is_emulation = getattr(linear, "func", None) is emulated_linear
    return linear((F.silu(gate.float()) * up).to(up.dtype) if is_emulation else F.silu(gate) * up, w_down)


def _specs(
    name: str,
    fused: Callable[..., Tensor],
    eager: Callable[..., Tensor],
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
            emulation=functools.partial(eager, linear=functools.partial(emulated_linear, precision=precision)),
            # The layers' errors are independent, and add as squares.
            error_bound=bound * layers**0.5,
        )


SPECS = [
    *_specs("gelu_mlp", _fused_gelu, eager_gelu_mlp, _gelu_inputs, ((16384, 768, 3072), (16384, 2048, 8192)), 2),
    *_specs("swiglu_mlp", swiglu_mlp, eager_swiglu_mlp, _swiglu_inputs, ((16384, 2048, 8192), (16384, 4096, 14336)), 3),
]
