"""What the norm saves for backward, and how it turns incoming gradients into a kernel call."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.ops.norm import outputs, reference
from fusewire.runtime.dropout import drop
from fusewire.runtime.operator import Operator, Tensors, needs_reference_backward, reference_gradients

_OPTIONS = "SymInt width, SymInt inner, bool center, float eps, float weight_offset, float dropout_p"


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], results: Tensors) -> None:
    x, residual, weight, bias, seed = tensors
    _, total, mean, std = results
    ctx.options = options
    if total is None:
        ctx.dtypes = x.dtype, None
        ctx.save_for_backward(x, weight, bias, seed)
    else:
        ctx.dtypes = x.dtype, None if residual is None else residual.dtype
        if getattr(getattr(ctx, "kernels", None), "keeps_terms", False):
            wide, narrow = (x, residual) if x.dtype is total.dtype else (residual, x)
            ctx.save_for_backward(wide, weight, bias, seed, narrow)
        else:
            ctx.save_for_backward(total, weight, bias, seed)
        ctx.set_materialize_grads(False)
    if mean is not None:
        ctx.mark_non_differentiable(mean, std)


def _differentiate(ctx: Any, kernels: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    x, weight, bias, seed, *addend = ctx.saved_tensors
    dy, dsum = grads[:2]
    if dy is None or needs_reference_backward(grads):
        return _differentiate_reference(ctx.options, (sum(addend, x), weight, bias), seed, needs, dy, dsum)

    x_dtype, residual_dtype = ctx.dtypes
    # Without dropout both addends get the same gradient, which is then written once.
    shared = needs[0] and needs[1] and seed is None and x_dtype == residual_dtype
    dx_dtype = x_dtype if needs[0] else None
    dresidual_dtype = residual_dtype if needs[1] and not shared else None
    backward = functools.partial(kernels.backward, addend=addend[0]) if addend else kernels.backward
    dx, dresidual, dweight, dbias = backward(
        x, dy, dsum, weight, bias, seed, *ctx.options[:6], dx_dtype, dresidual_dtype, needs[2:4]
    )
    return dx, dx if shared else dresidual, dweight, dbias, None


def _differentiate_reference(
    options: tuple[Any, ...],
    saved: Tensors,
    seed: Tensor | None,
    needs: Sequence[bool],
    dy: Tensor | None,
    dsum: Tensor | None,
) -> Tensors:
    def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        return reference.normalize(x, None, weight, bias, None, *options)[0]

    dtotal, dweight, dbias = dsum, None, None
    if dy is not None:
        dtotal, dweight, dbias = reference_gradients(norm, saved, (needs[0] or needs[1], *needs[2:4]), dy)
        if dtotal is not None and dsum is not None:
            dtotal = dtotal + dsum
    dx = dtotal
    if dtotal is not None and seed is not None:
        dx = drop(dtotal.to(torch.float32), seed, options[0], options[5])
    return dx if needs[0] else None, dtotal if needs[1] else None, dweight, dbias, None


NORM = Operator(
    "fusewire.ops.norm",
    schema=(
        f"(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? seed, {_OPTIONS},"
        " ScalarType dtype, SymInt? stats_rows) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    backward_schema=(
        f"(Tensor x, Tensor dy, Tensor? dsum, Tensor? weight, Tensor? bias, Tensor? seed, {_OPTIONS},"
        " ScalarType? dx_dtype, ScalarType? dresidual_dtype, bool[] parameter_needs)"
        " -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    reference=reference.normalize,
    allocate=outputs.allocate,
    allocate_gradients=outputs.allocate_gradients,
    save=_save,
    differentiate=_differentiate,
)
