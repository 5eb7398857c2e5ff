"""The gated delta rule for the contract tests and the benchmarks. A shape is [batch, seq, heads, width]."""

import functools
import itertools
import math

import torch
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.kernels.delta_rule import NORM_EPS
from fusewire.kernels.torch.delta_rule import delta_rule_fwd
from fusewire.ops.delta_rule import gated_delta_rule
from fusewire.runtime.tensors import widened

# Autograd keeps a state for each token of the recurrence. Above this many elements in a row, chunks serve instead.
_MOST_STATE_ELEMENTS = 2**25
# Where the sequences of a packed row start, as shares of its length.
_STARTS = (0.0, 0.07, 0.31, 0.35, 0.52, 0.61, 0.85)


def recurrence(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor | None = None, normalize_qk: bool = True
) -> tuple[Tensor, Tensor]:
    """The definition, token by token, in at least float32: the output and the final state."""
    dtype, wide = v.dtype, widened(q, k, v, g, beta)
    q, k, v, g, beta = (x.to(wide) for x in (q, k, v, g, beta))
    if normalize_qk:
        q, k = (x * (x.square().sum(-1, keepdim=True) + NORM_EPS).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2)[..., None] for x in (q, k))
    state = v.new_zeros((v.shape[0], v.shape[2], k.shape[3], v.shape[3])) if state is None else state.to(wide)
    outputs = []
    for query, key, value, decay, rate in zip(*[x.unbind(1) for x in (q, k, v, g.exp(), beta)], strict=True):
        state = decay[..., None, None] * state
        state = state + key * (rate[..., None] * (value - (state * key).sum(2)))[:, :, None]
        outputs.append((state * query).sum(2))
    # Without tokens, the empty output must still depend on every input.
    output = torch.stack(outputs, 1) if outputs else v * ((q * k).sum((3, 4)) * g * beta)[..., None]
    return (output * max(k.shape[3], 1) ** -0.5).to(dtype), state


def _eager(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    if math.prod(v.shape[1:]) * q.shape[3] <= _MOST_STATE_ELEMENTS:
        return recurrence(q, k, v, g, beta)[0]
    return delta_rule_fwd(q, k, v, g, beta, None, None, q.shape[3] ** -0.5, normalize_qk=True).output


def _bounds(length: int) -> list[int]:
    return [*(int(share * length) for share in _STARTS), length]


def _eager_packed(**inputs: Tensor) -> Tensor:
    spans = itertools.pairwise(_bounds(inputs["q"].shape[1]))
    return torch.cat([_eager(**{name: x[:, start:end] for name, x in inputs.items()}) for start, end in spans], 1)


@functools.lru_cache(maxsize=4)
def packed_bounds(batch: int, length: int, device: torch.device) -> Tensor:
    """The `cu_seqlens` of all rows end to end. They are kept, since making them is no part of an operator's time."""
    ends = [row * length + end for row in range(batch) for end in _bounds(length)[1:]]
    return torch.tensor([0, *ends], dtype=torch.int32, device=device)


def as_one_row(x: Tensor) -> Tensor:
    return x.view(1, x.shape[0] * x.shape[1], *x.shape[2:])


def _fused_packed(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
    cu_seqlens = packed_bounds(*q.shape[:2], q.device)
    return gated_delta_rule(*map(as_one_row, (q, k, v, g, beta)), cu_seqlens=cu_seqlens, normalize_qk=True).view(
        v.shape
    )


def _inputs(shape: Shape) -> dict[str, Input]:
    if len(shape) == 4:
        batch, length, heads, width = shape
        key_width = min(width, 128)
    else:  # The last size is cut into pairs of heads, as a model's width is.
        batch, length, heads = math.prod(shape[:-2]), math.prod(shape[-2:-1]), 2 * max(math.ceil(shape[-1] / 256), 1)
        width = math.ceil(shape[-1] / heads)
        key_width = width + 1 if width < 64 else 16
    # Two heads share each key head, as in Qwen3.5.
    keys = Input((batch, length, heads if heads % 2 else heads // 2, key_width), mean=0.3)
    return {
        "q": keys,
        "k": keys,
        "v": Input((batch, length, heads, width)),
        "g": Input((batch, length, heads), mean=-0.0625, scale=0.0625, uniform=True),
        "beta": Input((batch, length, heads), mean=0.5, scale=0.5, uniform=True),
    }


SPECS = [
    Spec(
        "gated_delta_rule",
        functools.partial(gated_delta_rule, normalize_qk=True),
        _eager,
        _inputs,
        ((1, 8192, 32, 128), (4, 2048, 32, 128)),
    ),
    Spec("gated_delta_rule.packed", _fused_packed, _eager_packed, _inputs, ((1, 8192, 32, 128), (1, 3072, 32, 128))),
]
