"""A mixture of experts on the CPU: C++ passes around a product for each expert. No tensor is empty."""

import functools

import torch
from torch import Tensor

from fusewire.kernels.cpu.matmul import fresh, is_widened, multiply
from fusewire.kernels.cpu.products import product
from fusewire.kernels.experts import Gate
from fusewire.kernels.torch import experts as reference
from fusewire.kernels.torch.experts import groups
from fusewire.runtime import native
from fusewire.runtime.tensors import dense, empty_like

# With few rows, torch adds a float32 product's terms one after another, so its error grows with their number.
_MOST_TERMS = 2**13


def _multiply_into(out: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype is torch.float32 and len(b) > _MOST_TERMS:
        out.zero_()
        for left, right in zip(a.split(_MOST_TERMS // 4, 1), b.split(_MOST_TERMS // 4), strict=True):
            out += left @ right
    elif len(b) and is_widened(a):
        out.copy_(multiply(a, b))
    else:
        torch.mm(a, b, out=out)


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    out = fresh(x, len(x), matrices.shape[2], x.dtype)
    for expert, rows in groups(ends):
        if rows.start < rows.stop:
            _multiply_into(out[rows], x[rows], matrices[expert])
    return out


def grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    out = fresh(a, len(ends) * a.shape[1], b.shape[1], a.dtype).resize_(len(ends), a.shape[1], b.shape[1])
    for expert, rows in groups(ends):
        _multiply_into(out[expert], a[rows].t(), b[rows])
    return out


grouped_product8 = functools.partial(reference.grouped_product8, product=product)


def gate_fwd(gate: Gate, packed: Tensor, bias: Tensor | None, experts: Tensor, scales: Tensor) -> Tensor:
    value = packed.new_empty((len(packed), packed.shape[1] // 2))
    native.kernels.gate(*gate, packed, dense(bias), experts, scales, None, value, None, None, value.shape[1])
    return value


def gate_bwd(
    gate: Gate, grad: Tensor, packed: Tensor, bias: Tensor | None, experts: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    dpacked, dscales, inputs = empty_like(packed), empty_like(scales), map(dense, (packed, bias, experts, scales))
    native.kernels.gate(*gate, *inputs, grad, grad, dpacked, dscales, grad.shape[1])
    return dpacked, dscales, grad


def combine_rows(x: Tensor, rows: Tensor) -> Tensor:
    out = x.new_empty((len(rows), x.shape[1]))
    native.kernels.combine_rows(x, rows.contiguous(), out, x.shape[1], rows.shape[1])
    return out
