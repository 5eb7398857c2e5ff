"""SwiGLU's activation for the contract tests and the benchmarks."""

import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.spec import Input, Spec
from fusewire.ops.swiglu import swiglu


def _eager(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


SPECS = [
    Spec(
        "swiglu",
        swiglu,
        _eager,
        lambda shape: {"gate": Input(shape), "up": Input(shape)},
        ((16384, 8192), (8192, 14336)),
    )
]
