"""Products by expert: torch's grouped kernel where the GPU has one, and else one product for each expert."""

import torch
import triton.language as tl
from torch import Tensor

from fusewire.kernels.torch import experts as one_by_one
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch, kernel

# What torch's kernel takes.
_CAPABILITIES, _MOST_GROUPS, _ALIGNMENT = (90, 100), 1023, 8
_PROGRAMS, _BLOCK = 32, 2048


@kernel
def _zero_if_unused(out_ptr, ends_ptr, size: tl.int64, PROGRAMS: tl.constexpr, BLOCK: tl.constexpr):
    expert = tl.program_id(0) // PROGRAMS
    if tl.load(ends_ptr + expert) == tl.load(ends_ptr + expert - 1, expert > 0, 0):
        for start in range(tl.program_id(0) % PROGRAMS * BLOCK, size, PROGRAMS * BLOCK):
            place = start + tl.arange(0, BLOCK)
            tl.store(out_ptr + expert.to(tl.int64) * size + place, 0.0, place < size)


_zero = Launch(_zero_if_unused, _PROGRAMS, _BLOCK, num_warps=4)


def _is_aligned(tensor: Tensor) -> bool:
    smallest, *others = sorted(tensor.stride())
    is_dense = smallest == 1 and 1 in tensor.stride()[-2:] and all(s and s % _ALIGNMENT == 0 for s in others)
    return is_dense and tensor.data_ptr() % 16 == 0 and tensor.dtype is torch.bfloat16


def has_grouped_kernel(a: Tensor, b: Tensor, groups: int) -> bool:
    if not a.is_cuda or devices.gpu(a.get_device()).capability not in _CAPABILITIES or groups > _MOST_GROUPS:
        return False
    return _is_aligned(a) and _is_aligned(b) and a.shape[-1] % _ALIGNMENT == b.shape[-1] % _ALIGNMENT == 0


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    if has_grouped_kernel(x, matrices, len(ends)):
        return torch._grouped_mm(x, matrices, ends)
    return one_by_one.grouped_product(x, matrices, ends)


def grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    if not has_grouped_kernel(a, b, len(ends)):
        return one_by_one.grouped_outer(a, b, ends)
    out = torch._grouped_mm(a.t(), b, ends)
    # torch does not promise to write the sum over no rows.
    _zero(a.get_device(), len(ends) * _PROGRAMS, (out, ends), out.stride(0))
    return out
