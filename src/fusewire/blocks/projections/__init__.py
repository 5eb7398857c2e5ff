"""Linear layers that read one input, such as query, key and value, as one autograd node. Each may have a LoRA adapter.

Their input is quantised once, and their products add into one input gradient, with no pass of its own.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from fusewire.blocks.projections.autograd import PROJECTIONS
from fusewire.blocks.projections.steps import MOST_LAYERS
from fusewire.ops.linear.arguments import cast_input, cast_parameter, check_parameter, each_needs_gradient
from fusewire.runtime import precisions

__all__ = ["MOST_LAYERS", "Layer", "project"]


class Layer(NamedTuple):
    """`linear(x, weight, bias) + scale · linear(linear(x, down), up)`."""

    weight: Tensor
    bias: Tensor | None = None
    down: Tensor | None = None
    up: Tensor | None = None
    scale: float = 1.0


def project(input: Tensor, layers: Sequence[Layer], precision: str | None = None) -> tuple[Tensor, ...]:
    """Each layer's result, for up to three. Adapters are never quantised."""
    x = cast_input(input)
    precisions.check(precision, x)
    tensors: list[Tensor | None] = [x]
    for layer in layers:
        check_parameter("weight", weight := layer.weight, x, (None, x.shape[-1]))
        check_parameter("bias", layer.bias, x, (weight.shape[0],))
        tensors += [weight, layer.bias, None, None]
        if layer.down is not None:
            down = cast_parameter("down", layer.down, x, (None, x.shape[-1]), None)
            tensors[-2:] = down, cast_parameter("up", layer.up, x, (weight.shape[0], down.shape[0]), None)
    tensors += [None] * (4 * (MOST_LAYERS - len(layers)))
    options = [float(layer.scale) for layer in layers], precision, each_needs_gradient(tensors)
    return PROJECTIONS(tuple(tensors), options)[: len(layers)]
