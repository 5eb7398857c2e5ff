"""Changes of format and layout, on Triton."""

import functools
import math
from typing import Any

import torch
import triton
from torch import Tensor

from fusewire.kernels.operands import FULL_SCALE, QuantizedTensor
from fusewire.kernels.triton.overlap import follower
from fusewire.kernels.triton.quantize.kernels import largest, recast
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
    rows, block = (128, 64) if transpose else (4096 // narrow, narrow)
    launch = _launch(device, recast, 4, width, stride, out_width, mode, detail, transpose, rows, block)
    return launch, rows, -(-out_width // block)


@functools.cache
def _largest_plan(device: int, count: int, programs: int) -> Launch:
    return _launch(device, largest, 8, count, programs, _LARGEST_BLOCK)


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
    device, (*stack, rows, stride), (out_rows, out_stride) = source.get_device(), source.shape, out.shape[-2:]
    if out_rows and out_stride:
        out_width = out_rows if transpose else out_stride
        launch, tile_rows, across = _recast_plan(device, width, stride, out_width, mode, detail, transpose)
        launch(
            device,
            -(-rows // tile_rows) * across * math.prod(stack),
            (source, factor, top, out),
            rows,
            out_stride,
        )
    return out


def stored_layout(matrix: Tensor) -> tuple[Tensor, bool]:
    """A contiguous matrix, and whether it is `matrix` transposed. Only other layouts are copied."""
    if not matrix.is_contiguous() and (flipped := matrix.mT).is_contiguous():
        return flipped, True
    return matrix.contiguous(), False


def transposed(matrix: Tensor) -> Tensor:
    """The transpose of a contiguous matrix, with adjacent columns."""
    rows, width = matrix.shape
    return _recast(matrix, width, matrix.new_empty((width, padded(rows))), True)[:, :rows]


def quantize_tensor(matrix: Tensor, format: torch.dtype, amax: Tensor | None = None) -> QuantizedTensor:
    values = matrix.new_empty((*matrix.shape[:-1], padded(matrix.shape[-1])), dtype=format)
    count = math.prod(matrix.shape[:-2])
    if not matrix.numel():
        return QuantizedTensor(values, matrix.new_zeros(count, dtype=torch.float32))
    (source, transpose), maxima, programs = stored_layout(matrix), amax, 1
    if maxima is None:
        device, programs = source.get_device(), triton.next_power_of_2(-(-_LARGEST_PROGRAMS // count))
        maxima = matrix.new_empty(count * programs, dtype=torch.float32)
        _largest_plan(device, source.numel() // count, programs)(device, len(maxima), (source, maxima))
    amax = maxima.new_empty(count)
    return QuantizedTensor(
        _recast(source, source.shape[-1], values, transpose, "quantize", programs, maxima, amax), amax
    )


def dequantize(matrix: QuantizedTensor, width: int, dtype: torch.dtype) -> Tensor:
    values, amax = matrix
    out = values.new_empty((len(values), width), dtype=dtype)
    return _recast(values, width, out, False, "dequantize", FULL_SCALE[values.dtype], amax)


def scaled(matrix: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous matrix times one factor, in `dtype`."""
    return _recast(matrix, matrix.shape[1], torch.empty_like(matrix, dtype=dtype), False, "scale", 0, factor)
