"""When the host is the limit, so that graphs pay, and the token counts that they are captured for."""

from typing import NamedTuple

import torch
from torch import Tensor

from fusewire.runtime import autocast, devices

# An H100 takes longer to be given a block's launches than to run them, up to this many multiplications in forward.
# Full rows have the faster attention of their usual plan to lose.
_H100_PADDED, _H100_FULL = 2.5e11, 1.3e11
# Up to here, a slow host or 8 bits still leave it waiting at times. Graphs pay if they need no rounding of the size.
_H100_EXACT = 6e11
# Adapters more than double a block's launches.
_WITH_ADAPTERS = 2.5
_H100_PROCESSORS = 132
# The tensor cores of one processor against an H100's, by compute capability.
_SPEEDS = {80: 0.4, 90: 1.0, 100: 2.0, 103: 2.0}
_SLOWEST = 0.25
_CPU_MULTIPLE, _GPU_MULTIPLE, _BUCKETS_PER_DOUBLING = 8, 128, 8
# With shared prompts a graph serves a pair of counts. That of the sequences costs little, so it is rounded further.
_SEQUENCE_BUCKETS_PER_DOUBLING = 4
# Sharing must spare this many tokens, and this part of all, to pay for moving every token around each attention.
_LEAST_REPEATS, _LEAST_SAVING = 16, 1 / 8


class Limits(NamedTuple):
    """The most tokens of a small batch, for which the device waits for the host, and of one that is replayed."""

    small: float = 0
    replayed: float = 0


def limits_of(hidden: Tensor, multiplications: int, has_adapters: bool, has_full_rows: bool) -> Limits:
    """For a block with this many multiplications for each token."""
    if not hidden.is_cuda or (autocast.active_dtype(hidden) or hidden.dtype) not in (torch.bfloat16, torch.float16):
        return Limits()
    gpu = devices.gpu(hidden.get_device())
    speed = gpu.processors / _H100_PROCESSORS * _SPEEDS.get(gpu.capability, _SLOWEST) * (gpu.capability >= 80)
    padded = _H100_PADDED * (_WITH_ADAPTERS if has_adapters else 1)
    small, replayed = (_H100_FULL, _H100_EXACT) if has_full_rows else (_H100_PADDED, padded)
    return Limits(speed * small / multiplications, speed * replayed / multiplications)


def can_decode(weight: Tensor) -> bool:
    """Whether generation from graphs serves this tensor's device. Its kernels need tensor cores."""
    return weight.is_cuda and devices.gpu(weight.get_device()).capability >= 80


def rounded(tokens: int, hidden: Tensor, is_replayed: bool, buckets: int = _BUCKETS_PER_DOUBLING) -> int:
    """Each count needs graphs of its own, so batches that are replayed are filled up to one of a few."""
    step = _GPU_MULTIPLE if hidden.is_cuda else _CPU_MULTIPLE
    if is_replayed:
        step = max(step, 2 ** (tokens.bit_length() - 1) // buckets)
    return -(-tokens // step) * step


def shared_sizes(distinct: int, real: int, hidden: Tensor, most_rounded: float) -> tuple[int, int] | None:
    """The rounded counts of the distinct tokens and of all. None if computing each only once would not pay."""
    is_replayed = distinct <= most_rounded
    shared = rounded(distinct, hidden, is_replayed)
    if real - distinct < max(_LEAST_REPEATS, _LEAST_SAVING * real) or shared >= rounded(real, hidden, False):
        return None
    return shared, rounded(real, hidden, is_replayed, _SEQUENCE_BUCKETS_PER_DOUBLING)
