"""The precisions, and which hardware has them."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fusewire.kernels.operands import FP8
from fusewire.runtime import backends


class Recipe(NamedTuple):
    """The 8-bit format of each product of a layer: its output, its input's gradient and its weight's. None is wide."""

    name: str | None
    fprop: torch.dtype | None = None
    dgrad: torch.dtype | None = None
    wgrad: torch.dtype | None = None

    def gradient_format(self, for_input: bool, for_weight: bool) -> torch.dtype | None:
        """The format, if any, in which the products that are wanted read an output's gradient."""
        return self.dgrad if for_input else self.wgrad if for_weight else None


RECIPES = {
    None: Recipe(None),
    "int8": Recipe("int8", torch.int8, torch.int8),
    "fp8": Recipe("fp8", FP8, FP8),
    "fp8-all": Recipe("fp8-all", FP8, FP8, FP8),
}


def check_name(precision: str | None) -> None:
    if precision is not None and not (isinstance(precision, str) and precision in RECIPES):
        raise ValueError(f"precision must be one of {tuple(RECIPES)}, got {precision!r}")


def check(precision: str | None, tensor: Tensor) -> None:
    """Raise unless `precision` is known, and the tensor's GPU has it. The reference emulates them all."""
    check_name(precision)
    if precision is None or not tensor.is_cuda or backends.forced() == "reference":
        return
    index = tensor.get_device()
    available = _available(index) if torch.compiler.is_compiling() else _known_available(index)
    if precision not in available:
        raise ValueError(
            f"precision {precision!r} needs tensor cores that {torch.cuda.get_device_name(tensor.device)} lacks:"
            f" use {available[-1]!r}, or emulate it with fusewire.backend('reference')"
        )


def _available(index: int) -> tuple[str | None, ...]:
    if torch.version.hip:  # AMD's fp8 is another format.
        return None, "int8"
    capability = torch.cuda.get_device_capability(index)
    return tuple(RECIPES) if capability >= (8, 9) else (None, "int8") if capability >= (8, 0) else (None,)


_known_available = functools.cache(_available)


def has_fp8_cores(tensor: Tensor) -> bool:
    return tensor.is_cuda and "fp8" in _known_available(tensor.get_device())
