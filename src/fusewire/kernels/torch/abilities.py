"""The answers of a back end that has none of the optional kernels."""

import torch
from torch import Tensor

COMPILES = NORM_SUMS_TERMS = False


def has_attention(device: int, dtype: torch.dtype, width: int, has_flash: bool = False) -> bool:
    return False


def has_epilogues(x: Tensor, dtype: torch.dtype, *widths: int) -> bool:
    return False


def can_quantize(width: int, inner: int) -> bool:
    return False


def serves_lora_b(dy: Tensor, lora_b: Tensor) -> bool:
    return False
