"""Starting the GEMM: its plan, descriptors and grid."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.primitives import gemm_plans
from fusewire.primitives.gemm import gemm
from fusewire.primitives.gemm_plans import Plan, Problem
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch, describe

_MOST_ROWS = 2**31 - 2**10


class _Planned:
    def __init__(self, device: int, problem: Problem, plan: Plan) -> None:
        self.plan = plan
        self._device = device
        self._launch = Launch(gemm, problem, plan, num_warps=plan.warps, num_stages=plan.stages)
        self._across = -(-problem.n // plan.n)
        self._most_programs = plan.residents * devices.gpu(device).processors or 2**31 - 1
        out_block = [plan.m, plan.n // plan.slices]
        self._blocks = [plan.m, plan.k], [plan.n, plan.k] if problem.b_k_major else [plan.k, plan.n], *[out_block] * 3

    def __call__(self, tensors: Sequence[Any], rows: int) -> None:
        descriptors: list[Any] = [None] * 5
        if self.plan.descriptors:
            matrices = (*tensors[:2], *tensors[5:8])
            descriptors = [
                None if matrix is None else describe(matrix, _stride(matrix), block)
                for matrix, block in zip(matrices, self._blocks, strict=True)
            ]
        programs = min(-(-rows // self.plan.m) * self._across, self._most_programs)
        self._launch(self._device, programs, tensors, *descriptors, rows)


@functools.cache
def _plans(device: int, short: bool, *fields: Any) -> list[tuple[int, _Planned]]:
    """A problem's plans, each after the most rows that it serves."""
    gpu, problem = devices.gpu(device), Problem(*fields)
    plans = (*(gemm_plans.short_plans(gpu, problem) if short else ()), (_MOST_ROWS, gemm_plans.plan(gpu, problem)))
    return [(most, _Planned(device, problem, plan)) for most, plan in plans]


def _stride(matrix: Tensor) -> int:
    return matrix.stride(0) if matrix.shape[0] > 1 else matrix.shape[1]


def _aligned(matrix: Tensor | None) -> bool:
    return matrix is None or (matrix.data_ptr() | _stride(matrix) * matrix.element_size()) % 16 == 0


def float32_precision(a: Tensor) -> str | None:
    """Follows torch's setting. Three TF32 products keep float32's accuracy, and still run on tensor cores."""
    if a.dtype is not torch.float32:
        return None
    if devices.gpu(a.get_device()).capability < 80:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def run_gemm(
    a: Tensor,
    b: Tensor,
    b_k_major: bool,
    out: Tensor,
    *,
    limits: tuple[Tensor | None, Tensor | None] = (None, None),
    unit: float = 1.0,
    bias: Tensor | None = None,
    given: Tensor | None = None,
    second: Tensor | None = None,
    activation: str = "identity",
    column_sums: bool = False,
    short: bool = False,
) -> Tensor | None:
    """Launch `gemm` on matrices with adjacent columns. Returns the partial column sums, if they are asked for.

    `short` adds the plans for few rows.
    """
    device, (rows, n), item = a.get_device(), out.shape, a.element_size()
    gpu = devices.gpu(device)
    plans = _plans(
        device,
        short,
        n,
        a.shape[1],
        _stride(a),
        _stride(b),
        b_k_major,
        item,
        a.dtype is torch.float8_e4m3fn,
        out.element_size() == 4,
        activation,
        given is not None,
        unit,
        limits[1] is not None and limits[1].numel() > 1,
        float32_precision(a),
        item == 2 and gpu.capability >= 80,
        _aligned(a) and _aligned(b) and _aligned(out) and _aligned(given),
    )
    if rows > _MOST_ROWS:
        raise ValueError(f"input must have at most {_MOST_ROWS} rows, got {rows}")
    planned = next(planned for most, planned in plans if rows <= most)
    partial = out.new_empty((-(-rows // planned.plan.m), n), dtype=torch.float32) if column_sums else None
    planned((a, b, *limits, bias, given, out, second, partial), rows)
    return partial
