"""The shape of a tensor with a part for each token, whatever the number of tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusewire.plan.step import Meta


class Rows(NamedTuple):
    """Its shape for one token, and the axis that grows with their number."""

    shape: tuple[int, ...]
    axis: int

    def shape_for(self, tokens: int) -> tuple[int, ...]:
        return tuple(size * tokens if axis == self.axis else size for axis, size in enumerate(self.shape))

    def count(self, shape: Sequence[int]) -> int:
        """The tokens in a tensor of this shape."""
        return shape[self.axis] // self.shape[self.axis]

    def sample(self, meta: Meta, tokens: int, like: Tensor) -> Tensor:
        """A tensor of zeros as `meta` describes it, but for this many tokens."""
        shape = [self.shape[axis] * tokens if axis == self.axis else size for axis, size in enumerate(meta.shape)]
        return torch.zeros(shape, dtype=meta.dtype, device=like.device)
