"""The dropout mask in Triton. `fusewire.kernels.torch.dropout` defines it."""

import triton
import triton.language as tl

from fusewire.kernels.triton.hashing import mix, sequence


@triton.jit
def drop(value, seed_ptr, row, column, threshold, scale):
    seed = tl.load(seed_ptr)
    key = mix(mix((row ^ seed).to(tl.uint32)) + (seed >> 32).to(tl.uint32))
    bits = sequence(key, column)
    # A product, as in torch, so that a dropped infinity still reaches the loss scaler as NaN.
    return value * tl.where((bits >> 8).to(tl.int32) >= threshold, scale, 0.0)
