"""A transformer's MLP as one fused block, in any precision."""

from torch import Tensor

from fusewire.blocks.mlp.autograd import MLP
from fusewire.ops.linear.arguments import cast_input, check_parameter, each_needs_gradient, gelu_kind
from fusewire.runtime import precisions


def gelu_mlp(
    input: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    w2: Tensor,
    b2: Tensor | None,
    *,
    approximate: str = "none",
    precision: str | None = None,
) -> Tensor:
    """`linear(gelu(linear(input, w1, b1)), w2, b2)` as one autograd node."""
    return plain_mlp(gelu_kind(approximate), input, w1, b1, w2, b2, precision)


def plain_mlp(
    kind: str, input: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, precision: str | None
) -> Tensor:
    """`gelu_mlp` with any activation of the toolkit."""
    x = cast_input(input)
    precisions.check(precision, x)
    check_parameter("w1", w1, x, (None, x.shape[-1]))
    check_parameter("b1", b1, x, (w1.shape[0],))
    check_parameter("w2", w2, x, (None, w1.shape[0]))
    check_parameter("b2", b2, x, (w2.shape[0],))
    return _run(kind, precision, x, w1, b1, None, w2, b2)


def swiglu_mlp(input: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, *, precision: str | None = None) -> Tensor:
    """`down(silu(gate(input)) * up(input))`. It saves two hidden tensors for backward, where eager saves four."""
    return gated_mlp("silu", input, w_gate, w_up, w_down, precision)


def gated_mlp(kind: str, input: Tensor, w_gate: Tensor, w_up: Tensor, w_down: Tensor, precision: str | None) -> Tensor:
    """`swiglu_mlp` with any activation of the toolkit."""
    x = cast_input(input)
    precisions.check(precision, x)
    check_parameter("w_gate", w_gate, x, (None, x.shape[-1]))
    check_parameter("w_up", w_up, x, tuple(w_gate.shape))
    check_parameter("w_down", w_down, x, (None, w_gate.shape[0]))
    return _run(kind, precision, x, w_gate, None, w_up, w_down, None)


def _run(kind: str, precision: str | None, *tensors: Tensor | None) -> Tensor:
    return MLP(tensors, (kind, precision, each_needs_gradient(tensors)))[0]
