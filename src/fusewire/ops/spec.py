"""How an operator describes itself to the contract tests and the benchmarks: a `SPECS` list in its `cases.py`."""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Input:
    """A Gaussian input. A `parameter` is shared by all rows; other inputs share the first one's leading dimension."""

    shape: Shape
    parameter: bool = False
    mean: float = 0.0
    scale: float = 1.0
    optional: bool = False


@dataclass(frozen=True)
class Spec:
    """One way of calling an operator. Both functions take the inputs by name.

    `eager` is what a user would write in plain PyTorch. In float64 it is the truth.
    """

    name: str
    fused: Callable[..., Any]
    eager: Callable[..., Any]
    inputs: Callable[[Shape], dict[str, Input]]
    shapes: tuple[Shape, ...]

    def build(self, shape: Shape, dtype: torch.dtype, device: torch.device | str, seed: int = 0) -> dict[str, Tensor]:
        generator = torch.Generator(device).manual_seed(seed)
        return {
            name: torch.empty(given.shape, dtype=dtype, device=device)
            .normal_(given.mean, given.scale, generator=generator)
            .requires_grad_()
            for name, given in self.inputs(shape).items()
        }


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)


@functools.cache
def all_specs() -> dict[str, Spec]:
    """Every operator folder's specs, by name."""
    package = importlib.import_module("fusewire.ops")
    folders = [found.name for found in pkgutil.iter_modules(package.__path__) if found.ispkg]
    cases = [importlib.import_module(f"fusewire.ops.{folder}.cases") for folder in folders]
    return {spec.name: spec for module in cases for spec in module.SPECS}
