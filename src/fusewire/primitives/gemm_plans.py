"""What a GEMM computes, and the tiles that it is computed in."""

from dataclasses import dataclass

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
    activation: str = "identity"
    # Whether the epilogue reads a tile: an addend, or the activation's input.
    given: bool = False
    # One over the product of the 8-bit operands' full scales.
    unit: float = 1.0
    limit_per_column: bool = False
    input_precision: str | None = None
    hardware_tanh: bool = False
    # Whether all rows start on 16 bytes, as descriptors need.
    aligned: bool = False


@dataclass(frozen=True)
class Plan:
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
    prefetch: bool = False


def plan(gpu: Gpu, problem: Problem) -> Plan:
    """The plan for many rows."""
    descriptors = gpu.has_descriptors and problem.aligned
    if gpu == INTERPRETER:
        return Plan(32, 256, 256, 4, 1, residents=1, slices=2, band=2, descriptors=descriptors)
    if descriptors and gpu.capability == 90 and problem.item < 4:
        return Plan(128, 256, 128 // problem.item, 8, 3, residents=1, slices=4, descriptors=True)
    return Plan(128, 64 if problem.item == 4 else 128, 64 // min(problem.item, 2), 4, 2)


def short_plans(gpu: Gpu, problem: Problem) -> tuple[tuple[int, Plan], ...]:
    """Plans for short inputs, each after the most rows that it serves."""
    return (2, Plan(1, 32, 256, 4, 2)), (128, Plan(32, 32, 64, 4, 3))
