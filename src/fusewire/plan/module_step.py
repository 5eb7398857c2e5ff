"""A child of a block that runs its own code: on the packed rows, or in the batch's shape if it may mix tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.plan.autograd_step import AutogradSettings, AutogradStep
from fusewire.plan.layout import Layout
from fusewire.plan.rows import Rows
from fusewire.plan.step import Call, CalledChild, Frame, Meta, Misfit, needs_grad
from fusewire.runtime import randomness
from fusewire.runtime.tensors import in_dtype

_SAMPLE_TOKENS = 3
# Against what stands at the real positions, the noise at the padded ones is large.
_NOISE = 8.0


class Child(NamedTuple):
    name: str
    # The names of the parameters that the step reads after its inputs.
    parameters: tuple[str, ...]
    inputs: tuple[Rows, ...]
    output: Rows
    mixes_tokens: bool
    # Whether it returns a tuple, of which only the first item is read, and whether the block returns the others.
    returns_tuple: bool
    passes_on: bool
    # Whether the block only reshapes its result, which may then have one axis for the batch and the length.
    may_flatten: bool


@dataclass(eq=False)
class ModuleStep(AutogradStep):
    """Reads the child's inputs and then its parameters. The frame's `children` has its call at the place `number`."""

    child: Child
    number: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    random_state: int

    def __post_init__(self) -> None:
        self.kept, self.carried = (*self.inputs, *self.outputs), (self.random_state,)
        self.parameters = len(self.child.parameters)
        self._dtypes: dict[Any, torch.dtype] = {}

    def bind(self, metas: list[Any], call: Call) -> AutogradSettings:
        given, needs, layout = [metas[r] for r in self.inputs], needs_grad(metas, self.inputs), call.layout
        assert layout is not None
        key = *[meta.dtype for meta in given], call.autocast, call.like.device, layout.is_dropping
        if key not in self._dtypes:
            with torch.no_grad(), randomness.drawing_from(randomness.generator_of(call.like).get_state(), call.like):
                self._dtypes[key] = self._tried(given, call, layout).dtype
        metas[self.outputs[0]] = Meta(self.child.output.shape_for(layout.tokens), self._dtypes[key], any(needs))
        return AutogradSettings(call.autocast, needs, [any(needs)], self._dtypes[key])

    def _tried(self, given: list[Meta], call: Call, layout: Layout) -> Tensor:
        """Its result for random inputs. That must have the expected shape, and owe nothing to the padding."""
        child, function = self.child, call.children[self.number].call
        tokens = layout.tokens if child.mixes_tokens else _SAMPLE_TOKENS
        inputs = [rows.sample(meta, tokens, call.like) for meta, rows in zip(given, child.inputs, strict=False)]
        inputs = [x.normal_() if x.is_floating_point() else x for x in inputs]
        if not child.mixes_tokens:
            return self._checked(function, inputs, child.output.shape_for(tokens))
        inputs, shape = list(map(layout.unpacked, inputs)), (layout.batch, layout.length, *child.output.shape[2:])
        with randomness.drawing_from(randomness.generator_of(call.like).get_state(), call.like):
            noisy = [x.where(x != 0, _NOISE * torch.randn_like(x)) for x in inputs if layout.is_dropping]
        with randomness.drawing_from(randomness.generator_of(call.like).get_state(), call.like):
            y = layout.packed(self._checked(function, inputs, shape))
        if noisy:
            change = layout.packed(self._checked(function, noisy, shape)).float() - y.float()
            if not change.norm() <= torch.finfo(call.autocast or y.dtype).eps ** 0.5 / 4 * y.float().norm():
                raise ReadsPadding(f"{child.name} reads the padded positions")
        return y

    def _checked(self, function: Callable[..., Any], inputs: list[Tensor], shape: tuple[int, ...]) -> Tensor:
        child = self.child
        try:
            result = function(*inputs)
        except Exception as error:  # If the fault is the caller's, the block's own code will raise it again.
            raise Misfit(f"{child.name} failed on a test input: {str(error).partition(chr(10))[0]}") from None
        y, *others = result if child.returns_tuple and isinstance(result, (tuple, list)) else (result,)
        shapes = [shape, *[(math.prod(shape[:-1]), shape[-1])] * child.may_flatten]
        if type(y) is not Tensor or y.shape not in shapes or (y is result) == child.returns_tuple:
            raise Misfit(f"{child.name} does not return hidden states of the expected shape")
        square = (inputs[0].shape[1],) * 2
        if child.passes_on and not all(x is None or getattr(x, "shape", ())[2:] == square for x in others):
            raise Misfit(f"{child.name} returns more than hidden states and attention weights")
        return y.reshape(shape)

    def differentiable(self, frame: Frame, settings: AutogradSettings) -> None:
        """The registers now hold aliases of the parameters, which the child must use in their place."""
        (module, call), children = frame.children[self.number], list(frame.children)
        aliases = [frame.values[register] for register in self.inputs[len(self.child.inputs) :]]
        named = {f"child.{name}": alias for name, alias in zip(self.child.parameters, aliases, strict=True)}
        holder = nn.ModuleDict({"child": module})
        vars(holder)["forward"] = call
        children[self.number] = CalledChild(module, lambda *given: torch.func.functional_call(holder, named, given))
        super().differentiable(replace(frame, children=children), settings)

    def run(self, frame: Frame, settings: AutogradSettings, inputs: Sequence[Any]) -> Sequence[Tensor]:
        layout = frame.layout if self.child.mixes_tokens else None
        given = [(x if layout is None else layout.unpacked(x)).contiguous() for x in inputs]
        result = frame.children[self.number].call(*given)
        y = in_dtype(result[0] if self.child.returns_tuple else result, settings.options)
        y = y.reshape(*given[0].shape[:-1], -1) if self.child.may_flatten else y
        return [y if layout is None else layout.packed(y)]


class ReadsPadding(Exception):
    """A child's results at the real positions depend on its inputs at the padded ones."""
