"""Forward and backward of SwiGLU's activation, over a back end's toolkit."""

from typing import Any

from torch import Tensor

from fusewire.ops.linear.toolkit import Toolkit
from fusewire.runtime.tensors import as_rows, reshaped


def forward(kit: Toolkit, gate: Tensor, up: Tensor) -> Tensor:
    result: Any = kit.activate("silu", as_rows(gate), as_rows(up), None)
    return reshaped(result.wide, gate.shape)


def backward(kit: Toolkit, dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    results: Any = kit.activate_backward("silu", as_rows(dy), as_rows(gate), as_rows(up), None, wide=True)
    return reshaped(results.first.wide, gate.shape), reshaped(results.second.wide, gate.shape)
