"""Random bits as a hash of a key and a position, so that every back end draws the same ones and stores none.

The hash is MurmurHash3's 32-bit finaliser over a Weyl sequence. Words are held in int64.
"""

import torch
from torch import Tensor

FIRST_MULTIPLIER = 0x85EBCA6B
SECOND_MULTIPLIER = 0xC2B2AE35
STEP = 0x9E3779B9
WORD = 0xFFFFFFFF


def _times(bits: Tensor, multiplier: int) -> Tensor:
    # The multiplier minus 2³² gives the same low word, and cannot overflow int64.
    return bits * (multiplier - 2**32) & WORD


def mix(bits: Tensor) -> Tensor:
    bits = _times(bits ^ (bits >> 16), FIRST_MULTIPLIER)
    bits = _times(bits ^ (bits >> 13), SECOND_MULTIPLIER)
    return bits ^ (bits >> 16)


def sequence(key: Tensor, length: int) -> Tensor:
    """The first `length` words of each key, along a last dimension."""
    return mix((key + _times(torch.arange(length, device=key.device), STEP)) & WORD)
