"""A gated delta net's two gates in plain PyTorch: the specification, and what serves the CPU.

`a` and `b` are [tokens, heads], and `a_log` and `dt_bias` are [heads]. Tensors may have any strides and
floating-point dtypes. Results are new and contiguous.
"""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import softplus

from fusewire.runtime.tensors import widened


class DecayGatesGradients(NamedTuple):
    """Each has the shape and dtype of its tensor, and is None unless it is needed."""

    a: Tensor | None
    b: Tensor | None
    a_log: Tensor | None
    dt_bias: Tensor | None


def decay_gates_formula(a: Tensor, b: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """`g = -exp(a_log) · softplus(a + dt_bias)` in float32, and `beta = sigmoid(b)` in the dtype of `b`."""
    wide = widened(a, a_log, dt_bias)
    g = -a_log.to(wide).exp() * softplus(a.to(wide) + dt_bias.to(wide))
    return g.contiguous(), b.sigmoid().contiguous()


decay_gates_fwd = decay_gates_formula


def decay_gates_bwd(
    a: Tensor, b: Tensor, dg: Tensor, dbeta: Tensor, a_log: Tensor, dt_bias: Tensor, needs: Sequence[bool]
) -> DecayGatesGradients:
    """`needs` has a flag for each field of `DecayGatesGradients`."""
    wide = widened(a, b, a_log, dt_bias)
    step, dsoftplus = a.to(wide) + dt_bias.to(wide), dg.to(wide) * -a_log.to(wide).exp()
    da, beta = dsoftplus * step.sigmoid(), b.to(wide).sigmoid()
    return DecayGatesGradients(
        da.to(a.dtype).contiguous() if needs[0] else None,
        (dbeta * beta * (1 - beta)).to(b.dtype).contiguous() if needs[1] else None,
        (dsoftplus * softplus(step)).sum(0).to(a_log.dtype) if needs[2] else None,
        da.sum(0).to(dt_bias.dtype) if needs[3] else None,
    )
