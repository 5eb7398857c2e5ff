"""The commonest norm on the CPU, by the shortest way.

Up to a few hundred thousand elements, the general route's Python takes longer than the kernel. This one serves
calls that are plainly valid and need nothing special. It leaves all others, and every error, to that route.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels import torch as reference
from fusewire.runtime import backends, native
from fusewire.runtime.guards import PLAIN_TYPES, needs_reference_backward
from fusewire.runtime.internals import any_autocast, dispatch_modes, needs_plain_operations
from fusewire.runtime.tensors import Tensors

_is_compiling = torch.compiler.is_compiling
_grad_enabled = torch.is_grad_enabled
_empty_like = torch.empty_like


def _forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[Any, ...]) -> Tensor:
    y = _empty_like(x)
    native.kernels.norm_forward(x, None, weight, bias, None, y, None, None, None, *options)
    if ctx is not None:
        ctx.options = options
        ctx.save_for_backward(x, weight, bias)
    return y


def _backward(ctx: Any, dy: Tensor) -> Tensors:
    x, weight, bias = ctx.saved_tensors
    needs, options = ctx.needs_input_grad, ctx.options
    if needs_reference_backward((dy,)):
        dtypes = x.dtype if needs[0] else None, None
        dx, _, dweight, dbias = reference.norm_bwd(x, dy, None, weight, bias, None, *options[:6], *dtypes, needs[1:3])
        return dx, dweight, dbias, None
    x, weight, dy = x.contiguous(), weight.contiguous(), dy.resolve_neg() if dy.is_neg() else dy
    dx = _empty_like(x) if needs[0] else None
    dweight = _empty_like(weight) if needs[1] else None
    dbias = _empty_like(bias) if needs[2] else None
    native.kernels.norm_backward(x, dy.contiguous(), None, weight, None, dx, None, dweight, dbias, *options)
    return dx, dweight, dbias, None


class FusedNorm(torch.autograd.Function):
    forward = staticmethod(_forward)
    backward = staticmethod(_backward)  # type: ignore[assignment]


# `Function.apply` only adds torch.func support, which takes the general route.
_apply = super(torch.autograd.Function, FusedNorm).apply  # type: ignore[misc]


def try_norm(x: Any, shape: Any, weight: Any, bias: Any, eps: Any, center: bool) -> Tensor | None:
    """The norm over the last dimension, or None if this call must take the general route."""
    if _is_compiling() or type(x) not in PLAIN_TYPES or not x.is_cpu or not backends.cpu_serves():
        return None
    width = shape[0] if isinstance(shape, tuple) and len(shape) == 1 else shape
    if not (
        type(weight) in PLAIN_TYPES
        and (bias is None or type(bias) in PLAIN_TYPES)
        and type(eps) is float
        and 0 <= eps < math.inf
        and not (dispatch_modes() or any_autocast() or needs_plain_operations())
        and not (x.is_neg() or weight.is_neg() or (bias is not None and bias.is_neg()))
        and native.kernels.is_plain_norm(x, weight, bias, width)
    ):
        return None
    options = (width, 1, center, eps, 0.0, 0, 1.0)  # As the kernels take them, with no offset and no dropout.
    return _apply(x, weight, bias, options) if _grad_enabled() else _forward(None, x, weight, bias, options)
