"""The GEMM's source for one `Problem` and `Config`: their constants, then the files in `csrc`."""

import functools
from pathlib import Path

import torch

from fusewire.kernels import operands
from fusewire.kernels.cuda.configs import MOST_ROWS, Config, Problem

KERNEL = "hopper_gemm"
THREADS, SHARED_BYTES = 384, 227 * 1024
# By the operands' dtype: the end of the instruction's name, and the end of its arguments.
_INSTRUCTIONS = {
    torch.bfloat16: ("k16.f32.bf16.bf16", ", 1, 1, {transposes_a}, {transposes_b}"),
    torch.float16: ("k16.f32.f16.f16", ", 1, 1, {transposes_a}, {transposes_b}"),
    operands.FP8: ("k32.f32.e4m3.e4m3", ", 1, 1"),
    torch.int8: ("k32.s32.s8.s8", ""),
}


@functools.cache
def headers() -> dict[str, str]:
    return {path.name: path.read_text() for path in Path(__file__).with_name("csrc").glob("*.cu*")}


def _instruction(problem: Problem, n: int) -> dict[str, str]:
    """Inline assembly has no way to name an array, so each sum is listed."""
    count, (name, options) = n // 2, _INSTRUCTIONS[problem.operand]
    sums, options = (
        ", ".join(f"%{i}" for i in range(count)),
        options.format(transposes_a=int(problem.is_outer), transposes_b=int(not problem.b_is_k_major)),
    )
    multiply = f"wgmma.mma_async.sync.aligned.m64n{n}{name} {{{sums}}}, %{count}, %{count + 1}, adds{options};"
    constraint = "+r" if problem.operand is torch.int8 else "+f"
    return {
        "MULTIPLY": f'"{{.reg .pred adds; setp.ne.b32 adds, %{count + 2}, 0; {multiply}}}"',
        "MULTIPLY_SUMS": ", ".join(f'"{constraint}"(sums[{i}])' for i in range(count)),
    }


def source(problem: Problem, config: Config) -> str:
    is_quantized, is_gradient = problem.operand.itemsize == 1, problem.formula == "gradient"
    numbers = {
        "TILE_M": config.m,
        "TILE_N": config.n,
        "TAKES_TURNS": config.takes_turns,
        "SHARES_WORKSPACE": config.takes_turns and not config.overlaps,
        "IS_OUTER": problem.is_outer,
        "SHARES_A": config.shares == "a",
        "SHARES_B": config.shares == "b",
        "CLUSTER": config.cluster,
        "B_PARTS": config.b_parts(problem),
        "BOX_WIDTH": config.box_width,
        "OUTPUT_BOXES": config.output_boxes,
        "INPUT_SLOTS": config.input_slots,
        "SHARED_BYTES": SHARED_BYTES,
        "MOST_ROWS": MOST_ROWS,
        "HALVES": problem.halves,
        "IS_QUANTIZED": is_quantized,
        "IS_BFLOAT16": problem.dtype is torch.bfloat16,
        "B_IS_K_MAJOR": problem.b_is_k_major,
        "IS_GROUPED": problem.is_grouped,
        "HAS_TAIL": problem.has_tail,
        "BIAS_ITEM": problem.bias_item,
        "HAS_AMAX_BLOCKS": problem.has_amax_blocks,
        "B_AMAX_GROUP": problem.b_amax_strides[0],
        "B_AMAX_COLUMN": problem.b_amax_strides[1],
        "HAS_ROW_WEIGHTS": problem.has_row_weights,
        "SUMS_ROWS": problem.has_row_weights and is_gradient,
        "SUMS_COLUMNS": problem.sums_columns,
        # Where backward reads the product in 16 bits, or a pass would have, the epilogue sees those very values.
        "ROUNDS_PRODUCT": problem.formula != "plain" and (is_quantized or problem.halves == 2),
        # Its 11 bits suffice for a 16-bit value, but not for a slope.
        "HARDWARE_TANH": problem.halves == 1 and not (is_quantized or is_gradient or problem.output_items[1]),
        "AMAX_BLOCK": operands.AMAX_BLOCK,
        "FP8_CARRY": operands.FP8_CARRY,
        "EXPONENT_BITS": operands.EXPONENT_BITS,
    }
    texts = {
        "FORMULA": problem.formula,
        "ACTIVATION": problem.activation,
        "INPUT_ITEMS": str(list(problem.input_items))[1:-1],
        "OUTPUT_ITEMS": str(list(problem.output_items))[1:-1],
        "POLICY": "EVICT_FIRST" if config.evicts else "KEEP",
        "FP8_FULL_SCALE": f"{operands.FULL_SCALE[operands.FP8]}f",
        "LEAST_AMAX": f"{operands.LEAST_AMAX.hex()}f",
        **_instruction(problem, config.n),
    }
    lines = [f"constexpr int {name} = {int(value)};" for name, value in numbers.items()]
    lines += [f"#define {name} {text}" for name, text in texts.items()]
    lines += [f"using Sum = {'int' if problem.operand is torch.int8 else 'float'};", '#include "gemm.cu"']
    return "\n".join(lines)
