"""The blocks of a stack, each with its plan and its weights, which are looked up again only if it has changed."""

import functools
import operator
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.patching import rewrite, state
from fusewire.patching.decision import Refusal
from fusewire.patching.match import libraries, sharding
from fusewire.patching.match.blocks import CallKind
from fusewire.patching.planned import MOST_NEW_PLANS, BlockFusion
from fusewire.patching.rewrite.packed import Own, PackedPlan, Whole
from fusewire.plan.program import Metas
from fusewire.runtime.guards import is_watched
from fusewire.runtime.internals import likeness
from fusewire.runtime.snapshot import Snapshot

# A block may take turns between a few states, as with its adapters on and off.
_MOST_STATES = 4
# No plan depends on these. TRL sets them anew around every pass of a reference model.
_IGNORED = frozenset({"gradient_checkpointing", "_gradient_checkpointing_func"})


class Planned:
    """One block in one state, for one kind of call. It has either a `refusal` or a `whole`."""

    def __init__(self, block: nn.Module, kind: CallKind, plan: PackedPlan) -> None:
        self.block, self.kind, self.plan = block, kind, plan
        self.refusal: Refusal | None = None
        if isinstance(plan.whole, Refusal):
            self.refusal = plan.whole._replace(reason=f"in {state.of(block).name}, {plan.whole.reason}")
        else:
            self.whole: Whole = plan.whole
        # The modes that `metas` last saw, a quick test of the weights, and its answer.
        self._last: tuple[Any, Any, Any] = None, None, None

    @functools.cached_property
    def own(self) -> Own:
        return self.whole.fetch_own(self.block)

    @functools.cached_property
    def weights(self) -> list[Tensor]:
        return [weight for weight in self.own.weights if weight is not None]

    @functools.cached_property
    def has_tensor_scalars(self) -> bool:
        return any(isinstance(scalar, Tensor) for scalar in self.own.scalars)

    def metas(self, like: Tensor) -> Metas | str:
        """Those of its weights, or why no kernel takes them."""
        modes, (last_modes, is_alike, metas) = (torch.is_grad_enabled(), like.device), self._last
        if modes != last_modes or not is_alike(*self.weights):
            program, weights = self.whole.program, self.own.weights
            metas = program.metas_of(program.inputs[len(program.inputs) - len(weights) :], weights, like)
            if isinstance(metas, str) or is_watched(weights):
                return metas if isinstance(metas, str) else "one of its weights is not a plain tensor"
            self._last = modes, likeness(self.weights), metas
        return metas


class _Known(Planned):
    """With a snapshot of the block. While that holds, only something global can have changed."""

    def __init__(self, block: nn.Module, kind: CallKind, plan: PackedPlan) -> None:
        super().__init__(block, kind, plan)
        self.snapshot = Snapshot(block, shallow=frozenset({state.STATE}), ignored=_IGNORED)
        self.parameters = set(map(id, block.parameters()))
        hooks = [hook for module in block.modules() for hook in module._forward_hooks.values()]
        # Blocks of one kin depend on the same global things, so one of them is checked for all.
        self.kin = plan.fits, frozenset(map(libraries.recorded_kind, hooks))

    def meets_global_guards(self) -> bool:
        if not self.plan.fits(self.block):
            return False
        if self.refusal is not None:
            return True
        now, then = self.whole.fetch_own(self.block), self.own
        are_plain = not self.has_tensor_scalars and list(map(type, now.scalars)) == list(map(type, then.scalars))
        return are_plain and now.scalars == then.scalars and all(map(operator.is_, now.weights, then.weights))


class Blocks:
    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.modules = list(modules)
        self._known: dict[nn.Module, list[_Known]] = {}
        self._new_plans = 0
        # For a sequence of calls: the blocks' states when it last came, and how often in a row they were those.
        self._streaks: dict[Hashable, tuple[list[Planned], int]] = {}
        self._least_streak = 1
        # Once a trial has shown that a child reads the padded positions: which one.
        self.why_padded: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Blocks, ((),), {"modules": self.modules}

    def forget(self) -> None:
        self._known, self._streaks = {}, {}

    def expected(self, calls: Hashable) -> list[Planned] | None:
        """The states in which these calls will most likely find the blocks. Nothing has been checked."""
        states, streak = self._streaks.get(calls, (None, 0))
        return states if streak >= self._least_streak else None

    def note(self, calls: Hashable, states: list[Planned]) -> None:
        """The states in which the blocks were found and replayed."""
        before, streak = self._streaks.get(calls, (None, 0))
        self._streaks[calls] = states, 1 + streak * (states == before)

    def note_surprise(self, calls: Hashable) -> None:
        self._streaks.pop(calls, None)
        self._least_streak *= 2

    def planned(self, block: nn.Module, kind: CallKind, checked: set[Any]) -> Planned | Refusal:
        """`checked` holds the kins whose global guards have been met since any code of the model's last ran."""
        if not is_fused(block):
            name = getattr(state.of(block), "name", "a block")
            return Refusal(f"{name} is skipped or compiled, or its forward has been replaced")
        states = self._known.get(block, [])
        for known in states:
            if known.kind == kind and known.snapshot.holds() and (known.kin in checked or known.meets_global_guards()):
                checked.add(known.kin)
                return known
        if (plan := rewrite.known_plan(block, kind)) is None:
            if self._new_plans == MOST_NEW_PLANS * (2 + len(self.modules)):
                return Refusal("its blocks change too often to plan for")
            self._new_plans, plan = self._new_plans + 1, rewrite.plan_for(block, kind)
        if sharding.moves_weights(block):
            return Planned(block, kind, plan)
        # An older state is dropped if it would keep replaced weights alive, or if something global has outdated it.
        new = _Known(block, kind, plan)
        others = [s for s in states if s.parameters == new.parameters and not (s.kind == kind and s.snapshot.holds())]
        if any(s.parameters != new.parameters for s in states):
            self._streaks = {}
        self._known[block] = [new, *others[: _MOST_STATES - 1]]
        return new


def is_fused(block: nn.Module) -> bool:
    """Whether a call of it goes to its fusion, with nothing around that."""
    fusion = getattr(state.of(block), "fusions", {}).get("forward")
    return isinstance(fusion, BlockFusion) and block._compiled_call_impl is None and state.has_fused_forward(block)


def is_unobserved(block: nn.Module) -> bool:
    """Whether only its fusion sees its arguments and its result."""
    kind = type(block)
    has_plain_call = kind.__call__ is nn.Module.__call__ or libraries.checkpoints_in_call(kind)
    has_hooks = sharding.moves_weights(block) or sharding.has_users_hooks(block, libraries.is_idle)
    return has_plain_call and kind._call_impl is nn.Module._call_impl and not has_hooks and is_fused(block)
