"""Random bits in Triton. `fusewire.kernels.torch.hashing` defines them."""

import triton
import triton.language as tl

from fusewire.kernels.torch import hashing

_FIRST = tl.constexpr(hashing.FIRST_MULTIPLIER)
_SECOND = tl.constexpr(hashing.SECOND_MULTIPLIER)
_STEP = tl.constexpr(hashing.STEP)


@triton.jit
def mix(bits):
    bits = (bits ^ (bits >> 16)) * _FIRST
    bits = (bits ^ (bits >> 13)) * _SECOND
    return bits ^ (bits >> 16)


@triton.jit
def sequence(key, position):
    return mix(key + position.to(tl.uint32) * _STEP)
