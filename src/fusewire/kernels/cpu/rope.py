"""Rotary embeddings on the C++ kernels."""

import functools
from collections.abc import Sequence

from torch import Tensor

from fusewire.kernels.outputs import for_rope
from fusewire.runtime import native


def _rotate(
    transpose: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_inside: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    outputs = for_rope(q, k, cos, sin, heads_inside)
    cos, sin, (positions, width) = cos.contiguous(), sin.contiguous(), (1, *cos.shape)[-2:]
    for x, out, inside in zip((q, k), outputs, heads_inside, strict=True):
        if x.numel():
            heads, length, dim = (1, 1, *x.shape)[-3:]
            stored = (x.transpose(-3, -2) if inside else x).contiguous()
            order = (1, length, heads) if inside else (heads, length, 1)
            native.kernels.rotate(stored, cos, sin, out, *order, dim, positions, width, transpose)
    return outputs


rope_fwd = functools.partial(_rotate, False)
rope_bwd = functools.partial(_rotate, True)
