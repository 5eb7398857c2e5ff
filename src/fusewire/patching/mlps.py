"""The rule for MLPs: two or three linear layers and children without parameters, proved by a probe."""

import copy
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.blocks.mlp import gelu_mlp, swiglu_mlp
from fusewire.blocks.mlp import reference as mlp_reference
from fusewire.patching import layers, linears, probe
from fusewire.patching.fusion import Fusion, LeaveAlone, one_tensor_obstacle
from fusewire.patching.survey import Survey

_PROBE_WIDTHS = (16, 40, 24)
_MAGNITUDES = (0.1, 1.0, 3.0, 30.0, 1000.0)
_PROBE_RANKS = (2, 3, 4)


@dataclass(frozen=True)
class Wiring:
    """An MLP's children by role. `dropout` follows the last layer; any other dropout must be off."""

    kind: str
    first: str
    second: str | None
    last: str
    dropout: str | None

    def tensors(self, module: nn.Module) -> tuple[Any, ...]:
        children: Any = module._modules
        first, last = children[self.first], children[self.last]
        second = None if self.second is None else layers.weight_of(children[self.second])
        return layers.weight_of(first), first.bias, second, layers.weight_of(last), last.bias

    def finish(self, module: nn.Module, y: Tensor) -> Tensor:
        return y if self.dropout is None else module._modules[self.dropout](y)  # type: ignore[misc]

    def reference(self, module: nn.Module, x: Tensor) -> Tensor:
        return self.finish(module, mlp_reference.mlp(self.kind, x, *self.tensors(module)))


class MlpFusion(Fusion):
    def __init__(self, module: nn.Module, wiring: Wiring, ranks: tuple[int, ...], precision: str | None) -> None:
        self.wiring = wiring
        self.ranks = ranks
        self.precision = precision
        self.classes = {name: type(child) for name, child in module._modules.items() if name != wiring.dropout}
        self.label = ("gelu_mlp" if wiring.second is None else "swiglu_mlp") + (f" ({precision})" if precision else "")

    def obstacle(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        if (reason := one_tensor_obstacle(args, kwargs, self.ranks)) is not None:
            return reason
        if layers.global_hooks():
            return "a global module hook must see its children"
        if len(module._modules) != len(self.classes) + (self.wiring.dropout is not None):
            return "its children have changed"
        products = []
        for name, expected in self.classes.items():
            child: Any = module._modules.get(name)
            if (reason := layers.child_obstacle(name, child, expected)) is not None:
                return reason
            if expected is nn.Dropout and child.training and child.p > 0:
                return f"{name} drops inside it"
            if name in (self.wiring.first, self.wiring.second, self.wiring.last):
                products.append(child)
        if self.wiring.second is not None and any(layer.bias is not None for layer in products):
            return "a gated MLP with biases has no kernel"
        return layers.product_obstacle(args[0], *products)

    def run(self, module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        first, first_bias, second, last, last_bias = self.wiring.tensors(module)
        precision = self.precision if module.training else None
        if second is None:
            approximate = "tanh" if self.wiring.kind == "gelu_tanh" else "none"
            y = gelu_mlp(args[0], first, first_bias, last, last_bias, approximate=approximate, precision=precision)
        else:
            y = swiglu_mlp(args[0], first, second, last, precision=precision)
        return self.wiring.finish(module, y)


class _Marker(nn.Module):
    """Stands in for a dropout in a probe. One that scales shows where in the formula it acts."""

    def __init__(self, marked: bool) -> None:
        super().__init__()
        self.marked = marked

    def forward(self, x: Tensor) -> Tensor:
        # Different per element, so that only the very output can give the same result.
        return x * torch.linspace(1, 2, x.numel(), dtype=x.dtype).view(x.shape) if self.marked else x


def match(module: nn.Module, survey: Survey) -> Fusion | None:
    children: dict[str, Any] = {name: child for name, child in module._modules.items() if child is not None}
    products = {name: child for name, child in children.items() if layers.is_linear(child)}
    others = [child for name, child in children.items() if name not in products]
    if len(products) not in (2, 3) or module in survey.experts:
        return None
    if any(child._modules or _has_tensors(child) for child in others) or _has_tensors(module):
        return None
    shapes = {name: tuple(layers.weight_of(layer).shape) for name, layer in products.items()}
    wirings = list(_wirings(shapes, [name for name, child in children.items() if type(child) is nn.Dropout]))
    if not wirings or not probe.takes_one_argument(module):
        return None
    if any(child in survey.skipped for child in children.values()) and module not in survey.skipped:
        raise LeaveAlone("one of its layers is skipped")

    key = (*probe.identity(module), *((name, *probe.identity(child)) for name, child in children.items()))
    if key not in survey.findings:
        with probe.isolated():
            survey.findings[key] = _find_wiring(module, wirings)
    if survey.findings[key] is None:
        raise LeaveAlone("its forward matched neither a GELU nor a SwiGLU MLP on a test input")
    wiring, ranks = survey.findings[key]
    if wiring.second is not None and any(layer.bias is not None for layer in products.values()):
        raise LeaveAlone("a gated MLP with biases has no kernel")
    quantized = all(linears.why_not_quantized(layer, survey) is None for layer in products.values())
    return MlpFusion(module, wiring, ranks, survey.precision if quantized else None)


def _has_tensors(module: nn.Module) -> bool:
    return any(tensor is not None for tensor in (*module._parameters.values(), *module._buffers.values()))


def _wirings(shapes: dict[str, tuple[int, ...]], dropouts: list[str]) -> Iterator[Wiring]:
    for first, *middle, last in itertools.permutations(shapes):
        if shapes[first][0] == shapes[last][1] and all(shapes[name] == shapes[first] for name in middle):
            for kind, dropout in itertools.product(["silu"] if middle else ["gelu", "gelu_tanh"], [*dropouts, None]):
                yield Wiring(kind, first, middle[0] if middle else None, last, dropout)


def _find_wiring(module: nn.Module, wirings: list[Wiring]) -> tuple[Wiring, tuple[int, ...]] | None:
    inputs, hidden, outputs = _PROBE_WIDTHS
    for wiring in wirings:
        twin = copy.copy(module)
        twin._modules = {}
        for name, child in module._modules.items():
            if child is None:
                twin._modules[name] = None
            elif layers.is_linear(child):
                twin._modules[name] = layers.small_copy(
                    child, *((hidden, outputs) if name == wiring.last else (inputs, hidden))
                )
            else:
                twin._modules[name] = (
                    _Marker(name == wiring.dropout) if type(child) is nn.Dropout else probe.bare(child)
                )
        ours = functools.partial(wiring.reference, twin)
        samples = (probe.scaled_rows(_MAGNITUDES, *[2] * (rank - 2), inputs) for rank in _PROBE_RANKS)
        ranks = tuple(x.ndim for x in samples if probe.agrees(twin, ours, x))
        if ranks:
            return wiring, ranks
    return None
