"""A norm as a step: after a residual add and its dropout, and before products that read it."""

import contextlib
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire import kernels
from fusewire.kernels.operands import Operand, QuantizedTensor
from fusewire.ops.norm import normalize
from fusewire.ops.norm_autograd import NORM, gradient_dtypes
from fusewire.plan.recompute import Level
from fusewire.plan.step import Call, Frame, Meta, Misfit, Step, needs_grad
from fusewire.quant.recipe import RECIPES
from fusewire.runtime.internals import checkpoints_selectively, without_dispatch_modes
from fusewire.runtime.tensors import empty_like, in_dtype, promoted


@dataclass(frozen=True)
class Formula:
    """What a norm module computes. `weight` and `bias` name its parameters."""

    kind: str
    weight: str | None
    bias: str | None
    eps: float
    weight_offset: float = 0.0
    axis: int | None = None
    # The normalised shape, or None for the last dimension at any width.
    shape: tuple[int, ...] | None = None
    # The ranks of input at which a probe has confirmed it, or None for all.
    ranks: tuple[int, ...] | None = None
    # If the module takes a second tensor, and multiplies its result by a function of that: "silu" or "sigmoid".
    gate: str | None = None
    _dtypes: dict[Any, torch.dtype] = field(default_factory=dict, compare=False, init=False)

    @property
    def is_gated(self) -> bool:
        return self.gate is not None

    @property
    def is_plain_rms(self) -> bool:
        return self.kind == "rms_norm" and self.weight is not None and not self.weight_offset

    @property
    def label(self) -> str:
        notes = [f"{self.weight_offset:g} + weight"] * bool(self.weight_offset) + ["axis 1"] * bool(self.axis)
        notes += ["gated"] * self.is_gated
        return f"{self.kind} ({', '.join(notes)})" if notes else self.kind

    def result_dtype(self, module: Any, x: Meta, parameters: list[Any], call: Call) -> torch.dtype:
        """Norms differ in where they cast, so the module's own forward is asked, once per mix of dtypes."""
        rank, shape = len(x.shape), self.shape or x.shape[-1:]
        start = self.axis or rank - len(shape)
        if self.ranks is not None and rank not in self.ranks:
            raise Misfit(f"its formula is not confirmed for inputs of {rank} dimensions")
        if not shape or start < 0 or x.shape[start : start + len(shape)] != shape:
            raise Misfit("its input does not have the normalised shape")
        if self.kind != "poly_norm" and any(meta is not None and meta.shape != shape for meta in parameters):
            raise Misfit("its parameters do not have the normalised shape")
        key = x.dtype, *[meta and meta.dtype for meta in parameters], call.autocast, call.like.is_cuda
        compiling = torch.compiler.is_compiling()
        if not compiling and key in self._dtypes:
            return self._dtypes[key]
        # Selective checkpointing counts operations, and its second pass would not repeat these.
        with torch.no_grad(), without_dispatch_modes() if checkpoints_selectively() else contextlib.nullcontext():
            row = call.like.new_ones((1,) * start + shape + (1,) * (rank - start - len(shape)), dtype=x.dtype)
            dtype = type(module).forward(module, *[row] * (1 + self.is_gated)).dtype
        if not compiling:
            self._dtypes[key] = dtype
        return dtype


class _Settings(NamedTuple):
    shape: tuple[int, ...]
    # As the kernels take them: width, inner, center, eps, weight_offset, dropout_p.
    options: tuple[Any, ...]
    dtype: torch.dtype
    # Those of the copies that products read.
    narrow: torch.dtype | None
    format: torch.dtype | None
    keeps_terms: bool
    needs: list[bool]
    gradient_dtypes: tuple[Any, Any]
    backend: str
    # The shapes of the two terms, if they differ.
    broadcast: tuple[Any, Any] | None


class _Saved(NamedTuple):
    """The norm's input is `x`, or `x + addend`."""

    x: Tensor
    addend: Tensor | None = None
    seed: Tensor | None = None


@dataclass(eq=False)
class NormStep(Step):
    """`y = norm(total)`, with `total = dropout(x) + residual` if there is a residual."""

    formula: Formula
    module: int
    x: int
    weight: int
    bias: int
    y: int
    # A register for the copies of `y` that products read, and in backward for a second term of its gradient.
    copies: int
    residual: int = 0
    total: int = 0
    # Places among the scalars: the dropout's probability, and the precision of any products that read `y`.
    dropout: int = 0
    feeds: int | None = None
    # Whether nothing else reads `y`, which can then be in the products' dtype.
    only_feeds: bool = False
    # Whether a later add reads `x`, and whether an earlier norm has saved the residual for backward.
    is_forked: bool = False
    residual_is_saved: bool = False
    # A register for the dropout's seed.
    carried: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self.inputs = self.x, self.residual, self.weight, self.bias
        self.outputs, self.kept = (self.y, self.total), (self.x, self.total)
        self.always_composes = self.formula.axis is not None  # A norm of channels has its operator's own autograd.

    def kept_at(self, level: Level, settings: _Settings) -> tuple[int, ...]:
        return (self.total or self.x,) if level <= Level.NORMS else self.carried

    def bind(self, metas: list[Any], call: Call) -> _Settings:
        formula, x, residual = self.formula, metas[self.x], metas[self.residual]
        needs, p = needs_grad(metas, self.inputs), call.scalars[self.dropout] or 0.0
        if x is None or (self.residual and (residual is None or not x.shape or not residual.shape)):
            raise Misfit("its add is not one of two tensors with dimensions")
        broadcast = None
        if residual is not None and residual.shape != x.shape:
            broadcast, x = (
                (x.shape, residual.shape),
                x._replace(shape=tuple(torch.broadcast_shapes(x.shape, residual.shape))),
            )
            if p and x.shape != broadcast[0]:
                raise Misfit("its dropout acts on a tensor that the add broadcasts")
        if not isinstance(p, (int, float)) or not 0 <= p <= 1:
            raise Misfit(f"its dropout has a probability of {p}")
        total = x if residual is None else Meta(x.shape, promoted(x.dtype, residual.dtype), needs[0] or needs[1])
        dtype = formula.result_dtype(call.modules[self.module], total, [metas[self.weight], metas[self.bias]], call)
        if formula.is_gated and dtype is not x.dtype:
            raise Misfit("its gated norm does not return its input's dtype")
        shape, narrow, format = formula.shape or x.shape[-1:], None, None
        if self.feeds is not None:
            dtype = call.autocast or dtype if self.only_feeds else dtype
            narrow, format = (
                None if call.autocast is dtype else call.autocast,
                RECIPES[call.precision(self.feeds)].fprop,
            )
        if len(shape) != 1 or not call.kernels().can_quantize(shape[0], 1):
            narrow = format = None
        metas[self.y] = Meta(x.shape, dtype, any(needs))
        if residual is not None:
            metas[self.total] = total
        # A float32 sum takes twice the memory of its 16-bit term, and its other term is saved anyway.
        keeps_terms = (
            call.kernels().NORM_SUMS_TERMS
            and self.residual_is_saved
            and not (p or broadcast)
            and x.dtype is not total.dtype is residual.dtype
        )
        options = math.prod(shape), 1, formula.kind == "layer_norm", formula.eps, formula.weight_offset, float(p)
        dtypes = gradient_dtypes(x.dtype, residual and residual.dtype, needs, p > 0)
        return _Settings(shape, options, dtype, narrow, format, keeps_terms, needs, dtypes, call.backend, broadcast)

    def forward(self, frame: Frame, settings: _Settings) -> _Saved:
        x, residual, weight, bias = [frame.values[register] for register in self.inputs]
        options = settings.options
        if settings.broadcast:
            x, residual = torch.broadcast_tensors(x, residual)
        seed = frame.seed(self.carried[0], x, options[5]) if options[5] else None
        more = {}
        if settings.narrow or settings.format:
            more["copies"] = frame.values[self.copies] = Operand(
                settings.narrow and empty_like(x, settings.narrow),
                settings.format and QuantizedTensor.empty(x, x.numel() // options[0], options[0], settings.format),
            )
        y, total, _, _ = frame.backend.norm_fwd(x, residual, weight, bias, seed, *options, settings.dtype, None, **more)
        frame.values[self.y] = y
        if residual is None:
            return _Saved(x)
        frame.values[self.total] = total
        return _Saved(residual, x) if settings.keeps_terms else _Saved(frame.values[self.total], seed=seed)

    def offer_output(self, frame: Frame, settings: _Settings, saved: _Saved) -> None:
        terms = (saved.x, None) if saved.addend is None else (saved.addend, saved.x)
        arguments = *terms, frame.values[self.weight], frame.values[self.bias], None, *settings.options[:-1], 0.0
        norm_fwd = frame.backend.norm_fwd
        frame.values[self.y] = lambda: norm_fwd(*arguments, settings.dtype, None)[0]

    def backward(self, frame: Frame, settings: _Settings, saved: _Saved) -> None:
        (x, addend, seed), weight, bias = saved, frame.values[self.weight], frame.values[self.bias]
        # The kernel adds the gradient that the norm's input has from its other readers, which spares a pass.
        summed = self.total or self.x
        terms = {} if addend is None else {"addend": addend}
        if frame.backend.NORM_SUMS_TERMS and frame.grads[self.copies] is not None:
            terms["second_dy"] = frame.grads[self.copies]
        else:
            frame.add_gradient(self.y, frame.grads[self.copies])
        dy, dsum = in_dtype(frame.grads[self.y], settings.dtype), in_dtype(frame.grads[summed], x.dtype)
        frame.grads[self.copies] = frame.grads[summed] = None
        arguments = x, dy, dsum, weight, bias, seed, *settings.options, *settings.gradient_dtypes, settings.needs[2:]
        function = (kernels.load("reference") if dy is None else frame.backend).norm_bwd
        dx, dresidual, frame.grads[self.weight], frame.grads[self.bias] = function(*arguments, **terms)
        dresidual = dx if settings.needs[1] and settings.gradient_dtypes[1] is None else dresidual
        if settings.broadcast:
            dx, dresidual = (
                d if d is None else d.sum_to_size(s) for d, s in zip((dx, dresidual), settings.broadcast, strict=True)
            )
        frame.add_gradient(self.x, dx)
        frame.add_gradient(self.residual, dresidual)

    def differentiable(self, frame: Frame, settings: _Settings) -> None:
        x, p = frame.values[self.x], settings.options[5]
        if p:
            frame.values[self.x] = frame.backend.dropout_add(x, frame.seed(self.carried[0], x, p), p)
        self.compose(settings._replace(options=(*settings.options[:5], 0.0)), frame.values)
        frame.values[self.x] = x

    def compose(self, settings: _Settings, values: list[Any]) -> None:
        x, residual, weight, bias = [values[register] for register in self.inputs]
        _, _, center, eps, offset, p = settings.options
        if settings.broadcast:
            x, residual = torch.broadcast_tensors(x, residual)
        if self.is_forked and settings.needs[0] and settings.backend != "reference" and torch.compiler.is_compiling():
            from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to load, unless the compiler has.

            # The compiler fails on a symbolic float that an autograd function uses in both directions.
            options = (*settings.options[:3], guard_scalar(eps), guard_scalar(offset), 0.0)
            values[self.y], values[self.x] = _Fork.apply(x, weight, bias, settings.backend, options, settings.dtype)
            return
        more = {"axis": self.formula.axis, "weight_offset": offset, "dropout_p": p, "dtype": settings.dtype}
        values[self.y], total = normalize(x, residual, settings.shape, weight, bias, eps, center, **more)[:2]
        if self.total:
            values[self.total] = total


class _Fork(torch.autograd.Function):
    """A norm that also returns its input, so that under `torch.compile` its kernel adds the residual's gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, backend: str, options: Any, dtype: torch.dtype) -> Any:
        ctx.save_for_backward(x, weight, bias)
        ctx.backend, ctx.options = backend, options
        return NORM.forward_op(backend, x, None, weight, bias, None, *options, dtype, None)[0], x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dalias: Tensor) -> Any:  # type: ignore[override]
        x, weight, bias = ctx.saved_tensors
        dx, _, dweight, dbias = NORM.backward_op(
            ctx.backend, x, dy, dalias, weight, bias, None, *ctx.options, x.dtype, None, ctx.needs_input_grad[1:3]
        )
        return dx, dweight, dbias, None, None, None
