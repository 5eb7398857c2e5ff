"""Tilings for row kernels."""

import triton

from fusewire.primitives.tiling import Tiling
from fusewire.runtime.devices import Gpu


def _tiling(gpu: Gpu, width: int, most: int, per_thread: int, inner_multiple: int, **extra: int) -> Tiling:
    if inner_multiple:
        block = min(triton.next_power_of_2(width), 512)
        return Tiling(width, max(16, 2048 // block), block, 1, 8, inner_multiple=inner_multiple, **extra)
    held = width if width <= most else 4096
    block = max(1, triton.next_power_of_2(held) // 4)
    chunks = -(-held // block)
    rows = max(1, 512 // block)
    warps = min(max(rows * block * 4 // (per_thread * gpu.warp_size), 1), gpu.max_warps // 2)
    return Tiling(width, rows, block, chunks, warps, **extra)


def one_pass(gpu: Gpu, width: int, item: int, inner_multiple: int = 0) -> Tiling:
    return _tiling(gpu, width, 32768, 32, inner_multiple)


def accumulating(gpu: Gpu, width: int, item: int, inner_multiple: int, inputs: int, accumulators: int) -> Tiling:
    return _tiling(
        gpu,
        width,
        16384,
        32 if width > 4096 else 16,
        inner_multiple,
        residents=2,
        reload=width > 8192,
        prefetch=gpu.capability >= 90 and not inner_multiple,
    )


def activation(gpu: Gpu, width: int, item: int, inputs: int, quantizes: bool, sums_columns: bool) -> Tiling:
    t = _tiling(gpu, max(width, 16), 16384 if quantizes else 4096, 16, 0, residents=4)
    import dataclasses

    return dataclasses.replace(t, width=width)
