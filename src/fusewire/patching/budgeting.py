"""The memory plan for one call of a stack of blocks: what the model and its caller ask for, and what fits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.patching import state, unpadding
from fusewire.patching.decision import Refusal
from fusewire.patching.stack_blocks import Planned
from fusewire.plan import clock, memory_plan
from fusewire.plan.memory_plan import Budget, MemoryPlan
from fusewire.plan.recompute import Level
from fusewire.runtime import graphs, memory, offload

# Inputs that take less than this share of a GPU's memory are not worth a look at whether they fit.
_NEGLIGIBLE = 1 / 128
# AdamW has two states for each weight, and torch's default step makes one more copy.
_OPTIMIZER_COPIES = 3


class Wishes(NamedTuple):
    """What the model and the code around it ask for."""

    checkpointed: list[nn.Module]
    # By transformers' offloaded checkpoints, and by hooks that would move every saved tensor to the host.
    offloads_checkpoints: bool = False
    offloads_everything: bool = False


class History:
    """What the earlier calls of a stack tell about its memory."""

    def __init__(self) -> None:
        self._first_step: int | None = None
        self._has_updated, self._most_tokens = False, 0

    def has_updated(self, has_gradients: bool) -> bool:
        """Whether an optimizer has made its states, as far as cleared gradients show."""
        self._first_step = self._first_step or clock.step()
        self._has_updated |= clock.step() > self._first_step and not has_gradients
        return self._has_updated

    def is_largest(self, tokens: int) -> bool:
        most, self._most_tokens = self._most_tokens, max(self._most_tokens, tokens)
        return tokens > most


class Call(NamedTuple):
    owner: Any
    plans: list[Planned | Refusal]
    # The first block that can run whole, its hidden states, and the count of their real tokens.
    planned: Planned
    hidden: Tensor
    tokens: int


def plan_for(call: Call, wishes: Wishes, history: History, bytes_kept: Callable[[], list[int] | None]) -> MemoryPlan:
    """`bytes_kept` gives what the first block keeps at each level, or None if it does not run whole after all."""
    options, device, checkpointed = state.of(call.owner).options, call.hidden.device, set(wishes.checkpointed)
    wanted = _offload_option(options.offload, wishes, device)
    is_auto = options.recompute == "auto"
    # Computing activations again takes less time than moving them all, and what a mixer keeps is not known.
    checkpoints_all = bool(wanted and wishes.offloads_everything and not is_auto) or (
        is_auto and any(isinstance(plan, Planned) and plan.whole.traits.mixers for plan in call.plans)
    )
    levels = tuple(
        Level.ATTENTION if checkpoints_all or getattr(plan, "block", None) in checkpointed else Level.NOTHING
        for plan in call.plans
    )
    chooses, inputs = is_auto and not checkpoints_all, len(levels) * call.tokens * call.hidden[0, 0].nbytes
    may_be_short = offload.can_offload(device) and any(levels) and inputs > _NEGLIGIBLE * memory.capacity(device)
    if not torch.is_grad_enabled() or not (chooses or wanted or may_be_short) or (kept := bytes_kept()) is None:
        return MemoryPlan(levels)

    budget, host_room = _budget(call, kept, bool(checkpointed), history), offload.room_on_host()
    found = memory_plan.plan_for(budget, None if chooses else levels, wanted, host_room)
    if found.offloads and (needed := memory_plan.bytes_on_host(budget, found.levels)) > host_room:
        raise offload.shortage(needed)
    if chooses and history.is_largest(call.tokens):
        memory.drop_cache(device)  # It was cut for smaller tensors, and would lie idle beside the new ones.
    return found


def _offload_option(given: bool | None, wishes: Wishes, device: torch.device) -> bool | None:
    """None leaves it to whether the batch fits."""
    if not offload.can_offload(device):
        return False
    return True if given is None and (wishes.offloads_checkpoints or wishes.offloads_everything) else given


def _budget(call: Call, kept: list[int], is_checkpointed: bool, history: History) -> Budget:
    (batch, length, width), scoring = call.hidden.shape, unpadding.current.scoring
    trained = _trained_parameters(call.owner if scoring is None else scoring.model)
    missing = sum(parameter.nbytes for parameter in trained if parameter.grad is None)
    states = _OPTIMIZER_COPIES * sum(parameter.nbytes for parameter in trained)
    has_updated = history.has_updated(any(parameter.grad is not None for parameter in trained))
    classes = getattr(call.owner.config, "vocab_size", 0)
    head_trains = any(parameter.numel() >= classes * width for parameter in trained)
    loss = memory_plan.loss_bytes(batch * length, width, classes, scoring is not None, head_trains)
    # A block that runs as usual keeps all its activations, unless the model checkpoints it.
    usual = 0 if is_checkpointed else sum(isinstance(plan, Refusal) for plan in call.plans) * kept[Level.NOTHING]
    # A block with more products than the first, such as one with a wider MLP, keeps more in proportion.
    first = max(call.planned.whole.multiplications, 1)
    sizes = [max(plan.whole.multiplications / first, 1) if isinstance(plan, Planned) else 1 for plan in call.plans]
    by_block = [[size * nbytes for nbytes in kept[: Level.ATTENTION]] + kept[Level.ATTENTION :] for size in sizes]
    free = memory.free_bytes(call.hidden.device) - graphs.leased_bytes(call.hidden.device, clock.step())
    sure, possible = (0, loss) if scoring is None else (loss, 0)
    return Budget(free, by_block, missing + usual + sure, possible + states * (not has_updated))


def _trained_parameters(model: nn.Module) -> list[Tensor]:
    """A watched model has its layers listed, since walking it takes longer than a small batch's block."""
    watcher = getattr(state.of(model), "fusions", {}).get("train")
    parameters = model.parameters() if watcher is None else watcher.outline.parameters()
    return list({id(p): p for p in parameters if p is not None and p.requires_grad}.values())
