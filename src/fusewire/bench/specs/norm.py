"""LayerNorm and RMSNorm for the contract tests and the benchmarks."""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm


def _inputs(shape: Shape, *, bias: bool, residual: bool = False, axis: int = -1) -> dict[str, Input]:
    inputs = {"input": Input(shape, mean=0.25)}
    if residual:
        inputs["residual"] = Input(shape)
    inputs["weight"] = Input((shape[axis],), parameter=True, mean=1.0, scale=0.25, optional=True)
    if bias:
        inputs["bias"] = Input((shape[axis],), parameter=True, scale=0.25, optional=True)
    return inputs


def _over_rows(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(input: Tensor, **others: Tensor) -> Any:
        return function(input, normalized_shape=(input.shape[-1],), **others, eps=1e-5)

    return call


def _after_add(norm: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, Tensor]]:
    def call(input: Tensor, residual: Tensor, **parameters: Tensor) -> tuple[Tensor, Tensor]:
        total = input + residual
        return norm(total, **parameters), total

    return call


_eager_layer_norm = _over_rows(F.layer_norm)
_eager_rms_norm = _over_rows(F.rms_norm)


def _fused_channels(input: Tensor, **parameters: Any) -> Tensor:
    return layer_norm(input, (input.shape[1],), **parameters, axis=1)


def _eager_channels(input: Tensor, **parameters: Tensor) -> Tensor:
    return _eager_layer_norm(input.movedim(1, -1), **parameters).movedim(-1, 1)


# The fewest rows, from 8,192 up, that make 32 MB in 16 bits: the size at which fixed costs weigh most.
_WIDTHS = (768, 1024, 1280, 2048, 3072, 4096, 5120, 8192, 12288, 16384)
_SHAPES = ((64, 1024), *((max(8192, -(-(2**24) // width)), width) for width in _WIDTHS), (32768, 4096))
_ADD_SHAPES = ((32768, 768), (16384, 2048), (16384, 4096))

SPECS = [
    Spec("layer_norm", _over_rows(layer_norm), _eager_layer_norm, functools.partial(_inputs, bias=True), _SHAPES),
    Spec(
        "layer_norm.channels",
        _fused_channels,
        _eager_channels,
        functools.partial(_inputs, bias=True, axis=1),
        ((50, 512, 40, 30), (64, 96, 56, 56)),
    ),
    Spec("rms_norm", _over_rows(rms_norm), _eager_rms_norm, functools.partial(_inputs, bias=False), _SHAPES),
    Spec(
        "add_layer_norm",
        _over_rows(add_layer_norm),
        _after_add(_eager_layer_norm),
        functools.partial(_inputs, bias=True, residual=True),
        _ADD_SHAPES,
    ),
    Spec(
        "add_rms_norm",
        _over_rows(add_rms_norm),
        _after_add(_eager_rms_norm),
        functools.partial(_inputs, bias=False, residual=True),
        _ADD_SHAPES,
    ),
]
