"""Which calls the kernels serve, and with what tiles."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels.delta_rule import LEAST_KEY_WIDTH
from fusewire.kernels.triton.overlap import follower
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch

# Offsets within a chunk are 32-bit numbers.
MOST_ROW_STRIDE = 2**24
# By the bytes of an element, the tiles that may hold a whole key. Float32 is multiplied without tensor cores, and
# at 128 its kernels would take most of a minute to compile.
_KEY_TILES = {2: (64, 128), 4: (32, 64)}
# From a sweep on Hopper. One sequence of 32 heads of 128 then has about a program for each processor.
_VALUE_TILE = 32


@dataclass(frozen=True)
class Sizes:
    key_heads: int
    heads: int
    key_width: int
    value_width: int
    is_float32: bool
    normalizes: bool
    key_tile: int
    # The chunks or parts whose loads are in flight at once.
    stages: int
    value_tile: int = _VALUE_TILE

    @property
    def group(self) -> int:
        return self.heads // self.key_heads

    @property
    def parts(self) -> int:
        return -(-self.value_width // self.value_tile)


def sizes_for(q: Tensor, k: Tensor, v: Tensor, normalize_qk: bool) -> Sizes | None:
    """None where the reference must serve."""
    gpu = devices.gpu(v.get_device())
    if not (gpu.has_fast_dot and q.dtype is k.dtype is v.dtype and q.numel() and v.numel()):
        return None
    return _sizes(gpu.shared_memory, v.dtype, normalize_qk, *q.shape[-2:], *v.shape[-2:])


@functools.cache
def _sizes(
    shared_memory: int, dtype: torch.dtype, normalizes: bool, key_heads: int, key_width: int, heads: int, width: int
) -> Sizes | None:
    key_tile = next((tile for tile in _KEY_TILES.get(dtype.itemsize, ()) if tile >= key_width), None)
    is_float32 = dtype is torch.float32
    if key_tile is None or heads * max(width, key_width) > MOST_ROW_STRIDE:
        return None
    if is_float32 and key_width < LEAST_KEY_WIDTH:  # The kernels have no short chunks.
        return None
    stages = 1 if is_float32 or shared_memory < 99 * 1024 else 2 if shared_memory < 163 * 1024 else 3
    return Sizes(key_heads, heads, key_width, width, is_float32, normalizes, key_tile, stages)


@functools.cache
def plan(device: int, kernel: Any, sizes: Sizes, *row_strides: int) -> Launch:
    warps = 8 if sizes.is_float32 else 4
    return follower(devices.gpu(device), kernel, sizes, *row_strides, num_warps=warps, num_stages=sizes.stages)
