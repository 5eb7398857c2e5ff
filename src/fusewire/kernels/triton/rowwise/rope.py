"""Rotary embeddings on Triton."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import triton
from torch import Tensor

from fusewire.kernels.outputs import for_rope
from fusewire.kernels.triton.rowwise import rope_kernels as kernels
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.launch import Launch

# From a sweep on Hopper: in one warp, a thread rotates the same columns of two heads, and loads their tables once.
_HEADS, _TILE, _WIDEST_BLOCK = (8, 2**15, 4096) if INTERPRETING else (2, 512, 64)
_VECTOR = 8


@dataclass(frozen=True)
class _Config:
    dim: int
    width: int
    unit: int
    transpose: bool
    positions: int
    heads: int
    block: int


@functools.cache
def _plan(dim: int, width: int, unit: int, transpose: bool) -> tuple[Launch, int, int]:
    block = min(triton.next_power_of_2(max(width // 2, 1)), _WIDEST_BLOCK)
    plan = _Config(dim, width, unit, transpose, min(_TILE // (_HEADS * block), 16), _HEADS, block)
    return Launch(kernels.rope, plan, num_warps=1), plan.positions, _HEADS


def _rotate(
    transpose: bool, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_inside: Sequence[bool]
) -> tuple[Tensor, Tensor]:
    outputs = for_rope(q, k, cos, sin, heads_inside)
    if not q.numel() and not k.numel():
        return outputs
    q, k = (x if x.stride(-1) == 1 else x.contiguous() for x in (q, k))
    (batch, q_heads, length, dim), k_heads = (1, 1, 1, *q.shape)[-4:], (1, 1, *k.shape)[-3]
    batches, positions, width = (1, 1, *cos.shape)[-3:]
    strides = (0, 0, 0, *q.stride())[-4:-1] + (0, 0, 0, *k.stride())[-4:-1]
    unit = 1 if dim % _VECTOR or any(stride % _VECTOR for stride in strides) else _VECTOR
    steps = [stride // unit for stride in strides]
    launch, span, heads = _plan(dim, width, unit, transpose)
    launch(
        q.get_device(),
        batch * -(-length // span) * (-(-q_heads // heads) + -(-k_heads // heads)),
        (q, k, cos.contiguous(), sin.contiguous(), *outputs),
        length,
        positions * (batches > 1),
        int(positions > 1),
        *(q_heads, int(heads_inside[0]), *steps[:3]),
        *(k_heads, int(heads_inside[1]), *steps[3:]),
    )
    return outputs


rope_fwd = functools.partial(_rotate, False)
rope_bwd = functools.partial(_rotate, True)
