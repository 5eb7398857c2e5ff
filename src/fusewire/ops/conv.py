"""The short causal convolution of gated delta nets, Mamba and LFM2."""

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fusewire.kernels.torch import conv as reference
from fusewire.ops.operator import Operator
from fusewire.runtime import checks
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.tensors import Tensors, empty_like, gradient_for


def causal_conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
    initial_state: Tensor | None = None,
    return_state: bool = False,
) -> Any:
    """A depthwise causal convolution of [batch, seq, channels] by [channels, width], in the dtype of `input`.

    The weight's last column multiplies the token itself. `activation` is None or "silu". `cu_seqlens`, an int32
    tensor of starts and the last end, cuts a batch of one row into sequences, and nothing crosses their bounds.
    A state is each sequence's last `width - 1` inputs, as [sequences, width - 1, channels]. `initial_state`
    replaces the zeros before each start, and `return_state` gives `(output, state)`.
    """
    checks.floating("input", input)
    if input.ndim < 2:
        raise ValueError(f"input must have shape (batch, seq, channels), got {tuple(input.shape)}")
    sequences, channels = math.prod(input.shape[:-2]), input.shape[-1]
    checks.companion("weight", weight, input, None)
    if weight.ndim != 2 or weight.shape[0] != channels or weight.shape[1] < 1:
        raise ValueError(f"weight must have shape ({channels}, a width of at least 1), got {tuple(weight.shape)}")
    if bias is not None:
        checks.companion("bias", bias, input, (channels,))
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu', got {activation!r}")
    if cu_seqlens is not None:
        checks.bounds(cu_seqlens, "input", input, sequences)
        sequences = cu_seqlens.shape[0] - 1
    if initial_state is not None:
        checks.companion("initial_state", initial_state, input, (sequences, weight.shape[1] - 1, channels))

    x = input.flatten(0, -3) if input.ndim > 3 else input
    y, state = CAUSAL_CONV1D((x, weight, bias, cu_seqlens, initial_state), (activation, bool(return_state)))
    y = y.view(input.shape) if input.ndim > 3 else y
    return (y, state) if return_state else y


def _allocate(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    activation: str | None,
    return_state: bool,
) -> Tensors:
    state_shape = reference.count_sequences(x, cu_seqlens), weight.shape[1] - 1, x.shape[-1]
    return empty_like(x), x.new_empty(state_shape) if return_state else None


def _allocate_gradients(
    x: Tensor,
    dy: Tensor,
    dstate: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    activation: str | None,
    needs: Sequence[bool],
) -> Tensors:
    return tuple(map(gradient_for, (x, weight, bias, initial_state), needs))


def _save(ctx: Any, tensors: Tensors, options: tuple[Any, ...], results: Tensors) -> None:
    ctx.activation = options[0]
    ctx.save_for_backward(*tensors)


def _differentiate(ctx: Any, backward: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    x, *others = ctx.saved_tensors
    backward = reference.conv_bwd if needs_reference_backward(grads) else backward
    dx, dweight, dbias, dinitial = backward(x, *grads, *others, ctx.activation, [*needs[:3], needs[4]])
    return dx, dweight, dbias, None, dinitial


_OPERANDS = "Tensor weight, Tensor? bias, Tensor? cu_seqlens, Tensor? initial_state, str? activation"

CAUSAL_CONV1D = Operator(
    "causal_conv1d",
    schema=f"(Tensor x, {_OPERANDS}, bool return_state) -> (Tensor, Tensor)",
    backward_schema=(
        f"(Tensor x, Tensor dy, Tensor? dstate, {_OPERANDS}, bool[] needs) -> (Tensor, Tensor, Tensor, Tensor)"
    ),
    reference=reference.conv_formula,
    forward=lambda backend, *arguments: backend.conv_fwd(*arguments),
    backward=lambda backend, *arguments: tuple(backend.conv_bwd(*arguments)),
    allocate=_allocate,
    allocate_gradients=_allocate_gradients,
    save=_save,
    differentiate=_differentiate,
)
