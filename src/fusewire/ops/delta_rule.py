"""The gated delta rule: the linear attention of Qwen3.5, Qwen3-Next and the other gated delta nets."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels import torch as reference
from fusewire.kernels.delta_rule import DeltaRuleKept
from fusewire.ops.operator import Operator
from fusewire.runtime import checks, warmup
from fusewire.runtime.guards import is_plain, needs_formula, needs_reference_backward
from fusewire.runtime.tensors import Tensors, empty_like, gradient_for

_rehearsed: set[tuple[object, ...]] = set()


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    normalize_qk: bool = False,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """Per head and token, `S ← exp(g)·S`, then `S ← S + k ⊗ beta·(v - Sᵀk)`, and the output is `scale · Sᵀq`.

    `q` and `k` are [batch, seq, key heads, K], `v` and the output are [batch, seq, heads, V], and `g`, which is at
    most 0, and `beta` are [batch, seq, heads]. Consecutive heads share a key head. `scale` defaults to `K^-0.5`.
    `normalize_qk` first divides `q` and `k` by `sqrt(Σx² + 1e-6)`. `cu_seqlens`, an int32 tensor of starts and the
    last end, cuts a batch of one row into sequences. Each sequence starts from zeros or from its `initial_state`,
    as [sequences, heads, K, V]. `return_state` gives `(output, S)`, with the final states in float32.
    """
    checks.floating("q", q)
    if q.ndim != 4:
        raise ValueError(f"q must have shape (batch, seq, key heads, K), got {tuple(q.shape)}")
    batch, length, key_heads, key_width = q.shape
    checks.companion("k", k, q, q.shape)
    checks.companion("v", v, q, None)
    if v.ndim != 4 or v.shape[:2] != q.shape[:2] or (v.shape[2] % key_heads if key_heads else v.shape[2]):
        raise ValueError(f"v must have shape ({batch}, {length}, a multiple of {key_heads}, V), got {tuple(v.shape)}")
    checks.companion("g", g, q, v.shape[:3])
    checks.companion("beta", beta, q, v.shape[:3])
    sequences = batch
    if cu_seqlens is not None:
        checks.bounds(cu_seqlens, "q", q, q.shape[0])
        sequences = cu_seqlens.shape[0] - 1
    if initial_state is not None:
        checks.companion("initial_state", initial_state, q, (sequences, v.shape[2], key_width, v.shape[3]))
    scale = None if scale is None else checks.number("scale", scale)

    tensors = q, k, v, g, beta, cu_seqlens, initial_state
    keep = torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
    output, state, *_ = GATED_DELTA_RULE(tensors, (scale, bool(normalize_qk), bool(return_state), keep))
    return (output, state) if return_state else output


def _scale_for(q: Tensor, scale: float | None) -> float:
    """The default is found below the registered op, where a width that `torch.compile` leaves open is a number."""
    return max(q.shape[-1], 1) ** -0.5 if scale is None else scale


def _compile_both_passes(
    backend: Any, tensors: list[Any], scale: float, normalize_qk: bool, return_state: bool, keep: bool
) -> None:
    """A first call starts compiling all six kernels side by side."""
    q, _, v, *_ = tensors
    key = v.device, v.dtype, q.shape[2:], v.shape[2:], normalize_qk
    if key in _rehearsed:
        return
    _rehearsed.add(key)

    def both_passes() -> None:
        output, _, kept = backend.delta_rule_fwd(*tensors, scale, normalize_qk, return_state, keep)
        backend.delta_rule_bwd(*tensors, output, None, kept, scale, normalize_qk)

    warmup.rehearse(v.device, both_passes)


def _forward(backend: Any, *arguments: Any, traced: bool = False) -> Tensors:
    """The shapes of what is kept depend on the back end, which a tracer is not told. So its backward recomputes."""
    *tensors, scale, normalize_qk, return_state, keep = arguments
    options = _scale_for(tensors[0], scale), normalize_qk, return_state, keep and not traced
    if backend.COMPILES and keep:
        _compile_both_passes(backend, tensors, *options)
    output, state, kept = backend.delta_rule_fwd(*tensors, *options)
    return (output, state) if traced else (output, state, *(kept or ()))


def _backward(backend: Any, *arguments: Any, kept: DeltaRuleKept | None = None, traced: bool = False) -> Tensors:
    *tensors, scale, normalize_qk = arguments
    return tuple(backend.delta_rule_bwd(*tensors, kept, _scale_for(tensors[0], scale), normalize_qk))


def _reference(*arguments: Any) -> Any:
    """The written-out backward keeps less than autograd would, and `torch.compile` does not unroll its loop."""
    tensors, options = arguments[:-4], arguments[-4:]
    if needs_formula() or not all(tensor is None or is_plain(tensor) for tensor in tensors):
        return _forward(reference, *arguments)
    return GATED_DELTA_RULE.emulate(tensors, options)


def _allocate(*arguments: Any) -> Tensors:
    q, _, v, _, _, cu_seqlens, _, _, _, return_state, _ = arguments
    sequences = q.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1
    state_shape = sequences, v.shape[2], q.shape[3], v.shape[3]
    return empty_like(v), v.new_empty(state_shape, dtype=torch.float32) if return_state else None


def _allocate_gradients(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, _: Tensor | None, initial_state: Tensor | None, *rest: Any
) -> Tensors:
    return *map(empty_like, (q, k, v, g, beta)), gradient_for(initial_state, True)


def _save(ctx: Any, tensors: Tensors, options: tuple[Any, ...], results: Tensors) -> None:
    _, _, *kept = results
    ctx.scale, ctx.normalize_qk, *_ = options
    ctx.save_for_backward(*tensors, *kept)
    ctx.mark_non_differentiable(*kept)
    # Otherwise autograd would fill a gradient of zeros for each kept tensor.
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, backward: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    q, k, v, g, beta, cu_seqlens, initial_state, *kept = ctx.saved_tensors
    dy, dstate, *_ = grads
    dy = torch.zeros_like(v) if dy is None else dy
    arguments = q, k, v, g, beta, cu_seqlens, initial_state, dy, dstate, ctx.scale, ctx.normalize_qk
    if needs_reference_backward(grads):
        *gradients, dinitial = _backward(reference, *arguments)
    else:
        *gradients, dinitial = backward(*arguments, kept=DeltaRuleKept(*kept)) if kept else backward(*arguments)
    return tuple(grad if needed else None for grad, needed in zip((*gradients, None, dinitial), needs, strict=True))


_INPUTS = "Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? cu_seqlens, Tensor? initial_state"

GATED_DELTA_RULE = Operator(
    "gated_delta_rule",
    schema=f"({_INPUTS}, float? scale, bool normalize_qk, bool return_state, bool keep) -> (Tensor, Tensor)",
    backward_schema=(
        f"({_INPUTS}, Tensor dy, Tensor? dstate, float? scale, bool normalize_qk)"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    reference=_reference,
    forward=_forward,
    backward=_backward,
    traced_options={"traced": True},
    allocate=_allocate,
    allocate_gradients=_allocate_gradients,
    save=_save,
    differentiate=_differentiate,
)
