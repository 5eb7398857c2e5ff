"""One decision about a batch's memory: what each block computes again, and what waits in host memory."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from fusewire.plan.recompute import Level

# The share of the free memory that a plan may fill. The rest is for the gaps between allocations.
_USABLE = 0.8
# One block's backward holds its activations, their gradients and its kernels' scratch.
_WORKING_BLOCKS = 2
_LOSS_CHUNK = 4096


class Budget(NamedTuple):
    """In bytes."""

    free: float
    # For each block that runs whole, what it keeps at each level.
    kept: Sequence[Sequence[float]]
    # What this step will allocate whatever the plan: gradients, the loss's own, and blocks that do not run whole.
    fixed: float
    # What it may allocate: the logits of an unknown caller, and the states of an optimizer that has yet to step, when a
    # graph may still hold the activations' memory. That is a reason to compute more again, but not to offload.
    possible: float

    @property
    def for_activations(self) -> float:
        working = _WORKING_BLOCKS * max(kept[Level.NOTHING] for kept in self.kept)
        return _USABLE * self.free - self.fixed - working

    def at(self, levels: Sequence[Level]) -> float:
        return sum(kept[level] for kept, level in zip(self.kept, levels, strict=True))


class MemoryPlan(NamedTuple):
    levels: tuple[Level, ...] = ()
    # Whether the blocks that compute their products again keep the rest in host memory.
    offloads: bool = False
    # Whether a block's backward spends some time to hold less at once.
    is_tight: bool = False


def is_checkpointed(level: Level | None) -> bool:
    return level is not None and level > Level.NORMS


def bytes_on_host(budget: Budget, levels: Sequence[Level]) -> float:
    return sum(kept[level] for kept, level in zip(budget.kept, levels, strict=True) if is_checkpointed(level))


def plan_for(budget: Budget, asked: Sequence[Level] | None, offload: bool | None, host_room: float) -> MemoryPlan:
    """Without `asked` levels it chooses them. With `offload=None` it offloads what would not fit otherwise."""
    least = [Level.ATTENTION] * len(budget.kept)
    levels = levels_within(budget, bool(offload)) if asked is None else list(asked)
    if asked is None and offload and bytes_on_host(budget, levels) > _USABLE * host_room:
        levels = [Level.ATTENTION if is_checkpointed(level) else level for level in levels]
    is_short = budget.at(least if asked is None else levels) > budget.for_activations
    offloads = offload or (offload is None and is_short and bytes_on_host(budget, levels) <= _USABLE * host_room)
    offloads = offloads and any(map(is_checkpointed, levels))
    return MemoryPlan(tuple(levels), offloads, offloads or is_short)


def levels_within(budget: Budget, offloads: bool) -> list[Level]:
    """The cheapest levels that fit. The first blocks give way first: memory is emptiest in their backward.

    They leave room for a second, checkpointed pass before backward, as over rejected answers or by a second model.
    """
    levels = [Level.NOTHING] * len(budget.kept)
    second_pass = budget.at([Level.ATTENTION] * len(levels)) * (not offloads)
    excess = budget.at(levels) + second_pass + budget.possible - budget.for_activations
    for level, index in itertools.product(list(Level)[1 : Level.ATTENTION if offloads else None], range(len(levels))):
        if excess <= 0:
            break
        kept = budget.kept[index]
        excess -= kept[level - 1] - (0 if offloads and is_checkpointed(level) else kept[level])
        levels[index] = level
    return levels


def loss_bytes(positions: int, width: int, classes: int, is_fused: bool, head_trains: bool) -> int:
    """A fused loss holds its gradients in float32 and a chunk of logits. Another holds several copies of all."""
    if not is_fused:
        return 14 * classes * positions
    return 4 * classes * (width * head_trains + min(positions, _LOSS_CHUNK)) + 8 * positions * width
