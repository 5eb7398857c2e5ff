"""Attention through torch's differentiable operators. It is exact for any layout, on any device."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.plan.layout import Layout
from fusewire.runtime.tensors import widened

# From this length on, half of the heads fill a GPU.
_LEAST_HALVED = 16384


class Weighting(NamedTuple):
    """How the products of queries and keys become weights."""

    scale: float
    soft_cap: float | None
    has_sinks: bool
    dropout: float

    @property
    def needs_scores(self) -> bool:
        """Whether the scores must be written to memory, because torch's attention lacks a feature."""
        return self.soft_cap is not None or self.has_sinks


def goes_by_sequence(layout: Layout, weighting: Weighting, like: Tensor) -> bool:
    """Whether to attend in one sequence after another. One call over the batch's shape suits a GPU better."""
    if not layout.lengths:
        return False
    return like.is_cpu or weighting.needs_scores or (layout.mask is None and not layout.has_plain_rows)


def attend(
    inputs: Sequence[Tensor], sinks: Tensor | None, layout: Layout, by_sequence: bool, weighting: Weighting
) -> Tensor:
    """`inputs` are q, k and v, as [1, tokens, heads, width] by sequence, and else as [batch, length, heads, width]."""
    if not by_sequence:
        return _attend(inputs, sinks, layout.mask, layout.causal, weighting)
    band = None if layout.window == (None, None) else _band(max(layout.lengths), layout.window, inputs[0].device)
    results = []
    for length, *each in zip(layout.lengths, *[x.split(layout.lengths, 1) for x in inputs], strict=True):
        mask = None if band is None else band[:length, :length]
        results.append(_attend(each, sinks, mask, layout.causal, weighting))
    return torch.cat(results, 1)


def attend_in_halves(inputs: Sequence[Tensor], layout: Layout, weighting: Weighting) -> Tensor:
    """Half of the heads at a time. That halves the scratch of cuDNN's backward, which is four times the queries."""
    halves = zip(*[x.chunk(2, 2) for x in inputs], strict=True)
    return torch.cat([_attend(half, None, layout.mask, layout.causal, weighting) for half in halves], 2)


def pays_in_halves(k: Tensor, layout: Layout, weighting: Weighting) -> bool:
    """Dropout would draw other masks."""
    has_room = layout.length >= _LEAST_HALVED and k.shape[2] % 2 == 0
    return has_room and layout.mask is None and not (weighting.dropout or weighting.needs_scores)


def _band(length: int, window: tuple[int | None, int | None], device: torch.device) -> Tensor:
    """[queries, keys]: the keys that each query sees."""
    left, right = [length if reach is None else reach for reach in window]
    return torch.ones(length, length, dtype=torch.bool, device=device).triu_(-left).tril_(right)


def _attend(
    inputs: Sequence[Tensor], sinks: Tensor | None, mask: Tensor | None, causal: bool, weighting: Weighting
) -> Tensor:
    q, k, v = [x.transpose(1, 2) for x in inputs]
    groups = q.shape[1] // k.shape[1]
    # No fused kernel of a GPU takes both a mask and fewer key heads.
    if groups > 1 and (mask is not None or weighting.needs_scores):
        k, v, groups = *[x[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (k, v)], 1
    if weighting.needs_scores:
        mask = _band(q.shape[2], (None, 0), q.device) if causal and mask is None else mask
        weights = F.dropout(_weights(q, k, sinks, mask, weighting).to(v.dtype), weighting.dropout)
        return (weights @ v).transpose(1, 2)
    return F.scaled_dot_product_attention(
        q, k, v, mask, weighting.dropout, causal and mask is None, scale=weighting.scale, enable_gqa=groups > 1
    ).transpose(1, 2)


def _weights(q: Tensor, k: Tensor, sinks: Tensor | None, mask: Tensor | None, weighting: Weighting) -> Tensor:
    """[batch, heads, queries, keys]. As in torch's attention, a query that sees no key gives none any weight."""
    dtype = widened(q)
    scores = (q.to(dtype) * weighting.scale) @ k.to(dtype).mT
    if weighting.soft_cap is not None:
        scores = torch.tanh(scores / weighting.soft_cap) * weighting.soft_cap
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    if sinks is not None:
        last = sinks.to(dtype)[:, None, None].expand(*scores.shape[:-1], 1)
    else:
        last = torch.zeros_like(scores[..., :1]).where(scores.detach().amax(-1, keepdim=True).isneginf(), -torch.inf)
    return torch.cat([scores, last], -1).softmax(-1)[..., :-1]
