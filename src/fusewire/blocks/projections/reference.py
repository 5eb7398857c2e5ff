"""The projections in plain PyTorch. `forward` and `backward` emulate the 8-bit ones."""

import functools
from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewire.blocks.projections import steps
from fusewire.ops.linear import reference_toolkit
from fusewire.runtime.tensors import in_dtype

forward = functools.partial(steps.forward, reference_toolkit)
backward = functools.partial(steps.backward, reference_toolkit)


def project(tensors: Sequence[Any], scales: Sequence[float]) -> tuple[Tensor, ...]:
    x, results = tensors[0], []
    for index, scale in enumerate(scales):
        weight, bias, down, up = tensors[1 + 4 * index : 5 + 4 * index]
        y = F.linear(x, in_dtype(weight, x.dtype), in_dtype(bias, x.dtype))
        results.append(y if down is None else y + F.linear(F.linear(x, down) * scale, up))
    return tuple(results)
