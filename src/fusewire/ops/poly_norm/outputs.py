"""The tensors that PolyNorm's kernels fill, on any back end. `torch.compile` traces with these too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.runtime.operator import Tensors
from fusewire.runtime.tensors import empty_like, gradient_for


def allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    return empty_like(x, dtype)


def allocate_gradients(
    x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, needs: Sequence[bool]
) -> Tensors:
    return tuple(map(gradient_for, (x, weight, bias, gate), needs))
