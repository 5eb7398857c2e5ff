"""Rotary embeddings in plain PyTorch: the specification, and the fallback."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.runtime.tensors import widened


def _turned(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), -1)


def _across_heads(table: Tensor, x: Tensor) -> Tensor:
    shape = (1, 1, *table.shape)[-3:]
    return table.reshape((shape[0], 1, *shape[1:])[-x.ndim :])


def rotate(x: Tensor, cos: Tensor, sin: Tensor, transpose: bool = False) -> Tensor:
    """The rotation, or its `transpose`, which carries gradients back."""
    width = cos.shape[-1]
    part, rest = x.to(widened(x, cos, sin)).split([width, x.shape[-1] - width], -1)
    cos, sin = _across_heads(cos, x), _across_heads(sin, x)
    part = part * cos + (-_turned(part * sin) if transpose else _turned(part) * sin)
    return (part if width == x.shape[-1] else torch.cat((part, rest), -1)).to(x.dtype)


def rope_fwd(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_inside: Sequence[bool] = ()
) -> tuple[Tensor, Tensor]:
    return rotate(q, cos, sin), rotate(k, cos, sin)


def rope_bwd(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, heads_inside: Sequence[bool] = ()
) -> tuple[Tensor, Tensor]:
    return rotate(q, cos, sin, transpose=True), rotate(k, cos, sin, transpose=True)


def table_gradients(
    inputs: Sequence[Tensor], grads: Sequence[Tensor], cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    width, wide = cos.shape[-1], widened(*inputs, cos, sin)
    dcos, dsin = [], []
    for x, grad in zip(inputs, grads, strict=True):
        shape = _across_heads(cos, x).shape
        x, grad = x.narrow(-1, 0, width).to(wide), grad.narrow(-1, 0, width)
        dcos.append((x * grad).sum_to_size(shape))
        dsin.append((_turned(x) * grad).sum_to_size(shape))
    return (dcos[0] + dcos[1]).view(cos.shape).to(cos.dtype), (dsin[0] + dsin[1]).view(sin.shape).to(sin.dtype)
