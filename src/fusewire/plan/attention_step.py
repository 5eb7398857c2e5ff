"""Attention as a step, over a list of tokens. The kernels are torch's, but for plain causal attention on Hopper."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire import kernels
from fusewire.kernels import Backend
from fusewire.plan.layout import Layout
from fusewire.plan.step import Call, Meta, Misfit, Step, add_gradient, needs_grad
from fusewire.runtime import devices
from fusewire.runtime.tensors import in_dtype

_flash_forward, _flash_backward = (
    torch.ops.aten._flash_attention_forward.default,
    torch.ops.aten._flash_attention_backward.default,
)


class _Settings(NamedTuple):
    dtype: torch.dtype
    p: float
    scale: float | None
    has_flash: bool
    # The scale of the Triton kernels, or None if they do not serve.
    own_scale: float | None
    needs: list[bool]


def has_flash(like: Tensor, dtype: torch.dtype, head_width: int) -> bool:
    """Whether torch's FlashAttention, which takes sequences of different lengths, serves both directions."""
    if not like.is_cuda or dtype.itemsize != 2 or not torch.backends.cuda.is_flash_attention_available():
        return False
    capability = devices.gpu(like.get_device()).capability
    return capability >= 80 and head_width % 8 == 0 and head_width <= (256 if capability in (80, 90, 100) else 192)


@dataclass
class AttentionStep(Step):
    """Reads q, k and v as [1, heads, tokens, width], and writes [1, tokens, heads, width]."""

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    # The register that holds the `Layout`, and the places of the dropout and the scale among the scalars.
    layout: int
    dropout: int
    scale: int
    # One register, for what spares or repeats its work: FlashAttention's results, or else the generator's state.
    carried: tuple[int, ...]

    def __post_init__(self) -> None:
        self.kept = *self.inputs, *self.outputs

    def bind(self, metas: list[Any], call: Call) -> _Settings:
        q, k, v = [metas[register] for register in self.inputs]
        p, scale, needs = call.scalars[self.dropout] or 0.0, call.scalars[self.scale], needs_grad(metas, self.inputs)
        if k.shape != v.shape or q.shape[2:] != k.shape[2:] or q.shape[1] % k.shape[1]:
            raise Misfit("its queries, keys and values differ in width")
        if call.autocast is None and not q.dtype is k.dtype is v.dtype:
            raise Misfit("its queries, keys and values differ in dtype")
        if not (isinstance(p, (int, float)) and 0 <= p < 1 and (scale is None or isinstance(scale, (int, float)))):
            raise Misfit("its attention's dropout or scale is not a plain number")
        dtype, (_, heads, tokens, width) = call.autocast or q.dtype, q.shape
        metas[self.outputs[0]] = Meta((1, tokens, heads, width), dtype, any(needs))
        triton: Any = call.backend == "triton" and kernels.load("triton")
        factor = width**-0.5 if scale is None else float(scale)
        is_served = triton and not p and factor > 0 and triton.has_attention(call.like.get_device(), dtype, width)
        own_scale = factor if is_served else None
        return _Settings(dtype, float(p), scale, has_flash(call.like, dtype, width), own_scale, needs)

    def forward(self, backend: Backend, settings: _Settings, registers: list[Any]) -> tuple[Any, ...]:
        layout, earlier = registers[self.layout], registers[self.carried[0]]
        inputs = [in_dtype(registers[register], settings.dtype).transpose(1, 2) for register in self.inputs]
        if _is_own(layout, settings) or (settings.has_flash and layout.lengths):
            q, k, v = [x[0] for x in inputs]
            registers[self.carried[0]] = results = tuple(earlier or _flat_attention(backend, layout, settings, q, k, v))
            registers[self.outputs[0]] = results[0][None]
            return layout, q, k, v, *results

        # Torch's attention picks among kernels whose backward only autograd knows, so it gets a small graph of its own.
        by_sequence = inputs[0].is_cpu and bool(layout.lengths) and layout.window == (None, None)
        leaves = [(x if by_sequence else layout.unpacked(backend, x)).detach() for x in inputs]
        if settings.p and earlier is None:
            registers[self.carried[0]] = (_generator(leaves[0]).get_state(),)
        with _drawing_from(earlier, leaves[0]), torch.enable_grad():
            leaves = [x.requires_grad_(needed) for x, needed in zip(leaves, settings.needs, strict=True)]
            if by_sequence:
                sequences = zip(*[x.split(layout.lengths, 1) for x in leaves], strict=True)
                y = torch.cat([_attend(each, None, layout.causal, settings) for each in sequences], 1)
            else:
                y = _attend(leaves, layout.mask, layout.causal, settings)
        registers[self.outputs[0]] = y.detach() if by_sequence else layout.packed(backend, y.detach())
        return None if by_sequence else layout, *leaves, y

    def backward(
        self, backend: Backend, settings: _Settings, saved: list[Any], grads: list[Any], last_use: bool
    ) -> None:
        (layout, *inputs), results = saved[:4], saved[4:]
        if (dy := in_dtype(grads[self.outputs[0]], settings.dtype)) is None or not any(settings.needs):
            return
        if len(results) > 1:
            found = [dx[None] for dx in _flat_gradients(backend, layout, settings, dy[0], *inputs, *results)]
        else:
            dy = dy if layout is None else layout.unpacked(backend, dy)
            each = iter(torch.autograd.grad(results, [x for x in inputs if x.requires_grad], dy, not last_use))
            found = [next(each) if needed else None for needed in settings.needs]
            found = [dx if dx is None or layout is None else layout.packed(backend, dx) for dx in found]
        for register, dx, needed in zip(self.inputs, found, settings.needs, strict=True):
            add_gradient(grads, register, dx.transpose(1, 2) if needed else None)


def _is_own(layout: Layout, settings: _Settings) -> bool:
    return settings.own_scale is not None and layout.tiles is not None


def _flat_attention(backend: Any, layout: Layout, settings: _Settings, *inputs: Tensor) -> Any:
    """The result, and then what backward needs."""
    if _is_own(layout, settings):
        return backend.attention_fwd(*inputs, layout.tiles, settings.own_scale)
    return _flash_forward(*inputs, *_spans(layout, settings), False, **_options(layout, settings))[:4]


def _flat_gradients(backend: Any, layout: Layout, settings: _Settings, *tensors: Tensor) -> Any:
    """From the result's gradient, the inputs, and all that `_flat_attention` has returned."""
    if _is_own(layout, settings):
        return backend.attention_bwd(*tensors, layout.tiles, settings.own_scale)
    return _flash_backward(*tensors[:6], *_spans(layout, settings), *tensors[6:], **_options(layout, settings))


def _spans(layout: Layout, settings: _Settings) -> tuple[Any, ...]:
    return layout.bounds, layout.bounds, layout.longest, layout.longest, settings.p, layout.causal


def _options(layout: Layout, settings: _Settings) -> dict[str, Any]:
    return {"scale": settings.scale, "window_size_left": layout.window[0], "window_size_right": layout.window[1]}


def _attend(inputs: Any, mask: Tensor | None, causal: bool, settings: _Settings) -> Tensor:
    """Over [batch, length, heads, width]."""
    q, k, v = [x.transpose(1, 2) for x in inputs]
    groups = q.shape[1] // k.shape[1]
    if groups > 1 and mask is not None:  # No fused kernel of a GPU takes both a mask and fewer key heads.
        k, v, groups = *[x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (k, v)], 1
    return F.scaled_dot_product_attention(
        q, k, v, mask, settings.p, causal and mask is None, scale=settings.scale, enable_gqa=groups > 1
    ).transpose(1, 2)


def _generator(like: Tensor) -> torch.Generator:
    return torch.cuda.default_generators[like.get_device()] if like.is_cuda else torch.default_generator


@contextlib.contextmanager
def _drawing_from(state: tuple[Tensor] | None, like: Tensor) -> Iterator[None]:
    if state is None:
        yield
        return
    present = _generator(like).get_state()
    _generator(like).set_state(state[0])
    try:
        yield
    finally:
        _generator(like).set_state(present)
