"""Casting a step's float32 weights and biases in one launch. Each is too small to fill the GPU by itself."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from fusewire.kernels.triton.overlap import follow, follower
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch, kernel
from fusewire.runtime.tensors import in_dtype, is_transposed

_MOST_TENSORS, _BLOCK = 6, 4096


@triton.jit
def _cast_one(source_ptr, out_ptr, program, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """Returns the program's number among those of the next tensor."""
    programs: tl.constexpr = (COUNT + BLOCK - 1) // BLOCK
    if source_ptr is not None:  # noqa: SIM102 (Triton must decide this one when it compiles.)
        if program >= 0 and program < programs:
            index = program.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
            values = tl.load(source_ptr + index, index < COUNT, eviction_policy="evict_first")
            tl.store(out_ptr + index, values, index < COUNT)
    return program - programs


@kernel
def _cast(
    a,
    b,
    c,
    d,
    e,
    f,
    a_out,
    b_out,
    c_out,
    d_out,
    e_out,
    f_out,
    COUNTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    program = _cast_one(a, a_out, tl.program_id(0), COUNTS[0], BLOCK)
    program = _cast_one(b, b_out, program, COUNTS[1], BLOCK)
    program = _cast_one(c, c_out, program, COUNTS[2], BLOCK)
    program = _cast_one(d, d_out, program, COUNTS[3], BLOCK)
    program = _cast_one(e, e_out, program, COUNTS[4], BLOCK)
    _cast_one(f, f_out, program, COUNTS[5], BLOCK)


@functools.cache
def _plan(device: int, counts: tuple[int, ...]) -> tuple[Launch, int]:
    launch = follower(devices.gpu(device), _cast, counts, _BLOCK, num_warps=4)
    return launch, sum(-(-count // _BLOCK) for count in counts)


def cast_all(tensors: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """Up to six tensors, each in its own layout. All but the first may be None."""
    if not all(t is None or t.is_contiguous() or (t.ndim == 2 and is_transposed(t)) for t in tensors):
        return [in_dtype(tensor, dtype) for tensor in tensors]
    sources, device = [*tensors, *[None] * (_MOST_TENSORS - len(tensors))], tensors[0].get_device()
    results = [t if t is None else torch.empty_like(t, dtype=dtype) for t in sources]
    launch, programs = _plan(device, tuple([0 if t is None else t.numel() for t in sources]))
    launch(device, programs, (*sources, *results))
    return results[: len(tensors)]
