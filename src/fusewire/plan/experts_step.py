"""A layer of experts as a step."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from fusewire.kernels.experts import Gate
from fusewire.ops.moe import mixture
from fusewire.plan.autograd_step import AutogradSettings, AutogradStep
from fusewire.plan.step import Call, Frame, Meta, Misfit, needs_grad
from fusewire.runtime import autocast


class Experts(NamedTuple):
    gate: Gate
    # Whether each matrix is [inputs, outputs].
    is_transposed: bool


def routed(given: Sequence[Any], weights: Sequence[Any], gate: Gate, precision: str | None) -> Tensor:
    """As in transformers, the products run in the weights' dtype whatever autocast says."""
    (x, index, weight), (first, second, *biases) = given, weights
    b_first, b_second = biases or (None, None)
    with autocast.disabled(x):
        return mixture(x.to(first.dtype), index, weight, first, second, b_first, b_second, gate, precision).to(x.dtype)


@dataclass(eq=False)
class ExpertsStep(AutogradStep):
    """Reads [tokens, width], each token's experts and their weights, then two stacks of matrices and any biases."""

    experts: Experts
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # Places among the scalars: the precision, and the fewest rows of one expert for which that pays.
    precision: int
    least_rows: int

    def __post_init__(self) -> None:
        self.kept = self.inputs

    def bind(self, metas: list[Any], call: Call) -> AutogradSettings:
        x, index, weight, first, second = [metas[register] for register in self.inputs[:5]]
        order = (0, 2, 1) if self.experts.is_transposed else (0, 1, 2)
        if len(first.shape) != 3 or len(second.shape) != 3 or index.shape != weight.shape:
            raise Misfit("its experts are not stacks of matrices, or do not have one weight for each choice")
        (count, both, width), down = (tuple(each.shape[axis] for axis in order) for each in (first, second))
        if width != x.shape[1] or down != (count, width, both // 2) or index.dtype.is_floating_point:
            raise Misfit("its experts change its width")
        rows, needs = index.shape[0] * index.shape[1], needs_grad(metas, self.inputs)
        precision = call.precision(self.precision) if rows // max(count, 1) >= call.scalars[self.least_rows] else None
        metas[self.outputs[0]] = Meta(x.shape, x.dtype, any(needs))
        return AutogradSettings(None, needs, [any(needs)], (precision, rows * both * first.dtype.itemsize))

    def inner_bytes(self, settings: AutogradSettings) -> int:
        return settings.options[1]

    def run(self, frame: Frame, settings: AutogradSettings, inputs: Sequence[Any]) -> Sequence[Tensor]:
        matrices = [matrix.mT if self.experts.is_transposed else matrix for matrix in inputs[3:5]]
        return [routed(inputs[:3], [*matrices, *inputs[5:]], self.experts.gate, settings.options[0])]
