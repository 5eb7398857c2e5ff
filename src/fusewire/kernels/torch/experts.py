"""The passes and the products of a mixture of experts in plain PyTorch."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels.experts import Gate, Route
from fusewire.kernels.operands import QuantizedTensor
from fusewire.kernels.torch.linear import apply, outer_product, product, through
from fusewire.runtime.tensors import widened


def groups(ends: Tensor) -> Iterator[tuple[int, slice]]:
    """Each expert with its rows. On a GPU the host waits for them."""
    return enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))


def grouped_product(x: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    out = x.new_empty((len(x), matrices.shape[2]))
    for expert, rows in groups(ends):
        if rows.start < rows.stop:
            torch.mm(x[rows], matrices[expert], out=out[rows])
    return out


def grouped_outer(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    out = a.new_empty((len(ends), a.shape[1], b.shape[1]))
    for expert, rows in groups(ends):
        torch.mm(a[rows].t(), b[rows], out=out[expert])
    return out


def _rows_of(matrix: QuantizedTensor, rows: slice) -> QuantizedTensor:
    return QuantizedTensor(matrix.values[rows], matrix.amax[rows])


def grouped_product8(
    x: QuantizedTensor, matrices: QuantizedTensor, ends: Tensor, dtype: torch.dtype, product: Any = product
) -> Tensor:
    out = x.values.new_empty((len(x.values), matrices.values.shape[1]), dtype=dtype)
    for expert, rows in groups(ends):
        if rows.start < rows.stop:
            matrix = QuantizedTensor(matrices.values[expert], matrices.amax[expert].view(-1))
            out[rows] = product(_rows_of(x, rows), matrix, dtype)
    return out


def grouped_outer8(a: QuantizedTensor, b: QuantizedTensor, ends: Tensor, dtype: torch.dtype, most_rows: int) -> Tensor:
    return torch.stack([outer_product(_rows_of(a, rows), _rows_of(b, rows), dtype) for _, rows in groups(ends)])


def _parts(gate: Gate, packed: Tensor) -> tuple[Tensor, Tensor]:
    width = packed.shape[-1] // 2
    return (packed[..., ::2], packed[..., 1::2]) if gate.interleaved else (packed[..., :width], packed[..., width:])


def _clamped(gate: Gate, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if gate.limit < math.inf:
        a, b = a.clamp(max=gate.limit), b.clamp(-gate.limit, gate.limit)
    return a, b + gate.offset if gate.offset else b


def gated(gate: Gate, packed: Tensor) -> Tensor:
    """The gate's formula, in the dtype of its input."""
    a, b = _clamped(gate, *_parts(gate, packed))
    return apply(gate.kind, a) * b


def _biased(packed: Tensor, bias: Tensor | None, experts: Tensor) -> Tensor:
    wide = packed.to(widened(packed))
    return wide if bias is None else wide + bias[experts]


def gate_fwd(gate: Gate, packed: Tensor, bias: Tensor | None, experts: Tensor, scales: Tensor) -> Tensor:
    value = gated(gate, _biased(packed, bias, experts)) * scales[:, None]
    return value.where(experts[:, None] >= 0, 0).to(packed.dtype)


def gate_bwd(
    gate: Gate, grad: Tensor, packed: Tensor, bias: Tensor | None, experts: Tensor, scales: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    given = _parts(gate, _biased(packed, bias, experts))
    (a, b), scaled, is_here = _clamped(gate, *given), grad * scales[:, None], experts[:, None] >= 0
    activation = apply(gate.kind, a)
    da = through(gate.kind, scaled * b, a).where(~(given[0] > gate.limit), 0)
    db = (scaled * activation).where(~(given[1].abs() > gate.limit), 0)
    dpacked = torch.stack((da, db), -1 if gate.interleaved else -2).flatten(1)
    value = (activation * b).where(is_here, 0)
    return (
        dpacked.where(is_here, 0).to(packed.dtype),
        (value * grad.where(is_here, 0)).sum(1),
        (value * scales[:, None]).where(is_here, 0).to(packed.dtype),
    )


def combine_rows(x: Tensor, rows: Tensor) -> Tensor:
    return x[rows].where(rows[..., None] >= 0, 0).sum(1, dtype=widened(x)).to(x.dtype)


def spread_rows(x: Tensor, way: Route) -> Tensor:
    return x.index_select(0, way.tokens.clamp(min=0))
