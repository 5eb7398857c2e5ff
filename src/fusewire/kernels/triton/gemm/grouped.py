"""Products by expert. The host never waits for their sizes, unless the GPU is older than Ampere."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fusewire.kernels import cuda
from fusewire.kernels.operands import FP8, FULL_SCALE, MOST_FAST_FP8_TERMS, MOST_INT8_TERMS, QuantizedTensor
from fusewire.kernels.torch import experts as one_by_one
from fusewire.kernels.triton.gemm import configs
from fusewire.kernels.triton.gemm.configs import Problem
from fusewire.kernels.triton.gemm.grouped_kernels import balanced_tiles, grouped_gemm, grouped_outer_gemm, largest_pairs
from fusewire.kernels.triton.gemm.launch import float32_precision
from fusewire.kernels.triton.gemm.products import MOST_FLOAT32_TERMS, product
from fusewire.kernels.triton.quantize.formats import stored_layout
from fusewire.runtime import devices
from fusewire.runtime.launch import Described, Launch, kernel

# What torch's kernel takes.
_CAPABILITIES, _MOST_GROUPS, _ALIGNMENT = (90, 100), 1023, 8
_PROGRAMS, _BLOCK, _TILE_COLUMNS = 32, 2048, 128


@kernel
def _zero_if_unused(out_ptr, ends_ptr, size: tl.int64, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr):
    expert = tl.program_id(0) // PROGRAMS
    if tl.load(ends_ptr + expert) == tl.load(ends_ptr + expert - 1, expert > 0, 0):
        for start in range(tl.program_id(0) % PROGRAMS * BLOCK, size, PROGRAMS * BLOCK):
            place = start + tl.arange(0, BLOCK)
            tl.store(out_ptr + expert.to(tl.int64) * size + place, 0.0, place < size)


_zero = Launch(_zero_if_unused, _PROGRAMS, _BLOCK, num_warps=4)
_largest_pairs = Launch(largest_pairs, _BLOCK, num_warps=8)


def _is_aligned(tensor: Tensor) -> bool:
    smallest, *others = sorted(tensor.stride())
    is_dense = smallest == 1 and 1 in tensor.stride()[-2:] and all(s and s % _ALIGNMENT == 0 for s in others)
    return is_dense and tensor.data_ptr() % 16 == 0 and tensor.dtype is torch.bfloat16


def has_grouped_kernel(a: Tensor, b: Tensor, groups: int) -> bool:
    if not a.is_cuda or devices.gpu(a.get_device()).capability not in _CAPABILITIES or groups > _MOST_GROUPS:
        return False
    return _is_aligned(a) and _is_aligned(b) and a.shape[-1] % _ALIGNMENT == b.shape[-1] % _ALIGNMENT == 0


@functools.cache
def _product_plan(device: int, problem: Problem, groups: int) -> tuple[Launch, configs.Config]:
    plan = configs.grouped_plan(devices.gpu(device), problem)
    constants = problem, plan, groups, triton.next_power_of_2(groups), problem.n * problem.k
    return Launch(grouped_gemm, *constants, num_warps=plan.warps, num_stages=plan.stages), plan


def _product(x: Tensor, stack: Tensor, amax: tuple[Any, Any], ends: Tensor, dtype: torch.dtype) -> Tensor:
    """`stack` is [experts, outputs, inputs]."""
    (b, is_transposed), (groups, n, k), device = stored_layout(stack), stack.shape, x.get_device()
    problem = Problem(
        *(n, k, k, b.shape[2], not is_transposed, x.element_size(), x.dtype is FP8, dtype.itemsize == 4),
        unit=FULL_SCALE.get(x.dtype, 1.0) ** -2,
        amax_per_column=amax[1] is not None and amax[1].ndim == 2,
        input_precision=float32_precision(x),
    )
    (launch, plan), out = _product_plan(device, problem, groups), x.new_empty((len(x), n), dtype=dtype)
    down = len(x) // plan.m + groups
    launch(device, down * -(-n // plan.n), (x.contiguous(), b, *amax, out, ends), down)
    return out


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if cuda.serves(x, x.dtype, matrices.shape[2]):
        return cuda.product(x, matrices.mT, x.dtype, ends=ends)
    if has_grouped_kernel(x, matrices, len(ends)):
        return torch._grouped_mm(x, matrices, ends)
    is_long_float32 = x.element_size() == 4 and x.shape[1] > MOST_FLOAT32_TERMS
    if is_long_float32 or not devices.gpu(x.get_device()).has_fast_dot:
        return one_by_one.grouped_product(x, matrices, ends)
    return _product(x, matrices.mT, (None, None), ends, x.dtype)


def grouped_product8(x: QuantizedTensor, matrices: QuantizedTensor, ends: Tensor, dtype: torch.dtype) -> Tensor:
    if x.values.shape[1] > (MOST_FAST_FP8_TERMS if x.values.dtype is FP8 else MOST_INT8_TERMS):
        return one_by_one.grouped_product8(x, matrices, ends, dtype, product)
    if cuda.serves(x.values, dtype, matrices.values.shape[1]):
        return cuda.product(x, matrices, dtype, ends=ends)
    return _product(x.values, matrices.values, (x.amax, matrices.amax), ends, dtype)


@functools.cache
def _outer_plan(device: int, left: int, right: int, item: int, precision: str | None) -> tuple[Launch, int, int]:
    """The launch, its programs for each expert, and the rows that it takes at a time."""
    gpu = devices.gpu(device)
    problem = Problem(
        right, left, left, right, False, item, item == 1, False, unit=FULL_SCALE[FP8] ** -2, input_precision=precision
    )
    plan = configs.grouped_outer_plan(gpu, problem)
    described = [
        Described(i, plan.k, [size, plan.k]) if plan.descriptors else None for i, size in enumerate((plan.m, plan.n))
    ]
    launch = Launch(
        grouped_outer_gemm, problem, plan, described=described, num_warps=plan.warps, num_stages=plan.stages
    )
    return launch, -(-left // plan.m) * -(-right // plan.n), plan.k


def grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    device, groups = a.get_device(), len(ends)
    if cuda.serves(a, a.dtype, b.shape[1]) and groups * a.shape[1] <= cuda.MOST_ROWS:
        return cuda.outer(a, b, a.new_empty((groups, a.shape[1], b.shape[1])), ends=ends)
    if has_grouped_kernel(a, b, groups):
        out = torch._grouped_mm(a.t(), b, ends)
        # torch does not promise to write the sum over no rows.
        _zero(device, groups * _PROGRAMS, (out, ends), out.stride(0))
        return out
    if not devices.gpu(device).has_fast_dot:
        return one_by_one.grouped_outer(a, b, ends)
    launch, tiles, _ = _outer_plan(device, a.shape[1], b.shape[1], a.element_size(), float32_precision(a))
    out = a.new_empty((groups, a.shape[1], b.shape[1]))
    launch(device, groups * tiles, (a.contiguous(), b.contiguous(), None, out, ends))
    return out


@functools.cache
def _tiles_plan(width: int, upper: int, rows: int, groups: int) -> Launch:
    return Launch(
        balanced_tiles, width, upper, rows, _TILE_COLUMNS, groups, triton.next_power_of_2(groups), num_warps=4
    )


def grouped_outer8(a: QuantizedTensor, b: QuantizedTensor, ends: Tensor, dtype: torch.dtype, most_rows: int) -> Tensor:
    device, groups, widths = ends.get_device(), len(ends), (a.values.shape[1], b.values.shape[1])
    launch, programs, rows = _outer_plan(device, *widths, 1, None)
    tiles, tops, operands = len(a.values) // rows + groups, a.amax.new_empty(groups), []
    _largest_pairs(device, groups, (a.amax, b.amax, ends, tops))
    for values, width, upper in zip((a.values, b.values), widths, (1, 0), strict=True):
        operands.append(values.new_empty((tiles * width, rows)))
        tensors = values, a.amax, b.amax, tops, ends, operands[-1]
        _tiles_plan(width, upper, rows, groups)(device, tiles * -(-width // _TILE_COLUMNS), tensors)
    out = tops.new_empty((groups, *widths), dtype=dtype)
    # Hopper's GEMM keeps each sum in the tensor cores.
    is_short = most_rows <= MOST_FAST_FP8_TERMS and rows == 128 and tiles * max(widths) <= cuda.MOST_ROWS
    if is_short and cuda.serves(a.values, dtype, widths[1]):
        return cuda.outer_of_tiles(operands[0], QuantizedTensor(operands[1], tops), out, ends)
    launch(device, groups * programs, (*operands, tops, out, ends))
    return out
