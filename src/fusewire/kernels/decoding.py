"""What a back end provides for one step of generation, in which each row of the batch has one new token."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fusewire.kernels.attention import ScoreRule


class Movable:
    """A tensor that kernels find through its address on the device. So a graph outlasts it, and serves the next one."""

    tensor: Tensor

    def __init__(self, device: torch.device) -> None:
        self.address = torch.zeros(1, dtype=torch.int64, device=device)

    def hold(self, tensor: Tensor) -> None:
        assert tensor.is_contiguous()
        self.tensor = tensor
        self.address.fill_(tensor.data_ptr())

    def release(self) -> None:
        vars(self).pop("tensor", None)


class ThinLayer(NamedTuple):
    """`linear(x, matrix, bias) + scale · linear(linear(x, lora_a), lora_b)`. Its tensors are contiguous."""

    matrix: Tensor
    bias: Tensor | None
    lora_a: Tensor | None
    lora_b: Tensor | None
    scale: float


class Decoding(Protocol):
    def thin_products(
        self, x: Tensor, layers: Sequence[ThinLayer], activation: str | None, residual: Tensor | None
    ) -> list[Tensor]:
        """Up to three layers on a few rows, in the dtype of `x`, plus any `residual`.

        With an `activation` there is one result: that of the first layer's output, times any second layer's.
        """

    def decode_attention(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, cache: Movable, slots: Tensor, rule: ScoreRule
    ) -> Tensor:
        """Attention of [rows, heads, width] over the cache and the new keys and values, which it adds to that.

        The cache is [slots, 2, key heads, width]. `slots` is [3, rows], in int32: each row's first slot, the count of
        its earlier tokens, and whether it still attends to those.
        """

    def decode_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, state: Movable, activation: str | None
    ) -> Tensor:
        """For [rows, channels]. It shifts `x` into the state, which is [rows, width - 1, channels]."""

    def decode_delta_rule(self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Movable) -> Tensor:
        """For [rows, heads, width], with normalised queries and keys. It updates the state, which is in float32."""
