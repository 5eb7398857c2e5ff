"""The operands of a weight gradient in fp8: each pair of rows brought to one scale, then both matrices transposed."""

import functools

import triton
import triton.language as tl
from torch import Tensor

from fusewire.kernels.operands import AMAX_BLOCK, FP8, FULL_SCALE, QuantizedTensor
from fusewire.kernels.triton.overlap import follow, follower
from fusewire.kernels.triton.quantize.rounding import magnitude
from fusewire.runtime import devices
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.launch import Launch, kernel
from fusewire.runtime.tensors import padded

# The programs that look for the largest pair, and the rows that each takes at a time.
_PROGRAMS, _ROWS = tl.constexpr(2 if INTERPRETING else 128), tl.constexpr(256)
# The side of a transposed tile, so that each of its rows has one amax.
_TILE = tl.constexpr(AMAX_BLOCK)
_UNIT = tl.constexpr(FULL_SCALE[FP8] ** -2)


@triton.jit
def balance(share, UPPER: tl.constexpr):
    """One of two powers of two, as equal as can be, whose product is the power of two `share`."""
    exponent = (share.to(tl.int32, bitcast=True) >> 23 & 255) - 127
    half = (exponent + UPPER) >> 1
    return tl.where(share > 0, ((half + 127) << 23).to(tl.float32, bitcast=True), 0.0)


@triton.jit
def _row_amax(amax_ptr, row, rows, BLOCKS: tl.constexpr):
    found = tl.zeros(row.shape, tl.int32)
    for block in tl.range(BLOCKS, loop_unroll_factor=8):
        found = tl.maximum(found, magnitude(tl.load(amax_ptr + block * rows + row, row < rows, other=0.0)))
    return found.to(tl.float32, bitcast=True)


@kernel
def _largest_pairs(a_amax_ptr, b_amax_ptr, found_ptr, rows: tl.int64, BLOCKS: tl.constexpr, OVERLAP: tl.constexpr):
    """`found` takes each program's largest product of two rows' amax, or NaN, and then each matrix's amax by row."""
    follow(OVERLAP)
    largest = tl.zeros((_ROWS,), tl.int32)
    for start in range(tl.program_id(0) * _ROWS, rows, _PROGRAMS * _ROWS):
        row = tl.arange(0, _ROWS) + start
        a, b = _row_amax(a_amax_ptr, row, rows, BLOCKS[0]), _row_amax(b_amax_ptr, row, rows, BLOCKS[1])
        tl.store(found_ptr + _PROGRAMS + row, a, row < rows)
        tl.store(found_ptr + _PROGRAMS + rows + row, b, row < rows)
        largest = tl.maximum(largest, magnitude(a * b))
    tl.store(found_ptr + tl.program_id(0), tl.max(largest).to(tl.float32, bitcast=True))


@triton.jit
def _block_share(amax_ptr, row_amax, across, row, rows, BLOCKS: tl.constexpr):
    """What brings the values of one block to their row's amax."""
    if BLOCKS == 1:
        return 1.0
    else:
        own = tl.load(amax_ptr + across * rows + row, row < rows, other=0.0)
        return tl.where(own > 0, tl.div_rn(own, tl.maximum(row_amax, own)), 0.0)


@triton.jit
def scaled_transpose(source_ptr, factor, rows_left, column, WIDTH: tl.constexpr):
    """The transpose of these columns of the next rows, each times its factor, and of zeros past the last row."""
    rows: tl.constexpr = factor.shape[0]
    columns: tl.constexpr = column.shape[0]
    # A thread loads four neighbouring rows, so whole words move through shared memory, and not single bytes.
    quarters = ()
    for quarter in tl.static_range(4):
        row = tl.arange(0, rows // 4)[:, None] * 4 + quarter
        mask = (row < rows_left) & (column < WIDTH)[None, :]
        quarters = quarters + (tl.load(source_ptr + (row * WIDTH + column[None, :]), mask, other=0.0),)
    values = tl.join(tl.join(quarters[0], quarters[2]), tl.join(quarters[1], quarters[3]))
    values = tl.reshape(tl.permute(values, (1, 0, 2, 3)), (columns, rows))
    # Factors are powers of two, so float16 is exact for every product that fp8 does not round to zero.
    return (values.to(tl.float16) * factor.to(tl.float16)[None, :]).to(source_ptr.dtype.element_ty)


@triton.jit
def _transpose(source_ptr, out_ptr, factor, first_row, across, rows, WIDTH: tl.constexpr):
    stride, column = tl.cdiv(rows, 16) * 16, across * _TILE + tl.arange(0, _TILE)
    values = scaled_transpose(source_ptr + first_row * WIDTH, factor, rows - first_row, column, WIDTH)
    row = first_row + tl.arange(0, _TILE)[None, :]
    tl.store(out_ptr + column[:, None] * stride + row, values, (column < WIDTH)[:, None] & (row < stride))


@kernel
def _balanced_transposes(
    a_ptr,
    a_amax_ptr,
    b_ptr,
    b_amax_ptr,
    found_ptr,
    left_ptr,
    right_ptr,
    top_ptr,
    unit_ptr,
    rows: tl.int64,
    WIDTHS: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    follow(OVERLAP)
    down = tl.cdiv(rows, _TILE).to(tl.int32)
    first_row, across = (tl.program_id(0) % down).to(tl.int64) * _TILE, tl.program_id(0) // down
    top = tl.max(magnitude(tl.load(found_ptr + tl.arange(0, _PROGRAMS)))).to(tl.float32, bitcast=True)
    tl.store(top_ptr, top, tl.program_id(0) == 0)
    tl.store(unit_ptr, _UNIT, tl.program_id(0) == 0)
    row = first_row + tl.arange(0, _TILE)
    a_amax = tl.load(found_ptr + _PROGRAMS + row, row < rows, other=0.0)
    b_amax = tl.load(found_ptr + _PROGRAMS + rows + row, row < rows, other=0.0)
    share = tl.div_rn(a_amax * b_amax, top)
    a_tiles: tl.constexpr = (WIDTHS[0] + _TILE - 1) // _TILE
    if across < a_tiles:
        factor = balance(share, 1) * _block_share(a_amax_ptr, a_amax, across, row, rows, BLOCKS[0])
        _transpose(a_ptr, left_ptr, factor, first_row, across, rows, WIDTHS[0])
    else:
        factor = balance(share, 0) * _block_share(b_amax_ptr, b_amax, across - a_tiles, row, rows, BLOCKS[1])
        _transpose(b_ptr, right_ptr, factor, first_row, across - a_tiles, rows, WIDTHS[1])


@functools.cache
def _plans(device: int, widths: tuple[int, int], blocks: tuple[int, int]) -> tuple[Launch, Launch, int]:
    gpu, across = devices.gpu(device), sum(-(-width // AMAX_BLOCK) for width in widths)
    pairs = follower(gpu, _largest_pairs, blocks, num_warps=8)
    return pairs, follower(gpu, _balanced_transposes, widths, blocks, num_warps=4), across


def balanced_transposes(a: QuantizedTensor, b: QuantizedTensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Both operands of `outer_product` as [width, padded rows], and two factors of their product, on the device."""
    device, rows, widths = a.values.get_device(), a.values.shape[0], (a.values.shape[1], b.values.shape[1])
    pairs, transposes, across = _plans(device, widths, (a.amax.numel() // rows, b.amax.numel() // rows))
    found = a.amax.new_empty(_PROGRAMS.value + 2 * rows)
    pairs(device, _PROGRAMS.value, (a.amax, b.amax, found), rows)
    left, right = (a.values.new_empty((width, padded(rows))) for width in widths)
    results = left, right, found.new_empty(()), found.new_empty(())
    transposes(device, -(-rows // AMAX_BLOCK) * across, (*a, *b, found, *results), rows)
    return results
