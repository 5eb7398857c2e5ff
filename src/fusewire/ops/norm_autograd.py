"""The operator under the four norm functions: what it saves for backward, and which gradients it asks a kernel for."""

from collections.abc import Sequence
from typing import Any

import torch

from fusewire.kernels import Backend, outputs
from fusewire.kernels import torch as reference
from fusewire.ops.operator import Operator
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.tensors import Tensors

_OPTIONS = "SymInt width, SymInt inner, bool center, float eps, float weight_offset, float dropout_p"


def norm_fwd(backend: Backend, *arguments: Any) -> Tensors:
    return backend.norm_fwd(*arguments)


def norm_bwd(backend: Backend, *arguments: Any) -> Tensors:
    return backend.norm_bwd(*arguments)


def gradient_dtypes(
    x: torch.dtype, residual: torch.dtype | None, needs: Sequence[bool], drops: bool
) -> tuple[torch.dtype | None, torch.dtype | None]:
    """For the input and the residual, or None for no gradient. Where the two are equal, only the first is written."""
    shared = needs[0] and not drops and x == residual
    return x if needs[0] else None, residual if needs[1] and not shared else None


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], results: Tensors) -> None:
    x, residual, weight, bias, seed = tensors
    _, total, mean, std = results
    ctx.options, ctx.dtypes = options[:6], (x.dtype, None if residual is None else residual.dtype)
    ctx.save_for_backward(x if total is None else total, weight, bias, seed)
    if total is not None:
        ctx.set_materialize_grads(False)
    if mean is not None:
        ctx.mark_non_differentiable(mean, std)


def _differentiate(ctx: Any, backward: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    x, weight, bias, seed = ctx.saved_tensors
    if grads[0] is None or needs_reference_backward(grads):
        backward = reference.norm_bwd
    dtypes = gradient_dtypes(ctx.dtypes[0], ctx.dtypes[1], needs, seed is not None)
    dx, dresidual, dweight, dbias = backward(
        x,
        *grads[:2],
        weight,
        bias,
        seed,
        *ctx.options,
        *dtypes,
        needs[2:4],
    )
    return dx, dx if needs[1] and dtypes[1] is None else dresidual, dweight, dbias, None


NORM = Operator(
    "norm",
    schema=(
        f"(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? seed, {_OPTIONS},"
        " ScalarType dtype, SymInt? stats_rows) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    backward_schema=(
        f"(Tensor x, Tensor dy, Tensor? dsum, Tensor? weight, Tensor? bias, Tensor? seed, {_OPTIONS},"
        " ScalarType? dx_dtype, ScalarType? dresidual_dtype, bool[] parameter_needs)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    reference=reference.norm_fwd,
    forward=norm_fwd,
    backward=norm_bwd,
    allocate=outputs.for_norm,
    allocate_gradients=outputs.for_norm_gradients,
    save=_save,
    differentiate=_differentiate,
)
