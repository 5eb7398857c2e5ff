"""transformers' delta rule and causal convolution, and the functions of ours that take their place in its code."""

import functools
import inspect
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
from torch import Tensor

from fusewire.ops.conv import causal_conv1d
from fusewire.ops.delta_rule import gated_delta_rule
from fusewire.patching.match import libraries, probe
from fusewire.runtime.backends import KERNEL_DTYPES
from fusewire.runtime.guards import is_plain

# The recurrence sums in another order than theirs.
TOLERANCE = 1e-4


def _delta_rule(
    theirs: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **others: Any,
) -> tuple[Tensor, Tensor | None]:
    cu_seqlens = others.get("cu_seqlens")
    if not _are_served((query, key, value, g, beta), cu_seqlens) or not query.dtype is key.dtype is value.dtype:
        options = {"output_final_state": output_final_state, "use_qk_l2norm_in_kernel": use_qk_l2norm_in_kernel}
        return theirs(query, key, value, g=g, beta=beta, initial_state=initial_state, **options, **others)
    result: Any = gated_delta_rule(
        query,
        key,
        value,
        g,
        beta,
        cu_seqlens=None if cu_seqlens is None else cu_seqlens.to(value.device, torch.int32),
        normalize_qk=use_qk_l2norm_in_kernel,
        initial_state=None if initial_state is None else initial_state.float(),
        return_state=output_final_state,
    )
    return result if output_final_state else (result, None)


def _conv(
    theirs: Callable[..., Tensor],
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    **others: Any,
) -> Tensor:
    """Over [batch, channels, seq]."""
    cu_seqlens = others.get("cu_seq_lens_q")
    is_usual = activation in (None, "silu", "swish") and others.get("dilation", 1) == 1
    has_other_bounds = cu_seqlens is None and others.get("seq_idx") is not None
    if has_other_bounds or not is_usual or not _are_served((hidden_states, weight), cu_seqlens):
        return theirs(hidden_states, weight, bias, activation=activation, **others)
    if cu_seqlens is not None:
        # A cache may have put earlier inputs, or zeros, before the first sequence.
        cu_seqlens = cu_seqlens.to(weight.device, torch.int32)
        cu_seqlens = (cu_seqlens + (hidden_states.shape[2] - cu_seqlens[-1])).where(cu_seqlens > 0, 0)
    y: Any = causal_conv1d(hidden_states.mT, weight, bias, activation=activation and "silu", cu_seqlens=cu_seqlens)
    return y.mT


def _are_served(tensors: tuple[Tensor, ...], cu_seqlens: Any) -> bool:
    are_plain = all(is_plain(x) and x.dtype in KERNEL_DTYPES for x in tensors)
    return are_plain and (cu_seqlens is None or (is_plain(cu_seqlens) and len(tensors[0]) == 1))


def _delta_rule_agrees(theirs: FunctionType) -> bool:
    q, k, v, state = *(probe.random(2, 5, 2, 8) for _ in range(3)), probe.random(2, 2, 8, 8)
    gates = {"g": -probe.random(2, 5, 2).exp(), "beta": probe.random(2, 5, 2).sigmoid(), "initial_state": state}
    given = gates | {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    pairs: Any = zip(theirs(q, k, v, **given), _delta_rule(theirs, q, k, v, **given), strict=True)  # type: ignore[arg-type]
    return all(probe.is_close(a, b, TOLERANCE) for a, b in pairs)


def _conv_agrees(theirs: FunctionType) -> bool:
    given = probe.random(2, 6, 7), probe.random(6, 3), probe.random(6)
    pairs = ((theirs(*given, activation=each), _conv(theirs, *given, activation=each)) for each in (None, "silu"))
    return all(probe.is_close(a, b, TOLERANCE) for a, b in pairs)


_SUBSTITUTES: dict[str, tuple[Callable[..., Any], Callable[[FunctionType], bool]]] = {
    "torch_chunk_gated_delta_rule": (_delta_rule, _delta_rule_agrees),
    "causal_conv1d_fn": (_conv, _conv_agrees),
}


def in_torch(function: Any) -> FunctionType | None:
    """The plain function of transformers' behind the wrappers that would pick another package's kernel."""
    function = libraries.function_behind(function)
    while isinstance(function, FunctionType) and function.__globals__.get("__name__", "").startswith("transformers."):
        if not hasattr(function, "__wrapped__"):
            return function
        function = function.__wrapped__
    return None


def substitute(function: Any) -> Callable[..., Any] | None:
    """It takes this function, and then that one's arguments."""
    if getattr(function, "__name__", None) not in _SUBSTITUTES or (plain := in_torch(function)) is None:
        return None
    return _confirmed(plain, plain.__code__)


@functools.lru_cache(maxsize=64)
def _confirmed(theirs: FunctionType, code: object) -> Callable[..., Any] | None:
    ours, agrees = _SUBSTITUTES[theirs.__name__]
    if list(inspect.signature(theirs).parameters)[:3] != list(inspect.signature(ours).parameters)[1:4]:
        return None
    with probe.isolated(), torch.no_grad():
        try:
            return ours if agrees(theirs) else None
        except (RuntimeError, TypeError):
            return None
