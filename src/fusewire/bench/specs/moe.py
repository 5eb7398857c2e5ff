"""A mixture of experts for the contract tests and the benchmarks."""

import functools
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.bench.specs.linear import ERROR_BOUNDS, emulated_linear
from fusewire.ops.moe import moe_mlp
from fusewire.runtime.guards import needs_formula
from fusewire.runtime.tensors import as_rows

# By a layer's two widths, its experts and a token's choices: those of Qwen3-30B-A3B, OLMoE and Mixtral.
_MODELS = {(2048, 768): (128, 8), (2048, 1024): (64, 8), (4096, 14336): (8, 2)}
_ANY_OTHER = 6, 2


def _inputs(shape: Shape, features: int) -> dict[str, Input]:
    width = shape[-1]
    experts, choices = _MODELS.get((width, features), _ANY_OTHER)
    return {
        "input": Input(shape),
        "weight": Input((*shape[:-1], choices), mean=1 / choices, scale=0.5 / choices, uniform=True),
        "w_gate_up": Input((experts, 2 * features, width), parameter=True, scale=max(width, 1) ** -0.5),
        "w_down": Input((experts, width, features), parameter=True, scale=features**-0.5),
    }


def index_for(input: Tensor, experts: int, choices: int, is_skewed: bool) -> Tensor:
    """Drawn from each row's own first values, so that any slice of the rows, in any dtype, keeps its experts."""
    first = input.detach()[..., :choices].float().nan_to_num(0.0, 0.0, 0.0)
    draws = (F.pad(first, (0, choices - first.shape[-1])).abs() * 256).long() * 7919 % experts
    return draws**3 // experts**2 if is_skewed else draws


def eager_moe_mlp(input: Tensor, index: Tensor, weight: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
    """One expert at a time. Where its tokens cannot be picked out, as under `vmap`, each takes them all."""
    x, index, weight = as_rows(input), as_rows(index), as_rows(weight)
    tokens, y = torch.arange(len(x), device=x.device), None
    for expert, (first, second) in enumerate(zip(w_gate_up, w_down, strict=True)):
        rows = tokens if needs_formula() or x.is_meta else tokens[(index == expert).any(1)]
        gate, up = F.linear(x[rows], first).chunk(2, -1)
        result = F.linear(F.silu(gate) * up, second)
        result = (result * (weight * (index == expert))[rows].sum(1, keepdim=True)).to(result.dtype)
        y = (result.new_zeros(x.shape) if y is None else y).index_add(0, rows, result)
    return torch.zeros_like(input) if y is None else y.view(input.shape)


def emulated_moe_mlp(
    input: Tensor, index: Tensor, weight: Tensor, w_gate_up: Tensor, w_down: Tensor, *, precision: str
) -> Tensor:
    """Each expert is a layer, each choice is a row, and the router's weight comes before the last product."""
    x, index, weight = as_rows(input), as_rows(index), as_rows(weight)
    linear = functools.partial(emulated_linear, precision=precision)
    y = torch.zeros_like(x, dtype=torch.float32)
    for expert, (first, second) in enumerate(zip(w_gate_up, w_down, strict=True)):
        tokens, choices = (index == expert).nonzero().T
        gate, up = linear(x[tokens], first).chunk(2, -1)
        result = linear((F.silu(gate.float()) * up * weight[tokens, choices, None]).to(up.dtype), second)
        y = y.index_add(0, tokens, result.float())
    return y.to(result.dtype).view(input.shape)


def routed(function: Callable[..., Tensor], is_skewed: bool) -> Callable[..., Tensor]:
    def call(input: Tensor, weight: Tensor, w_gate_up: Tensor, w_down: Tensor) -> Tensor:
        index = input  # The operator refuses a bad input before it looks at the index.
        if input.is_floating_point() and not input.is_sparse:
            is_sound = isinstance(weight, Tensor) and isinstance(w_down, Tensor)
            index = index_for(input, *(len(w_down), weight.shape[-1]) if is_sound else _ANY_OTHER, is_skewed)
        return function(input, index, weight, w_gate_up, w_down)

    return call


SHAPES = tuple((16384, *widths) for widths in _MODELS)
SPECS = [
    Spec(name, routed(moe_mlp, is_skewed), routed(eager_moe_mlp, is_skewed), _inputs, SHAPES, products=2)
    for name, is_skewed in (("moe_mlp", False), ("moe_mlp.skewed", True))
]
SPECS += [
    replace(
        SPECS[0],
        name=f"moe_mlp.{precision}",
        fused=routed(functools.partial(moe_mlp, precision=precision), False),
        emulation=routed(functools.partial(emulated_moe_mlp, precision=precision), False),
        error_bound=bound * 3**0.5,
    )
    for precision, bound in ERROR_BOUNDS.items()
]
