"""Tilings for row kernels: rules drawn from sweeps on Hopper.

Other GPUs get the same shapes within their own warp size and shared memory, and no prefetch. `item` is
the bytes per element, `inputs` the number of row tensors read.
"""

import math
from dataclasses import replace

from fusewire.kernels.triton.rowwise.tiling import Tiling
from fusewire.runtime.devices import Gpu
from fusewire.runtime.tensors import padded

_VECTOR_BYTES = 16
# Rows of fewer vectors than this share a warp.
_NARROW_VECTORS = 96
# The widest rows that one program keeps in its registers or its cache; wider ones are cut into segments.
_WIDEST_FORWARD, _WIDEST_BACKWARD = 32768, 16384
_SEGMENT = 4096


def _power_of_two(least: float) -> int:
    return 1 << max(math.ceil(least) - 1, 0).bit_length()


def _is_narrow(width: int, item: int) -> bool:
    return width * item < _NARROW_VECTORS * _VECTOR_BYTES


def _tiling(gpu: Gpu, width: int, lanes: int, vector: int, threads: int, held: int | None = None) -> Tiling:
    """`lanes` threads side by side along a row, each loading `vector` elements at a time."""
    block = lanes * vector
    warps = max(lanes, threads) // gpu.warp_size
    return Tiling(width, max(threads // lanes, 1), block, -(-(held or width) // block), warps)


def _narrow(gpu: Gpu, width: int, item: int, threads: int) -> Tiling:
    """Few chunks, which keeps shuffles few and still fills memory sectors."""
    vector = math.gcd(width, _VECTOR_BYTES // item) if width <= 128 else _VECTOR_BYTES // item
    tiling = _tiling(
        gpu, width, _power_of_two(width / vector / (3 if vector * item == _VECTOR_BYTES else 4)), vector, threads
    )
    return replace(tiling, rows=2 * tiling.rows) if tiling.chunks * vector <= 4 else tiling


def _wide(gpu: Gpu, width: int, item: int, threads: int, best_lanes: int, most_chunks: int = 5) -> Tiling:
    """The split that pads the row least, and among those the nearest to `best_lanes`."""
    vector = _VECTOR_BYTES // item * (2 if item == 4 and width > 8192 else 1)
    chunks = {lanes: -(-width // (lanes * vector)) for lanes in (32, 64, 128, 256, 512, 1024)}
    fitting = [lanes for lanes, count in chunks.items() if 2 <= count <= most_chunks] or [1024]
    lanes = min(fitting, key=lambda lanes: (lanes * chunks[lanes], abs(math.log2(lanes / best_lanes))))
    return _tiling(gpu, width, lanes, vector, threads)


def _segmented(gpu: Gpu, width: int) -> Tiling:
    return _tiling(gpu, width, 256, 8, 256, held=_SEGMENT)


def _prefetching(gpu: Gpu, tiling: Tiling, residents: int) -> Tiling:
    return replace(tiling, residents=residents, prefetch=gpu.capability >= 90)


def _pipelined(gpu: Gpu, tiling: Tiling, item: int, inputs: int, residents: int, most_stages: int) -> Tiling:
    """As deep as shared memory allows, with room left for the reductions."""
    tile_bytes = tiling.rows * tiling.block * tiling.chunks * item * inputs
    stages = min(1 + int(0.6 * gpu.shared_memory / residents) // tile_bytes, most_stages)
    if stages < 3 or gpu.capability < 80:
        return _prefetching(gpu, tiling, residents)
    return replace(tiling, residents=residents, stages=stages)


def forward(gpu: Gpu, width: int, item: int) -> Tiling:
    """One tile per program, for a kernel that reads a row, reduces it and writes it."""
    if _is_narrow(width, item):
        return _narrow(gpu, width, item, 128)
    if width > _WIDEST_FORWARD:
        return _segmented(gpu, width)
    tiling = _wide(gpu, width, item, 128, best_lanes=128)
    tiling = replace(tiling, reload=tiling.chunks > 4 or width > 4096)
    # Few such programs fit on a processor, too few to keep memory busy by themselves.
    lead = gpu.processors * (2 if width < 16384 else 1)
    return replace(tiling, prefetch=True, lead=lead) if width >= 8192 and gpu.capability >= 90 else tiling


def column_backward(gpu: Gpu, width: int, item: int, inputs: int) -> Tiling:
    """For a backward that sums gradients per column. Each program's sums cost traffic, so programs are few."""
    if _is_narrow(width, item):
        tiling = _narrow(gpu, width, item, 256)
        if 16 <= width <= 32:  # Prefetching such small tiles costs more than it saves.
            return replace(tiling, residents=4)
        if width > 256 and item == 4 and tiling.chunks == 3:
            return _pipelined(gpu, tiling, item, inputs, 1, 5)
        per_thread = tiling.rows * tiling.block * tiling.chunks // 256
        return _prefetching(
            gpu, tiling, 3 if width < 5 else 5 if per_thread <= 6 else 4 if per_thread <= 8 else 1 if item == 4 else 2
        )
    if width > _WIDEST_BACKWARD:
        return replace(_segmented(gpu, width), residents=2)
    if width * item > 5 * 256 * _VECTOR_BYTES:
        return _prefetching(gpu, replace(_tiling(gpu, width, 256, 8, 256), reload=width > 8192), 1)
    tiling = _wide(gpu, width, item, 256, best_lanes=32)
    # Five chunks of 16-bit values leave no registers for a pipeline.
    return (
        _prefetching(gpu, tiling, 1)
        if tiling.chunks == 5 and item == 2
        else _pipelined(gpu, tiling, item, inputs, 1, 5)
    )


def short_column_backward(gpu: Gpu, width: int, item: int) -> Tiling | None:
    """For no more rows than processors: a program per row, where `column_backward` would give one several."""
    vector = _VECTOR_BYTES // item
    if _is_narrow(width, item) or width > 256 * vector:
        return None
    lanes = _power_of_two(width / vector)
    return replace(_tiling(gpu, width, lanes, vector, lanes), residents=1)


def scalar_backward(gpu: Gpu, width: int, item: int, inputs: int) -> Tiling:
    """For a backward whose parameters are a few scalars."""
    if _is_narrow(width, item):
        return _prefetching(gpu, _narrow(gpu, width, item, 256), 2)
    if width > _WIDEST_BACKWARD:
        return replace(_segmented(gpu, width), residents=4)
    tiling = _wide(gpu, width, item, 128, best_lanes=128)
    threads = tiling.warps * gpu.warp_size
    if inputs > 2 and width > 8192:
        return _prefetching(gpu, replace(tiling, reload=True), 1)
    if inputs == 2 and tiling.chunks == 4 and threads == 128:
        if item == 2:
            return _pipelined(gpu, _tiling(gpu, width, 256, 8, 256), item, inputs, 2, 3)
        return _pipelined(gpu, tiling, item, inputs, 3, 3)
    if inputs > 2 and tiling.chunks > 2:
        return _pipelined(gpu, tiling, item, inputs, max(256 // threads, 1), 3)
    return _prefetching(gpu, tiling, max((640 if tiling.chunks <= 2 and inputs == 2 else 512) // threads, 1))


def activation(gpu: Gpu, width: int, item: int, inputs: int, quantizes: bool, sums_columns: bool) -> Tiling:
    """For `row_pass`. Blocks cover the 8-bit padding, and every thread has a whole vector of its own."""
    held = padded(width)
    if not quantizes or held <= 512:
        lanes = min(_power_of_two(held / 8), 64)
        tiling = _tiling(gpu, width, lanes, 8, 128, held=min(held, 512))
        return replace(tiling, rows=2 * tiling.rows, residents=6 * sums_columns)
    if held > _WIDEST_BACKWARD:
        return replace(_segmented(gpu, width), residents=2 * sums_columns)
    if inputs == 1 and not sums_columns:
        return replace(_wide(gpu, held, item, 128, best_lanes=128, most_chunks=7), width=width, residents=0)
    if inputs == 1 or held <= 2048:
        tiling = replace(_wide(gpu, held, item, 256, best_lanes=64), width=width)
        return (
            _prefetching(gpu, tiling, 3 if tiling.chunks <= 3 else 2) if sums_columns else replace(tiling, residents=0)
        )
    if inputs == 2 and not sums_columns:
        return replace(_tiling(gpu, width, 256, 8, 256, held), residents=0, reload=held > 8192 and item == 4)
    if held > 8192:
        return _prefetching(gpu, replace(_tiling(gpu, width, 1024, 8, 1024, held), reload=True), 1)
    if inputs == 3:
        return _prefetching(gpu, _tiling(gpu, width, 512, 8, 512, held), 1 if held > 4096 else 2)
    if held <= 4096:
        return _prefetching(gpu, _tiling(gpu, width, 256, 8, 256, held), 2)
    return _pipelined(gpu, _tiling(gpu, width, 256, 8, 256, held), item, inputs, 1, 4)


def kept_gate(gpu: Gpu, width: int, item: int) -> Tiling:
    """For `row_pass` with three 8-bit results."""
    held = padded(width)
    if not 2048 < held <= _WIDEST_BACKWARD:
        return activation(gpu, width, item, 3, True, False)
    tiling = _tiling(gpu, width, 256, 8, 256, held)
    # Two fp8 inputs have the bytes of one 16-bit input.
    return tiling if held <= 8192 else _pipelined(gpu, tiling, item, 2, 1, 3)
