"""Changes of format and layout, on Triton."""

import functools
from typing import Any

import torch
import triton
from torch import Tensor

from fusewire.kernels.operands import FULL_SCALE, QuantizedTensor
from fusewire.kernels.triton.overlap import follower
from fusewire.kernels.triton.quantize.kernels import largest, multiply_pairs, recast
from fusewire.runtime import devices
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.launch import Launch
from fusewire.runtime.tensors import padded

_LARGEST_PROGRAMS, _LARGEST_BLOCK = 4 if INTERPRETING else 512, 8192


def _launch(device: int, kernel: Any, warps: int, *constants: object) -> Launch:
    return follower(devices.gpu(device), kernel, *constants, num_warps=warps)


@functools.cache
def _recast_plan(
    device: int, width: int, stride: int, out_width: int, mode: str, detail: float, transpose: bool
) -> tuple[Launch, int, int]:
    narrow = min(triton.next_power_of_2(out_width), 256)
    rows, block = (128, 128 if mode == "balance" else 64) if transpose else (4096 // narrow, narrow)
    launch = _launch(device, recast, 4, width, stride, out_width, mode, detail, transpose, rows, block)
    return launch, rows, -(-out_width // block)


@functools.cache
def _largest_plan(device: int, count: int) -> Launch:
    return _launch(device, largest, 8, count, _LARGEST_BLOCK)


@functools.cache
def _pairs_plan(device: int) -> Launch:
    return _launch(device, multiply_pairs, 16, 16384)


def _recast(
    source: Tensor,
    width: int,
    out: Tensor,
    transpose: bool,
    mode: str = "copy",
    detail: float = 0,
    factor: Tensor | None = None,
    top: Tensor | None = None,
) -> Tensor:
    device, (rows, stride), (out_rows, out_stride) = source.get_device(), source.shape, out.shape
    if out_rows and out_stride:
        out_width = out_rows if transpose else out_stride
        launch, tile_rows, across = _recast_plan(device, width, stride, out_width, mode, detail, transpose)
        launch(device, -(-rows // tile_rows) * across, (source, factor, top, out), rows, out_stride)
    return out


def stored_layout(matrix: Tensor) -> tuple[Tensor, bool]:
    """A contiguous matrix, and whether it is `matrix` transposed. Only other layouts are copied."""
    if not matrix.is_contiguous() and (flipped := matrix.t()).is_contiguous():
        return flipped, True
    return matrix.contiguous(), False


def transposed(matrix: Tensor) -> Tensor:
    """The transpose of a contiguous matrix, with adjacent columns."""
    rows, width = matrix.shape
    return _recast(matrix, width, matrix.new_empty((width, padded(rows))), True)[:, :rows]


def quantize_tensor(matrix: Tensor, format: torch.dtype, amax: Tensor | None = None) -> QuantizedTensor:
    values = matrix.new_empty((matrix.shape[0], padded(matrix.shape[1])), dtype=format)
    if not matrix.numel():
        return QuantizedTensor(values, matrix.new_zeros(1, dtype=torch.float32))
    source, transpose = stored_layout(matrix)
    maxima = amax
    if maxima is None:
        maxima = matrix.new_empty(_LARGEST_PROGRAMS, dtype=torch.float32)
        device = source.get_device()
        _largest_plan(device, source.numel())(device, _LARGEST_PROGRAMS, (source, maxima))
    amax = maxima.new_empty(1)
    return QuantizedTensor(
        _recast(source, source.shape[1], values, transpose, "quantize", maxima.shape[0], maxima, amax), amax
    )


def dequantize(matrix: QuantizedTensor, width: int, dtype: torch.dtype) -> Tensor:
    values, amax = matrix
    out = values.new_empty((len(values), width), dtype=dtype)
    return _recast(values, width, out, False, "dequantize", FULL_SCALE[values.dtype], amax)


def scaled(matrix: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous matrix times one factor, in `dtype`."""
    return _recast(matrix, matrix.shape[1], torch.empty_like(matrix, dtype=dtype), False, "scale", 0, factor)


def pair_amax(a: Tensor, b: Tensor, unit: float) -> tuple[Tensor, Tensor, Tensor]:
    """The products of two rows' amax, the largest of them, and `unit` as a tensor."""
    pairs, top, constant = torch.empty_like(a), a.new_empty(()), a.new_empty(())
    device = a.get_device()
    _pairs_plan(device)(device, 1, (a, b, pairs, top, constant), a.shape[0], unit)
    return pairs, top, constant


def balanced_transpose(values: Tensor, pairs: Tensor, top: Tensor, upper: bool) -> Tensor:
    """One operand of `outer_product`."""
    rows, width = values.shape
    return _recast(values, width, values.new_empty((width, padded(rows))), True, "balance", int(upper), pairs, top)
