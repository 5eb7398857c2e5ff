"""The causal convolution for the contract tests and the benchmarks."""

import functools
import itertools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.ops.conv import causal_conv1d
from fusewire.runtime import checks
from fusewire.runtime.guards import needs_formula

# A packed row is cut into sequences of 1, 64 and 65 tokens and the rest. In a short row the last ones are empty.
_STARTS = (0, 1, 65, 130)


def eager_causal_conv1d(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """torch's convolution as transformers calls it, but in the input's dtype under autocast too."""
    (channels, width), length = weight.shape, input.shape[-2]
    # torch's convolution takes no empty tensor, and in float64 it loops over the channels.
    if input.dtype is torch.float64 or input.is_meta or not input.numel():
        padded = F.pad(input, (0, 0, width - 1, 0))
        y = torch.stack([padded.narrow(-2, tap, length) * weight[:, tap] for tap in range(width)]).sum(0)
        return (y if bias is None else y + bias).to(input.dtype)
    with torch.autocast(input.device.type, enabled=False):
        filters, bias = weight.to(input.dtype)[:, None], None if bias is None else bias.to(input.dtype)
        y = F.conv1d(input.flatten(0, -3).mT, filters, bias, padding=width - 1, groups=channels)
    return y[..., :length].mT.reshape(input.shape)


def _eager_packed(input: Tensor, weight: Tensor) -> Tensor:
    bounds = itertools.pairwise((*_STARTS, None))
    return torch.cat([eager_causal_conv1d(input[..., start:end, :], weight) for start, end in bounds], -2)


def _bounds(rows: int, length: int, device: torch.device) -> Tensor:
    index = torch.arange(max(rows * len(_STARTS), 1) + 1, device=device)
    start = torch.zeros_like(index)
    for place, value in enumerate(_STARTS):
        start = start.masked_fill(index % len(_STARTS) == place, value)
    return (index // len(_STARTS) * length + start.clamp(max=length)).clamp(max=rows * length).int()


_known_bounds = functools.lru_cache(maxsize=4)(_bounds)


def _fused_packed(input: Tensor, weight: Tensor) -> Tensor:
    checks.floating("input", input)
    rows, length = math.prod(input.shape[:-2]), input.shape[-2]
    # Making the bounds is no part of the operator's time. Those that a tracer or a mode makes cannot be kept.
    is_special = torch.compiler.is_compiling() or needs_formula() or torch.is_inference_mode_enabled()
    cu_seqlens = (_bounds if is_special else _known_bounds)(rows, length, input.device)
    return causal_conv1d(input.flatten(0, -2), weight, cu_seqlens=cu_seqlens).view(input.shape)


def _inputs(shape: Shape, width: int) -> dict[str, Input]:
    # The first dimension is never the sequence's, since the truth is worked out in slices of it.
    return {
        "input": Input((1,) * (3 - len(shape)) + shape),
        "weight": Input((shape[-1], width), parameter=True, scale=width**-0.5),
    }


SPECS = [
    # As in Qwen3.5, which has no bias.
    Spec(
        "causal_conv1d",
        functools.partial(causal_conv1d, activation="silu"),
        lambda **inputs: F.silu(eager_causal_conv1d(**inputs)),
        lambda shape: _inputs(shape, 4) | {"bias": Input(shape[-1:], parameter=True, optional=True)},
        ((1, 2500, 8192), (4, 2048, 8192)),
    ),
    # As in LFM2.
    Spec(
        "causal_conv1d.packed",
        _fused_packed,
        _eager_packed,
        functools.partial(_inputs, width=3),
        ((1, 2500, 2048), (4, 2048, 2048)),
    ),
]
