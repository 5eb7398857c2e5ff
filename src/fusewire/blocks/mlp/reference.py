"""The MLPs in plain PyTorch. `forward` and `backward` emulate the 8-bit ones."""

import functools

import torch.nn.functional as F
from torch import Tensor

from fusewire.blocks.mlp import steps
from fusewire.ops.linear import reference_toolkit
from fusewire.runtime.tensors import in_dtype

forward = functools.partial(steps.forward, reference_toolkit)
backward = functools.partial(steps.backward, reference_toolkit)


def mlp(
    kind: str, x: Tensor, w_a: Tensor, bias_a: Tensor | None, w_b: Tensor | None, w_out: Tensor, bias_out: Tensor | None
) -> Tensor:
    w_a, bias_a, w_b, w_out, bias_out = (in_dtype(t, x.dtype) for t in (w_a, bias_a, w_b, w_out, bias_out))
    hidden = reference_toolkit.apply(kind, F.linear(x, w_a, bias_a))
    return F.linear(hidden if w_b is None else hidden * F.linear(x, w_b), w_out, bias_out)
