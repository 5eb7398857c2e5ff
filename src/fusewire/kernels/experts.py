"""What the passes of a mixture of experts are given."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Gate(NamedTuple):
    """`act(min(gate, limit)) · (clamp(up, -limit, limit) + offset)`, from rows that hold both gate and up."""

    kind: str = "silu"
    # Whether gate and up alternate. Otherwise the gate is the first half.
    interleaved: bool = False
    limit: float = math.inf
    offset: float = 0.0


class Route(NamedTuple):
    """Each choice of an expert by a token is a row, and the rows are sorted by expert. All four are int32.

    Choices of an expert that is not here come last. No product reads or writes their rows.
    """

    # For each row: its token and its expert, both -1 for such a choice.
    tokens: Tensor
    experts: Tensor
    # For each expert, where its rows end.
    ends: Tensor
    # [tokens, choices]: the row, or -1.
    rows: Tensor


def route(index: Tensor, weight: Tensor, count: int) -> tuple[Route, Tensor]:
    """From [tokens, choices]: the route, and each row's weight in float32. The host does not wait."""
    keys = index.flatten().long()
    keys = keys.where((keys >= 0) & (keys < count), count)
    # A radix sort takes a pass for each byte of its keys.
    experts, order = keys.to(torch.uint8 if count < 2**8 else torch.int32).sort(stable=True)
    experts = experts.int()
    is_here, numbers = experts < count, torch.arange(max(len(keys), count), dtype=torch.int32, device=keys.device)
    ends = torch.searchsorted(experts, numbers[:count], right=True, out_int32=True)
    rows = experts.new_empty(index.shape)
    rows.view(-1).scatter_(0, order, numbers[: len(keys)].where(is_here, -1))
    tokens = (order // max(index.shape[1], 1)).int()
    return Route(tokens.where(is_here, -1), experts.where(is_here, -1), ends, rows), weight.flatten()[order].float()
