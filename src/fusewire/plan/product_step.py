"""Linear layers as a step: up to three that read one input, or those of an MLP."""

import itertools
import math
import operator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from fusewire.kernels import Backend
from fusewire.kernels.four_bit import Format, FourBitMatrix
from fusewire.kernels.operands import Operand
from fusewire.kernels.torch.dropout import draw_seed
from fusewire.ops.mlp import MLP
from fusewire.ops.products import Settings, refuse_higher_order, weights_of
from fusewire.ops.projections import PROJECTIONS
from fusewire.plan.step import Call, Meta, Misfit, Step, add_gradient, needs_grad
from fusewire.quant import recipe
from fusewire.quant.weight import Adapter, Weight, cast_together
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.tensors import as_rows, in_dtype

# In a step of generation with up to this many rows, reading the weights is all the work.
_MOST_GENERATED = 64


class _Settings(NamedTuple):
    products: Settings
    scales: list[float]
    needs: list[bool]
    keeps_input: bool
    input_shape: tuple[int, ...]
    output_shapes: list[tuple[int, ...]]
    # Each adapter's dtype and dropout. Empty if no layer has an adapter.
    adapters: list[Adapter]
    inner_width: int
    # Each layer's `Format` or None. Empty if no layer is in 4 bits.
    formats: list[Any]
    output_dtypes: list[torch.dtype]
    # Whether autocast narrows the weights, which Triton does for all of them at once.
    casts_weights: bool


def _adapter(lora_a: Meta | None, lora_b: Any, p: Any, dtype: torch.dtype, call: Call) -> Adapter:
    """Without autocast, PEFT runs a float32 adapter in float32 beside a 16-bit layer."""
    if lora_a is None:
        return Adapter()
    is_wider = call.autocast is None and lora_a.dtype is not dtype
    if call.autocast is None and (lora_b.dtype is not lora_a.dtype or (is_wider and lora_a.dtype is not torch.float32)):
        raise Misfit("its input and its adapter differ in dtype")
    if not isinstance(p, (int, float)) or not 0 <= p <= 1:
        raise Misfit(f"its adapter's dropout has a probability of {p}")
    if call.is_composed and (p or is_wider):
        raise Misfit("an adapter with dropout or in a wider dtype runs PEFT's code while it is compiled or traced")
    return Adapter(lora_a.dtype if is_wider else None, float(p))


def _expanded(values: Meta, format: Format | str, x: Meta, dtype: torch.dtype, call: Call) -> Meta:
    """The matrix that a 4-bit layer stands for."""
    if isinstance(format, str):
        raise Misfit(format)
    if (computed := format.compute_dtype or x.dtype) is not dtype:
        raise Misfit(f"its input is {dtype}, and its 4-bit layers compute in {computed}")
    if values.needs_grad or math.prod(values.shape) * values.dtype.itemsize != format.nbytes:
        raise Misfit("its 4-bit weight is not whole and frozen")
    if call.is_composed:
        raise Misfit("4-bit layers run bitsandbytes' code while they are compiled or traced")
    if x.shape[1:-1] == (1,) and x.shape[0] <= _MOST_GENERATED and not torch.is_grad_enabled():
        raise Misfit("bitsandbytes generates tokens without expanding its weights")
    return Meta(format.shape, dtype, False)


def _halved(metas: list[Any]) -> list[Any]:
    if any(meta is not None and (not meta.shape or meta.shape[0] % 2) for meta in (*metas[:2], metas[3])):
        raise Misfit("its first layer's outputs have no two halves")
    cut = [meta and meta._replace(shape=(meta.shape[0] // 2, *meta.shape[1:])) for meta in metas]
    return [*cut[:2], metas[2], cut[3]]


def _halves_of(tensor: Any) -> Any:
    return [tensor._replace(half=half) for half in (0, 1)] if type(tensor) is FourBitMatrix else tensor.chunk(2)


@dataclass
class ProductStep(Step):
    """`kind` is an MLP's activation, or None for projections."""

    kind: str | None
    x: int
    # Registers for the `Operand` with any copies of `x` that a norm has written, and for `x` in the autocast dtype.
    copies: int
    cast: int
    # For each layer: the four registers of its `Weight`, and the places of its three settings among the scalars.
    parameters: tuple[int, ...]
    scales: tuple[int, ...]
    precisions: tuple[int, ...]
    dropouts: tuple[int, ...]
    outputs: tuple[int, ...]
    # A register for the adapters' seeds, then one for each one's low-rank values.
    carried: tuple[int, ...]
    # Where one layer computes both the gate and the up projection: the half of its outputs that is each. It then stands
    # in the place of both.
    halves: tuple[int, ...] = ()
    # For each layer in 4 bits: the place of its format among the scalars, then the four registers of its scales.
    four_bit: tuple[tuple[int, ...], ...] = ()

    # Where only a residual add reads an MLP's output: the registers of its other term and of its sum.
    add: tuple[int, int] = (0, 0)

    def __post_init__(self) -> None:
        self._scales = tuple(register for layer in self.four_bit for register in layer[1:])
        self.inputs, self.kept = (self.x, *self.parameters, *self._scales), (self.x, self.cast)
        self.opaque = *self._scales, *[self.parameters[4 * i] for i, layer in enumerate(self.four_bit) if layer]
        self._parameters_in = operator.itemgetter(*self.inputs[1:])
        self.operator = PROJECTIONS if self.kind is None else MLP

    def bind(self, metas: list[Any], call: Call) -> _Settings:
        x, precision = metas[self.x], call.scalars[self.precisions[0]]
        if x is None or not x.shape:
            raise Misfit("its input has no dimension")
        if any(call.scalars[place] != precision for place in self.precisions):
            raise Misfit("its layers differ in precision")
        recipe.check(precision, call.like)
        dtype = call.autocast or x.dtype
        formats: list[Any] = [call.scalars[layer[0]] if layer else None for layer in self.four_bit] * bool(self._scales)
        widths: list[int] = []
        adapters: list[Adapter] = []
        for start in range(0, len(self.parameters), 4):
            tensors = [metas[register] for register in self.parameters[start : start + 4]]
            if formats and formats[start // 4]:
                tensors[0] = _expanded(tensors[0], formats[start // 4], x, dtype, call)
            matrix, _, lora_a, lora_b = tensors = _halved(tensors) if start < 4 * len(self.halves) else tensors
            is_last = self.kind is not None and start + 4 == len(self.parameters)
            inputs = widths[0] if is_last else x.shape[-1]
            widths.append(outputs := matrix.shape[0] if matrix is not None and matrix.shape else 0)
            rank = 0 if lora_a is None else lora_a.shape[0]
            wanted = (outputs, inputs), (outputs,), (rank, inputs), (outputs, rank)
            if matrix is None or any(
                meta is not None and meta.shape != shape for meta, shape in zip(tensors, wanted, strict=True)
            ):
                raise Misfit("its weights do not have the shapes that its input needs")
            if call.autocast is None and any(meta is not None and meta.dtype != dtype for meta in tensors[:2]):
                raise Misfit("its input and its weights differ in dtype")
            adapters.append(_adapter(lora_a, lora_b, call.scalars[self.dropouts[start // 4]] or 0.0, dtype, call))
            if self.kind is not None and not is_last and outputs != widths[0]:
                raise Misfit("a gated MLP with halves of different widths has no kernel")
        scales = [call.scalars[place] if place else 1.0 for place in self.scales]
        if not all(isinstance(scale, (int, float)) for scale in scales):
            raise Misfit("its adapter has a learned scale")
        needs, shapes = (
            needs_grad(metas, (self.x, *self.parameters)),
            [(*x.shape[:-1], width) for width in widths[-len(self.outputs) :]],
        )
        for index, (register, shape) in enumerate(zip(self.outputs, shapes, strict=True)):
            own = needs[1 + 4 * index : 5 + 4 * index] if self.kind is None else needs
            # bitsandbytes returns its input's dtype, whatever autocast says.
            is_widened = bool(formats) and formats[index - len(self.outputs)] is not None
            metas[register] = Meta(shape, x.dtype if is_widened else dtype, needs[0] or any(own))
        metas[self.cast] = Meta(x.shape, dtype, needs[0])
        products = Settings.of(self.kind or "identity", precision, dtype, needs)
        reads_input = self.kind is not None or any(need.matrix or need.lora_a for need in products.needs)
        keeps_input = reads_input and self.operator.keeps_input(products)
        inner = 0 if self.kind is None else 2 * widths[0]
        adapters *= any(self.scales)
        dtypes = [metas[register].dtype for register in self.outputs]
        are_wider = all(metas[register].dtype is not dtype for register in self.parameters[::4])
        casts = are_wider and call.backend == "triton" and precision is None and not formats
        return _Settings(products, scales, needs, keeps_input, x.shape, shapes, adapters, inner, formats, dtypes, casts)  # type: ignore[arg-type]

    def _cut(self, parameters: Any) -> list[Any]:
        """Views of the packed layer's halves. Both have the whole of the adapter's first matrix."""
        pieces = [(t, t) if t is None or place == 2 else _halves_of(t) for place, t in enumerate(parameters[:4])]
        return [*[both[half] for half in self.halves for both in pieces], *parameters[8:]]

    def _joined(self, gradients: list[Any]) -> list[Any]:
        pairs = zip(*[gradients[4 * half : 4 * half + 4] for half in self.halves], strict=True)
        whole = [a if a is None else a + b if place == 2 else torch.cat((a, b)) for place, (a, b) in enumerate(pairs)]
        return [*whole, *whole, *gradients[8:]]

    def _weights(self, settings: _Settings, parameters: Any, seeds: Any, low_ranks: Any = (None,) * 3) -> list[Weight]:
        if settings.formats:
            parameters, scales = list(parameters[: len(self.parameters)]), iter(parameters[len(self.parameters) :])
            for index, format in enumerate(settings.formats):
                if format:
                    parameters[4 * index] = FourBitMatrix(format, parameters[4 * index], *itertools.islice(scales, 4))
        if self.halves:  # One adapter has one mask.
            parameters, seeds = self._cut(parameters), seeds if seeds is None else (seeds[0], seeds[0], seeds[2])
        if not settings.adapters:
            return weights_of(parameters, settings.scales)
        adapters = [
            Adapter(dtype, p, seeds[index] if p else None, low_ranks[index])
            for index, (dtype, p, _, _) in enumerate(settings.adapters)
        ]
        return weights_of(parameters, settings.scales, adapters)

    def forward(self, backend: Backend, settings: _Settings, registers: list[Any]) -> tuple[Any, ...]:
        x, products, (narrow, x8) = registers[self.x], settings.products, registers[self.copies] or (None, None)
        if x.dtype is not products.dtype:
            registers[self.cast] = x = x.to(products.dtype) if narrow is None else narrow
        operand = Operand(as_rows(x), x8 if x8 is not None and x8.values.dtype is products.recipe.fprop else None)
        parameters = self._parameters_in(registers)
        seeds, *low_ranks = [registers[register] for register in self.carried]
        if seeds is None and settings.adapters and any(adapter.p for adapter in settings.adapters):
            # Two words each, so that every seed is aligned as the kernels were compiled for.
            registers[self.carried[0]] = seeds = draw_seed(x.device, 2 * len(low_ranks)).view(-1, 2)[:, :1]
        weights = self._weights(settings, parameters, seeds, low_ranks)
        if settings.casts_weights:
            weights = cast_together(backend, weights, products.dtype, True)
        # Our GEMM on a GPU adds it at almost no cost.
        residual = registers[self.add[0]] if backend.NAME == "triton" and not settings.formats else None
        targets, more = (self.outputs, ()) if residual is None else (self.add[1:], (as_rows(residual),))
        outputs, saved = self.operator.fwd(backend, products, operand, weights, *more)
        for register, y, shape in zip(targets, outputs, settings.output_shapes, strict=True):
            # A view could not be changed in place by whoever reads it.
            registers[register] = y if y is None else y.resize_(shape)
        for register, dtype in zip(self.outputs, settings.output_dtypes, strict=True) if settings.formats else ():
            registers[register] = in_dtype(registers[register], dtype)
        if settings.adapters:
            found = saved[-5::2] if self.kind is None or len(weights) == 3 else (saved[-5], saved[-1])
            for register, low_rank in zip(self.carried[1:], found, strict=False):
                registers[register] = low_rank
        return x if settings.keeps_input else None, *parameters, *saved, seeds

    def backward(
        self, backend: Backend, settings: _Settings, saved: list[Any], grads: list[Any], last_use: bool
    ) -> None:
        products, count = settings.products, len(self.inputs)
        dys = tuple([grads[register] for register in self.outputs])
        add_gradient(grads, self.x, grads[self.cast])
        if all(dy is None for dy in dys):
            return
        x, *parameters = saved[:count]
        weights = self._weights(settings, parameters, saved.pop())
        if needs_reference_backward(dys):
            refuse_higher_order(products.recipe.name)
            x = parameters[0].new_zeros(settings.input_shape, dtype=products.dtype) if x is None else x
            dx, *found = self.operator.formula_gradients(
                products.kind,
                (x, *[tensor for w in weights for tensor in (w.dense(backend, products.dtype), *w[1:4])]),
                settings.scales,
                settings.needs,
                [in_dtype(dy, products.dtype) for dy in dys],
                [weight.adapter for weight in weights],
            )
        else:
            del saved[:count]
            if settings.casts_weights and products.need_input:
                weights = cast_together(backend, weights, products.dtype, False)
            rows = [dy if dy is None else as_rows(dy) for dy in dys]
            dx, *found = self.operator.bwd(backend, products, x, weights, saved, rows, last_use)
            dx = dx if dx is None else dx.resize_(settings.input_shape)
        # The norm that wrote the input adds a second gradient of it on its way.
        add_gradient(grads, self.copies if self.copies and grads[self.x] is not None else self.x, dx)
        for register, gradient in zip(self.parameters, self._joined(found) if self.halves else found, strict=True):
            grads[register] = gradient

    def compose(self, settings: _Settings, registers: list[Any]) -> None:
        products = settings.products
        weights = self._weights(settings, [registers[register] for register in self.parameters], None)
        outputs = self.operator(
            products.kind, in_dtype(registers[self.x], products.dtype), weights, products.recipe.name
        )
        for register, y in zip(self.outputs, outputs, strict=True):
            registers[register] = y
