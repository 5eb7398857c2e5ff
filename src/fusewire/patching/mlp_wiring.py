"""Which of a module's descendants play which part in an MLP, found by trying each assignment on a small stand-in."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.ops.mlp import MLP
from fusewire.patching import layers, probe
from fusewire.quant.weight import Weight

_INPUTS, _HIDDEN, _OUTPUTS = 16, 40, 24
_PROBE_RANKS = (2, 3, 4)
_KINDS = ("gelu", "gelu_tanh", "silu", "quick_gelu")

# Modules by their dotted names.
Parts = Mapping[str, Any]


@dataclass(frozen=True)
class Wiring:
    """An MLP's parts by role. `dropout` follows the last layer; any other dropout must be off.

    With a `norm`, the result is `norm(mlp(x) + x)`, as in BERT.
    """

    kind: str
    first: str
    second: str | None
    last: str
    dropout: str | None
    norm: str | None = None

    @property
    def inputs(self) -> tuple[str, ...]:
        return (self.first,) if self.second is None else (self.first, self.second)

    def tensors(self, parts: Parts) -> tuple[Any, ...]:
        first, last = parts[self.first], parts[self.last]
        second = None if self.second is None else layers.weight_of(parts[self.second])
        return (
            layers.weight_of(first),
            layers.tensor_of(first, "bias"),
            second,
            layers.weight_of(last),
            layers.tensor_of(last, "bias"),
        )

    def reference(self, parts: Parts, x: Tensor) -> Tensor:
        weights = [Weight(layers.weight_of(parts[n]), parts[n].bias) for n in (*self.inputs, self.last)]
        y = MLP._formula(self.kind, x, weights)[0]
        y = y if self.dropout is None else parts[self.dropout](y)
        return y if self.norm is None else parts[self.norm](y + x)


class _Marker(nn.Module):
    """Stands in for a dropout in a probe. One that scales shows where in the formula it acts."""

    def __init__(self, marked: bool) -> None:
        super().__init__()
        self.marked = marked

    def forward(self, x: Tensor) -> Tensor:
        # Different per element, so that only the very output can give the same result.
        return x * torch.linspace(1, 2, x.numel(), dtype=x.dtype).view(x.shape) if self.marked else x


def candidates(parts: Parts, norm: str | None) -> Iterator[Wiring]:
    shapes = {name: tuple(layers.weight_of(part).shape) for name, part in parts.items() if layers.is_linear(part)}
    dropouts = [name for name, part in parts.items() if type(part) is nn.Dropout]
    for first, *middle, last in itertools.permutations(shapes):
        if shapes[first][0] == shapes[last][1] and all(shapes[name] == shapes[first] for name in middle):
            for kind, dropout in itertools.product(_KINDS, [*dropouts, None]):
                yield Wiring(kind, first, middle[0] if middle else None, last, dropout, norm)


def _small_part(name: str, part: Any, wiring: Wiring, outputs: int) -> nn.Module:
    if layers.is_linear(part):
        return layers.small_copy(part, *((_HIDDEN, outputs) if name == wiring.last else (_INPUTS, _HIDDEN)))
    if name == wiring.norm:
        norm = nn.LayerNorm(_INPUTS)
        nn.init.normal_(norm.weight)
        return norm
    return _Marker(name == wiring.dropout) if type(part) is nn.Dropout else probe.bare(part)


def find(module: nn.Module, method: str, parts: Parts, wirings: list[Wiring]) -> tuple[Wiring, tuple[int, ...]] | bool:
    """The wiring that the method computes, and at which ranks of input. Else whether it at least acts like an MLP."""
    runs: dict[str, bool] = {}
    for wiring in wirings:
        if runs.get(wiring.last, True):
            small = _stand_in(module, parts, wiring)
            samples = [
                probe.scaled_rows(probe.ACTIVATION_MAGNITUDES, *[2] * (rank - 2), _INPUTS) for rank in _PROBE_RANKS
            ]
            if wiring.last not in runs:
                runs[wiring.last] = any(_returns_a_tensor(small[""], method, x) for x in samples)
            ours = functools.partial(wiring.reference, small)
            if runs[wiring.last] and (
                ranks := tuple(x.ndim for x in samples if probe.agrees(small[""], ours, x, method))
            ):
                return wiring, ranks
    return any(runs.values())


def _returns_a_tensor(twin: nn.Module, method: str, x: Tensor) -> bool:
    try:
        return isinstance(getattr(type(twin), method)(twin, x.clone()), Tensor)
    except Exception:  # Attention, for one, needs its real widths.
        return False


def _stand_in(module: nn.Module, parts: Parts, wiring: Wiring) -> Parts:
    """Small copies of the parts, and under the empty name a copy of the module that holds them."""
    keeps_width = layers.weight_of(parts[wiring.first]).shape[1] == layers.weight_of(parts[wiring.last]).shape[0]
    outputs = _INPUTS if keeps_width else _OUTPUTS
    small = {"": probe.bare(module)} | {name: _small_part(name, part, wiring, outputs) for name, part in parts.items()}
    for twin in small.values():
        twin._modules = {name: None for name, child in twin._modules.items() if child is None}
    for name in parts:
        parent, _, child = name.rpartition(".")
        small[parent]._modules[child] = small[name]
    small[""]._parameters = {name: None for name, value in module._parameters.items() if value is None}
    return small
