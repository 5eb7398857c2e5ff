"""Starting the GEMM: its plan, descriptors and grid."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.kernels.triton.gemm import configs
from fusewire.kernels.triton.gemm.configs import Config, Problem
from fusewire.kernels.triton.gemm.kernels import gemm
from fusewire.kernels.triton.overlap import follower
from fusewire.runtime import devices
from fusewire.runtime.launch import Described, Launch

_MOST_ROWS = 2**31 - 2**10


class Epilogue(NamedTuple):
    """What becomes of a product before it is stored. `gemm` has the formulas."""

    activation: str = "identity"
    bias: Tensor | None = None
    # A matrix that the epilogue reads, and one that it writes besides the output.
    c: Tensor | None = None
    aux: Tensor | None = None
    # For 8-bit operands: their amax, and one over the product of their full scales.
    a_amax: Tensor | None = None
    b_amax: Tensor | None = None
    unit: float = 1.0
    column_sums: bool = False


class _Planned(NamedTuple):
    most_rows: int
    launch: Launch
    tile_rows: int
    tiles_across: int
    most_programs: int


def _planned(gpu: devices.Gpu, problem: Problem, most_rows: int, plan: Config) -> _Planned:
    described: list[Described | None] = [None] * 5
    if plan.descriptors:
        described = [
            Described(0, problem.a_stride, [plan.m, plan.k]),
            Described(1, problem.b_stride, [plan.n, plan.k] if problem.b_k_major else [plan.k, plan.n]),
            *(Described(place, problem.n, [plan.m, plan.n // plan.slices]) for place in (5, 6, 7)),
        ]
    launch = follower(gpu, gemm, problem, plan, described=described, num_warps=plan.warps, num_stages=plan.stages)
    return _Planned(most_rows, launch, plan.m, -(-problem.n // plan.n), plan.residents * gpu.processors or 2**31 - 1)


@functools.cache
def _plans(device: int, short: bool, *fields: Any) -> list[_Planned]:
    """A problem's plans, from that for the fewest rows on."""
    gpu, problem = devices.gpu(device), Problem(*fields)
    plans = (*(configs.short_plans(gpu, problem) if short else ()), (_MOST_ROWS, configs.plan(gpu, problem)))
    return [_planned(gpu, problem, most_rows, plan) for most_rows, plan in plans]


def float32_precision(a: Tensor) -> str | None:
    """Follows torch's setting. Three TF32 products keep float32's accuracy, and still run on tensor cores."""
    if a.dtype is not torch.float32:
        return None
    if devices.gpu(a.get_device()).capability < 80:
        return "ieee"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "tf32x3"


def run_gemm(
    a: Tensor, b: Tensor, b_k_major: bool, out: Tensor, epilogue: Epilogue, short: bool = False
) -> Tensor | None:
    """Launch `gemm`. Returns the partial column sums, if they are asked for.

    `a` and `b` have adjacent columns, and the other matrices are contiguous. `short` adds the plans for few rows.
    """
    activation, bias, c, aux, a_amax, b_amax, unit, column_sums = epilogue
    device, item, out_item = a.get_device(), a.element_size(), out.element_size()
    (rows, k), (b_rows, b_columns) = a.shape, b.shape
    n = b_rows if b_k_major else b_columns
    a_stride, b_stride = a.stride(0) if rows > 1 else k, b.stride(0) if b_rows > 1 else b_columns
    offsets = a.data_ptr() | b.data_ptr() | out.data_ptr() | (a_stride | b_stride) * item | n * out_item
    if c is not None:
        offsets |= c.data_ptr() | n * c.element_size()
    plans = _plans(
        device,
        short,
        n,
        k,
        a_stride,
        b_stride,
        b_k_major,
        item,
        a.dtype is torch.float8_e4m3fn,
        out_item == 4,
        activation,
        c is not None,
        unit,
        b_amax is not None and b_amax.numel() > 1,
        float32_precision(a),
        item == 2 and devices.gpu(device).capability >= 80,
        offsets % 16 == 0,
    )
    for most_rows, launch, tile_rows, tiles_across, most_programs in plans:
        if rows <= most_rows:
            tiles_down = -(-rows // tile_rows)
            partial = out.new_empty((tiles_down, n), dtype=torch.float32) if column_sums else None
            tensors = (a, b, a_amax, b_amax, bias, c, out, aux, partial)
            launch(device, min(tiles_down * tiles_across, most_programs), tensors, rows)
            return partial
    raise ValueError(f"input must have at most {_MOST_ROWS} rows, got {rows}")
