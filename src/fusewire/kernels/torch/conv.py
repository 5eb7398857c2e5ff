"""The causal convolution in plain PyTorch: the specification, and what serves the CPU.

`x` is [tokens, channels] or [batch, seq, channels], `weight` [channels, width] and `bias` [channels]. The weight's last
column multiplies the token itself. `activation` is None or "silu".

`cu_seqlens` is int32, on the device of `x`, and runs from 0 to the number of tokens. A repeated bound is an empty
sequence. Without it, each row of the batch is a sequence. A state is [sequences, width - 1, channels]: the inputs
before a sequence's start, or the last ones before its end, oldest first.

Tensors may have any strides and floating-point dtypes. Results are new and contiguous.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusewire.runtime.tensors import widened


class ConvGradients(NamedTuple):
    """Each has the shape and dtype of its tensor, and is None unless it is needed."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    initial_state: Tensor | None


def count_sequences(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return cu_seqlens.shape[0] - 1 if cu_seqlens is not None else x.shape[0] if x.ndim == 3 else 1


class _Places(NamedTuple):
    """Rows of a longer matrix, in which each sequence follows its initial state, so that no window spans two."""

    # The first row of each token's window.
    windows: Tensor
    # [sequences, width - 1] each.
    initial_state: Tensor
    final_state: Tensor
    rows: int


def _places(x: Tensor, cu_seqlens: Tensor | None, history: int) -> _Places:
    sequences, tokens = count_sequences(x, cu_seqlens), x.shape[-2] * (x.shape[0] if x.ndim == 3 else 1)
    bounds = torch.arange(sequences + 1, device=x.device) * x.shape[-2] if cu_seqlens is None else cu_seqlens.long()
    token = torch.arange(tokens, device=x.device)
    windows = token + torch.searchsorted(bounds[1:].contiguous(), token, right=True) * history
    slots = torch.arange(sequences * history, device=x.device).view(sequences, history)
    return _Places(windows, bounds[:-1, None] + slots, bounds[1:, None] + slots, tokens + sequences * history)


def _extended(x: Tensor, initial_state: Tensor | None, places: _Places, dtype: torch.dtype) -> Tensor:
    # The further rows let every row start a window.
    history, (tokens,), channels = places.initial_state.shape[1], places.windows.shape, x.shape[-1]
    rows = x.new_zeros((places.rows + history, channels), dtype=dtype)
    rows = rows.index_put((places.windows + history,), x.reshape(tokens, channels).to(dtype))
    return rows if initial_state is None else rows.index_put((places.initial_state,), initial_state.to(dtype))


def _slide(rows: Tensor, weight: Tensor) -> Tensor:
    """The weighted sum of each window that fits."""
    count, taps = rows.shape[0] - weight.shape[1] + 1, weight.T.contiguous().to(rows.dtype)
    total = rows.narrow(0, 0, count) * taps[0]
    for tap in range(1, weight.shape[1]):
        total = torch.addcmul(total, rows.narrow(0, tap, count), taps[tap])
    return total


def _preactivation(rows: Tensor, weight: Tensor, bias: Tensor | None, places: _Places) -> Tensor:
    total = _slide(rows, weight).index_select(0, places.windows)
    return total if bias is None else total + bias.to(total.dtype)


def conv_formula(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    activation: str | None,
    return_state: bool,
) -> tuple[Tensor, Tensor | None]:
    """The result, computed in float32, and if asked for the final state. Both have the dtype of `x`."""
    places = _places(x, cu_seqlens, weight.shape[1] - 1)
    rows = _extended(x, initial_state, places, widened(x, weight, bias, initial_state))
    # An ordinary view could not be changed in place by the caller of an autograd function.
    y = torch.ops.aten._unsafe_view.default(_preactivation(rows, weight, bias, places), x.shape)
    y = y if activation is None else torch.nn.functional.silu(y)
    return y.to(x.dtype), rows[places.final_state].to(x.dtype) if return_state else None


conv_fwd = conv_formula


def conv_bwd(
    x: Tensor,
    dy: Tensor,
    dstate: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    cu_seqlens: Tensor | None,
    initial_state: Tensor | None,
    activation: str | None,
    needs: Sequence[bool],
) -> ConvGradients:
    """`dstate` is the final state's gradient. `needs` has a flag for each field of `ConvGradients`."""
    history, wide = weight.shape[1] - 1, widened(x, weight, bias, initial_state)
    places = _places(x, cu_seqlens, history)
    rows = _extended(x, initial_state, places, wide)
    grad = dy.reshape(places.windows.shape[0], x.shape[-1]).to(wide)
    if activation is not None:
        before = _preactivation(rows, weight, bias, places)
        gate = before.sigmoid()
        grad = grad * (gate * (1 + before * (1 - gate)))

    dx = dweight = dbias = dinitial = None
    if needs[0] or needs[3]:
        drows = _slide(_extended(grad, None, places, wide), weight.flip(1))
        if dstate is not None:
            drows = drows.index_add(0, places.final_state.flatten(), _matrix(dstate).to(wide))
        if needs[0]:
            dx = drows.index_select(0, places.windows + history).view(x.shape).to(x.dtype)
        if needs[3] and initial_state is not None:
            dinitial = drows[places.initial_state].to(initial_state.dtype)
    if needs[1]:
        columns = [(grad * rows.index_select(0, places.windows + tap)).sum(0) for tap in range(history + 1)]
        dweight = torch.stack(columns, 1).to(weight.dtype)
    if needs[2] and bias is not None:
        dbias = grad.sum(0).to(bias.dtype)
    return ConvGradients(dx, dweight, dbias, dinitial)


def _matrix(state: Tensor) -> Tensor:
    return state.reshape(state.shape[0] * state.shape[1], state.shape[2])
