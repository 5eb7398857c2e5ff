"""Attention as a step over a list of tokens: by the back end's kernels, by FlashAttention, or else by plain torch."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, current_flash_attention_impl, sdpa_kernel

from fusewire.kernels.attention import ScoreRule
from fusewire.plan import plain_attention
from fusewire.plan.layout import Layout
from fusewire.plan.plain_attention import Weighting, goes_by_sequence, pays_in_halves
from fusewire.plan.recompute import Level
from fusewire.plan.step import Call, Frame, Meta, Misfit, Step, needs_grad
from fusewire.runtime import capture, devices, randomness
from fusewire.runtime.tensors import in_dtype

_flash_forward, _flash_backward = (
    torch.ops.aten._flash_attention_forward.default,
    torch.ops.aten._flash_attention_backward.default,
)


class AttentionSettings(NamedTuple):
    dtype: torch.dtype
    weighting: Weighting
    # Whether torch's FlashAttention serves, and whether the back end's own kernels do.
    has_flash: bool
    has_own: bool
    # For q, k, v and the sinks.
    needs: list[bool]
    heads: int
    width: int

    def is_own(self, layout: Layout) -> bool:
        return self.has_own and layout.tiles is not None

    def is_flat(self, layout: Layout) -> bool:
        """Whether a kernel takes the list of tokens as it is. Otherwise torch's attention gets the batch's shape."""
        return self.is_own(layout) or (self.has_flash and bool(layout.lengths))

    def plain_bytes(self, layout: Layout) -> int:
        """At most what torch's attention keeps: its tensors in the batch's shape, a mask, and any scores."""
        if self.is_flat(layout):
            return 0
        pairs = layout.batch * layout.length**2
        tensors = 4 * layout.batch * layout.length * self.heads * self.width + pairs * (layout.mask is not None)
        return tensors * self.dtype.itemsize + 16 * self.heads * pairs * self.weighting.needs_scores

    def can_be_captured(self, layout: Layout, level: Level | None) -> bool:
        """A graph reads no mask, and cannot set the generator back to draw a mask again."""
        draws_again = self.weighting.dropout and level is not None and level > Level.NORMS
        return self.is_flat(layout) or (layout.rows is None and layout.mask is None and not draws_again)


class _Saved(NamedTuple):
    """All are [tokens, heads, width] for a flat kernel. Otherwise `y` has an autograd graph back to the first four."""

    q: Tensor
    k: Tensor
    v: Tensor
    sinks: Tensor | None
    y: Tensor
    log_sums: Tensor | None = None
    # Those of FlashAttention's dropout.
    seed: Tensor | None = None
    offset: Tensor | None = None


def has_flash(like: Tensor, dtype: torch.dtype, head_width: int) -> bool:
    """Whether torch's FlashAttention, which takes sequences of different lengths, serves both directions."""
    if not like.is_cuda or dtype.itemsize != 2 or not torch.backends.cuda.is_flash_attention_available():
        return False
    if current_flash_attention_impl() is not None:  # Another kernel has taken its place, and may lack a feature.
        return False
    capability = devices.gpu(like.get_device()).capability
    return capability >= 80 and head_width % 8 == 0 and head_width <= (256 if capability in (80, 90, 100) else 192)


@dataclass(eq=False)
class AttentionStep(Step):
    """Reads q, k and v as [1, heads, tokens, width], and writes [1, tokens, heads, the values' width].

    A fourth input holds the sinks, [heads]: one more logit in the denominator of each softmax. No input is changed.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # The places of the dropout and the scale among the scalars.
    dropout: int
    scale: int
    # Registers for what spares or repeats its work: the generator's state, or else a flat kernel's four results.
    random_state: int
    results: tuple[int, ...]
    # The place among the scalars of a cap, or of None. The scaled scores become `cap * tanh(scores / cap)`.
    soft_cap: int | None = None

    def __post_init__(self) -> None:
        self.kept, self.carried = (*self.inputs, *self.outputs), (self.random_state, *self.results)
        self._qkv, self._sinks = self.inputs[:3], (*self.inputs, 0)[3]
        self.sequences, self.token_axis = self._qkv, 2

    def kept_at(self, level: Level, settings: AttentionSettings) -> tuple[int, ...]:
        # FlashAttention cannot be told which dropout mask to draw again.
        return () if level is Level.ATTENTION and not settings.weighting.dropout else super().kept_at(level, settings)

    def bind(self, metas: list[Any], call: Call) -> AttentionSettings:
        registers = *self._qkv, self._sinks
        (q, k, v, sinks), needs = [metas[register] for register in registers], needs_grad(metas, registers)
        if k.shape[:3] != v.shape[:3] or q.shape[2:] != k.shape[2:] or q.shape[1] % k.shape[1]:
            raise Misfit("its queries, keys and values differ in shape")
        if call.autocast is None and not q.dtype is k.dtype is v.dtype:
            raise Misfit("its queries, keys and values differ in dtype")
        dtype, (_, heads, tokens, width) = call.autocast or q.dtype, q.shape
        if sinks is not None and sinks.shape != (heads,):
            raise Misfit("its attention does not have one sink for each head")
        weighting = self._weighting(call.scalars, width, sinks is not None)
        metas[self.outputs[0]] = metas[self.results[0]] = Meta((1, tokens, heads, v.shape[3]), dtype, any(needs))
        # A second derivative through sinks takes plain torch, which would draw another dropout mask.
        suits_flash = weighting.soft_cap is None and v.shape[3] <= width and not (sinks and weighting.dropout)
        by_flash = suits_flash and has_flash(call.like, dtype, width)
        suits_own = v.shape[3] == width and not weighting.dropout and weighting.scale > 0
        by_own = suits_own and call.kernels().has_attention(call.like.get_device(), dtype, width, by_flash)
        return AttentionSettings(dtype, weighting, by_flash, by_own, needs, heads, width)

    def _weighting(self, scalars: Sequence[Any], width: int, has_sinks: bool) -> Weighting:
        p, scale = scalars[self.dropout] or 0.0, scalars[self.scale]
        cap = None if self.soft_cap is None else scalars[self.soft_cap]
        if not (isinstance(p, (int, float)) and 0 <= p < 1 and (scale is None or isinstance(scale, (int, float)))):
            raise Misfit("its attention's dropout or scale is not a plain number")
        if cap is not None and not (isinstance(cap, (int, float)) and 0 < cap < torch.inf):
            raise Misfit("its attention's soft cap is not a positive number")
        return Weighting(width**-0.5 if scale is None else float(scale), cap and float(cap), has_sinks, float(p))

    def _read(self, frame: Frame, settings: AttentionSettings) -> tuple[list[Tensor], Tensor | None]:
        """q, k and v as [1, tokens, heads, width], and the sinks."""
        values = frame.values
        return [in_dtype(values[r], settings.dtype).transpose(1, 2) for r in self._qkv], values[self._sinks]

    def forward(self, frame: Frame, settings: AttentionSettings) -> _Saved:
        values, (inputs, sinks) = frame.values, self._read(frame, settings)
        if not settings.is_flat(_layout_of(frame)):
            return self._through_autograd(frame, settings, inputs, sinks)
        q, k, v = [x[0] for x in inputs]
        if values[self.results[0]] is None:
            for register, result in zip(self.results, _flat_attention(frame, settings, q, k, v, sinks), strict=False):
                values[register] = result
        saved = _Saved(q, k, v, sinks, *[values[register] for register in self.results])
        values[self.outputs[0]] = saved.y[None]
        return saved

    def _through_autograd(
        self, frame: Frame, settings: AttentionSettings, inputs: list[Tensor], sinks: Tensor | None
    ) -> _Saved:
        """Torch's attention picks among kernels whose backward only autograd knows, so it gets a graph of its own."""
        layout, earlier, draws = _layout_of(frame), frame.values[self.random_state], settings.weighting.dropout > 0
        by_sequence = goes_by_sequence(layout, settings.weighting, inputs[0])
        inputs = [x if by_sequence else layout.unpacked(x) for x in inputs]
        q, k, v = [x.detach().requires_grad_(needed) for x, needed in zip(inputs, settings.needs, strict=False)]
        sinks = None if sinks is None else sinks.detach().requires_grad_(settings.needs[3])
        if draws and frame.level is not None and not frame.saves:
            frame.values[self.random_state] = randomness.generator_of(q).get_state()
        with randomness.drawing_from(earlier, q), capture.drawing(draws), torch.enable_grad():
            if frame.is_tight and frame.saves and not by_sequence and pays_in_halves(k, layout, settings.weighting):
                y = plain_attention.attend_in_halves((q, k, v), layout, settings.weighting)
            else:
                y = plain_attention.attend((q, k, v), sinks, layout, by_sequence, settings.weighting)
        frame.values[self.outputs[0]] = y.detach() if by_sequence else layout.packed(y.detach())
        return _Saved(q, k, v, sinks, y)

    def differentiable(self, frame: Frame, settings: AttentionSettings) -> None:
        layout, (inputs, sinks) = _layout_of(frame), self._read(frame, settings)
        draws = settings.weighting.dropout > 0
        if draws and settings.has_flash and layout.lengths and sinks is None:
            q, k, v = [x[0] for x in inputs]
            frame.values[self.outputs[0]] = _flash_attention(layout, settings, q, k, v, None)[0][None]
            return
        by_sequence = settings.is_flat(layout) or goes_by_sequence(layout, settings.weighting, inputs[0])
        inputs = [x if by_sequence else layout.unpacked(x) for x in inputs]
        # Only the plainest of torch's kernels has a second derivative, but it would draw other masks.
        with contextlib.nullcontext() if draws else sdpa_kernel(SDPBackend.MATH):
            y = plain_attention.attend(inputs, sinks, layout, by_sequence, settings.weighting)
        frame.values[self.outputs[0]] = y if by_sequence else layout.packed(y)

    def backward(self, frame: Frame, settings: AttentionSettings, saved: _Saved) -> None:
        layout = _layout_of(frame)
        if (dy := in_dtype(frame.grads[self.outputs[0]], settings.dtype)) is None or not any(settings.needs):
            return
        found: list[Any]
        if settings.is_flat(layout):
            *found, dsinks = _flat_gradients(frame, settings, dy[0], saved)
            found = [dx[None] for dx in found]
        else:
            by_sequence = goes_by_sequence(layout, settings.weighting, dy)
            leaves: Any = list(itertools.compress((saved.q, saved.k, saved.v, saved.sinks), settings.needs))
            dy = dy if by_sequence else layout.unpacked(dy)
            each = iter(torch.autograd.grad(saved.y, leaves, dy, retain_graph=not frame.last_use))
            *found, dsinks = [next(each) if needed else None for needed in settings.needs]
            found = [dx if dx is None or by_sequence else layout.packed(dx) for dx in found]
        for register, dx, needed in zip(self._qkv, found, settings.needs, strict=False):
            frame.add_gradient(register, dx.transpose(1, 2) if needed else None)
        frame.add_gradient(self._sinks, dsinks)


def _layout_of(frame: Frame) -> Layout:
    assert frame.layout is not None
    return frame.layout


def _flat_attention(
    frame: Frame, settings: AttentionSettings, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> Sequence[Tensor]:
    """The fields of `_Saved` from `y` on."""
    if settings.is_own(layout := _layout_of(frame)):
        return frame.backend.attention_fwd(q, k, v, sinks, layout.tiles, _rule(layout, settings))
    with capture.drawing(settings.weighting.dropout > 0):
        return _flash_attention(layout, settings, q, k, v, sinks)


def _flat_gradients(frame: Frame, settings: AttentionSettings, dy: Tensor, saved: _Saved) -> Sequence[Any]:
    """Those of q, k and v, and that of the sinks if it is needed."""
    layout, (q, k, v, sinks, y, log_sums, seed, offset) = _layout_of(frame), saved
    assert log_sums is not None
    sinks = sinks if settings.needs[3] else None
    if settings.is_own(layout):
        return frame.backend.attention_bwd(dy, q, k, v, sinks, y, log_sums, layout.tiles, _rule(layout, settings))
    tensors = _as_wide_as(q, dy), q, k, _as_wide_as(q, v), _as_wide_as(q, y), log_sums
    dq, dk, dv = _flash_backward(*tensors, *_spans(layout, settings), seed, offset, **_options(layout, settings))
    dsinks = None
    if sinks is not None:
        means = (dy.float() * y).sum(2).T
        dsinks = -((sinks.float()[:, None] - log_sums).exp() * means).sum(1).to(sinks.dtype)
    return dq, dk, dv[..., : v.shape[2]].contiguous(), dsinks


def _flash_attention(
    layout: Layout, settings: AttentionSettings, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None
) -> Sequence[Tensor]:
    """With the sinks in its result and its log-sums, which are [heads, tokens], its backward needs no other change."""
    arguments = q, k, _as_wide_as(q, v), *_spans(layout, settings), False
    y, log_sums, seed, offset, _ = _flash_forward(*arguments, **_options(layout, settings))
    y = y[..., : v.shape[2]].contiguous()
    if sinks is not None:
        column = sinks.float()[:, None]
        y, log_sums = y.mul_((log_sums - column).sigmoid().T[..., None]), log_sums.logaddexp(column)
    return y, log_sums, seed, offset


def _as_wide_as(q: Tensor, x: Tensor) -> Tensor:
    """FlashAttention takes heads of one width, so narrower values get zeros."""
    return x if x.shape[2] == q.shape[2] else F.pad(x, (0, q.shape[2] - x.shape[2]))


def _rule(layout: Layout, settings: AttentionSettings) -> ScoreRule:
    return ScoreRule(settings.weighting.scale, settings.weighting.soft_cap, layout.window[0])


def _spans(layout: Layout, settings: AttentionSettings) -> tuple[Any, ...]:
    return (
        layout.cu_seqlens,
        layout.cu_seqlens,
        layout.longest,
        layout.longest,
        settings.weighting.dropout,
        layout.causal,
    )


def _options(layout: Layout, settings: AttentionSettings) -> dict[str, Any]:
    left, right = layout.window
    return {"scale": settings.weighting.scale, "window_size_left": left, "window_size_right": right}
