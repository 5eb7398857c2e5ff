"""The built-in suites: shapes of known models, and those that other projects have published results for."""

import dataclasses
import itertools
from collections.abc import Sequence

import torch

from fusewire.bench.case import Case
from fusewire.bench.loss_scaling import ListCase, gpt2_shapes
from fusewire.bench.spec import Input, Shape
from fusewire.bench.specs import moe

# From Apache MXNet's pull request 19562.
_LAYER_NORM_SHAPES = """
    1000x5 1000x100 300x512 500x512 1000x2048 1000x3 45x512 1000x5x100 1000x8x100 300x512x512 500x512x10
    1000x5x2048 1000x2048x3 45x512x512 1000x5x30x200 100x100x10x300 300x512x45x20 50x512x40x30 100x2048x10x10
    1000x3x10x200 45x52x300x45 100x5x30x20x10 100x4x100x10x30 300x52x2x45x20 500x52x3x40x30 100x28x10x10x10
    100x3x10x18x200 45x512x30x4x45
"""


def _gemm_gelu(x: Shape, n: int, dtype: torch.dtype, seed: int, small: bool = False, bias: bool = True) -> Case:
    scales = (0.3, 0.2, 0.3) if small else (1.0, 1.0, 1.0)
    given = (
        ("input", Input(x, scale=scales[0], seed=seed)),
        ("w", Input((x[-1], n), parameter=True, scale=scales[1], transposed=True, seed=seed + 1)),
        ("bias", Input((n,), parameter=True, scale=scales[2], seed=seed + 2)),
    )
    case = Case("gemm_fast_gelu", (*x, n), dtype, backward=False, given=given[: 2 + bias])
    return case if bias else dataclasses.replace(case, label=f"{case.name} no bias")


SUITES: dict[str, Sequence[Case | ListCase]] = {
    # From a benchmark manifest for ONNX Runtime's GemmFastGelu.
    "gemm-gelu": [
        _gemm_gelu((8, 384, 768), 3072, torch.float32, 5200),
        _gemm_gelu((8, 384, 768), 3072, torch.float16, 5210),
        _gemm_gelu((4, 512, 1024), 4096, torch.float32, 5220),
        _gemm_gelu((8, 384, 768), 3072, torch.float32, 5230, bias=False),
        _gemm_gelu((1, 768), 3072, torch.float32, 5250),
        _gemm_gelu((64, 768), 3072, torch.float32, 5270),
        *(
            _gemm_gelu((128, k), n, dtype, 7100, small=True)
            for dtype in (torch.float32, torch.float16)
            for k, n in ((512, 96), (1024, 1024))
        ),
    ],
    # From bitsandbytes' SwitchBack benchmark.
    "switchback": [
        Case("gelu_mlp", (rows, width, 4 * width), torch.bfloat16, precisions=("int8", "fp8", "fp8-all"))
        for width, rows in itertools.product((1024, 1280, 1408, 1664, 2048), (16384, 32768, 65536, 131072))
    ],
    # A layer of Qwen3-30B-A3B, of OLMoE and of Mixtral.
    "experts": [
        Case(operator, shape, torch.bfloat16, precisions=("int8", "fp8-all") * (operator == "moe_mlp"))
        for shape, operator in itertools.product(moe.SHAPES, ("moe_mlp", "moe_mlp.skewed"))
    ],
    # From Motif Technologies' `activation` kernels.
    "polynorm": [
        Case("poly_norm", (batch, length, width), torch.bfloat16)
        for width, batch, length in itertools.product((2048, 4096), (1, 2, 4, 8), (1024, 2048, 4096, 8192))
    ],
    "layernorm": [
        Case("layer_norm", tuple(map(int, shape.split("x"))), torch.float32) for shape in _LAYER_NORM_SHAPES.split()
    ],
    "loss-scaling": [
        ListCase("update", "GPT-2 124M", gpt2_shapes(768, 12)),
        ListCase("update", "GPT-2 1.5B", gpt2_shapes(1600, 48)),
        ListCase("update", "LoRA, 900 tensors", ((16, 4096),) * 900),
        ListCase("update_loss_scaling", "1,000 gradients", ((1024, 256), (1024,), (512, 1024), (256,)) * 250),
    ],
}

# A few seconds' worth of each suite, even on two cores.
SMOKE: dict[str, Sequence[Case | ListCase]] = {
    "gemm-gelu": SUITES["gemm-gelu"][4:7],
    "switchback": [Case("gelu_mlp", (512, 256, 1024), torch.float32, precisions=("int8", "fp8", "fp8-all"))],
    "experts": [Case("moe_mlp", (256, 128, 64), torch.float32)],
    "polynorm": SUITES["polynorm"][:1],
    "layernorm": SUITES["layernorm"][1:5],
    "loss-scaling": [
        ListCase("update", "LoRA, 32 tensors", ((16, 4096),) * 32),
        ListCase("update_loss_scaling", "100 gradients", ((256, 256), (256,)) * 50),
    ],
}
