"""PolyNorm: a learned mix of the normalised first three powers of its input."""

import torch
from torch import Tensor

from fusewire.ops.poly_norm.autograd import POLY_NORM
from fusewire.runtime import checks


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
