"""Linear layers as a step: up to three that read one input, or those of an MLP."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.kernels.four_bit import Format, FourBitMatrix
from fusewire.kernels.operands import Operand
from fusewire.kernels.torch.dropout import draw_seed
from fusewire.ops import mlp_tiles
from fusewire.ops.mlp import MLP
from fusewire.ops.products import Input, Settings, refuse_higher_order, weights_of
from fusewire.ops.projections import PROJECTIONS
from fusewire.plan.recompute import Level
from fusewire.plan.step import Call, Frame, Meta, Misfit, Step, needs_grad
from fusewire.quant import recipe
from fusewire.quant.weight import Adapter, Weight, cast_adapters, cast_together
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.tensors import as_rows, in_dtype

# In a step of generation with up to this many rows, reading the weights is all the work.
_MOST_GENERATED = 64


class LayerPlaces(NamedTuple):
    """Where a step finds one linear layer."""

    # Registers: its matrix, its bias and its adapter's two matrices; and in 4 bits, the four tensors of its scales.
    tensors: tuple[int, ...]
    scales: tuple[int, ...]
    # Places among the scalars. `storage` holds a 4-bit matrix's format, or whether a dense one is [inputs, outputs].
    storage: int
    precision: int
    lora_scale: int
    lora_dropout: int
    # Where one layer computes both the gate and the up projection, it stands in both places: each is one half.
    half: int | None


class _Settings(NamedTuple):
    products: Settings
    scales: list[float]
    needs: list[bool]
    keeps_input: bool
    input_shape: tuple[int, ...]
    outputs: list[Meta]
    # Each adapter's dtype and dropout. Empty if no layer has an adapter.
    adapters: list[Adapter]
    inner_width: int
    # Each layer's `storage`, and whether any is a format.
    storages: list[Format | bool]
    has_four_bits: bool
    # Whether autocast narrows the weights, and the adapters. One launch does that for all of them.
    casts_weights: bool
    casts_adapters: bool
    on_gpu: bool


class _Saved:
    """No tuple, because the operator's backward empties its own list as it goes, to free each tensor early."""

    def __init__(self, x: Tensor | None, seeds: Tensor | None, *of_operator: Tensor | None) -> None:
        self.x, self.seeds, self.of_operator = x, seeds, list(of_operator)

    def __iter__(self) -> Iterator[Tensor | None]:
        return iter((self.x, self.seeds, *self.of_operator))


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


def _matrix(stored: Any, format: Format | str | bool, x: Meta, dtype: torch.dtype, call: Call) -> Meta | None:
    """The matrix that a layer's weight stands for, as [outputs, inputs]."""
    if isinstance(format, bool):
        return Meta(stored.shape[::-1], stored.dtype, stored.needs_grad) if format and stored else stored
    if isinstance(format, str):
        raise Misfit(format)
    if (computed := format.compute_dtype or x.dtype) is not dtype:
        raise Misfit(f"its input is {dtype}, and its 4-bit layers compute in {computed}")
    if math.prod(stored.shape) * stored.dtype.itemsize != format.nbytes:
        raise Misfit("its 4-bit weight is not whole and frozen")
    if call.is_composed:
        raise Misfit("4-bit layers run bitsandbytes' code while they are compiled or traced")
    if call.layout is None and x.shape[1:-1] == (1,) and x.shape[0] <= _MOST_GENERATED and not torch.is_grad_enabled():
        raise Misfit("bitsandbytes generates tokens without expanding its weights")
    return Meta(format.shape, dtype, False)


def _halved(metas: list[Any]) -> list[Any]:
    if any(meta is not None and (not meta.shape or meta.shape[0] % 2) for meta in (*metas[:2], metas[3])):
        raise Misfit("its first layer's outputs have no two halves")
    cut = [meta and meta._replace(shape=(meta.shape[0] // 2, *meta.shape[1:])) for meta in metas]
    return [*cut[:2], metas[2], cut[3]]


def _half_of(tensor: Any, half: int) -> Any:
    if tensor is None:
        return None
    return tensor._replace(half=half) if type(tensor) is FourBitMatrix else tensor.chunk(2)[half]


@dataclass(eq=False)
class ProductStep(Step):
    """`kind` is an MLP's activation, or None for projections."""

    kind: str | None
    x: int
    layers: list[LayerPlaces]
    outputs: tuple[int, ...]
    # Registers: the `Operand` with any copies of `x` that a norm has written, and `x` in the autocast dtype.
    copies: int
    cast: int
    # Registers: the adapters' seeds, and each one's low-rank values.
    seeds: int
    low_ranks: tuple[int, ...]
    # Where only a residual add reads an MLP's output: the registers of its other term and of its sum.
    residual: int = 0
    total: int = 0

    def __post_init__(self) -> None:
        self._parameters = tuple(register for layer in self.layers for register in layer.tensors)
        self.opaque = tuple(r for layer in self.layers if layer.scales for r in (layer.tensors[0], *layer.scales))
        self.inputs, self.kept = (self.x, *self._parameters, *self.opaque), (self.x, self.cast)
        self.optional, self.carried = (self.copies,), (self.seeds, *self.low_ranks)
        self.operator = PROJECTIONS if self.kind is None else MLP

    def kept_at(self, level: Level, settings: _Settings) -> tuple[int, ...]:
        if level > Level.NORMS:
            return self.carried
        return () if level is Level.NORMS and self.copies else (self.x,)

    def inner_bytes(self, settings: _Settings) -> int:
        return math.prod(settings.input_shape[:-1]) * settings.inner_width * settings.products.dtype.itemsize

    def bind(self, metas: list[Any], call: Call) -> _Settings:
        x, layers, precision = metas[self.x], self.layers, call.precision(self.layers[0].precision)
        if x is None or not x.shape:
            raise Misfit("its input has no dimension")
        if any(call.precision(layer.precision) != precision for layer in layers):
            raise Misfit("its layers differ in precision")
        recipe.check(precision, call.like)
        dtype, storages = call.autocast or x.dtype, [call.scalars[layer.storage] for layer in layers]
        widths: list[int] = []
        adapters: list[Adapter] = []
        for index, layer in enumerate(layers):
            tensors = [metas[register] for register in layer.tensors]
            tensors[0] = _matrix(tensors[0], storages[index], x, dtype, call)
            matrix, _, lora_a, lora_b = tensors = tensors if layer.half is None else _halved(tensors)
            is_last = self.kind is not None and index + 1 == len(layers)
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
            adapters.append(_adapter(lora_a, lora_b, call.scalars[layer.lora_dropout] or 0.0, dtype, call))
            if self.kind is not None and not is_last and outputs != widths[0]:
                raise Misfit("a gated MLP with halves of different widths has no kernel")
        scales = [call.scalars[layer.lora_scale] if layer.lora_scale else 1.0 for layer in layers]
        if not all(isinstance(scale, (int, float)) for scale in scales):
            raise Misfit("its adapter's scale is not a plain number")
        needs = needs_grad(metas, (self.x, *self._parameters))
        for index, register in enumerate(self.outputs, len(layers) - len(self.outputs)):
            own = needs_grad(metas, layers[index].tensors) if self.kind is None else needs
            # bitsandbytes returns its input's dtype, whatever autocast says.
            result = x.dtype if layers[index].scales else dtype
            metas[register] = Meta((*x.shape[:-1], widths[index]), result, needs[0] or any(own))
        metas[self.cast] = Meta(x.shape, dtype, needs[0])
        products = Settings.of(self.kind or "identity", precision, dtype, needs)
        reads_input = self.kind is not None or any(need.matrix or need.lora_a for need in products.needs)
        are_wider = all(metas[layer.tensors[0]].dtype is not dtype for layer in layers)
        lora_as = [metas[layer.tensors[2]] for layer in layers]
        return _Settings(
            products,
            scales,
            needs,
            keeps_input=reads_input and self.operator.keeps_input(products),
            input_shape=x.shape,
            outputs=[metas[register] for register in self.outputs],
            adapters=adapters if any(layer.lora_scale for layer in layers) else [],
            inner_width=0 if self.kind is None else 2 * widths[0],
            storages=storages,
            has_four_bits=bool(self.opaque),
            casts_weights=are_wider and precision is None and not self.opaque,
            casts_adapters=call.autocast is not None and any(meta.dtype is not dtype for meta in lora_as if meta),
            on_gpu=call.like.is_cuda,
        )

    def _weights(self, settings: _Settings, values: list[Any], seeds: Any) -> list[Weight]:
        tensors: list[Any] = []
        adapters: list[Adapter] = []
        for index, (layer, storage) in enumerate(zip(self.layers, settings.storages, strict=True)):
            matrix, bias, lora_a, lora_b = [values[register] for register in layer.tensors]
            if storage is True:
                matrix = matrix.t()
            elif storage is not False:
                matrix = FourBitMatrix(storage, matrix.data, *[values[register] for register in layer.scales])
            if layer.half is not None:  # Both halves have the whole of the adapter's first matrix, and one mask.
                matrix, bias, lora_b = [_half_of(tensor, layer.half) for tensor in (matrix, bias, lora_b)]
            tensors += matrix, bias, lora_a, lora_b
            if settings.adapters:
                dtype, p, _, _ = settings.adapters[index]
                seed = seeds[index if layer.half is None else 0] if p else None
                adapters.append(Adapter(dtype, p, seed, values[self.low_ranks[index]]))
        return weights_of(tensors, settings.scales, adapters) if adapters else weights_of(tensors, settings.scales)

    def _as_stored(self, settings: _Settings, gradients: list[Any]) -> list[Any]:
        """The gradients of the layers' own tensors, from those of `_weights`."""
        if self.layers[0].half is not None:
            halves = [gradients[4 * layer.half : 4 * layer.half + 4] for layer in self.layers[:2]]  # type: ignore[operator]
            pairs = enumerate(zip(*halves, strict=True))
            whole = [a if a is None else a + b if place == 2 else torch.cat((a, b)) for place, (a, b) in pairs]
            gradients = [*whole, *whole, *gradients[8:]]
        for index, storage in enumerate(settings.storages):
            if storage is True and gradients[4 * index] is not None:
                gradients[4 * index] = gradients[4 * index].t()
        return gradients

    def _seeds_in(self, values: list[Any], settings: _Settings) -> Tensor | None:
        if values[self.seeds] is None and any(adapter.p for adapter in settings.adapters):
            # Two words each, so that every seed is aligned as the kernels were compiled for.
            values[self.seeds] = draw_seed(values[self.x].device, 2 * len(self.layers)).view(-1, 2)[:, :1]
        return values[self.seeds]

    def _is_tiled(self, frame: Frame, settings: _Settings) -> bool:
        """In a second pass, tiles cost two more products if a later step reads the MLP's output."""
        if not mlp_tiles.pay_for(math.prod(settings.input_shape[:-1]), settings.inner_width // 2, settings.on_gpu):
            return False
        return not frame.saves or frame.recomputes_to is self or (frame.recomputes_to is not None and frame.is_tight)

    def forward(self, frame: Frame, settings: _Settings) -> _Saved:
        values, products, is_last = frame.values, settings.products, frame.recomputes_to is self
        if is_last or not frame.saves:
            products = products._replace(need_outputs=not is_last, need_saved=frame.saves)
        x, (narrow, x8) = values[self.x], values[self.copies] or (None, None)
        if x.dtype is not products.dtype:
            x = x.to(products.dtype) if narrow is None else narrow
            values[self.cast] = x if frame.layout is None else None  # Only a segment is differentiated twice.
        operand = Operand(as_rows(x), x8 if x8 is not None and x8.values.dtype is products.recipe.fprop else None)
        weights = self._weights(settings, values, self._seeds_in(values, settings))
        if settings.casts_weights:
            weights = cast_together(frame.backend, weights, products.dtype, True)
        if settings.casts_adapters:
            weights = cast_adapters(frame.backend, weights, products.dtype)
        # Our GEMM on a GPU adds it at almost no cost.
        residual = None if settings.has_four_bits else values[self.residual]
        targets, more = (self.outputs, ()) if residual is None else ((self.total,), (as_rows(residual),))
        is_tiled = self._is_tiled(frame, settings)
        fwd: Any = mlp_tiles.tiled_mlp_fwd if is_tiled else self.operator.fwd
        outputs, saved = fwd(frame.backend, products, operand, weights, *more)
        for register, y, meta in zip(targets, outputs, settings.outputs, strict=True):
            # A view could not be changed in place by whoever reads it.
            y = y if y is None else y.resize_(meta.shape)
            values[register] = in_dtype(y, meta.dtype) if settings.has_four_bits else y
        for register, low_rank in zip(self.low_ranks, saved.low_ranks(len(weights)), strict=True):
            values[register] = low_rank
        # Weights are in 4 bits where memory is short, and it is shortest in a block's backward.
        is_tight = frame.recomputes_to is not None and (frame.is_tight or settings.has_four_bits)
        drops_norms = frame.level is Level.NORMS or is_tight
        keeps_input = (settings.keeps_input or is_tiled) and not (self.copies and drops_norms)
        return _Saved(x if keeps_input else None, values[self.seeds], *saved)

    def backward(self, frame: Frame, settings: _Settings, saved: _Saved) -> None:
        products, dys = settings.products, [frame.grads[register] for register in self.outputs]
        frame.add_gradient(self.x, frame.grads[self.cast])
        if all(dy is None for dy in dys):
            return
        weights = self._weights(settings, frame.values, saved.seeds)
        if needs_reference_backward(dys):
            dx, *found = self._by_formula(frame, settings, saved.x, weights, dys)
        else:
            x: Input = saved.x
            is_tiled = self._is_tiled(frame, settings)
            if x is None and (settings.keeps_input or is_tiled):
                x = lambda: frame.values[self.x]().to(products.dtype)  # noqa: E731
            if settings.casts_weights and (products.need_input or is_tiled):
                weights = cast_together(frame.backend, weights, products.dtype, False)
            if settings.casts_adapters and saved.seeds is None:  # The kernels that drop out cast by themselves.
                weights = cast_adapters(frame.backend, weights, products.dtype)
            rows = [dy if dy is None else as_rows(dy) for dy in dys]
            bwd: Any = mlp_tiles.tiled_mlp_bwd if is_tiled else self.operator.bwd
            dx, *found = bwd(frame.backend, products, x, weights, saved.of_operator, rows, frame.last_use)
            dx = dx if dx is None else dx.resize_(settings.input_shape)
        # The norm that wrote the input adds a second gradient of it on its way.
        frame.add_gradient(self.copies if self.copies and frame.grads[self.x] is not None else self.x, dx)
        for register, gradient in zip(self._parameters, self._as_stored(settings, found), strict=True):
            frame.grads[register] = gradient

    def _by_formula(
        self, frame: Frame, settings: _Settings, x: Tensor | None, weights: list[Weight], dys: Sequence[Any]
    ) -> Sequence[Any]:
        products, dys = settings.products, [in_dtype(dy, settings.products.dtype) for dy in dys]
        refuse_higher_order(products.recipe.name)
        like = frame.values[self.layers[0].tensors[0]]
        x = torch.zeros(settings.input_shape, dtype=products.dtype, device=like.device) if x is None else x
        tensors = [tensor for w in weights for tensor in (w.dense(frame.backend, products.dtype), *w[1:4])]
        adapters = [weight.adapter for weight in weights]
        return self.operator.formula_gradients(
            products.kind, (x, *tensors), settings.scales, settings.needs, dys, adapters
        )

    def differentiable(self, frame: Frame, settings: _Settings) -> None:
        values, products = frame.values, settings.products
        refuse_higher_order(products.recipe.name)
        weights = self._weights(settings, values, self._seeds_in(values, settings))
        weights = [weight._replace(matrix=weight.dense(frame.backend, products.dtype)) for weight in weights]
        outputs = self.operator.formula(products.kind, in_dtype(values[self.x], products.dtype), weights)
        for register, y, meta in zip(self.outputs, outputs, settings.outputs, strict=True):
            values[register] = in_dtype(y, meta.dtype)

    def compose(self, settings: _Settings, values: list[Any]) -> None:
        products, weights = settings.products, self._weights(settings, values, None)
        outputs = self.operator(products.kind, in_dtype(values[self.x], products.dtype), weights, products.recipe.name)
        for register, y in zip(self.outputs, outputs, strict=True):
            values[register] = y
