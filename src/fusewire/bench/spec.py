"""How an operator describes itself to the contract tests and the benchmarks: a `SPECS` list in its `cases.py`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

Shape = tuple[int, ...]
_TEST_FEATURES = 56


@dataclass(frozen=True)
class Input:
    """A random input. A `parameter` is shared by all rows; other inputs share the first one's leading dimension.

    It is Gaussian with deviation `scale`, or `uniform` within `scale` of the mean.
    """

    shape: Shape
    parameter: bool = False
    mean: float = 0.0
    scale: float = 1.0
    optional: bool = False
    # Whether this is a weight stored as [inputs, outputs].
    transposed: bool = False
    uniform: bool = False
    # Whether models hold this fixed, so that benchmarks ask for no gradient of it.
    fixed: bool = False
    seed: int | None = None
    dtype: torch.dtype | None = None


def build(inputs: Mapping[str, Input], dtype: torch.dtype, device: torch.device | str) -> dict[str, Tensor]:
    tensors = {}
    for position, (name, given) in enumerate(inputs.items()):
        generator = torch.Generator(device).manual_seed(1000 + position if given.seed is None else given.seed)
        tensor = torch.empty(given.shape, dtype=given.dtype or dtype, device=device)
        if given.uniform:
            tensor.uniform_(given.mean - given.scale, given.mean + given.scale, generator=generator)
        else:
            tensor.normal_(given.mean, given.scale, generator=generator)
        tensors[name] = tensor.requires_grad_()
    return tensors


@dataclass(frozen=True)
class Spec:
    """One way of calling an operator. Both functions take the inputs by name.

    `eager` is what a user would write in plain PyTorch. In float64 it is the truth.

    An operator with matrix `products` has one more size than its first input: the features that it projects
    to, which end each of its `shapes` and are the second argument of `describe`. An 8-bit operator is held
    to its `emulation`, and to a relative `error_bound` against the truth.
    """

    name: str
    fused: Callable[..., Any]
    eager: Callable[..., Any]
    describe: Callable[..., dict[str, Input]]
    shapes: tuple[Shape, ...]
    products: int = 0
    emulation: Callable[..., Any] | None = None
    error_bound: float = 0.0

    def inputs(self, shape: Shape, features: int = _TEST_FEATURES) -> dict[str, Input]:
        return self.describe(shape, features) if self.products else self.describe(shape)

    @property
    def parameters(self) -> set[str]:
        return {name for name, given in self.inputs((1, 1)).items() if given.parameter}

    def build(
        self, shape: Shape, dtype: torch.dtype, device: torch.device | str, features: int = _TEST_FEATURES
    ) -> dict[str, Tensor]:
        return build(self.inputs(shape, features), dtype, device)


def as_tuple(outputs: Tensor | tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return (outputs,) if isinstance(outputs, Tensor) else tuple(outputs)
