"""Linear layers as a step: up to three that read one input, or those of an MLP."""

import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusewire.kernels import Backend
from fusewire.kernels.operands import Operand
from fusewire.ops.mlp import MLP
from fusewire.ops.products import Settings, refuse_higher_order, weights_of
from fusewire.ops.projections import PROJECTIONS
from fusewire.plan.step import Call, Meta, Misfit, Step, add_gradient, needs_grad
from fusewire.quant import recipe
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.tensors import as_rows, in_dtype


class _Settings(NamedTuple):
    products: Settings
    scales: list[float]
    needs: list[bool]
    keeps_input: bool
    input_shape: tuple[int, ...]
    output_shapes: list[tuple[int, ...]]


@dataclass
class ProductStep(Step):
    """`kind` is an MLP's activation, or None for projections."""

    kind: str | None
    x: int
    # Registers for the 8-bit copy of `x` that a norm may have written, and for its copy in the autocast dtype.
    x8: int
    cast: int
    # For each layer: the four registers of its `Weight`, and the places of its scale and precision among the scalars.
    parameters: tuple[int, ...]
    scales: tuple[int, ...]
    precisions: tuple[int, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        self.inputs, self.kept = (self.x, *self.parameters), (self.x, self.cast)
        self._parameters_in = operator.itemgetter(*self.parameters)
        self.operator = PROJECTIONS if self.kind is None else MLP

    def bind(self, metas: list[Any], call: Call) -> _Settings:
        x, precision = metas[self.x], call.scalars[self.precisions[0]]
        if x is None or not x.shape:
            raise Misfit("its input has no dimension")
        if any(call.scalars[place] != precision for place in self.precisions):
            raise Misfit("its layers differ in precision")
        recipe.check(precision, call.like)
        dtype = call.autocast or x.dtype
        widths: list[int] = []
        for start in range(0, len(self.parameters), 4):
            matrix, bias, lora_a, _ = tensors = [metas[register] for register in self.parameters[start : start + 4]]
            is_last = self.kind is not None and start + 4 == len(self.parameters)
            inputs = widths[0] if is_last else x.shape[-1]
            widths.append(outputs := matrix.shape[0] if matrix is not None and matrix.shape else 0)
            rank = 0 if lora_a is None else lora_a.shape[0]
            wanted = (outputs, inputs), (outputs,), (rank, inputs), (outputs, rank)
            if matrix is None or any(
                meta is not None and meta.shape != shape for meta, shape in zip(tensors, wanted, strict=True)
            ):
                raise Misfit("its weights do not have the shapes that its input needs")
            if call.autocast is None and any(meta is not None and meta.dtype != dtype for meta in tensors):
                raise Misfit("its input and its weights differ in dtype")
            if (
                self.kind is not None
                and len(self.scales) == 3
                and (bias is not None or (not is_last and outputs != widths[0]))
            ):
                raise Misfit("a gated MLP with biases, or with halves of different widths, has no kernel")
        scales = [call.scalars[place] if place else 1.0 for place in self.scales]
        if not all(isinstance(scale, (int, float)) for scale in scales):
            raise Misfit("its adapter has a learned scale")
        needs, shapes = (
            needs_grad(metas, self.inputs),
            [(*x.shape[:-1], width) for width in widths[-len(self.outputs) :]],
        )
        for index, (register, shape) in enumerate(zip(self.outputs, shapes, strict=True)):
            own = needs[1 + 4 * index : 5 + 4 * index] if self.kind is None else needs
            metas[register] = Meta(shape, dtype, needs[0] or any(own))
        metas[self.cast] = Meta(x.shape, dtype, needs[0])
        products = Settings.of(self.kind or "identity", precision, dtype, needs)
        reads_input = self.kind is not None or any(need.matrix or need.lora_a for need in products.needs)
        return _Settings(products, scales, needs, reads_input and self.operator.keeps_input(products), x.shape, shapes)  # type: ignore[arg-type]

    def forward(self, backend: Backend, settings: _Settings, registers: list[Any]) -> tuple[Any, ...]:
        x, products = registers[self.x], settings.products
        if x.dtype is not products.dtype:
            registers[self.cast] = x = x.to(products.dtype)
        x8 = registers[self.x8]
        operand = Operand(as_rows(x), x8 if x8 is not None and x8.values.dtype is products.recipe.fprop else None)
        parameters = self._parameters_in(registers)
        outputs, saved = self.operator.fwd(backend, products, operand, weights_of(parameters, settings.scales))
        for register, y, shape in zip(self.outputs, outputs, settings.output_shapes, strict=True):
            registers[register] = y.resize_(shape)  # A view could not be changed in place by whoever reads it.
        return x if settings.keeps_input else None, *parameters, *saved

    def backward(
        self, backend: Backend, settings: _Settings, saved: list[Any], grads: list[Any], last_use: bool
    ) -> None:
        products, count = settings.products, len(self.inputs)
        dys = [in_dtype(grads[register], products.dtype) for register in self.outputs]
        add_gradient(grads, self.x, grads[self.cast])
        if all(dy is None for dy in dys):
            return
        x, *parameters = saved[:count]
        if needs_reference_backward(dys):  # type: ignore[arg-type]
            refuse_higher_order(products.recipe.name)
            x = parameters[0].new_zeros(settings.input_shape, dtype=products.dtype) if x is None else x
            dx, *found = self.operator.formula_gradients(
                products.kind, (x, *parameters), settings.scales, settings.needs, dys
            )
        else:
            del saved[:count]
            rows, weights = [dy if dy is None else as_rows(dy) for dy in dys], weights_of(parameters, settings.scales)
            dx, *found = self.operator.bwd(
                backend, products, x if x is None else as_rows(x), weights, saved, rows, last_use
            )
            dx = dx if dx is None else dx.resize_(settings.input_shape)
        add_gradient(grads, self.x, dx)
        for register, gradient in zip(self.parameters, found, strict=True):
            grads[register] = gradient

    def compose(self, settings: _Settings, registers: list[Any]) -> None:
        products = settings.products
        weights = weights_of([registers[register] for register in self.parameters], settings.scales)
        outputs = self.operator(
            products.kind, in_dtype(registers[self.x], products.dtype), weights, products.recipe.name
        )
        for register, y in zip(self.outputs, outputs, strict=True):
            registers[register] = y
