"""The tensors that the rotation's kernels fill, on any back end. `torch.compile` traces with these too."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.runtime.tensors import empty_like


def _like(x: Tensor, heads_inside: bool) -> Tensor:
    if not heads_inside:
        return empty_like(x)
    return torch.empty_permuted(x.shape, (0, 2, 1, 3) if x.ndim == 4 else (1, 0, 2), dtype=x.dtype, device=x.device)


def allocate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_inside: Sequence[bool]) -> tuple[Tensor, Tensor]:
    """`heads_inside` says, for each result, whether its memory is ordered [batch, seq, heads, dim]."""
    return _like(q, heads_inside[0]), _like(k, heads_inside[1])
