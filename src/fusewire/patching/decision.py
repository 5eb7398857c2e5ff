"""What is decided for one call of a stack of blocks, and how a report says it."""

import enum
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from fusewire.patching import versions
from fusewire.plan.memory_plan import MemoryPlan
from fusewire.plan.recompute import Level

_RECOMPUTED = ("nothing", "their norms", "all but their attention", "everything")
_NOT_SMALL = "they pay only on a GPU from Ampere on, in 16 bits, with so few tokens that the host is the limit"


class Cause(enum.Enum):
    OBSTACLE = enum.auto()
    # There is nothing to gain.
    NOT_NEEDED = enum.auto()
    # Only the caller can tell that nobody reads the padded positions.
    MIGHT_BE_READ = enum.auto()
    OLD_LIBRARY = enum.auto()


class Refusal(NamedTuple):
    reason: str
    cause: Cause = Cause.OBSTACLE


NOT_NEEDED = Refusal(_NOT_SMALL, Cause.NOT_NEEDED)


@dataclass(frozen=True)
class Decision:
    """Each refusal says why something is not done: running blocks whole, dropping padding, replaying graphs."""

    whole: Refusal | None
    unpad: Refusal | None = None
    graphs: Refusal | None = None
    # The batch's positions, and those that are computed.
    positions: int = 0
    real: int = 0
    # Quantising the weights for a few tokens would take longer than it saves.
    avoids_8_bits: bool = False
    memory: MemoryPlan = field(default_factory=MemoryPlan)


@dataclass
class Outcome:
    """A decision, and what became of it."""

    decision: Decision
    # Whether the model or the caller asks for recomputation.
    recomputes: bool
    # The blocks that ran whole, by their level and by whether they were "replayed", "captured" or "launched".
    levels: Counter[Level | None] = field(default_factory=Counter)
    graphs: Counter[str] = field(default_factory=Counter)
    why_launched: str | None = None
    # The blocks whose inputs went to host memory.
    offloaded: int = 0
    # The children that ran their own code in the batch's shape, and whether packed sequences were kept apart unasked.
    mixers: dict[str, None] = field(default_factory=dict)
    stops_leaks: bool = False
    # By operator, the blocks that ran it. No module's own fusion stands for these.
    recurrences: Counter[str] = field(default_factory=Counter)
    # What became of rows that begin alike, as the end of a sentence.
    prompts: str = ""
    # For each block that ran its usual plan, why.
    refusals: list[Refusal] = field(default_factory=list)

    @property
    def obstacles(self) -> list[Refusal]:
        return [each for each in self.refusals if each.cause is not Cause.NOT_NEEDED]

    @property
    def has_dropped(self) -> bool:
        return bool(self.levels) and self.decision.real < self.decision.positions

    @property
    def why_padded(self) -> Refusal | None:
        kept = self.decision.unpad or next(iter(self.obstacles), None)
        if kept is not None and kept.cause is Cause.OBSTACLE and (too_old := versions.why_too_old()):
            return Refusal(f"{too_old}, and {kept.reason}", Cause.OLD_LIBRARY)
        return kept

    def described(self) -> dict[str, str]:
        decision, refusals = self.decision, self.obstacles
        if self.has_dropped:
            unpad = f"dropped {decision.positions - decision.real} of {decision.positions} positions"
            unpad += f", but not in {' and '.join(self.mixers)}" * bool(self.mixers)
            unpad += f"; {too_old}" if self.mixers and (too_old := versions.why_too_old()) else ""
            unpad += self.prompts
        else:
            kept = self.why_padded
            unpad = f"kept any padding: {kept.reason}" if kept else "found no padding"
        unpad += "; unlike the model's own code, no recurrent state crosses to the next sequence" * self.stops_leaks

        graphs = ", ".join(f"{verb} {count} blocks" for verb, count in self.graphs.items())
        if not graphs:
            refusal = (refusals and refusals[0]) or decision.graphs or decision.unpad or NOT_NEEDED
            graphs = f"none: {self.why_launched or refusal.reason}"
        elif self.why_launched:
            graphs += f"; {self.why_launched}"

        counts = sorted((level, count) for level, count in self.levels.items() if level is not None)
        recomputed = [f"{count} blocks recompute {_RECOMPUTED[level]}" for level, count in counts]
        if refusals and self.recomputes:
            recomputed.append(f"{len(self.refusals)} blocks checkpoint as the model asks: {refusals[0].reason}")
        if self.offloaded:
            recomputed.append(f"{self.offloaded} blocks offload their inputs to the host")
        return {"unpad": unpad, "graphs": graphs, "recompute": ", ".join(recomputed) or "nothing"}
