"""Finding the tokens that repeat another row's beginning, and numbering the rows of a list that holds each once."""

import itertools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The sum over a token's copies is unrolled. It is compiled for few counts, and more copies are split into groups.
_USUAL_COPIES, _MOST_COPIES = 8, 16


class Sharing(NamedTuple):
    """How a list that holds each shared token once maps to the `tokens` rows of one with a whole sequence for each row.

    The tensors lie on the device, and hold -1 where there is no row.
    """

    tokens: int
    # The batch's real tokens, and how many of them are no copies.
    real: int
    distinct: int
    # For each row of the sequences: the shared row that it copies, and that row again only if it is the first copy.
    sources: Tensor
    firsts_sources: Tensor
    # For each shared row: its first copy in the sequences, and all its copies, as [shared rows, copies].
    firsts: Tensor
    copies: Tensor

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.sources, self.firsts_sources, self.firsts, self.copies


class Prefixes(NamedTuple):
    """A batch's rows in an `order` in which each has its longest common prefix with the one before."""

    order: list[int]
    # In that order, the real tokens that repeat the row above: as [batch, length] on the CPU, and each row's count.
    is_copy: Tensor
    copied: list[int]

    def sharing(self, lengths: list[int], shared_tokens: int, tokens: int, device: torch.device) -> Sharing:
        """`lengths` counts each row's real tokens. The two lists are filled up to these numbers of rows."""
        starts = [0, *itertools.accumulate(lengths)]
        longest_run = max(len(list(run)) * shares for shares, run in itertools.groupby(self.copied, bool))
        most = _USUAL_COPIES if longest_run < _USUAL_COPIES else _MOST_COPIES
        parts = [tokens, tokens, shared_tokens, shared_tokens * most]
        indices = torch.full((sum(parts),), -1, dtype=torch.int32, device="cpu")
        sources, firsts_sources, firsts, copies = indices.split(parts)
        numbers, distinct, above = torch.arange(starts[-1], dtype=torch.int32, device="cpu"), 0, 0
        for rank, (row, copied) in enumerate(zip(self.order, self.copied, strict=True)):
            start, own, end = starts[row], starts[row] + copied, starts[row + 1]
            new = slice(distinct, distinct + end - own)
            sources[start:own] = sources[above : above + copied]
            sources[own:end] = firsts_sources[own:end] = numbers[new]
            firsts[new] = numbers[own:end]
            # The rows that share a token are neighbours in the order, so no two of them get the same column.
            copies[rank % most :: most].index_copy_(0, sources[start:end].long(), numbers[start:end])
            distinct, above = new.stop, start
        sources, firsts_sources, firsts, copies = indices.to(device, non_blocking=True).split(parts)
        return Sharing(tokens, starts[-1], distinct, sources, firsts_sources, firsts, copies.view(-1, most))

    def agreement(self, tensors: list[Tensor]) -> Tensor:
        """On their device, whether these tensors of [batch, length, ...] hold the same at each copy as above it."""
        device = tensors[0].device
        order = torch.tensor(self.order, device="cpu").to(device, non_blocking=True)
        is_copy = self.is_copy[1:].to(device, non_blocking=True)
        differs = torch.zeros_like(is_copy)
        for tensor in tensors:
            rows = tensor.detach().to(device).index_select(0, order)
            differs |= (rows[1:] != rows[:-1]).reshape(*differs.shape, -1).any(2)
        return ~(differs & is_copy).any()


def of_tokens(ids: Tensor, is_real: Tensor) -> Prefixes:
    """From [batch, length] on the CPU. Rows count as alike only with the same padding, so positions are alike too."""
    # Python sorts rows of bytes far faster than lists of numbers.
    text, size = bytearray(4 * ids.numel()), 4 * ids.shape[1]
    keys = torch.frombuffer(text, dtype=torch.int32).view(ids.shape).copy_(ids).masked_fill_(~is_real, -1)
    order = sorted(range(len(keys)), key=lambda row: text[row * size : (row + 1) * size])
    keys = keys.index_select(0, torch.tensor(order, device="cpu"))
    is_copy = F.pad((keys[1:] != keys[:-1]).cumsum(1, dtype=torch.int32) == 0, (0, 0, 1, 0)) & (keys >= 0)
    is_copy[::_MOST_COPIES] = False
    return Prefixes(order, is_copy, is_copy.sum(1, dtype=torch.int32).tolist())
