"""Tensors without values, whose batch size and length are no other size, so that their shapes show where tokens go."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fusewire.plan.rows import Rows

# Both are primes.
BATCH, LENGTH = 10007, 1000003
_RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "reshape", "unsqueeze", "squeeze"}
# Each of these would change the size of an axis along which it mixed anything.
_SHOWN_BY_SHAPE = {"transpose", "permute", "expand", "slice", "select", "split", "split_with_sizes", "unbind", "alias"}
_SHOWN_BY_SHAPE |= {"cat", "stack", "repeat", "mm", "addmm", "bmm", "sum", "mean", "var", "std", "max", "min", "amax"}
_SHOWN_BY_SHAPE |= {"argmax", "linalg_vector_norm", "_to_copy", "detach", "zeros_like", "ones_like", "masked_fill"}
_SHOWN_BY_SHAPE |= {"gelu", "silu", "softplus", "log_sigmoid_forward", "clone"}
# These keep the size of the axis that they work along, and take it as this argument.
_AXIS_PLACES = {"_softmax": 1, "_log_softmax": 1, "gather": 1, "scatter": 1, "topk": 2}


class MixesTokens(Exception):
    """An operation is not known to treat each token on its own."""


def tensor(*shape: int) -> Tensor:
    return torch.empty(shape, device="meta", dtype=torch.float32)


def _counts_tokens(size: object) -> bool:
    return type(size) is int and size != 0 and not (size % BATCH and size % LENGTH)


def counts_tokens(value: object) -> bool:
    """Whether this is a size that depends on the batch, or a collection that holds one."""
    return any(map(counts_tokens, value)) if isinstance(value, (tuple, list)) else _counts_tokens(value)


def axis_of(x: object) -> int | None:
    """That of the length, behind the batch. It is 0 if the two are one axis, and None if they lie any other way."""
    shape = x.shape if isinstance(x, Tensor) else ()
    match [(axis, size) for axis, size in enumerate(shape) if _counts_tokens(size)]:
        case [(0, size)] if size % (BATCH * LENGTH) == 0 and not _counts_tokens(size // (BATCH * LENGTH)):
            return 0
        case [(0, batch), (axis, length)] if (batch, length) == (BATCH, LENGTH):
            return axis
    return None


def rows_of(x: Tensor) -> Rows:
    axis = axis_of(x)
    assert axis is not None
    return Rows(tuple(map(_for_one_token, x.shape)), axis)


def _for_one_token(size: int) -> int:
    for factor in (BATCH, LENGTH):
        size = size // factor if size % factor == 0 else size
    return size


def packed_code(value: Any, tokens: str) -> str:
    """The code for a size, or a collection of sizes, in a batch of one row whose length is the variable `tokens`."""
    if isinstance(value, (tuple, list)):
        return f"({''.join(f'{packed_code(item, tokens)}, ' for item in value)})"
    if not _counts_tokens(value):
        return repr(value)
    return f"{_for_one_token(value)} * {tokens}" if value % LENGTH == 0 else repr(_for_one_token(value))


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    for item in value if isinstance(value, (tuple, list)) else ():
        yield from tensors_in(item)


def keeps_order(x: Tensor, y: Tensor) -> bool:
    """Whether reshaping one to the other leaves each element with its token."""
    axes = axis_of(x), axis_of(y)
    return None not in axes and math.prod(x.shape[1 : axes[0]]) == math.prod(y.shape[1 : axes[1]])


class KeepingTokensApart(TorchDispatchMode):
    """Raises `MixesTokens` at any operator whose result for a token might depend on another, or on its place."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        inputs = [x for x in tensors_in([args, [*(kwargs or {}).values()]]) if counts_tokens(x.shape)]
        outputs = [y for y in tensors_in(result) if y.numel()]
        if not inputs:
            is_apart = not any(counts_tokens(y.shape) and (name != "expand" or axis_of(y) is None) for y in outputs)
        elif name in _RESHAPES:
            is_apart = keeps_order(inputs[0], result) and not (name == "squeeze" and _squeezes_tokens(*args))
        else:
            is_known = name in _SHOWN_BY_SHAPE or torch.Tag.pointwise in operator.tags or _avoids_tokens(name, args)
            rows = {x.shape[0] for x in (*inputs, *outputs) if x.ndim}
            is_apart = is_known and len(rows) == 1 and all(axis_of(y) is not None for y in outputs)
        if not is_apart:
            raise MixesTokens(name)
        return result


def _squeezes_tokens(x: Tensor, axes: int | Sequence[int] | None = None) -> bool:
    """It would, since packed rows are a batch of one."""
    return axes is None or any(counts_tokens(x.shape[axis]) for axis in ([axes] if isinstance(axes, int) else axes))


def _avoids_tokens(name: str, args: Sequence[Any]) -> bool:
    if name == "index":  # A table that every token looks up.
        return not counts_tokens(args[0].shape)
    if name == "native_layer_norm":
        return not counts_tokens(args[1])
    if name not in _AXIS_PLACES:
        return False
    axis = args[_AXIS_PLACES[name]] if len(args) > _AXIS_PLACES[name] else -1
    return not any(x.ndim and counts_tokens(x.shape[axis]) for x in tensors_in(args))
