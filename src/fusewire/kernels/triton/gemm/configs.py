"""What a GEMM computes, and the tiles that it is computed in."""

import functools
from dataclasses import dataclass, replace

from fusewire.kernels.operands import MOST_FAST_FP8_TERMS
from fusewire.runtime.devices import INTERPRETER, Gpu


@dataclass(frozen=True)
class Problem:
    """[rows, k] @ [k, n], with b stored as [n, k] if `b_k_major`. The row count is no part of it."""

    n: int
    k: int
    a_stride: int
    b_stride: int
    b_k_major: bool
    # Bytes per element of the operands.
    item: int
    is_fp8: bool
    # Whether the result is float32.
    wide_out: bool
    activation: str = "identity"
    # Whether the epilogue reads a tile: an addend, or an activation's derivative.
    reads_c: bool = False
    # One over the product of the 8-bit operands' full scales.
    unit: float = 1.0
    amax_per_column: bool = False
    input_precision: str | None = None
    hardware_tanh: bool = False
    # Whether all rows start on 16 bytes, as descriptors need.
    aligned: bool = False

    @property
    def is_long_fp8(self) -> bool:
        return self.is_fp8 and self.k > MOST_FAST_FP8_TERMS


@dataclass(frozen=True)
class Config:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    # Persistent programs per processor; 0 starts one program per tile.
    residents: int = 0
    slices: int = 1
    band: int = 8
    descriptors: bool = False
    # Ask for the whole of `c`'s tile in L2 before the epilogue reads it slice by slice.
    prefetch: bool = False


def plan(gpu: Gpu, problem: Problem) -> Config:
    """The config for many rows."""
    descriptors = gpu.has_descriptors and problem.aligned
    if gpu == INTERPRETER:
        return Config(32, 256, 256, 4, 1, residents=1, slices=2, band=2, descriptors=descriptors)
    depth = 128 // problem.item
    if gpu.capability < 80:
        return Config(128, 64, depth // 2, 4, 2)
    if not descriptors or gpu.capability != 90:
        # Within the 99 KB of shared memory that every GPU since Ampere has.
        return Config(128, 64, depth, 4, 3) if problem.item == 4 else Config(128, 128, depth // 2, 4, 3, slices=2)
    if problem.input_precision == "tf32x3":
        return Config(128, 64, depth, 8, 3, descriptors=True)
    if problem.is_long_fp8:  # Two sums per result leave no registers for a larger tile.
        return Config(128, 128, depth, 8, 4, descriptors=True)
    return _hopper_plan(problem, depth)


def _hopper_plan(problem: Problem, depth: int) -> Config:
    persistent = functools.partial(Config, descriptors=True, prefetch=problem.reads_c)
    fits_wide, band = problem.n % 256 == 0, 16 if problem.n > problem.k else 8
    # Triton waits for each step of an integer product, so int8 needs a long sum to gain from one large tile.
    if problem.item == 1 and (problem.k >= 4096 or (problem.is_fp8 and fits_wide)):
        m, n, band = (128, 256, band) if fits_wide else (256, 128, 4)
        stages, slices = 3 if problem.reads_c else 4, 4 if problem.wide_out else 2
        return persistent(m, n, depth, 8, stages, residents=1, slices=slices, band=band)
    if problem.item == 2 and fits_wide and problem.k >= (1280 if problem.reads_c else 2048):
        return persistent(128, 256, depth, 8, 4, residents=1, slices=4, band=band)
    # Two programs share a processor, so that one multiplies while the other is in its epilogue.
    slices = (2 if problem.item == 1 and not problem.reads_c else 4) * (2 if problem.wide_out else 1)
    return persistent(128, 128, depth, 4, 3, residents=2, slices=slices)


def grouped_plan(gpu: Gpu, problem: Problem) -> Config:
    """For a product by expert, whose tiles are ragged and so load through pointers."""
    return replace(plan(gpu, problem), residents=0)


def grouped_outer_plan(gpu: Gpu, problem: Problem) -> Config:
    """For the gradient of experts' weights. In fp8 each step's sum is added up outside the tensor cores."""
    if gpu == INTERPRETER:
        return Config(128, 128, 32, 4, 1, descriptors=problem.is_fp8)
    if problem.is_fp8:
        return Config(128, 128, 128, 8, 3, descriptors=gpu.has_descriptors)
    return Config(128, 64, 32, 4, 3) if problem.item == 4 else Config(128, 128, 32, 4, 4, slices=2)


def short_plans(gpu: Gpu, problem: Problem) -> tuple[tuple[int, Config], ...]:
    """For short inputs: pairs of a row limit and the config that serves up to it. Small tiles fill the processors."""
    if gpu == INTERPRETER:
        return (1, Config(1, 128, 128, 4, 1)), (most_short_rows(problem.n), Config(64, 64, 128, 4, 1))
    stages = 2 if gpu.capability < 80 else 4
    small = Config(16, 64, 64, 4, stages) if problem.item == 4 else Config(64, 16, 128, 4, stages + 1)
    return (1, Config(1, 16, 1024, 8, 1)), (most_short_rows(problem.n), small)


def most_short_rows(n: int) -> int:
    return min(max(2**19 // n, 64), 256)
