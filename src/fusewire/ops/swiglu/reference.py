"""SwiGLU's activation in plain PyTorch: the specification, and the fallback."""

import torch.nn.functional as F
from torch import Tensor

from fusewire.runtime.tensors import widened


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(gate.to(widened(gate))) * up).to(gate.dtype)
