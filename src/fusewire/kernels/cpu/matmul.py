"""Matrix products on the CPU, each by the fastest route that this processor has. All but one are torch's."""

import functools

import torch
from torch import Tensor

from fusewire.kernels.cpu.formats import scaled
from fusewire.kernels.operands import MOST_INT8_TERMS
from fusewire.runtime import native
from fusewire.runtime.tensors import is_transposed

# float32 sums this many products of int8 values exactly.
_EXACT_TERMS = 1024
# With fewer rows, widening the weight costs more than it saves.
_LEAST_WIDENED_ROWS = 8
_HUGE_PAGE_ELEMENTS = 2**20


def fresh(like: Tensor, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    """A matrix for torch to fill. Its page faults would otherwise cost up to a third of the product."""
    out = like.new_empty((rows, columns), dtype=dtype)
    if rows * columns >= _HUGE_PAGE_ELEMENTS:
        native.kernels.prefer_huge_pages(out)
    return out


def _in_float32(matrix: Tensor) -> Tensor:
    if is_transposed(matrix):
        return scaled(matrix.T, None, torch.float32).T
    return scaled(matrix, None, torch.float32)


@functools.cache
def _has_fast_products(dtype: torch.dtype) -> bool:
    """Without instructions for a 16-bit dtype, torch's products in it are many times slower than in float32."""
    name = "_is_mkldnn_bf16_supported" if dtype is torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, name)()


def is_widened(a: Tensor) -> bool:
    """Whether products of these rows are faster in float32 than in their own dtype."""
    return a.dtype is not torch.float32 and len(a) >= _LEAST_WIDENED_ROWS and not _has_fast_products(a.dtype)


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, in their dtype or in float32."""
    rows, columns = a.shape[0], b.shape[1]
    if rows == 1 and ((by_rows := b.is_contiguous()) or b.T.is_contiguous()):
        out = a.new_empty((1, columns), dtype=torch.float32)
        native.kernels.multiply_one_row(a.contiguous(), b, out, not by_rows)
        return out
    if is_widened(a):
        a, b = _in_float32(a), _in_float32(b)
    if rows * columns < _HUGE_PAGE_ELEMENTS:
        return torch.mm(a, b)
    return torch.mm(a, b, out=fresh(a, rows, columns, a.dtype))


@functools.cache
def _int8_products_are_exact() -> bool:
    """Instructions that add pairs of products in 16 bits saturate on values like these."""
    values = torch.full((64, 256), 127, dtype=torch.int8, device="cpu")
    values[::2] = -127
    values[::3, ::2] *= -1
    return torch.equal(torch._int_mm(values, values.T).long(), values.long() @ values.long().T)


def has_int8_products() -> bool:
    """Whether `torch._int_mm` is exact and fast here. Without VNNI it is some 30 times slower than float32."""
    by_onednn = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(by_onednn) and native.kernels.has_vnni() and _int8_products_are_exact()


def sums_of_products(a: Tensor, b: Tensor, out: Tensor) -> Tensor:
    """`a @ b.T` of 8-bit values, in the memory of a float32 `out`, as float32 or int32. int8 sums are exact."""
    terms = a.shape[1]
    if a.dtype is torch.int8 and terms > MOST_INT8_TERMS:
        pieces = zip(a.split(MOST_INT8_TERMS, 1), b.split(MOST_INT8_TERMS, 1), strict=True)
        return out.copy_(sum(sums_of_products(*pair, out).long() for pair in pieces))  # type: ignore[arg-type]
    if a.dtype is torch.int8 and has_int8_products():
        return torch._int_mm(a.contiguous(), b.contiguous().T, out=out.view(torch.int32))
    lefts, rights = _in_float32(a), _in_float32(b)
    if a.dtype is not torch.int8 or terms <= _EXACT_TERMS:
        return torch.mm(lefts, rights.T, out=out)
    total, piece = out.view(torch.int32).zero_(), fresh(out, len(a), len(b), torch.float32)
    for left, right in zip(lefts.split(_EXACT_TERMS, 1), rights.split(_EXACT_TERMS, 1), strict=True):
        total += torch.mm(left, right.T, out=piece).int()
    return total
