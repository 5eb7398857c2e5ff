"""A linear layer's products without quantising: torch's, or on Hopper our own where that is faster."""

from collections.abc import Callable, Hashable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.kernels import Backend, cuda
from fusewire.kernels.operands import MOST_FAST_FP8_TERMS, Operand
from fusewire.runtime import warmup
from fusewire.runtime.devices import has_wide_products
from fusewire.runtime.tensors import in_dtype

_rehearsed: set[Hashable] = set()


def _on_hopper(x: Tensor, pays: bool, kind: Hashable, work: Callable[[], Tensor]) -> Tensor | None:
    """Whether it pays depends on the row count. The kernel compiles either way, so that no later count has to wait."""
    if pays:
        return work()
    if (kind := (kind, x.dtype, x.shape[1])) not in _rehearsed:
        _rehearsed.add(kind)
        warmup.rehearse(x.device, work)
    return None


def _may_pay(backend: Backend, x: Tensor, width: int) -> bool:
    return x.shape[1] * width >= cuda.LEAST_MATRIX and backend.NAME == "triton" and cuda.serves(x, x.dtype, width)


def adds_residual(backend: Backend, x: Operand, dtype: torch.dtype, residual: Tensor) -> bool:
    """Whether the product of these rows adds this residual in its epilogue."""
    rows = x.wide if x.quantized is None else x.quantized.values
    if backend.NAME != "triton" or residual.dtype not in (dtype, torch.float32) or rows.shape[1] > MOST_FAST_FP8_TERMS:
        return False
    return rows.shape[1] * residual.shape[1] >= cuda.LEAST_MATRIX and cuda.serves(rows, dtype, residual.shape[1])


def product(
    backend: Backend, x: Tensor, matrix: Tensor, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    """`x @ matrix.T + bias + addend`. It may overwrite the addend."""
    if _may_pay(backend, x, n := matrix.shape[0]):
        kind = n, matrix.stride(), bias is None, addend is None
        work = partial(cuda.product, x, matrix, x.dtype, bias, addend)
        if (found := _on_hopper(x, cuda.product_pays(x, n), kind, work)) is not None:
            return found
    if addend is None:
        return F.linear(x, matrix, in_dtype(bias, x.dtype))
    return (addend if bias is None else addend.add_(bias)).addmm_(x, matrix.t())


def outer(backend: Backend, a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a.T @ b`."""
    if _may_pay(backend, a, n := b.shape[1]) and dtype in (a.dtype, torch.float32):

        def work() -> Tensor:
            return cuda.outer(a, b, a.new_empty((a.shape[1], n), dtype=dtype))

        if (found := _on_hopper(a, cuda.outer_pays(a, n), (n, dtype), work)) is not None:
            return found
    if a.dtype is dtype:
        return torch.mm(a.t(), b)
    if dtype is torch.float32 and has_wide_products(a) and a.numel() and b.numel():
        return torch.mm(a.t(), b, out_dtype=dtype)
    return torch.mm(a.t(), b).to(dtype)


def add_outer(backend: Backend, total: Tensor, a: Tensor, b: Tensor, adds: bool) -> bool:
    """Write `a.T @ b` to the float32 `total`, or add it, if our GEMM is faster at that. Returns whether it did."""
    if not _may_pay(backend, a, n := b.shape[1]):
        return False
    # A later batch may have more chunks than this one.
    _on_hopper(a, False, (n, "adds"), partial(cuda.outer, a, b, total, True))
    return _on_hopper(a, cuda.outer_pays(a, n), (n, total.dtype), partial(cuda.outer, a, b, total, adds)) is not None
