"""SwiGLU's activation."""

import torch
from torch import Tensor

from fusewire.ops.swiglu.autograd import SWIGLU
from fusewire.runtime import checks


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for tensors of one shape."""
    checks.floating("gate", gate)
    checks.companion("up", up, gate, gate.shape)
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return SWIGLU((gate.to(dtype), up.to(dtype)), ())
