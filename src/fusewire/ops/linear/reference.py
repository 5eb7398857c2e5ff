"""Linear layers in plain PyTorch. `forward` and `backward` emulate the 8-bit ones."""

import functools

import torch.nn.functional as F
from torch import Tensor

from fusewire.ops.linear import reference_toolkit as toolkit
from fusewire.ops.linear import steps

forward = functools.partial(steps.forward, toolkit)
backward = functools.partial(steps.backward, toolkit)


def linear_activation(kind: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return toolkit.apply(kind, F.linear(x, weight, bias))
