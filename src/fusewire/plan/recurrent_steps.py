"""The parts of a gated delta net as steps, over a list of tokens: its convolution, gates, recurrence and norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.kernels.delta_rule import DeltaRuleKept
from fusewire.plan.norm_step import Formula
from fusewire.plan.step import Call, Frame, Meta, Misfit, Step, needs_grad
from fusewire.runtime.tensors import in_dtype


class Heads(NamedTuple):
    keys: int
    key_width: int
    values: int
    value_width: int

    def split(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Views of the queries, keys and values that lie side by side along the last axis."""
        q, k, v = qkv.split([self.keys * self.key_width] * 2 + [self.values * self.value_width], -1)
        return q.unflatten(-1, (self.keys, -1)), k.unflatten(-1, (self.keys, -1)), v.unflatten(-1, (self.values, -1))


class _Settings(NamedTuple):
    needs: list[bool]
    output: Meta


class _KernelStep(Step):
    """Its back end's functions are plain operators on the reference, so `forward` can be differentiated there."""

    def differentiable(self, frame: Frame, settings: _Settings) -> None:
        self.forward(frame, settings)

    def _settings(self, metas: list[Any], shape: tuple[int, ...], dtype: torch.dtype) -> _Settings:
        needs = needs_grad(metas, self.inputs)
        metas[self.outputs[0]] = Meta(shape, dtype, any(needs))
        return _Settings(needs, metas[self.outputs[0]])

    def _gradient(self, frame: Frame, settings: _Settings) -> Tensor | None:
        return in_dtype(frame.grads[self.outputs[0]], settings.output.dtype) if any(settings.needs) else None

    def _add_gradients(self, frame: Frame, settings: _Settings, found: Sequence[Any], shapes: Sequence[Any]) -> None:
        for register, dx, shape, need in zip(self.inputs, found, shapes, settings.needs, strict=False):
            frame.add_gradient(register, dx.reshape(shape) if need else None)


def _in_sequences(frame: Frame, *tensors: Tensor) -> tuple[list[Tensor], Tensor | None]:
    """From [1, tokens, ...] to a list of tokens and its `cu_seqlens`, or to a batch whose rows are the sequences."""
    layout = frame.layout
    assert layout is not None
    if layout.rows is None:
        return [x.reshape(layout.batch, layout.length, *x.shape[2:]) for x in tensors], None
    return [x[0] for x in tensors], layout.cu_seqlens


class _ConvSaved(NamedTuple):
    x: Tensor


@dataclass(eq=False)
class ConvStep(_KernelStep):
    """Reads [1, tokens, channels], a weight of [channels, 1, width], and a bias."""

    activation: str | None
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        self.kept = self.sequences = self.inputs[:1]

    def bind(self, metas: list[Any], call: Call) -> _Settings:
        x, weight, bias = [metas[register] for register in self.inputs]
        if weight.shape[:-1] != (x.shape[2], 1) or (bias is not None and bias.shape != x.shape[2:]):
            raise Misfit("its convolution does not have one filter for each channel")
        return self._settings(metas, x.shape, x.dtype)

    def forward(self, frame: Frame, settings: _Settings) -> _ConvSaved:
        x, weight, bias = [frame.values[register] for register in self.inputs]
        (rows,), cu_seqlens = _in_sequences(frame, x)
        y, _ = frame.backend.conv_fwd(rows, weight[:, 0], bias, cu_seqlens, None, self.activation, False)
        frame.values[self.outputs[0]] = y.view(x.shape)
        return _ConvSaved(x)

    def backward(self, frame: Frame, settings: _Settings, saved: _ConvSaved) -> None:
        if (dy := self._gradient(frame, settings)) is not None:
            weight, bias = [frame.values[register] for register in self.inputs[1:]]
            rows, cu_seqlens = _in_sequences(frame, saved.x, dy)
            options = cu_seqlens, None, self.activation, [*settings.needs, False]
            found = frame.backend.conv_bwd(*rows, None, weight[:, 0], bias, *options)
            self._add_gradients(frame, settings, found, (dy.shape, weight.shape, -1))


class _GatesSaved(NamedTuple):
    a: Tensor
    b: Tensor


@dataclass(eq=False)
class DecayGatesStep(_KernelStep):
    """Reads `a` and `b` as [1, tokens, heads], then `A_log` and `dt_bias`. Writes `g` and `beta`."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        self.kept = self.inputs[:2]

    def bind(self, metas: list[Any], call: Call) -> _Settings:
        a, b, a_log, dt_bias = [metas[register] for register in self.inputs]
        if not (a.shape == b.shape and a.shape[2:] == a_log.shape == dt_bias.shape):
            raise Misfit("its gates do not have one value for each head")
        metas[self.outputs[1]] = b
        return self._settings(metas, a.shape, torch.float32)

    def forward(self, frame: Frame, settings: _Settings) -> _GatesSaved:
        a, b, *weights = [frame.values[register] for register in self.inputs]
        for register, y in zip(self.outputs, frame.backend.decay_gates_fwd(a[0], b[0], *weights), strict=True):
            frame.values[register] = y[None]
        return _GatesSaved(a, b)

    def backward(self, frame: Frame, settings: _Settings, saved: _GatesSaved) -> None:
        given = [frame.grads[register] for register in self.outputs]
        if any(settings.needs) and any(dy is not None for dy in given):
            rows = [(torch.zeros_like(saved.a) if x is None else x)[0] for x in (*saved, *given)]
            found = frame.backend.decay_gates_bwd(*rows, *[frame.values[r] for r in self.inputs[2:]], settings.needs)
            self._add_gradients(frame, settings, found, (saved.a.shape, saved.b.shape, -1, -1))


class _DeltaSaved(NamedTuple):
    qkv: Tensor
    g: Tensor
    beta: Tensor
    states: Tensor | None = None
    errors: Tensor | None = None


@dataclass(eq=False)
class DeltaRuleStep(_KernelStep):
    """Reads queries, keys and values side by side, then `g` and `beta`. Writes [1, tokens, heads, width]."""

    heads: Heads
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        self.kept = self.sequences = self.inputs
        self._scale = self.heads.key_width**-0.5

    def bind(self, metas: list[Any], call: Call) -> _Settings:
        (qkv, g, beta), (keys, key_width, values, value_width) = [metas[r] for r in self.inputs], self.heads
        if qkv.shape[2] != 2 * keys * key_width + values * value_width or not g.shape[2] == beta.shape[2] == values:
            raise Misfit("a layer's width has changed")
        return self._settings(metas, (*qkv.shape[:2], values, value_width), qkv.dtype)

    def inner_bytes(self, settings: _Settings) -> int:
        return 3 * math.prod(settings.output.shape) * settings.output.dtype.itemsize

    def forward(self, frame: Frame, settings: _Settings) -> _DeltaSaved:
        given = [frame.values[register] for register in self.inputs]
        (qkv, g, beta), cu_seqlens = _in_sequences(frame, *given)
        arguments = *self.heads.split(qkv), g, beta, cu_seqlens, None, self._scale, True
        y, _, kept = frame.backend.delta_rule_fwd(*arguments, keep=frame.saves)
        frame.values[self.outputs[0]] = y.view(1, -1, *settings.output.shape[2:])
        return _DeltaSaved(*given, *kept or ())

    def backward(self, frame: Frame, settings: _Settings, saved: _DeltaSaved) -> None:
        if (dy := self._gradient(frame, settings)) is not None:
            (qkv, g, beta, dy), cu_seqlens = _in_sequences(frame, saved.qkv, saved.g, saved.beta, dy)
            kept = None if saved.states is None or saved.errors is None else DeltaRuleKept(saved.states, saved.errors)
            dqkv, arguments = qkv.new_empty(qkv.shape), (*self.heads.split(qkv), g, beta, cu_seqlens, None, dy, None)
            found = frame.backend.delta_rule_bwd(*arguments, kept, self._scale, True, into=self.heads.split(dqkv))
            shapes = saved.qkv.shape, saved.g.shape, saved.beta.shape
            self._add_gradients(frame, settings, (dqkv, found.g, found.beta), shapes)


class _NormSaved(NamedTuple):
    x: Tensor
    gate: Tensor


@dataclass(eq=False)
class GatedNormStep(_KernelStep):
    """Reads x and its gate as [1, tokens, heads, width], and an RMS norm's weight."""

    formula: Formula
    module: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __post_init__(self) -> None:
        self.kept = self.inputs[:2]

    def bind(self, metas: list[Any], call: Call) -> _Settings:
        x, gate, weight = [metas[register] for register in self.inputs]
        if gate.shape != x.shape:
            raise Misfit("the two sides of its gate differ in shape")
        return self._settings(metas, x.shape, self.formula.result_dtype(call.modules[self.module], x, [weight], call))

    def forward(self, frame: Frame, settings: _Settings) -> _NormSaved:
        x, gate, weight = [frame.values[register] for register in self.inputs]
        options = self.formula.eps, self.formula.gate, settings.output.dtype
        frame.values[self.outputs[0]] = frame.backend.gated_norm_fwd(x[0], gate[0], weight, *options)[None]
        return _NormSaved(x, gate)

    def backward(self, frame: Frame, settings: _Settings, saved: _NormSaved) -> None:
        if (dy := self._gradient(frame, settings)) is not None:
            options = frame.values[self.inputs[2]], self.formula.eps, self.formula.gate, settings.needs
            found = frame.backend.gated_norm_bwd(saved.x[0], dy[0], saved.gate[0], *options)
            self._add_gradients(frame, settings, found, (dy.shape, dy.shape, -1))
