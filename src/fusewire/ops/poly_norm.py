"""PolyNorm: a learned mix of the normalised first three powers of its input."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels import outputs
from fusewire.kernels import torch as reference
from fusewire.ops.operator import Operator
from fusewire.runtime import checks
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.tensors import Tensors


def poly_norm(
    input: Tensor, weight: Tensor, bias: Tensor | None, eps: float = 1e-6, *, gate: Tensor | None = None
) -> Tensor:
    """`w[0]·N(x³) + w[1]·N(x²) + w[2]·N(x) + b`, with `N(t) = t / sqrt(mean(t²) + eps)` over the last dimension.

    `weight` has three elements and `bias` one. `gate`, of `input`'s shape, multiplies the result in the
    same pass. The result has `input`'s dtype, promoted with `gate`'s.
    """
    return poly_norm_as(None, input, weight, bias, eps, gate)


def poly_norm_as(
    dtype: torch.dtype | None, input: Tensor, weight: Tensor, bias: Tensor | None, eps: float, gate: Tensor | None
) -> Tensor:
    """`poly_norm` with a chosen result dtype."""
    checks.floating("input", input)
    if input.ndim == 0:
        raise ValueError("input must have at least one dimension, got a scalar")
    checks.companion("weight", weight, input, (3,))
    if bias is not None:
        checks.companion("bias", bias, input, None)
        if bias.shape not in ((), (1,)):
            raise ValueError(f"bias must have shape (1,) or (), got {tuple(bias.shape)}")
    if gate is not None:
        checks.companion("gate", gate, input, input.shape)
    if dtype is None:
        dtype = input.dtype if gate is None else torch.promote_types(input.dtype, gate.dtype)
    return POLY_NORM((input, weight, bias, gate), (checks.number("eps", eps, 0.0), dtype))


def _save(ctx: Any, tensors: Tensors, options: tuple[Any, ...], result: object) -> None:
    ctx.eps = options[0]
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, backward: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    x, weight, bias, gate = ctx.saved_tensors
    backward = reference.poly_norm_bwd if needs_reference_backward(grads) else backward
    return backward(x, grads[0], weight, bias, gate, ctx.eps, needs)


POLY_NORM = Operator(
    "poly_norm",
    schema="(Tensor x, Tensor weight, Tensor? bias, Tensor? gate, float eps, ScalarType dtype) -> Tensor",
    backward_schema=(
        "(Tensor x, Tensor dy, Tensor weight, Tensor? bias, Tensor? gate, float eps, bool[] needs)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    reference=reference.poly_norm_fwd,
    forward=lambda backend, *arguments: backend.poly_norm_fwd(*arguments),
    backward=lambda backend, *arguments: backend.poly_norm_bwd(*arguments),
    allocate=outputs.for_poly_norm,
    allocate_gradients=outputs.for_poly_norm_gradients,
    save=_save,
    differentiate=_differentiate,
)
