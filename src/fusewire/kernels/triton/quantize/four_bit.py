"""Expanding a 4-bit matrix in one pass, to 16 bits or more, or straight to 8."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from fusewire.kernels import four_bit
from fusewire.kernels.four_bit import Format, FourBitMatrix
from fusewire.kernels.operands import QuantizedTensor
from fusewire.kernels.triton.overlap import follower
from fusewire.kernels.triton.quantize import four_bit_kernels as kernels
from fusewire.kernels.triton.quantize.formats import quantize_tensor
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch

_NARROW = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
_MAXIMA = kernels.MAXIMA.value


@dataclass(frozen=True)
class Config:
    outputs: int
    inputs: int
    block: int
    scale_block: int
    # A program's tile.
    rows: int
    columns: int


@functools.cache
def _table(kind: str, device: torch.device) -> Tensor:
    """The 16 values, as bitsandbytes expands them."""
    counting = torch.tensor([*bytes.fromhex("0123456789abcdef" * 4)], dtype=torch.uint8, device=device)
    scale = torch.ones(1, dtype=torch.float32, device=device)
    return torch.ops.bitsandbytes.dequantize_4bit(counting[:, None], scale, 64, kind, (1, 64), torch.float32)[0]


@functools.cache
def _plans(
    device: int, format: Format, outputs: int, dtype: torch.dtype, transposes: bool
) -> tuple[Launch, int, Launch]:
    """The launch that expands, with its programs, and that of `largest_scales`."""
    gpu, inputs = devices.gpu(device), format.shape[1]
    if transposes:
        kernel, rows, columns = kernels.expand_transposed, 128, 64
        programs = -(-outputs // rows) * -(-inputs // columns)
    else:
        kernel, rows, columns = kernels.expand, 1, max(8192, format.block)
        programs = -(-outputs * inputs // columns)
    config = Config(outputs, inputs, format.block, format.scale_block, rows, columns)
    roundings = tuple(_NARROW[each] for each in dict.fromkeys((format.dtype, dtype)) if each in _NARROW)
    launch = follower(gpu, kernel, config, roundings, num_warps=4)
    return launch, programs, follower(gpu, kernels.largest_scales, config)


def _has_kernel(matrix: FourBitMatrix) -> bool:
    """No row may need padding in 8 bits, and a half must begin with a block."""
    outputs, inputs = matrix.shape
    is_whole = outputs % 16 == inputs % 16 == outputs * inputs % matrix.format.block == 0
    return is_whole and outputs * inputs > 0 and matrix.values.data_ptr() % 4 == 0


def _fill(out: Tensor, amax: Any, matrix: FourBitMatrix, dtype: torch.dtype, transposes: bool) -> Tensor:
    device, outputs, scales = out.get_device(), matrix.shape[0], matrix[2:6]
    launch, programs, largest = _plans(device, matrix.format, outputs, dtype, transposes)
    first_row, maxima = outputs * (matrix.half or 0), None
    if amax is not None:
        largest(device, _MAXIMA, (*scales, maxima := amax.new_empty(_MAXIMA)), first_row)
    words, table = matrix.values.view(-1).view(torch.int32), _table(matrix.format.kind, out.device)
    launch(device, programs, (words, *scales, table, maxima, amax, out), first_row)
    return out


def expand(matrix: FourBitMatrix, dtype: torch.dtype) -> Tensor:
    if not _has_kernel(matrix):
        return four_bit.expand(matrix, dtype)
    return _fill(matrix.values.new_empty(matrix.shape, dtype=dtype), None, matrix, dtype, False)


def requantize(matrix: FourBitMatrix, dtype: torch.dtype, format: torch.dtype, transposes: bool) -> QuantizedTensor:
    if not _has_kernel(matrix):
        return four_bit.requantize(quantize_tensor, matrix, dtype, format, transposes)
    values = matrix.values.new_empty(matrix.shape[:: -1 if transposes else 1], dtype=format)
    amax = values.new_empty(1, dtype=torch.float32)
    return QuantizedTensor(_fill(values, amax, matrix, dtype, transposes), amax)
