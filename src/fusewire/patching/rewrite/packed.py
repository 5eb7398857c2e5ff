"""Planning a whole block as one program, with the functions that fetch its arguments."""

import enum
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, nn

from fusewire.patching.decision import Refusal
from fusewire.patching.match import libraries, token_axes, tokens
from fusewire.patching.match.attentions import Masking
from fusewire.patching.match.blocks import BlockReader, CallKind, Refused
from fusewire.patching.match.graph import Items, Node, Unreadable, Uses, walk, without_dead_code
from fusewire.patching.match.patterns import Matcher
from fusewire.patching.match.source import undecorated
from fusewire.patching.rewrite.block_steps import BlockBuilder
from fusewire.patching.rewrite.code import Writer, as_tuple
from fusewire.patching.rewrite.schedule import in_order
from fusewire.patching.rewrite.token_code import Restater
from fusewire.plan.module_step import ModuleStep
from fusewire.plan.program import Program
from fusewire.plan.rows import Rows
from fusewire.plan.step import Children

# The nodes that only state something about the block.
_FACTS = ("export", "masking", "uncached", "right_padding")


class Own(NamedTuple):
    """What a block's program takes from the block itself."""

    weights: tuple[Tensor | None, ...]
    scalars: tuple[Any, ...]
    modules: tuple[nn.Module, ...]


class Given(NamedTuple):
    """What it takes from the block's call."""

    hidden: Any
    tables: tuple[Any, ...] = ()
    masking: Masking = Masking()
    cache: Any = None
    # For each of its exports, the function that takes the tensors.
    receivers: tuple[Callable[..., Any], ...] = ()
    # The children that run their own code, and all that they are given besides hidden states.
    children: Children = ()
    children_arguments: tuple[Any, ...] = ()


class Padding(enum.IntEnum):
    """Where padding may lie if it is to be dropped, from the most lenient on."""

    ANYWHERE = 0
    AT_THE_ENDS = 1
    ON_THE_RIGHT = 2


class Traits(NamedTuple):
    """What a block's program asks of its call, and leaves undone."""

    padding: Padding
    has_recurrence: bool
    # The children that run their own code in the batch's shape.
    mixers: tuple[str, ...]
    # Whether a child is known to be harmless only because its model can generate token by token.
    needs_causal_model: bool
    skips_cache: bool
    # Whether it returns None in place of attention weights.
    hides_weights: bool
    # Whether it reads, or writes, a mapping that it shares with other blocks.
    reads_shared: bool
    writes_shared: bool


class Output(NamedTuple):
    """One of a program's outputs after the hidden states."""

    axis: int
    is_read: bool


class Whole(NamedTuple):
    program: Program
    fetch_own: Callable[[nn.Module], Own]
    # Takes the block, and the call's positional and keyword arguments.
    fetch_given: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], Given]
    traits: Traits
    # For each table, the axis of its length. By register, the shapes that were proved.
    table_axes: tuple[int, ...]
    rows: dict[int, Rows]
    outputs: tuple[Output, ...]
    # For each export, the places of its tensors among those outputs.
    exports: tuple[tuple[int, ...], ...]
    # Those of one token's products.
    multiplications: int
    has_adapters: bool
    # How many Nones follow the hidden states, if the block returns a tuple.
    nones: int | None

    @property
    def has_children_by_token(self) -> bool:
        return any(isinstance(step, ModuleStep) and not step.child.mixes_tokens for step in self.program.steps)


class PackedPlan(NamedTuple):
    """For every block that it `fits`, how that runs whole on packed rows, or why it cannot."""

    fits: Callable[[nn.Module], bool]
    whole: Whole | Refusal


def made(block: nn.Module, kind: CallKind) -> PackedPlan:
    """Where the proof fails in a child, the block is read again, with that child left to its own code."""
    unread: set[str] = set()
    while True:
        reader = BlockReader(block, unread)
        try:
            whole: Whole | Refusal = _whole(reader, kind)
        except Unreadable as reason:
            whole = Refusal(f"its forward {reason}")
        except Refused as reason:
            if reason.owner and reason.owner not in unread:
                unread.add(reason.owner)
                continue
            whole = Refusal(str(reason))
        reader.guards = reader.all_guards
        return PackedPlan(reader.compiled_guards(), whole)


class _Reading(NamedTuple):
    nodes: list[Node]
    # The variable of the hidden states that the block returns, and those of the rest of its tuple, if it has one.
    y: str
    rest: list[str] | None

    def of_kind(self, *ops: str) -> list[Node]:
        return [node for node in self.nodes if node.op in ops]


def _read(reader: BlockReader, kind: CallKind) -> _Reading:
    outermost = reader.outermost()
    if not libraries.only_checkpoints(outermost):
        raise Refused("its forward has a decorator that is not known")
    result = reader.read_block(undecorated(outermost), kind)
    if (effect := next((node for node in walk(reader.nodes) if not node.pure and node.op != "if"), None)) is not None:
        note = reader.obstacle or next(iter(reader.notes.values()), None)
        raise Refused(
            note or f"{effect.owner or 'its forward'} runs code that is in no fused step, and might mix tokens"
        )
    if not (kind.width and reader.hidden):
        raise Refused("its hidden states are not a plain batch on a GPU or the CPU")
    y, *rest = result.items if isinstance(result, Items) and result.items else (result,)
    tokens.check_overwritten([*reader.nodes, Node("return", (), result.code)])
    nodes = without_dead_code([*reader.nodes, Node("return", (), y.code, pure=False)], set())
    weights = {node.targets[0] for node in reader.nodes if node.op == "attention_weights"}
    for value in (value for value in rest if value.code != "None" and value.code not in weights):
        owner = getattr(Uses(reader.nodes).producer.get(value.code), "owner", "")
        raise Refused("returns more than hidden states", owner)
    for node in walk(nodes):
        if node.op == "attention_weights":
            raise Refused("uses more of a child's results than its hidden states", node.owner)
        if node.op in _FACTS and node not in nodes:
            raise Refused("mixes tokens, or hands tensors on, in a branch", node.owner)
    return _Reading(nodes, y.code, [value.code for value in rest] if isinstance(result, Items) else None)


def _whole(reader: BlockReader, kind: CallKind) -> Whole:
    reading = _read(reader, kind)
    uses, exports = Uses(reading.nodes), reading.of_kind("export")
    fused = Matcher([node for node in reading.nodes[:-1] if node.op not in _FACTS], uses, reader).fused(modulates=False)
    proof = tokens.TokenProof(reader, reader.root.value, reader.hidden, kind.width, in_order(fused))
    if not proof.is_like_input(reading.y):
        raise Refused("its output does not have the shape of its input")
    outputs = _outputs(exports, proof, reading.y)
    masking, *others = {node.code: node for node in reading.of_kind("masking")}.values() or [None]
    if others:
        raise Refused("has a mask of its own", others[0].owner)  # type: ignore[union-attr]

    results, traits = [reading.y, *outputs], _traits(reader, reading, uses)
    builder = BlockBuilder(reader, proof, Restater(reader, proof, uses).steps(results), results, traits.hides_weights)
    hidden, *tables = builder.variables.values()
    if not proof.tables.keys() >= set(tables) or (traits.reads_shared and traits.writes_shared):
        raise Refused("it reads a tensor that is neither its own nor given with a row for each token")
    own = map(as_tuple, (builder.weights.values(), builder.scalars, builder.modules))
    given = hidden, as_tuple(tables), masking.code if masking else f"{reader.constant(Masking)}()"
    calls = [node.detail.receiver for node in exports], builder.children, builder.children_arguments
    given += next(iter(reader.caches), "None"), *map(as_tuple, calls)  # type: ignore[assignment]
    settings = [node for node in reader.nodes if node.op == "parameter" and node not in proof.others] + proof.others
    return Whole(
        builder.program(is_block=True),
        fetch_own=_fetcher(reader, settings, Own, "m0", *own),
        fetch_given=_fetcher(reader, settings, Given, "m0, args, kwargs", *given),
        traits=traits,
        table_axes=tuple(proof.tables[name] for name in tables),
        rows=builder.expected_rows(),
        outputs=tuple(outputs.values()),
        exports=tuple(tuple([*outputs].index(value.code) for value in node.args) for node in exports),
        multiplications=proof.multiplications,
        has_adapters=proof.has_adapters,
        nones=None if reading.rest is None else len(reading.rest),
    )


def _outputs(exports: list[Node], proof: tokens.TokenProof, y: str) -> dict[str, Output]:
    outputs: dict[str, Output] = {}
    for node, name in [(export, value.code) for export in exports for value in export.args]:
        axis = token_axes.axis_of(proof.values.get(name)) if name in proof.computed - {proof.hidden, y} else None
        if axis is None or node.reads() & proof.inner:
            raise Refused("hands on something other than a row for each token", node.owner)
        outputs[name] = Output(axis, node.detail.is_read or (name in outputs and outputs[name].is_read))
    return outputs


def _traits(reader: BlockReader, reading: _Reading, uses: Uses) -> Traits:
    calls = [node.detail for node in reading.of_kind("child")]
    mixers, has_recurrence = [call.module.path for call in calls if call.mixes_tokens], bool(reading.of_kind("conv"))
    padding = Padding.AT_THE_ENDS if has_recurrence else Padding.ANYWHERE
    sharing = [node.op for node in itertools.chain(*(uses.readers[name] for name in reader.mappings))]
    return Traits(
        padding=Padding.ON_THE_RIGHT if mixers or reading.of_kind("right_padding") else padding,
        has_recurrence=has_recurrence,
        mixers=tuple(mixers),
        needs_causal_model=any(call.may_mix for call in calls),
        skips_cache=bool(reading.of_kind("uncached")),
        hides_weights=any(code != "None" for code in reading.rest or ()),
        reads_shared=any(op != "export" for op in sharing),
        writes_shared="export" in sharing,
    )


def _fetcher(reader: BlockReader, nodes: list[Node], record: type, parameters: str, *fields: str) -> Any:
    ending = Node("return", (), f"return {reader.constant(record)}({', '.join(fields)})", pure=False)
    needed = without_dead_code([*nodes, ending], set(), keeps_checks=record is Given)
    reads_the_call = record is Own and any(node.op == "parameter" for node in walk(needed))
    if reads_the_call or Node("", (), "", parts=needed).reads():
        owner = next((node.owner for node in reader.nodes if node.op == "masking"), "")
        raise Refused("has a setting that depends on its arguments, or on what it computes", owner)
    return Writer(reader).compiled(parameters, needed, type(reader.root.value).__qualname__)
