"""A stretch of the model's own operations that has been proved to treat each token on its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.plan.autograd_step import AutogradSettings, AutogradStep
from fusewire.plan.rows import Rows
from fusewire.plan.step import Call, Frame, Meta, Misfit, needs_grad

_SAMPLE_TOKENS = 3


class Code(NamedTuple):
    # Takes the number of tokens, the tensors of `inputs` and then any weights.
    function: Callable[..., Sequence[Tensor]]
    inputs: tuple[Rows, ...]
    outputs: tuple[Rows, ...]


@dataclass(eq=False)
class CodeStep(AutogradStep):
    code: Code
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        self.kept = (*self.inputs, *self.outputs)
        self._sampled: dict[Any, list[Meta]] = {}

    def bind(self, metas: list[Any], call: Call) -> AutogradSettings:
        given, rows = [metas[register] for register in self.inputs], self.code.inputs
        if None in given or any(len(meta.shape) != len(each.shape) for meta, each in zip(given, rows, strict=False)):
            raise Misfit("one of its tensors is missing, or has other dimensions than its code was read for")
        tokens = rows[0].count(given[0].shape)
        kinds = [m._replace(shape=m.shape[: r.axis] + m.shape[r.axis + 1 :]) for m, r in zip(given, rows, strict=False)]
        if (key := (*kinds, *given[len(rows) :], call.autocast, call.like.device)) not in self._sampled:
            self._sampled[key] = self._sample(given, call)
        for register, meta, each in zip(self.outputs, self._sampled[key], self.code.outputs, strict=True):
            metas[register] = meta._replace(shape=each.shape_for(tokens))
        return AutogradSettings(call.autocast, needs_grad(metas, self.inputs), needs_grad(metas, self.outputs), tokens)

    def _sample(self, given: list[Meta], call: Call) -> list[Meta]:
        """Promotion and autocast decide its dtypes, so it runs once on a few tokens, under the caller's autocast."""
        like, rows = call.like, self.code.inputs
        tensors = [each.sample(meta, _SAMPLE_TOKENS, like) for meta, each in zip(given, rows, strict=False)]
        tensors += [like.new_zeros(meta.shape, dtype=meta.dtype) for meta in given[len(rows) :]]
        try:
            leaves = [x.requires_grad_(meta.needs_grad) for x, meta in zip(tensors, given, strict=True)]
            results = self.code.function(_SAMPLE_TOKENS, *leaves)
        except (RuntimeError, IndexError) as error:
            raise Misfit(f"its code does not take its tensors: {str(error).partition(chr(10))[0]}") from None
        if [y.shape for y in results] != [each.shape_for(_SAMPLE_TOKENS) for each in self.code.outputs]:
            raise Misfit("its code gives other shapes than it was read for")
        return [Meta((), y.dtype, y.requires_grad and torch.is_grad_enabled()) for y in results]

    def run(self, frame: Frame, settings: AutogradSettings, inputs: Sequence[Any]) -> Sequence[Tensor]:
        return self.code.function(settings.options, *inputs)
