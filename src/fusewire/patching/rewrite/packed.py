"""Planning a block as one node: its steps, and the function that fetches their arguments."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from fusewire.patching.match import libraries
from fusewire.patching.match.blocks import BlockReader, CallKind, Refused
from fusewire.patching.match.graph import Items, Node, Unreadable, Uses, walk, without_dead_code
from fusewire.patching.match.patterns import Matcher
from fusewire.patching.match.source import undecorated
from fusewire.patching.match.tokens import TokenProof
from fusewire.patching.rewrite.code import Writer, as_tuple
from fusewire.patching.rewrite.schedule import in_order
from fusewire.patching.rewrite.segments import SegmentBuilder
from fusewire.plan.packed_block import PackedBlock

_MOST_PLANS = 64
# The refusal of a block that is known to treat each token on its own, outside its attention.
ONLY_EXPERTS = "its experts' router runs its own code"


class Fetched(NamedTuple):
    tensors: list[Any]
    scalars: tuple[Any, ...]
    modules: tuple[Any, ...]
    mask: Any
    causal: bool
    # The cache that the block was given, and the function of the keys and values that fills it.
    cache: Any
    fill_cache: Any


class PackedPlan(NamedTuple):
    """For every block that it `fits`, how it runs as one node, or the `refusal` that says why it cannot."""

    fits: Callable[[nn.Module], bool]
    refusal: str | None
    # Takes the block, and the call's positional and keyword arguments.
    fetch: Any = None
    block: Any = None
    # Those of one token's products.
    multiplications: int = 0
    # How many Nones follow the hidden states, if the block returns a tuple.
    nones: int | None = None


@functools.lru_cache(maxsize=512)
def _plans(forward: object, kind: CallKind) -> list[PackedPlan]:
    return []


def known_plan(block: nn.Module, kind: CallKind) -> PackedPlan | None:
    return next((plan for plan in _plans(type(block).forward, kind) if plan.fits(block)), None)


def new_plan(block: nn.Module, kind: CallKind) -> PackedPlan:
    reader, plans = BlockReader(block), _plans(type(block).forward, kind)
    try:
        parts: Any = None, *_made(reader, kind)
    except Unreadable as reason:
        parts = (f"its forward {reason}",)
    except Refused as reason:
        parts = (str(reason),)
    plans[:] = PackedPlan(reader.compiled_guards(), *parts), *plans[: _MOST_PLANS - 1]
    return plans[0]


def _made(reader: BlockReader, kind: CallKind) -> tuple[Any, ...]:
    outermost = reader.outermost()
    if not libraries.only_checkpoints(outermost):
        raise Refused("its forward has a decorator that is not known")
    result = reader.read_block(undecorated(outermost), kind)
    if (effect := next((node for node in walk(reader.nodes) if not node.pure and node.op != "if"), None)) is not None:
        note = next(iter(reader.notes.values()), None)
        raise Refused(
            note or f"{effect.owner or 'its forward'} runs code that is in no fused step, and might mix tokens"
        )
    y, *rest = result.items if isinstance(result, Items) and result.items else (result,)
    attentions, updates = ([node for node in walk(reader.nodes) if node.op == op] for op in ("attention", "cache"))
    if len(attentions) != 1 or any(value.code != "None" for value in rest):
        raise Refused("it does not call transformers' attention exactly once, or returns more than hidden states")
    if len(updates) != len(reader.caches) or any(
        u.args != attentions[0].args[1:] or u not in reader.nodes for u in updates
    ):
        raise Refused("it uses its cache for more than its own keys and values")

    attention = attentions[0].detail
    cache, fill = "None", "None"
    for update in updates:
        cache, fill = update.detail[0], f"lambda k, v: {update.detail[0]}.update({update.detail[1]})"
    ending = Node("return", (), " ".join([y.code, *attention, fill]), pure=False)
    nodes = without_dead_code([*[node for node in reader.nodes if node not in updates], ending], set())
    uses = Uses(nodes)
    proof = TokenProof(reader, reader.root.value, in_order(Matcher(nodes[:-1], uses, reader).fused()), uses)
    if not proof.is_like_input(y.code):
        raise Refused("its output does not have the shape of its input")
    if any(step.op == "experts" for step in proof.steps):
        mask = getattr(uses.producer.get(attention.mask), "code", attention.mask)
        is_usual = mask.endswith(("None", "= kwargs['attention_mask']")) and not isinstance(result, Items)
        raise Refused(ONLY_EXPERTS if is_usual else "it has experts, and an unusual mask or result")

    results = [y.code, *[value.code for update in updates for value in update.args]]
    normalized = {step.args[0].code for step in proof.steps if step.op == "norm" and len(step.args) == 1}
    node = Node("segment", (), "", detail=set(), parts=proof.steps)
    builder = SegmentBuilder(reader, node, results, normalized, differentiates_twice=False)
    arguments = [f"[{', '.join(builder.tensors.values())}]", as_tuple(builder.scalars), as_tuple(builder.modules)]
    arguments += attention.mask, attention.causal, cache, fill
    ending = Node("return", (), f"return {reader.constant(Fetched)}({', '.join(arguments)})", pure=False)
    fetching = without_dead_code([*proof.others, ending], set())
    if Node("", (), "", parts=fetching).reads():
        raise Refused("a setting of one of its steps depends on what it computes")
    fetch = Writer(reader).compiled("m0, args, kwargs", fetching, type(reader.root.value).__qualname__)
    return fetch, PackedBlock(builder.segment), proof.multiplications, len(rest) if isinstance(result, Items) else None
