"""Dropout whose mask is a hash of (seed, row, column), so that backward stores only the seed.

Every back end computes the same mask. The hash is MurmurHash3's 32-bit finaliser over a Weyl sequence.
"""

import torch
from torch import Tensor

FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35
COLUMN_STEP = 0x9E3779B9
_WORD = 0xFFFFFFFF


def draw_seed(device: torch.device) -> Tensor:
    """A seed from torch's generator. It stays on the device, so CUDA graphs draw a new one on each replay."""
    return torch.randint(2**62, (1,), device=device)


def threshold_and_scale(p: float) -> tuple[int, float]:
    """An element is kept if its 24 random bits reach the threshold, and is then multiplied by the scale."""
    return round(p * 2**24), 0.0 if p == 1 else 1 / (1 - p)


def _times(bits: Tensor, multiplier: int) -> Tensor:
    # The multiplier's negative twin gives the same low word, and cannot overflow int64.
    return bits * (multiplier - 2**32) & _WORD


def _mix(bits: Tensor) -> Tensor:
    bits = _times(bits ^ (bits >> 16), FIRST_MULTIPLIER)
    bits = _times(bits ^ (bits >> 13), SECOND_MULTIPLIER)
    return bits ^ (bits >> 16)


def drop(value: Tensor, seed: Tensor, width: int, p: float) -> Tensor:
    """Dropout of `value`, read as rows of `width` elements."""
    threshold, scale = threshold_and_scale(p)
    row = torch.arange(value.numel() // max(width, 1), device=seed.device)[:, None]
    key = _mix((_mix((row ^ seed) & _WORD) + (seed >> 32)) & _WORD)
    bits = _mix((key + _times(torch.arange(width, device=seed.device), COLUMN_STEP)) & _WORD)
    return value * (bits >> 8 >= threshold).view(value.shape) * scale
