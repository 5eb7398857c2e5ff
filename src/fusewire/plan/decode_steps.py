"""A block's steps for generation, where each row has one new token and the earlier ones are in the frame's `memory`."""

import functools
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

from fusewire.kernels.attention import ScoreRule
from fusewire.kernels.decoding import Movable, ThinLayer
from fusewire.plan.attention_step import AttentionSettings, AttentionStep
from fusewire.plan.product_step import ProductStep
from fusewire.plan.program import Program
from fusewire.plan.recurrent_steps import ConvStep, DeltaRuleStep
from fusewire.plan.step import Call, Frame, Misfit, Step
from fusewire.runtime.tensors import as_rows, in_dtype

# With more rows, or a higher rank, the usual products are the faster.
_MOST_THIN_ROWS, _MOST_THIN_RANK = 128, 64


class Memory(NamedTuple):
    """What one block has kept of the earlier tokens. `kernels.decoding` has the shapes."""

    keys: Movable
    conv: Movable
    recurrent: Movable
    # How many earlier keys a token sees, or None for all.
    window: int | None
    slots: Any = None

    @property
    def movables(self) -> tuple[Movable, Movable, Movable]:
        return self.keys, self.conv, self.recurrent


@dataclass(eq=False)
class CachedAttentionStep(AttentionStep):
    def bind(self, metas: list[Any], call: Call) -> AttentionSettings:
        settings = super().bind(metas, call)
        if settings.weighting.dropout or metas[self.inputs[1]].shape != metas[self.inputs[2]].shape:
            raise Misfit("its attention has dropout, or values of another width than its keys")
        return settings

    def forward(self, frame: Frame, settings: AttentionSettings) -> Any:
        q, k, v = [in_dtype(frame.values[register], settings.dtype)[0].transpose(0, 1) for register in self.inputs[:3]]
        memory, sinks = frame.memory, frame.values[(*self.inputs, 0)[3]]
        rule = ScoreRule(settings.weighting.scale, settings.weighting.soft_cap, memory.window)
        y = frame.backend.decode_attention(q, k, v, sinks, memory.keys, memory.slots, rule)
        frame.values[self.outputs[0]] = y[None]


@dataclass(eq=False)
class CachedConvStep(ConvStep):
    def forward(self, frame: Frame, settings: Any) -> Any:
        x, weight, bias = [frame.values[register] for register in self.inputs]
        y = frame.backend.decode_conv(x[0], weight[:, 0], bias, frame.memory.conv, self.activation)
        frame.values[self.outputs[0]] = y[None]


@dataclass(eq=False)
class CachedDeltaRuleStep(DeltaRuleStep):
    def forward(self, frame: Frame, settings: Any) -> Any:
        qkv, g, beta = [frame.values[register][0] for register in self.inputs]
        y = frame.backend.decode_delta_rule(*self.heads.split(qkv), g, beta, frame.memory.recurrent)
        frame.values[self.outputs[0]] = y[None]


@dataclass(eq=False)
class ThinProductStep(ProductStep):
    def forward(self, frame: Frame, settings: Any) -> Any:
        values, x = frame.values, as_rows(frame.values[self.x])
        is_plain = not settings.has_four_bits and not any(adapter.p for adapter in settings.adapters)
        layers = [ThinLayer(*weight[:5]) for weight in self._weights(settings, values, None)] if is_plain else []
        if not layers or len(x) > _MOST_THIN_ROWS or not all(map(_is_thin, layers)):
            return super().forward(frame, settings)
        narrow = (values[self.copies] or (None,))[0]
        x, residual = in_dtype(x if narrow is None else as_rows(narrow), settings.products.dtype), values[self.residual]
        if self.kind is not None:
            (x,), layers = frame.backend.thin_products(x, layers[:-1], self.kind, None), layers[-1:]
        outputs = frame.backend.thin_products(x, layers, None, None if residual is None else as_rows(residual))
        targets = self.outputs if residual is None else (self.total,)
        for register, y, meta in zip(targets, outputs, settings.outputs, strict=True):
            values[register] = y.view(meta.shape)
        return None


def _is_thin(layer: ThinLayer) -> bool:
    are_contiguous = all(tensor is None or tensor.is_contiguous() for tensor in layer[:4])
    return are_contiguous and (layer.lora_a is None or len(layer.lora_a) <= _MOST_THIN_RANK)


_FOR_DECODING: dict[type, Any] = {
    AttentionStep: CachedAttentionStep,
    ConvStep: CachedConvStep,
    DeltaRuleStep: CachedDeltaRuleStep,
    ProductStep: ThinProductStep,
}


@functools.lru_cache(maxsize=256)
def for_decoding(program: Program) -> Program:
    """A whole block's program, with the hidden states as its only output."""

    def converted(step: Any) -> Step:
        kind = _FOR_DECODING.get(type(step))
        return step if kind is None else kind(**{field.name: getattr(step, field.name) for field in fields(step)})

    return Program(list(map(converted, program.steps)), program.registers, program.inputs, (), program.outputs[:1], 1)
