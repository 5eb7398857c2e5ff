"""What a GEMM computes, and the tiles that it is computed in."""

from typing import NamedTuple

import torch

MOST_ROWS = 2**30
_NARROW_EXPERT = 1536


class Problem(NamedTuple):
    """All that the kernel is compiled for. No size is part of it. An item is the bytes of an element, or 0 for none."""

    operand: torch.dtype
    # The dtype of the 16-bit matrices that the epilogue reads and writes.
    dtype: torch.dtype
    # Two halves are the gate's and the up layer's products.
    halves: int = 1
    b_is_k_major: bool = True
    is_grouped: bool = False
    # Whether it is `a.T @ b`, a sum over rows. In fp8 its operands are tiles of 128 rows, each one transposed.
    is_outer: bool = False
    # Functions in `formulas.cuh`.
    formula: str = "plain"
    activation: str = "identity"
    bias_item: int = 0
    # Two addends, then the kept gate and up.
    input_items: tuple[int, ...] = (0, 0, 0, 0)
    output_items: tuple[int, ...] = (2, 0, 0)
    has_amax_blocks: bool = False
    # The steps from one expert's amax to the next one's, and from one column's to the next one's.
    b_amax_strides: tuple[int, int] = (0, 0)
    has_row_weights: bool = False
    sums_columns: bool = False
    has_tail: bool = False


class Config(NamedTuple):
    m: int
    n: int
    takes_turns: bool
    # The operand that a cluster of two blocks shares: "a", "b" or none.
    shares: str = "b"
    # The bytes in a row of the epilogue's boxes, and how many boxes of results and pieces of inputs are under way.
    box_width: int = 64
    output_boxes: int = 4
    input_slots: int = 1
    band: int = 8
    evicts: bool = False
    # Whether warp groups that take turns have a workspace each, so that their epilogues may run at the same time.
    overlaps: bool = False

    @property
    def cluster(self) -> int:
        return 2 if self.shares else 1

    def b_parts(self, problem: Problem) -> int:
        """A tile of b is fetched in two parts if two matrices or two blocks provide it."""
        return 2 if self.shares == "b" or (problem.halves == 2 and problem.b_is_k_major) else 1


def plan(problem: Problem, n: int, k: int) -> Config:
    """From sweeps on an H100. Tiles that two warp groups share suit long sums, whose epilogue hardly counts."""
    inputs, is_quantized = sum(problem.input_items), problem.operand.itemsize == 1
    if problem.has_amax_blocks:
        return Config(128, 256, False, output_boxes=2)
    if problem.halves == 2:
        shares = "a" if problem.is_grouped and n <= _NARROW_EXPERT and n % 192 == 0 else "b"
        return Config(128, 192 if problem.b_is_k_major else 128, True, shares, input_slots=3, band=16)
    if problem.formula == "plain":
        if k * problem.operand.itemsize > 8192 and inputs <= 2:
            return Config(128, 256, False, "b", 64 if inputs or is_quantized else 128, 2, 2 if inputs else 1)
        return Config(128, 128 if n <= 1280 and is_quantized else 192, True, "b", 128, 2, 2 if inputs else 1)
    # GELU takes longer than a product in 8 bits.
    if 1 in problem.output_items:
        return Config(128, 128, True, "b", 128, 2, overlaps=True)
    is_gated = problem.input_items[3] > 0
    if is_quantized and not is_gated:
        return Config(128, 128, True, "b", 128, 2, 2, evicts=True, overlaps=inputs <= 2)
    if problem.is_grouped and n <= _NARROW_EXPERT:
        return Config(*((64, 256, True, "b") if is_quantized else (128, 128, True, "a")), 128, 3, 2, evicts=True)
    return Config(128, 192, True, "b", 128, 3 if inputs <= 4 else 2, 2, evicts=not is_gated)
