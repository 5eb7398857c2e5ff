"""LayerNorm and RMSNorm on the C++ kernels."""

import functools
import math
from typing import Any

from torch import Tensor

from fusewire.kernels import modulation
from fusewire.kernels.outputs import for_norm, for_norm_gradients
from fusewire.kernels.torch.dropout import threshold_and_scale
from fusewire.runtime import native
from fusewire.runtime.tensors import Tensors, dense, zero_all

_NO_DROPOUT = threshold_and_scale(0.0)


def norm_fwd(
    x: Tensor, residual: Tensor | None, weight: Tensor | None, bias: Tensor | None, seed: Tensor | None, *options: Any
) -> Tensors:
    outputs = for_norm(x, residual, weight, bias, seed, *options)
    if x.numel():
        dropout = _NO_DROPOUT if seed is None else threshold_and_scale(options[5])
        native.kernels.norm_forward(
            x.contiguous(), dense(residual), dense(weight), dense(bias), seed, *outputs, *options[:5], *dropout
        )
    else:
        for statistic in outputs[2:]:
            if statistic is not None:
                statistic.fill_(math.nan)
    return outputs


def norm_bwd(
    x: Tensor,
    dy: Tensor,
    dsum: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    *options: Any,
) -> Tensors:
    gradients = for_norm_gradients(x, dy, dsum, weight, bias, seed, *options)
    if x.numel():
        dropout = _NO_DROPOUT if seed is None else threshold_and_scale(options[5])
        native.kernels.norm_backward(
            x.contiguous(), dy.contiguous(), dense(dsum), dense(weight), seed, *gradients, *options[:5], *dropout
        )
    else:
        zero_all(*gradients[2:])
    return gradients


modulated_norm_fwd = functools.partial(modulation.forward, norm_fwd)
modulated_norm_bwd = functools.partial(modulation.backward, norm_bwd)
