"""Argument checks. Each error names the argument, what was given and what was expected."""

import math
import numbers
import operator
from collections.abc import Sequence

import torch
from torch import Tensor

FLOAT_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16, torch.float64})
_STRIDED = torch.strided


def floating(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, got {tensor.dtype}")
    if tensor.layout is not _STRIDED:
        raise TypeError(f"{name} must be a dense tensor, got layout {tensor.layout}")


def bounds(cu_seqlens: Tensor, name: str, batch: Tensor, rows: int) -> None:
    """Check the boundaries of the sequences that are packed into `batch`, which has this many `rows`."""
    if not isinstance(cu_seqlens, Tensor):
        raise TypeError(f"cu_seqlens must be a tensor, got {type(cu_seqlens).__name__}")
    if cu_seqlens.dtype is not torch.int32:
        raise TypeError(f"cu_seqlens must be int32, got {cu_seqlens.dtype}")
    if cu_seqlens.ndim != 1 or cu_seqlens.shape[0] < 2:
        raise ValueError(f"cu_seqlens must hold at least one start and the end, got shape {tuple(cu_seqlens.shape)}")
    if cu_seqlens.device != batch.device:
        raise ValueError(f"cu_seqlens must be on {batch.device} like {name}, got {cu_seqlens.device}")
    if rows != 1:
        raise ValueError(f"cu_seqlens must go with a batch of one row, got {name} of shape {tuple(batch.shape)}")


def companion(name: str, tensor: Tensor, input: Tensor, shape: Sequence[int] | None) -> None:
    """Check a floating-point tensor that goes with `input`."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in FLOAT_DTYPES or tensor.layout is not _STRIDED:
        floating(name, tensor)
    if shape is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have shape {tuple(shape)}, got {tuple(tensor.shape)}")
    if tensor.device != input.device:
        raise ValueError(f"{name} must be on {input.device} like input, got {tensor.device}")


def number(name: str, value: float, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a float, if it is finite and lies in [low, high]."""
    if type(value) is not float:
        if isinstance(value, bool) or not isinstance(value, (numbers.Real, torch.SymFloat)):
            raise TypeError(f"{name} must be a number, got {type(value).__name__}")
        value = float(value)
    if not (low <= value <= high and -math.inf < value < math.inf):
        bounds = f" from {low:g} to {high:g}" if high < math.inf else f" of at least {low:g}" if low > -math.inf else ""
        raise ValueError(f"{name} must be a finite number{bounds}, got {value}")
    return value


def integer(name: str, value: int, low: int) -> int:
    """`value` as an int, if it is at least `low` and fits in 32 bits."""
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}")
    if not low <= value < 2**31:
        raise ValueError(f"{name} must be from {low} to {2**31 - 1}, got {value}")
    return int(value)


def sizes(name: str, value: int | Sequence[int]) -> tuple[int, ...]:
    """One size or several, as a tuple."""
    if type(value) is tuple and len(value) == 1 and type(value[0]) is int:
        return value
    found = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if not all(isinstance(size, (numbers.Integral, torch.SymInt)) for size in found):
        raise TypeError(f"{name} must be an integer or a sequence of integers, got {value!r}")
    if not found:
        raise ValueError(f"{name} must have at least one size, got {value!r}")
    return tuple(size if isinstance(size, (int, torch.SymInt)) else operator.index(size) for size in found)  # type: ignore[arg-type,misc]
