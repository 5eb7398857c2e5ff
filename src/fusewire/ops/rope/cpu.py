"""Rotary embeddings on the CPU."""

import functools
from collections.abc import Sequence

from torch import Tensor

from fusewire.ops.rope import reference
from fusewire.ops.rope.outputs import allocate


def _rotate(
    transpose: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_inside: Sequence[bool]
) -> tuple[Tensor, ...]:
    outputs = allocate(q, k, cos, sin, heads_inside)
    return tuple(out.copy_(reference.rotate(x, cos, sin, transpose)) for out, x in zip(outputs, (q, k), strict=True))


forward = functools.partial(_rotate, False)
backward = functools.partial(_rotate, True)
