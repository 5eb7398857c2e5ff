"""SwiGLU's activation on the C++ kernels."""

from typing import Any

from torch import Tensor

from fusewire.ops.linear.cpu_passes import activate, activate_backward
from fusewire.runtime.tensors import as_rows, reshaped


def forward(gate: Tensor, up: Tensor) -> Tensor:
    result: Any = activate("silu", as_rows(gate), as_rows(up), None)
    return reshaped(result.wide, gate.shape)


def backward(dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    results: Any = activate_backward("silu", as_rows(dy), as_rows(gate), as_rows(up), None, wide=True)
    return reshaped(results.first.wide, gate.shape), reshaped(results.second.wide, gate.shape)
