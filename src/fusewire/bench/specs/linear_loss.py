"""The linear loss for the contract tests and the benchmarks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.bench.specs.linear import bias_input, weight_input
from fusewire.ops.linear_loss import linear_cross_entropy


def labels_for(input: Tensor, linear_weight: Tensor) -> Tensor:
    """Drawn from each row's own first value, so that any slice of the rows, in any dtype, keeps its labels."""
    if not isinstance(linear_weight, Tensor) or not input.is_floating_point() or input.is_sparse:
        return input  # The operator refuses these before it looks at the labels.
    first = input.detach()[..., :1].float().sum(-1).nan_to_num(0.0, 0.0, 0.0)
    return (first.abs() * 256).long() * 7919 % linear_weight.shape[0]


def eager_loss(input: Tensor, linear_weight: Tensor, target: Tensor, linear_bias: Any = None, **options: Any) -> Tensor:
    # As a matrix, which is all that torch's own `linear_cross_entropy` takes.
    logits = F.linear(input.reshape(target.numel(), input.shape[-1]), linear_weight, linear_bias)
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    losses = F.cross_entropy(logits, target.reshape(-1), **options)
    return losses.view(target.shape) if options.get("reduction") == "none" else losses


def labelled(loss: Callable[..., Tensor], reduction: str) -> Callable[..., Tensor]:
    def call(input: Tensor, linear_weight: Tensor, linear_bias: Tensor | None = None) -> Tensor:
        target = labels_for(input, linear_weight)
        return loss(input, linear_weight, target, linear_bias=linear_bias, reduction=reduction)

    return call


def _inputs(shape: Shape, classes: int, *, bias: bool) -> dict[str, Input]:
    inputs = {"input": Input(shape), "linear_weight": weight_input(classes, shape[-1])}
    return inputs | {"linear_bias": bias_input(classes)} if bias else inputs


_SHAPES = ((8192, 768, 50257), (81920, 768, 50257), (16384, 2048, 128256))

SPECS = [
    Spec(
        name,
        labelled(linear_cross_entropy, reduction),
        labelled(eager_loss, reduction),
        functools.partial(_inputs, bias=reduction == "none"),
        _SHAPES,
        products=1,
    )
    for name, reduction in (("linear_cross_entropy", "sum"), ("linear_cross_entropy.none", "none"))
]
