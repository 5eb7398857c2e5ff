"""`Feeding`'s fork under `torch.compile`, where a registered operator may not return its input."""

from typing import Any

import torch
from torch import Tensor

from fusewire.ops.norm_autograd import NORM
from fusewire.runtime import backends
from fusewire.runtime.tensors import Tensors


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, backend: str, options: tuple[Any, ...]
    ) -> Tensors:
        ctx.save_for_backward(x, weight, bias)
        ctx.backend, ctx.options = backend, options[:6]
        return NORM.forward_op(backend, x, None, weight, bias, None, *options)[0], x.view_as(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dalias: Tensor) -> Tensors:  # type: ignore[override]
        x, weight, bias = ctx.saved_tensors
        dx, _, dweight, dbias = NORM.backward_op(
            ctx.backend, x, dy, dalias, weight, bias, None, *ctx.options, x.dtype, None, ctx.needs_input_grad[1:3]
        )
        return dx, dweight, dbias, None, None


def traced_fork(x: Tensor, weight: Tensor | None, bias: Tensor | None, options: tuple[Any, ...]) -> Tensors:
    """`NORM`'s results, with an alias of `x` in place of the sum if a kernel serves the call."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to load, unless the compiler has done so.

    backend = backends.choose(x)
    if backend == "reference":
        return NORM((x, None, weight, bias, None), options)
    # The compiler fails on a symbolic float that an autograd function uses in both directions.
    options = (*options[:3], *map(guard_scalar, options[3:6]), *options[6:])
    return *_Fork.apply(x, weight, bias, backend, options), None, None
