"""Gradients of a formula by autograd: the specification of a backward kernel, and the way to a second derivative."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def gradients_of(formula: Callable[..., Tensor], tensors: Sequence[Any], needs: Sequence[bool], grad: Tensor) -> Any:
    """The gradients of `formula(*tensors)` that `needs` asks for, differentiable in turn if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the gradients apart when one tensor is passed twice.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        wanted = [alias.requires_grad_() for alias, need in zip(aliases, needs, strict=True) if need]  # type: ignore[union-attr]
        output = formula(*aliases)
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=create_graph, allow_unused=True))
    return tuple(next(found) if need else None for need in needs)
