"""One step of generation in plain PyTorch: the specification. `kernels.decoding` describes the arguments."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import linear

from fusewire.kernels.attention import ScoreRule
from fusewire.kernels.decoding import Movable, ThinLayer
from fusewire.kernels.delta_rule import NORM_EPS
from fusewire.kernels.torch.conv import conv_fwd
from fusewire.kernels.torch.linear import apply
from fusewire.runtime.tensors import in_dtype, widened


def _layer(x: Tensor, layer: ThinLayer) -> Tensor:
    y = linear(x, layer.matrix.to(x.dtype), in_dtype(layer.bias, x.dtype))
    if layer.lora_a is None or layer.lora_b is None:
        return y
    return y + layer.scale * linear(linear(x, layer.lora_a.to(x.dtype)), layer.lora_b.to(x.dtype))


def thin_products(
    x: Tensor, layers: Sequence[ThinLayer], activation: str | None, residual: Tensor | None
) -> list[Tensor]:
    first, *others = [_layer(x, layer) for layer in layers]
    if activation is not None:
        return [apply(activation, first) * others[0] if others else apply(activation, first)]
    return [first if residual is None else first + residual, *others]


def decode_attention(
    q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cache: Movable, slots: Tensor, rule: ScoreRule
) -> Tensor:
    first, count, is_active = slots.long()
    cache.tensor[first + count] = torch.stack([k, v], 1)
    # How far back each key lies. One that is not seen stands for the new token, since its own slot may hold anything.
    back, wide = torch.arange(int(count.max()) + 1, device=q.device), widened(q)
    reach = count * is_active if rule.window is None else (count * is_active).clamp(max=rule.window)
    is_seen = back <= reach[:, None]
    keys, values = cache.tensor[(first + count)[:, None] - back * is_seen].to(wide).permute(2, 0, 3, 1, 4)
    scores = rule.scale * q.to(wide).unflatten(1, (k.shape[1], -1)) @ keys.mT
    if rule.soft_cap is not None:
        scores = rule.soft_cap * (scores / rule.soft_cap).tanh()
    scores = scores.where(is_seen[:, None, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(wide).view(k.shape[1], -1, 1).expand(len(q), -1, -1, -1)], 3)
    return (scores.softmax(3)[..., : len(back)] @ values).flatten(1, 2).to(q.dtype)


def decode_conv(x: Tensor, weight: Tensor, bias: Tensor | None, state: Movable, activation: str | None) -> Tensor:
    y, after = conv_fwd(x[:, None], weight, bias, None, state.tensor, activation, True)
    state.tensor.copy_(after)  # type: ignore[arg-type]
    return y[:, 0]


def decode_delta_rule(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Movable) -> Tensor:
    memory, group = state.tensor, v.shape[1] // k.shape[1]
    q, k = (x.to(memory.dtype).repeat_interleave(group, 1)[..., None] for x in (q, k))
    q, k = (x * (x.square().sum(2, keepdim=True) + NORM_EPS).rsqrt() for x in (q, k))
    memory *= g.exp()[..., None, None]
    memory += k * (beta[..., None] * (v - (k * memory).sum(2)))[:, :, None]
    return ((q * memory).sum(2) * q.shape[2] ** -0.5).to(v.dtype)
