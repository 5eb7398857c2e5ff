"""Joining two gradients of one tensor inside a pass that backward makes anyway.

A step that reads a tensor offers an alias of it. If a later residual add reads the alias in its place,
that step's backward gets both gradients. An alias that nobody follows costs nothing.
"""

from typing import Any

import torch
from torch import Tensor

from fusewire.ops import sharing
from fusewire.runtime import autocast
from fusewire.runtime.guards import needs_formula


def offer(step: str, x: Tensor, alias: Tensor) -> None:
    sharing.once(step, x, torch.is_grad_enabled(), lambda: alias)


def follow(x: Any) -> Any:
    for step in ("norm", "fork"):
        alias = sharing.recall(step, x, torch.is_grad_enabled())
        if alias is not None:
            return alias
    return x


class _Cast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        ctx.set_materialize_grads(False)
        return x.to(dtype), x

    @staticmethod
    def backward(ctx: Any, narrow: Tensor | None, wide: Tensor | None) -> tuple[Tensor | None, None]:  # type: ignore[override]
        return narrow if wide is None else wide if narrow is None else wide + narrow, None


def cast(x: Tensor) -> Tensor:
    """`x` in the autocast dtype. Autograd would widen its gradient in a pass of its own before adding it."""
    dtype = autocast.active_dtype(x)
    if dtype is None or x.dtype is not torch.float32 or not x.requires_grad:
        return x
    if torch.compiler.is_compiling() or needs_formula():
        return x
    narrow, alias = _Cast.apply(x, dtype)
    offer("fork", x, alias)
    return narrow
