"""Handing strided views to a kernel without copying them, and without compiling for each stride."""

import math

from torch import Tensor

_VECTOR = 8


def with_adjacent_columns(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def in_units(width: int, *strides: int) -> tuple[int, list[int]]:
    """A unit of elements, and the strides in it. As a kernel's constant, the unit shows how far rows are aligned."""
    unit = _VECTOR if math.gcd(width, *strides) % _VECTOR == 0 else 1
    return unit, [stride // unit for stride in strides]
