"""A run of steps as one autograd node."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire import kernels
from fusewire.ops.operator import take_saved
from fusewire.plan import clock
from fusewire.plan.norm_step import NormStep
from fusewire.plan.rope_step import RopeStep
from fusewire.plan.step import Call, Meta, Misfit, Step, needs_grad
from fusewire.runtime import autocast, backends, warmup
from fusewire.runtime.guards import PLAIN_TYPES, is_plain, needs_formula, needs_reference_backward
from fusewire.runtime.internals import dispatch_modes, likeness
from fusewire.runtime.tensors import Tensors, with_true_signs

_is_compiling = torch.compiler.is_compiling


class Bound(NamedTuple):
    """A segment's steps with their settings for one kind of call."""

    steps: list[tuple[Step, Any]]
    backend: str
    # Whether the steps run one by one as differentiable operators, in place of as one node.
    is_composed: bool
    # For each register, whether it needs a gradient.
    needs: list[bool]
    # The places of the outputs that need none.
    constants: list[int]
    metas: list[Any]


class Segment:
    """Its tensors fill the registers `inputs`. It returns the registers `results`.

    A result may be an input. Whoever reads that copy sends its gradient through the segment, where a norm's
    backward adds it at no cost.
    """

    def __init__(
        self,
        steps: list[Step],
        registers: int,
        inputs: Sequence[int],
        results: Sequence[int],
        differentiates_twice: bool = True,
    ) -> None:
        self.steps, self.inputs, self._registers, self._results = steps, tuple(inputs), registers, len(results)
        # A second derivative passes through what backward reads, so that must be an output of the node too.
        hidden = {register for step in steps for register in step.kept} - {0, *inputs, *results}
        self.outputs = (*results, *sorted(hidden) * differentiates_twice)
        last_reader = {register: step for step in steps for register in (*step.inputs, getattr(step, "copies", 0))}
        self.spent = [
            [r for r, reader in last_reader.items() if reader is step and r not in self.outputs] for step in steps
        ]
        # Two rare cases are left to the operators' own autograd: a norm of channels, and rotary tables that learn.
        self._has_axis = any(isinstance(step, NormStep) and step.formula.axis is not None for step in steps)
        self.tables = [register for step in steps if isinstance(step, RopeStep) for register in step.inputs[-2:]]
        self._opaque = {register for step in steps for register in step.opaque}
        # The last kind of call and what was decided for it. The blocks of one step all make the same kind.
        self._last: tuple[Any, Any, Any] = None, None, None
        self._rehearsed: set[tuple[Any, ...]] = set()

    def __call__(self, tensors: tuple[Any, ...], scalars: tuple[Any, ...], modules: tuple[nn.Module, ...]) -> Any:
        """The results, or as a string why the model's own code must run."""
        bound: Any
        if _is_compiling():
            bound = self.bind(tensors, scalars, modules, is_watched=True)
        elif needs_formula():
            return "torch.func, forward-mode autograd and torch.jit.trace need the model's own code"
        else:
            given = [t for t in tensors if t is not None]
            try:
                modes = autocast.active_dtype(given[0]), torch.is_grad_enabled(), backends.forced(), dispatch_modes()
                key, (last_key, is_alike, bound) = ([t is None for t in tensors], scalars, modes), self._last
                if key != last_key or not is_alike(*given):
                    is_alike, bound = likeness(given), None
            except (AttributeError, RuntimeError, TypeError):  # A nested tensor has no shape.
                return "it was given something other than dense tensors"
            if bound is None:
                self._last = key, is_alike, (bound := self.bind(tensors, scalars, modules, modes[3] > 0))
                self._rehearse(bound, tensors, scalars)
        if isinstance(bound, str):
            return bound
        if not bound.is_composed:
            outputs = _apply(self, bound, *tensors) if any(bound.needs) else self.forward(bound, tensors, None)
            return outputs[: self._results]
        registers = self.filled(tensors)
        for step, settings in bound.steps:
            step.compose(settings, registers)
        return [registers[register] for register in self.outputs[: self._results]]

    def _rehearse(self, bound: Bound | str, tensors: tuple[Any, ...], scalars: tuple[Any, ...]) -> None:
        """Before the first call in these dtypes, start compiling the kernels of forward and of backward."""
        if isinstance(bound, str) or bound.is_composed or bound.backend != "triton":
            return
        kind = (*[t if t is None else t.dtype for t in tensors], *bound.needs, *[s for s in scalars if type(s) is str])
        if kind in self._rehearsed:
            return
        self._rehearsed.add(kind)

        def both_ways() -> None:
            saved: list[Sequence[Any]] = []
            outputs = self.forward(bound, tensors, saved)
            grads = tuple(
                y if index < self._results and bound.needs[self.outputs[index]] else None
                for index, y in enumerate(outputs)
            )
            with autocast.disabled(tensors[0]):
                self.backward(bound, [t for kept in saved for t in kept], list(map(len, saved)), grads, False)

        warmup.rehearse(tensors[0].device, both_ways)

    def filled(self, values: Sequence[Any]) -> list[Any]:
        registers: list[Any] = [None] * self._registers
        for register, value in zip(self.inputs, values, strict=True):
            registers[register] = value
        return registers

    def bind(
        self, tensors: tuple[Any, ...], scalars: Any, modules: Any, is_watched: bool, may_emulate: bool = False
    ) -> Bound | str:
        """The reference back end composes the steps, unless it `may_emulate` the kernels."""
        like, grad_enabled = tensors[0], torch.is_grad_enabled()
        for register, tensor in zip(self.inputs, tensors, strict=True):
            if tensor is None and tensor is not like:
                continue
            is_known = is_plain(tensor) and (tensor.dtype in backends.KERNEL_DTYPES or register in self._opaque)
            if not is_known or tensor.is_nested:
                return f"no kernel takes a {type(tensor).__name__} of {getattr(tensor, 'dtype', 'no dtype')}"
            if tensor.device != like.device or tensor.layout is not torch.strided:
                return "its tensors are not all dense and on one device"
            is_watched = is_watched or type(tensor) not in PLAIN_TYPES or tensor.is_neg()
        metas = self.filled(
            [t if t is None else Meta(tuple(t.shape), t.dtype, grad_enabled and t.requires_grad) for t in tensors]
        )
        backend = backends.choose(like)
        is_watched = is_watched or (backend == "reference" and not may_emulate) or self._has_axis
        call = Call(scalars, modules, backend, autocast.active_dtype(like), like, is_watched)
        try:
            steps = [(step, step.bind(metas, call)) for step in self.steps]
        except Misfit as misfit:
            return misfit.args[0]
        needs = needs_grad(metas, range(self._registers))
        if not is_watched and any(needs[table] for table in self.tables):
            return self.bind(tensors, scalars, modules, is_watched=True)
        constants = [place for place, register in enumerate(self.outputs) if not needs[register]]
        return Bound(steps, backend, is_watched, needs, constants, metas)

    def forward(self, bound: Bound, tensors: Tensors, saved: list[Sequence[Any]] | None) -> Tensors:
        backend, registers = kernels.load(bound.backend), self.filled(tensors)
        with autocast.disabled(tensors[0]):  # type: ignore[arg-type]
            for (step, settings), spent in zip(bound.steps, self.spent, strict=True):
                kept = step.forward(backend, settings, registers)
                if saved is not None:
                    saved.append(kept)
                del kept
                for register in spent:
                    registers[register] = None
        return tuple([registers[register] for register in self.outputs])

    def backward(self, bound: Bound, saved: list[Any], counts: list[int], given: Tensors, last_use: bool) -> Tensors:
        backend = kernels.load("reference" if needs_reference_backward(given) else bound.backend)
        grads: list[Any] = [None] * self._registers
        for register, grad in zip(self.outputs, with_true_signs(given), strict=True):
            grads[register] = grad
        for (step, settings), count in zip(reversed(bound.steps), reversed(counts), strict=True):
            kept, saved[len(saved) - count :] = saved[len(saved) - count :], ()
            step.backward(backend, settings, kept, grads, last_use)
            for register in (0, *step.outputs):
                grads[register] = None
        return tuple([grads[register] if bound.needs[register] else None for register in self.inputs])


class FusedSegment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, segment: Segment, bound: Bound, *tensors: Tensor | None) -> Tensors:
        saved: list[Sequence[Any]] = []
        outputs = segment.forward(bound, tensors, saved)
        ctx.kernels, ctx.plan = bound.backend, (segment, bound, list(map(len, saved)))
        ctx.save_for_backward(*itertools.chain(*saved))
        ctx.set_materialize_grads(False)
        if bound.constants:
            ctx.mark_non_differentiable(*[outputs[place] for place in bound.constants if outputs[place] is not None])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        clock.note_backward()
        (segment, bound, counts), (saved, last_use) = ctx.plan, take_saved(ctx)
        like = next((grad for grad in grads if grad is not None), None)
        if like is None:
            return (None,) * (2 + len(segment.inputs))
        with autocast.disabled(like):
            return None, None, *segment.backward(bound, saved, counts, grads, last_use and not torch.is_grad_enabled())


# `Function.apply` only adds torch.func support, for which the model's own code runs.
_apply = super(torch.autograd.Function, FusedSegment).apply  # type: ignore[misc]
