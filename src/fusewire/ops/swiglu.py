"""SwiGLU's activation."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.kernels import Backend
from fusewire.kernels.torch.gradients import gradients_of
from fusewire.ops.operator import Operator
from fusewire.runtime import checks
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.tensors import Tensors, as_rows, empty_like, reshaped, widened


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for tensors of one shape."""
    checks.floating("gate", gate)
    checks.companion("up", up, gate, gate.shape)
    dtype = torch.promote_types(gate.dtype, up.dtype)
    return SWIGLU((gate.to(dtype), up.to(dtype)), ())


def swiglu_formula(gate: Tensor, up: Tensor) -> Tensor:
    return (F.silu(gate.to(widened(gate))) * up).to(gate.dtype)


def swiglu_fwd(backend: Backend, gate: Tensor, up: Tensor) -> Tensor:
    return reshaped(backend.activate("silu", as_rows(gate), as_rows(up), None).wide, gate.shape)


def swiglu_bwd(backend: Backend, dy: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    results = backend.activate_backward("silu", as_rows(dy), as_rows(gate), as_rows(up), None, wide=True)
    return reshaped(results.first.wide, gate.shape), reshaped(results.second.wide, gate.shape)


def _differentiate(ctx: Any, backward: Any, needs: Sequence[bool], grads: tuple[Any, ...]) -> Tensors:
    if needs_reference_backward(grads):
        return gradients_of(swiglu_formula, ctx.saved_tensors, needs, grads[0])
    return backward(grads[0], *ctx.saved_tensors)


SWIGLU = Operator(
    "swiglu",
    schema="(Tensor gate, Tensor up) -> Tensor",
    backward_schema="(Tensor dy, Tensor gate, Tensor up) -> (Tensor, Tensor)",
    reference=swiglu_formula,
    forward=swiglu_fwd,
    backward=swiglu_bwd,
    allocate=lambda gate, up: empty_like(gate),
    allocate_gradients=lambda dy, gate, up: (empty_like(gate), empty_like(up)),
    save=lambda ctx, tensors, options, result: ctx.save_for_backward(*tensors),
    differentiate=_differentiate,
)
