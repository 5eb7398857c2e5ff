"""Dropout on the C++ kernels."""

import functools

from torch import Tensor

from fusewire.kernels import adapters
from fusewire.kernels.torch.dropout import threshold_and_scale
from fusewire.runtime import native
from fusewire.runtime.tensors import dense, empty_like


def dropout_add(x: Tensor, seed: Tensor, p: float, addend: Tensor | None = None) -> Tensor:
    y = empty_like(x)
    if x.numel():
        native.kernels.dropout_add(x.contiguous(), dense(addend), seed, y, x.shape[-1], *threshold_and_scale(p))
    return y


dropped_fprop = functools.partial(adapters.dropped_fprop, dropout_add)
dropped_dgrad = functools.partial(adapters.dropped_dgrad, dropout_add)
dropped_wgrad = functools.partial(adapters.dropped_wgrad, dropout_add)
