"""Steps that run ordinary operators, whose backward only autograd knows. Each call gets a small graph of its own."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.plan.step import Frame, Step
from fusewire.runtime import autocast, randomness


class AutogradSettings(NamedTuple):
    autocast: torch.dtype | None
    # For each input, and for each output.
    needs: list[bool]
    results_need: list[bool]
    # Whatever else the step has decided.
    options: Any = None


class _Saved(NamedTuple):
    """Two empty tensors at the ends of the graph. So it holds only what its own operators have saved."""

    start: Tensor | None = None
    end: Tensor | None = None


class AutogradStep(Step):
    # How many of the last inputs are a module's parameters, which its code finds by itself.
    parameters = 0
    # A register for the generator's state, if it may draw random numbers.
    random_state = 0

    def run(self, frame: Frame, settings: AutogradSettings, inputs: Sequence[Any]) -> Sequence[Tensor]:
        raise NotImplementedError

    def differentiable(self, frame: Frame, settings: AutogradSettings) -> None:
        outputs = self._run(frame, settings, self._inputs(frame))
        for register, y in zip(self.outputs, outputs, strict=True):
            frame.values[register] = y

    def forward(self, frame: Frame, settings: AutogradSettings) -> _Saved:
        inputs, saved = self._inputs(frame), _Saved()
        earlier = frame.values[self.random_state]
        if self.random_state and frame.level is not None and not frame.saves:
            frame.values[self.random_state] = randomness.generator_of(inputs[0]).get_state()
        records = frame.saves and any(settings.results_need)
        # A module may take another route without gradients, and draw other numbers than its second pass.
        enables_grad = records or (self.random_state > 0 and frame.level is not None)
        with randomness.drawing_from(earlier, inputs[0]), torch.set_grad_enabled(enables_grad):
            if records:
                start, found = inputs[0].new_empty(0, dtype=torch.float32).requires_grad_(), list[Any]()
                inputs = _Start.apply(start, inputs, settings.needs, found)
            outputs = self._run(frame, settings, inputs)
            if records:
                saved = _Saved(start, _End.apply(found, start, *outputs))
        for register, y in zip(self.outputs, outputs, strict=True):
            frame.values[register] = y.detach()
        return saved

    def backward(self, frame: Frame, settings: AutogradSettings, saved: _Saved) -> None:
        given = [frame.grads[register] for register in self.outputs]
        if saved.start is None or saved.end is None or all(dy is None for dy in given):
            return
        count, end = len(self.inputs) - self.parameters, saved.end.grad_fn
        learning = [
            register for register, need in zip(self.inputs[count:], settings.needs[count:], strict=True) if need
        ]
        parameters = [frame.values[register] for register in learning]
        end.given = given  # type: ignore[union-attr]
        # In this thread, since a capture has made room for only this thread's cuBLAS.
        with torch.autograd.set_multithreading_enabled(False), _without_hooks(parameters):
            _, *of_parameters = torch.autograd.grad(
                saved.end, [saved.start, *parameters], saved.end, retain_graph=not frame.last_use, allow_unused=True
            )
        for register, dx in (*zip(self.inputs, end.found, strict=False), *zip(learning, of_parameters, strict=True)):  # type: ignore[union-attr]
            frame.add_gradient(register, dx)
        end.found.clear()  # type: ignore[union-attr]

    def _inputs(self, frame: Frame) -> Sequence[Any]:
        return [frame.values[register] for register in self.inputs[: len(self.inputs) - self.parameters]]

    def _run(self, frame: Frame, settings: AutogradSettings, inputs: Sequence[Any]) -> Sequence[Tensor]:
        if settings.autocast is None:
            return self.run(frame, settings, inputs)
        with autocast.uncached(inputs[0], settings.autocast):
            return self.run(frame, settings, inputs)


@contextlib.contextmanager
def _without_hooks(parameters: list[Tensor]) -> Iterator[None]:
    """A parameter's hooks run once, when the program's own node hands its gradient over."""
    tables = [(hooks, dict(hooks)) for parameter in parameters if (hooks := parameter._backward_hooks)]
    try:
        for hooks, _ in tables:
            hooks.clear()
        yield
    finally:
        for hooks, kept in tables:
            hooks.update(kept)


class _Start(torch.autograd.Function):
    """It leaves the inputs' gradients in `found`."""

    @staticmethod
    def forward(ctx: Any, start: Tensor, inputs: Sequence[Any], needs: list[bool], found: list[Any]) -> Any:
        ctx.found, aliases = found, [x if x is None else x.detach() for x in inputs]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[x for x, need in zip(aliases, needs, strict=False) if x is not None and not need])
        return tuple(aliases)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        ctx.found[:] = grads
        return None, None, None, None


class _End(torch.autograd.Function):
    """Its node is `given` the outputs' gradients, and lets the step reach those that were `found`."""

    @staticmethod
    def forward(ctx: Any, found: list[Any], start: Tensor, *outputs: Tensor) -> Tensor:
        ctx.found = found
        return start.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:  # type: ignore[override]
        given, ctx.given = ctx.given, None
        return None, None, *[dy if need else None for dy, need in zip(given, ctx.needs_input_grad[2:], strict=True)]
