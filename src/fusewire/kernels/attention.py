"""What a back end provides for attention, and how a list of sequences is divided among its programs."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

TILE = 64


class ScoreRule(NamedTuple):
    """A score is a product times the positive `scale`, and then `soft_cap * tanh(score / soft_cap)`."""

    scale: float
    soft_cap: float | None = None
    # How many keys a query sees before its own, or None for all in its sequence.
    window: int | None = None


class Attention(Protocol):
    """Causal attention over [tokens, heads, width] in the sequences of `tiles_of`. The sinks are [heads]."""

    def has_attention(self, device: int, dtype: torch.dtype, width: int, has_flash: bool = False) -> bool:
        """Whether the next two functions serve heads of this width, and beat FlashAttention if that serves too."""

    def attention_fwd(
        self, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, tiles: Tensor, rule: ScoreRule
    ) -> tuple[Tensor, Tensor]:
        """The result, and its softmax's log-sums."""

    def attention_bwd(
        self,
        dy: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        sinks: Tensor | None,
        y: Tensor,
        log_sums: Tensor,
        tiles: Tensor,
        rule: ScoreRule,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
        """The gradients of q, k, v and the sinks. Only the last needs the sinks, since the log-sums include them."""


def tiles_of(bounds: Sequence[int]) -> list[list[tuple[int, int, int, int]]]:
    """Each tile's first row, its sequence's start and end, and its number: as queries, and then as keys.

    The tiles with the most work come first, so that the GPU's processors finish together. Empty ones follow, up to a
    count that the lengths do not change.
    """
    spans = [(first, start, end) for start, end in itertools.pairwise(bounds) for first in range(start, end, TILE)]
    tiles = [(*span, number) for number, span in enumerate(spans)]
    empty = [(0, 0, 0, 0)] * (bounds[-1] // TILE + len(bounds) - len(tiles))
    return [sorted(tiles, key=lambda t: t[1] - t[0]) + empty, sorted(tiles, key=lambda t: t[0] - t[2]) + empty]
