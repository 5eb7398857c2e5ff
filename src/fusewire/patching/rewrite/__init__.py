"""Writing a module's planned forward from what was read of its own."""

import functools
import inspect
from typing import Any

from torch import nn

from fusewire.patching.match import libraries, norms
from fusewire.patching.match.blocks import CallKind
from fusewire.patching.match.calls import FUSABLE
from fusewire.patching.match.graph import Node, Unreadable, Uses, walk, without_dead_code
from fusewire.patching.match.modules import ModuleReader
from fusewire.patching.match.source import redecorated, undecorated
from fusewire.patching.rewrite import packed
from fusewire.patching.rewrite.code import Writer
from fusewire.patching.rewrite.schedule import Scheduler
from fusewire.plan.block_plan import BlockPlan
from fusewire.runtime import second_pass

_MOST_PLANS = 32


@functools.lru_cache(maxsize=512)
def _plans(forward: object, kind: CallKind | None) -> list[Any]:
    return []


def known_plan(module: nn.Module, kind: CallKind | None = None) -> Any:
    """A plan made earlier, for any module with this forward, whose guards this one meets. None if there is none."""
    return next((plan for plan in _plans(type(module).forward, kind) if plan.fits(module)), None)


def plan_for(module: nn.Module, kind: CallKind | None = None) -> Any:
    """Its `BlockPlan`, or for one kind of call its `PackedPlan`."""
    plan, plans = known_plan(module, kind), _plans(type(module).forward, kind)
    if plan is None:
        plan = _made(module) if kind is None else packed.made(module, kind)
        plans[:] = plan, *plans[: _MOST_PLANS - 1]
    return plan


def _made(module: nn.Module) -> BlockPlan:
    reader = ModuleReader(module)
    writer, outermost = Writer(reader), reader.outermost()
    function = undecorated(outermost)
    try:
        planned = writer.function(function, Scheduler(reader, _read(reader, function)).scheduled())
    except Unreadable as reason:
        reader.notes.setdefault("", f"its forward {reason}")
    guards, constants = reader.guards, reader.constants

    def failure(module: nn.Module) -> str:
        for test, meaning in guards.items():
            try:
                if not eval(test, constants, {"m0": module}):
                    return meaning
            except (AttributeError, LookupError, TypeError):
                return meaning
        return "it has changed"

    def guarded(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """An unknown decorator may have changed the module since its guards were checked."""
        return (planned if second_pass.as_before(planned, fits(module)) else function)(module, *args, **kwargs)

    fits, forward = reader.compiled_guards(), None
    if writer.fused:
        inner = planned if libraries.only_checkpoints(outermost) else guarded
        forward = redecorated(outermost, inner)
    keywords, keeps_strides = tuple(reader.renamed_keywords), norms.may_be_one(module) and norms.keeps_strides(module)
    return BlockPlan(
        fits,
        failure,
        forward,
        keywords,
        tuple(writer.fused),
        reader.notes,
        reader.is_hindered,
        reader.leaf_inputs,
        keeps_strides,
    )


def _read(reader: ModuleReader, function: Any) -> list[Node]:
    """Where optional arguments switch layers on, as for cross-attention, the call without them is read on its own."""
    reader.read_forward(function)
    general, absent = reader.nodes, set()
    uses, parameters = Uses(general), inspect.signature(function, follow_wrapped=False).parameters
    for branch in walk(general):
        if branch.op == "if" and any(node.op in (*FUSABLE, "add") for node in walk([branch])):
            for test in uses.origins(branch.args[0].code, stop=("compare",)):
                name = (
                    reader.parameters.get(test.args[0].code)
                    if test.op == "compare" and test.code.endswith("None")
                    else None
                )
                absent |= {name} if name is not None and parameters[name].default is None else set()
    if absent:
        reader.nodes, reader.has_effects, reader.checked, reader.trusts_settings = [], False, set(), True
        reader.read_forward(function, absent)
        all_absent = " and ".join(f"{name} is None" for name in sorted(absent))
        general = [Node("if", (), all_absent, pure=False, branches=(reader.nodes, general))]
    return without_dead_code(general, set())
