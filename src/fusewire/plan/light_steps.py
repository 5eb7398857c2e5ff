"""The steps between norms and products: views, splits, adds, dropouts and gates."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from fusewire.kernels import Backend
from fusewire.kernels.torch.gradients import gradients_of
from fusewire.ops.poly_norm import poly_norm_as
from fusewire.ops.swiglu import swiglu, swiglu_bwd, swiglu_formula, swiglu_fwd
from fusewire.plan.norm_step import Formula
from fusewire.plan.step import Call, Meta, Misfit, Step, add_gradient, needs_grad, seed_in
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.tensors import in_dtype, promoted


@dataclass
class ViewStep(Step):
    """`x.transpose(*sizes)` or `x.reshape(*sizes)`, with `sizes` at this place among the scalars."""

    transposes: bool
    x: int
    y: int
    sizes: int

    def __post_init__(self) -> None:
        self.inputs, self.outputs = (self.x,), (self.y,)

    def bind(self, metas: list[Any], call: Call) -> Any:
        x, sizes = metas[self.x], call.scalars[self.sizes]
        sizes = tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes
        if not all(isinstance(size, int) for size in sizes):
            raise Misfit("a view in it is not given by sizes")
        if self.transposes:
            shape = list(x.shape)
            shape[sizes[0]], shape[sizes[1]] = shape[sizes[1]], shape[sizes[0]]
        else:
            rest = math.prod([size for size in sizes if size != -1])
            shape = [math.prod(x.shape) // max(rest, 1) if size == -1 else size for size in sizes]
        metas[self.y] = Meta(tuple(shape), x.dtype, x.needs_grad)
        return sizes, x.shape

    def forward(self, backend: Any, settings: Any, registers: list[Any]) -> tuple[()]:
        x = registers[self.x]
        registers[self.y] = x.transpose(*settings[0]) if self.transposes else x.reshape(settings[0])
        return ()

    def backward(self, backend: Backend, settings: Any, saved: list[Any], grads: list[Any], last_use: bool) -> None:
        if (dy := grads[self.y]) is not None:
            add_gradient(grads, self.x, dy.transpose(*settings[0]) if self.transposes else dy.reshape(settings[1]))

    def compose(self, settings: Any, registers: list[Any]) -> None:
        self.forward(None, settings, registers)


@dataclass
class SplitStep(Step):
    """`x.split(widths, -1)`."""

    widths: tuple[int, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def bind(self, metas: list[Any], call: Call) -> list[Meta]:
        x = metas[self.inputs[0]]
        if x.shape[-1] != sum(self.widths):
            raise Misfit("a layer's width has changed")
        for register, width in zip(self.outputs, self.widths, strict=True):
            metas[register] = x._replace(shape=(*x.shape[:-1], width))
        return [metas[register] for register in self.outputs]

    def forward(self, backend: Any, settings: Any, registers: list[Any]) -> tuple[()]:
        for register, piece in zip(self.outputs, registers[self.inputs[0]].split(self.widths, -1), strict=True):
            registers[register] = piece
        return ()

    def backward(self, backend: Backend, settings: Any, saved: list[Any], grads: list[Any], last_use: bool) -> None:
        given = [grads[register] for register in self.outputs]
        if (like := next((dy for dy in given if dy is not None), None)) is not None:
            pieces = [like.new_zeros(y.shape) if dy is None else dy for y, dy in zip(settings, given, strict=True)]
            add_gradient(grads, self.inputs[0], torch.cat(pieces, -1))


@dataclass
class DropoutStep(Step):
    """A dropout that no norm follows, with its probability at this place among the scalars."""

    probability: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    carried: tuple[int, ...]

    def bind(self, metas: list[Any], call: Call) -> float:
        p, metas[self.outputs[0]] = call.scalars[self.probability], metas[self.inputs[0]]
        if not isinstance(p, (int, float)) or not 0 <= p <= 1:
            raise Misfit(f"its dropout has a probability of {p}")
        return float(p)

    def forward(self, backend: Backend, settings: float, registers: list[Any]) -> tuple[Any]:
        seed = seed_in(registers, self.carried[0], x := registers[self.inputs[0]], settings)
        registers[self.outputs[0]] = backend.dropout_add(x, seed, settings)
        return (seed,)

    def backward(self, backend: Backend, settings: float, saved: list[Any], grads: list[Any], last_use: bool) -> None:
        if (dy := grads[self.outputs[0]]) is not None:
            add_gradient(grads, self.inputs[0], backend.dropout_add(dy, saved[0], settings))


@dataclass
class AddStep(Step):
    """A residual add that no norm follows."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def bind(self, metas: list[Any], call: Call) -> list[bool]:
        a, b = metas[self.inputs[0]], metas[self.inputs[1]]
        if a is None or b is None or a.shape != b.shape:
            raise Misfit("the two sides of its add differ in shape")
        metas[self.outputs[0]] = Meta(a.shape, promoted(a.dtype, b.dtype), a.needs_grad or b.needs_grad)
        return needs_grad(metas, self.inputs)

    def forward(self, backend: Backend, settings: Any, registers: list[Any]) -> tuple[()]:
        if registers[self.outputs[0]] is None:  # Or the MLP before it has written the sum.
            registers[self.outputs[0]] = backend.add(registers[self.inputs[0]], registers[self.inputs[1]])
        return ()

    def backward(self, backend: Backend, settings: Any, saved: list[Any], grads: list[Any], last_use: bool) -> None:
        for register, needed in zip(self.inputs, settings, strict=True):
            add_gradient(grads, register, grads[self.outputs[0]] if needed else None)

    def compose(self, settings: Any, registers: list[Any]) -> None:
        registers[self.outputs[0]] = registers[self.inputs[0]] + registers[self.inputs[1]]


@dataclass
class GateStep(Step):
    """Reads x, a weight, a bias and a gate, as PolyNorm does. Without a formula it is `silu(x) · gate`."""

    formula: Formula | None
    module: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        self.kept = self.inputs

    def bind(self, metas: list[Any], call: Call) -> Any:
        x, weight, bias, gate = [metas[register] for register in self.inputs]
        if x is None or (self.inputs[3] and (gate is None or (gate.shape, gate.dtype) != (x.shape, x.dtype))):
            raise Misfit("the two sides of its gate differ in shape or dtype")
        needs, dtype = needs_grad(metas, self.inputs), x.dtype
        if self.formula is not None:
            dtype = self.formula.result_dtype(call.modules[self.module], x, [weight, bias], call)
            dtype = dtype if gate is None else promoted(dtype, gate.dtype)
        metas[self.outputs[0]] = Meta(x.shape, dtype, any(needs))
        return dtype, needs

    def forward(self, backend: Backend, settings: Any, registers: list[Any]) -> list[Any]:
        tensors = [registers[register] for register in self.inputs]
        if self.formula is None:
            registers[self.outputs[0]] = swiglu_fwd(backend, tensors[0], tensors[3])
        else:
            registers[self.outputs[0]] = backend.poly_norm_fwd(*tensors, self.formula.eps, settings[0])
        return tensors

    def backward(self, backend: Backend, settings: Any, saved: list[Any], grads: list[Any], last_use: bool) -> None:
        (x, weight, bias, gate), dy, needs = saved, in_dtype(grads[self.outputs[0]], settings[0]), settings[1]
        if dy is None:
            return
        if self.formula is not None:
            found = backend.poly_norm_bwd(x, dy, weight, bias, gate, self.formula.eps, needs)
        else:
            by_formula = needs_reference_backward((dy,))
            dx, dgate = (
                gradients_of(swiglu_formula, (x, gate), needs[::3], dy)
                if by_formula
                else swiglu_bwd(backend, dy, x, gate)
            )
            found = dx, None, None, dgate
        for register, gradient, needed in zip(self.inputs, found, needs, strict=True):
            add_gradient(grads, register, gradient if needed else None)

    def compose(self, settings: Any, registers: list[Any]) -> None:
        x, weight, bias, gate = [registers[register] for register in self.inputs]
        formula = self.formula
        registers[self.outputs[0]] = (
            swiglu(x, gate) if formula is None else poly_norm_as(settings[0], x, weight, bias, formula.eps, gate)
        )
