"""Steps over numbered registers: binding them to a kind of call, and running them forward and backward."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from fusewire import kernels
from fusewire.kernels import Backend
from fusewire.plan.attention_step import AttentionSettings
from fusewire.plan.layout import Layout
from fusewire.plan.recompute import Level
from fusewire.plan.sequence_step import SequenceStep
from fusewire.plan.step import Call, Children, Frame, Meta, Misfit, Saved, Step, needs_grad
from fusewire.runtime import backends
from fusewire.runtime.guards import is_plain
from fusewire.runtime.tensors import Tensors

_MOST_BOUND = 512
Metas = tuple[Meta | None, ...]


class Program:
    """Its tensors fill the registers `inputs`, of which backward reads the `held` ones. It holds no tensor.

    An output may be an input. Whoever reads that copy sends its gradient through the program, where a norm's
    backward adds it at no cost.
    """

    def __init__(
        self,
        steps: list[Step],
        registers: int,
        inputs: Sequence[int],
        held: Sequence[int],
        outputs: Sequence[int],
        results: int,
    ) -> None:
        self.steps, self.registers = steps, registers
        self.inputs, self.held, self.outputs = tuple(inputs), tuple(held), tuple(outputs)
        # How many of the outputs its caller reads. A second derivative passes through the others.
        self.results = results
        last_reader = {register: step for step in steps for register in (*step.inputs, *step.optional)}
        staying = {*held, *outputs}
        self.spent = [[r for r, reader in last_reader.items() if reader is step and r not in staying] for step in steps]
        self._opaque = {register for step in steps for register in step.opaque}
        self._bound: dict[Any, Bound | str] = {}
        # The kinds of call whose kernels have been queued for compiling.
        self.rehearsed: set[Any] = set()

    def filled(self, registers: Sequence[int], values: Iterable[Any]) -> list[Any]:
        filled: list[Any] = [None] * self.registers
        for register, value in zip(registers, values, strict=True):
            filled[register] = value
        return filled

    def metas_of(self, registers: Sequence[int], tensors: Sequence[Any], like: Tensor) -> Metas | str:
        """Or why no kernel takes these tensors."""
        metas: list[Meta | None] = []
        for register, tensor in zip(registers, tensors, strict=True):
            if tensor is None and tensor is not like:
                metas.append(None)
                continue
            is_opaque = register in self._opaque
            tensor = tensor.data if is_opaque else tensor
            if not (is_plain(tensor) and (is_opaque or tensor.dtype in backends.KERNEL_DTYPES)) or tensor.is_nested:
                return f"no kernel takes a {type(tensor).__name__} of {getattr(tensor, 'dtype', 'no dtype')}"
            if tensor.device != like.device or tensor.layout is not torch.strided:
                return "its tensors are not all dense and on one device"
            metas.append(Meta(tuple(tensor.shape), tensor.dtype, torch.is_grad_enabled() and tensor.requires_grad))
        return tuple(metas)

    def bind(self, metas: Metas, call: Call) -> "Bound | str":
        """Or why the model's own code must run."""
        if any(isinstance(scalar, Tensor) for scalar in call.scalars):
            return "one of its settings, such as an adapter's scale, is a tensor"
        if torch.compiler.is_compiling():
            return self._newly_bound(metas, call)
        modes = torch.is_grad_enabled(), current_flash_attention_impl()
        is_dropping = call.layout is not None and call.layout.is_dropping
        key = metas, call._replace(modules=(), like=call.like.device, layout=None, children=()), modes, is_dropping  # type: ignore[arg-type]
        try:
            found = self._bound.get(key)
        except TypeError:  # A view's sizes may be a list.
            return self._newly_bound(metas, call)
        if found is None:
            if len(self._bound) == _MOST_BOUND:
                self._bound.clear()
            found = self._bound[key] = self._newly_bound(metas, call)
        return found

    def _newly_bound(self, given: Metas, call: Call) -> "Bound | str":
        metas = self.filled(self.inputs, given)
        try:
            steps = [(step, step.bind(metas, call)) for step in self.steps]
        except Misfit as misfit:
            return misfit.args[0]
        needs = needs_grad(metas, range(self.registers))
        must_compose = any(step.always_composes or any(needs[r] for r in step.constants) for step in self.steps)
        if must_compose and not call.is_composed:
            return self._newly_bound(given, Call(*call[:6], True, *call[7:]))
        precisions = [scalar for scalar in call.scalars if call.quantizes and isinstance(scalar, str)]
        return Bound(self, steps, call.backend, precisions, call.is_composed, metas, needs, any(needs), set())


@dataclass(eq=False)
class Bound:
    """A program's steps with their settings for one kind of call."""

    program: Program
    steps: list[tuple[Step, Any]]
    backend: str
    precisions: list[str]
    # Whether the steps run one by one as differentiable operators, in place of as one node.
    is_composed: bool
    # For each register: what it will hold, and whether it needs a gradient.
    metas: list[Any]
    needs: list[bool]
    has_backward: bool
    rehearsed: set[Level | None]

    def compose(self, tensors: Sequence[Any]) -> list[Any]:
        values = self.program.filled(self.program.inputs, tensors)
        for step, settings in self.steps:
            step.compose(settings, values)
        return [values[register] for register in self.program.outputs]

    def _bytes_in(self, registers: Iterable[int]) -> int:
        metas = [self.metas[register] for register in set(registers)]
        return sum(math.prod(meta.shape) * meta.dtype.itemsize for meta in metas if meta is not None)

    def _kept_at(self, level: Level) -> tuple[int, ...]:
        registers = [register for step, settings in self.steps for register in step.kept_at(level, settings)]
        return tuple(register for register in (self.program.inputs[0], *registers) if register not in self.program.held)

    @functools.cached_property
    def retained(self) -> list[tuple[int, ...]]:
        """At each level, the registers that pass to backward besides what the steps save."""
        return [self.program.held + (self._kept_at(level) if level > Level.NORMS else ()) for level in Level]

    @functools.cached_property
    def bytes_kept(self) -> list[int]:
        """At each level, rounded up."""
        inner = sum(step.inner_bytes(settings) for step, settings in self.steps)
        return [self._bytes_in(self._kept_at(level)) + (inner if level <= Level.NORMS else 0) for level in Level]

    @functools.cached_property
    def bytes_in_sequences(self) -> list[int]:
        """At each level, those that its steps that mix tokens keep."""
        mixing = [(step, settings) for step, settings in self.steps if isinstance(step, SequenceStep)]
        kept = [[r for step, settings in mixing for r in step.kept_at(level, settings)] for level in Level]
        inner = sum(step.inner_bytes(settings) for step, settings in mixing)
        return [self._bytes_in(kept[level]) + (inner if level <= Level.NORMS else 0) for level in Level]

    @functools.cached_property
    def attentions(self) -> list[AttentionSettings]:
        return [settings for _, settings in self.steps if isinstance(settings, AttentionSettings)]

    @functools.cached_property
    def for_shared_prompts(self) -> "Bound":
        steps = [(SequenceStep(step) if step.sequences else step, settings) for step, settings in self.steps]
        return replace(self, steps=steps, rehearsed=set())

    @functools.cached_property
    def gradient_bytes(self) -> int:
        return self._bytes_in(register for register in self.program.held if self.needs[register])


class Kept(NamedTuple):
    """What passes from forward to backward: the `retained` registers, and a record or None for each step."""

    values: list[Tensor | None]
    saved: list[Saved | None]


class Stage(NamedTuple):
    """One call of a program. Without a level it has no backward. Autocast must be off while it runs."""

    bound: Bound
    level: Level | None
    layout: Layout | None = None
    children: Children = ()
    memory: Any = None
    is_tight: bool = False

    @property
    def bytes_kept(self) -> list[int]:
        """At each level. With shared prompts, the steps that mix tokens keep copies of their own, for every row."""
        bound, layout = self.bound, self.layout
        if layout is None:
            return bound.bytes_kept
        inner = sum(attention.plain_bytes(layout) for attention in bound.attentions)
        kept = [nbytes + inner * (level <= Level.NORMS) for level, nbytes in enumerate(bound.bytes_kept)]
        if layout.sharing is None:
            return kept
        pairs = zip(kept, bound.bytes_in_sequences, strict=True)
        return [nbytes + copied * layout.sharing.tokens // layout.tokens for nbytes, copied in pairs]

    def _frame(self, backend: Backend, values: list[Any], level: Level | None) -> Frame:
        return Frame(backend, values, self.layout, level, self.children, self.memory, self.is_tight)

    def forward(self, tensors: Sequence[Any]) -> tuple[list[Any], Kept]:
        program = self.bound.program
        frame = self._frame(kernels.load(self.bound.backend), program.filled(program.inputs, tensors), self.level)
        saved, values = self._run(frame), frame.values
        values[program.inputs[0]] = tensors[0]
        retained = program.held if self.level is None else self.bound.retained[self.level]
        return [values[register] for register in program.outputs], Kept([values[r] for r in retained], saved)

    def differentiable(self, tensors: Sequence[Any]) -> list[Any]:
        """The outputs of `forward`, through operators that autograd can differentiate twice."""
        program = self.bound.program
        frame = self._frame(kernels.load("reference"), program.filled(program.inputs, tensors), None)
        for step, settings in self.bound.steps:
            step.differentiable(frame, settings)
        return [frame.values[register] for register in program.outputs]

    def _run(self, frame: Frame) -> list[Saved | None]:
        saved, saves, values = [], frame.saves, frame.values
        for (step, settings), spent in zip(self.bound.steps, self.bound.program.spent, strict=True):
            saved.append(step.forward(frame, settings))
            if not saves:
                saved.clear()
            for register in spent:
                values[register] = None
        return saved

    def backward(self, backend: Backend, kept: Kept, grads: Sequence[Tensor | None], last_use: bool) -> Tensors:
        """The inputs' gradients. It empties `kept`, so that each activation is freed after its last use."""
        bound, program, level = self.bound, self.bound.program, self.level or Level.NOTHING
        frame, saved = self._frame(backend, program.filled(bound.retained[level], kept.values), level), kept.saved
        kept.values.clear()
        if level > Level.NORMS:
            frame.recomputes_to = next(step for step in reversed(program.steps) if not step.is_light)
            saved = self._run(frame)
            frame.values = program.filled(program.held, [frame.values[register] for register in program.held])
        for index, (step, settings) in enumerate(bound.steps) if level else ():
            step.offer_output(frame, settings, saved[index])
        frame.grads, frame.last_use = program.filled(program.outputs, grads), last_use
        for step, settings in reversed(bound.steps):
            step.backward(frame, settings, saved.pop())
            for register in (0, *step.outputs):
                frame.grads[register] = frame.values[register] = None
        return tuple([frame.grads[register] if bound.needs[register] else None for register in program.inputs])
