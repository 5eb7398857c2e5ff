"""The 8-bit precisions, their number formats, and which hardware has them."""

import functools

import torch
from torch import Tensor

from fusewire.runtime import backends

FP8 = torch.float8_e4m3fn
FORMATS: dict[str | None, torch.dtype | None] = {None: None, "int8": torch.int8, "fp8": FP8, "fp8-all": FP8}

# A row's limit is the magnitude that maps to this 8-bit value. An int8 limit is the row's largest magnitude.
# An fp8 limit is the power of two that keeps the row within 448, so that rescaling never rounds again.
FULL_SCALE = {torch.int8: 127.0, FP8: 256.0}
# Added to a float32's bits, this carries into the exponent if the mantissa exceeds 448 / 256.
FP8_CARRY = 0x1FFFFF
EXPONENT_BITS = 0x7F800000
# Smaller limits would overflow the factor that they are quantised with.
LEAST_LIMIT = 2.0**-118
# The most products of two int8 values that an int32 can surely sum.
MOST_INT8_TERMS = 2**17


def check_name(precision: str | None) -> None:
    if precision is not None and not (isinstance(precision, str) and precision in FORMATS):
        raise ValueError(f"precision must be one of {tuple(FORMATS)}, got {precision!r}")


def check(precision: str | None, tensor: Tensor) -> None:
    """Raise unless `precision` is known, and the tensor's GPU has it. The reference emulates them all."""
    check_name(precision)
    if precision is None or not tensor.is_cuda or backends.forced() == "reference":
        return
    index = tensor.get_device()
    available = _available(index) if torch.compiler.is_compiling() else _known_available(index)
    if precision not in available:
        raise ValueError(
            f"precision {precision!r} needs tensor cores that {torch.cuda.get_device_name(tensor.device)} lacks:"
            f" use {available[-1]!r}, or emulate it with fusewire.backend('reference')"
        )


def _available(index: int) -> tuple[str | None, ...]:
    if torch.version.hip:  # AMD's fp8 is another format.
        return None, "int8"
    capability = torch.cuda.get_device_capability(index)
    return tuple(FORMATS) if capability >= (8, 9) else (None, "int8") if capability >= (8, 0) else (None,)


_known_available = functools.cache(_available)


def has_fp8_cores(tensor: Tensor) -> bool:
    return tensor.is_cuda and "fp8" in _known_available(tensor.get_device())


def has_wide_products(tensor: Tensor) -> bool:
    """Whether torch can write a product of this tensor's 16-bit dtype in float32."""
    return tensor.is_cuda and _is_ampere_or_later(tensor.get_device())


@functools.cache
def _is_ampere_or_later(index: int) -> bool:
    return not torch.version.hip and torch.cuda.get_device_capability(index) >= (8, 0)
