"""A step that mixes tokens, in a list that holds each shared token once."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from fusewire.plan.layout import Layout
from fusewire.plan.recompute import Level
from fusewire.plan.step import Frame, Saved, Step


class SequenceStep(Step):
    """Runs a bound, causal step on a whole sequence for each row of the batch, and keeps each token's first result.

    The other copies of that result are equal to it and get no gradient. An input's gradient is the sum over its copies.
    """

    def __init__(self, step: Step) -> None:
        self.step, self.inputs, self.outputs = step, step.inputs, step.outputs

    def kept_at(self, level: Level, settings: Any) -> tuple[int, ...]:
        return self.step.kept_at(level, settings)

    def inner_bytes(self, settings: Any) -> int:
        return self.step.inner_bytes(settings)

    def forward(self, frame: Frame, settings: Any) -> Saved | None:
        return self._in_sequences(self.step.forward, frame, settings)

    def differentiable(self, frame: Frame, settings: Any) -> None:
        self._in_sequences(self.step.differentiable, frame, settings)

    def _in_sequences(self, run: Callable[[Frame, Any], Any], frame: Frame, settings: Any) -> Any:
        step, layout, values = self.step, _layout_of(frame), list(frame.values)
        for register in step.sequences:
            values[register] = layout.spread(frame.values[register], step.token_axis)
        saved = run(replace(frame, values=values, layout=layout.unshared), settings)
        for register in step.carried:
            frame.values[register] = values[register]
        for register in self.outputs:
            frame.values[register] = layout.first_copies(values[register])
        return saved

    def backward(self, frame: Frame, settings: Any, saved: Any) -> None:
        step, layout = self.step, _layout_of(frame)
        grads: list[Any] = [None] * len(frame.grads)
        for register in self.outputs:
            if (dy := frame.grads[register]) is not None:
                grads[register] = layout.at_first_copies(dy)
        step.backward(replace(frame, grads=grads, layout=layout.unshared), settings, saved)
        for register in dict.fromkeys(self.inputs):
            if (dx := grads[register]) is not None:
                frame.add_gradient(register, layout.summed(dx, step.token_axis) if register in step.sequences else dx)


def _layout_of(frame: Frame) -> Layout:
    assert frame.layout is not None
    return frame.layout
