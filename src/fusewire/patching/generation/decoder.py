"""A stack's blocks as one program that decodes a token in each row, replayed from a graph."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.kernels.decoding import Movable
from fusewire.patching.generation.memories import Needs, Piece
from fusewire.patching.rewrite.packed import Given
from fusewire.patching.stack_blocks import Planned
from fusewire.plan import clock, node
from fusewire.plan import layout as layouts
from fusewire.plan.decode_steps import CachedAttentionStep, CachedConvStep, CachedDeltaRuleStep, Memory, for_decoding
from fusewire.plan.program import Bound, Stage
from fusewire.plan.step import Call, Meta
from fusewire.runtime import autocast, backends, capture
from fusewire.runtime.capture import Results
from fusewire.runtime.graphs import Graphs, Request


@contextlib.contextmanager
def outside_inference_mode() -> Iterator[None]:
    """The tensors that a capture makes are written again by later calls, which may not be in that mode."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Refused(Exception):
    """The model's own code must decode. The message says why."""


class BlockCall(NamedTuple):
    planned: Planned
    given: Given


class Resources:
    """What a stack keeps from one call of `generate` to the next: its graphs, and the addresses that those read."""

    def __init__(self) -> None:
        self.graphs = Graphs()
        self._movables: dict[tuple[int, torch.device], tuple[Movable, Movable, Movable]] = {}
        # The one thread whose call may use them.
        self.user: dict[str, object] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Resources, ()

    def memory(self, place: int, device: torch.device, window: int | None) -> Memory:
        if (place, device) not in self._movables:
            with torch.inference_mode(False):
                self._movables[place, device] = Movable(device), Movable(device), Movable(device)
        return Memory(*self._movables[place, device], window)


class Decoder:
    """It is bound to the calls of one step. The later steps of that `generate` differ only in their tensors' values."""

    def __init__(self, owner: nn.Module, calls: Sequence[BlockCall], resources: Resources) -> None:
        hidden, self._graphs = calls[0].given.hidden, resources.graphs
        self._rows, self._stages, self._weights = len(hidden), list[Stage](), list[Sequence[Any]]()
        # For each distinct table, a block and a place among its tables. For each block, its tables' numbers.
        self.sources: list[tuple[int, int]] = []
        self._tables: list[list[int]] = []
        numbers: dict[int, int] = {}
        x = Meta((1, self._rows, hidden.shape[2]), hidden.dtype, False)
        for place, (planned, given) in enumerate(calls):
            for index, table in enumerate(given.tables):
                self.sources += [(place, index)] * (numbers.setdefault(id(table), len(numbers)) == len(self.sources))
            self._tables.append([numbers[id(table)] for table in given.tables])
            bound = self._bound(planned, given, x, hidden)
            memory = resources.memory(place, hidden.device, _window(owner.config, place))
            self._stages.append(Stage(bound, None, memory=memory))
            self._weights.append(planned.own.weights)
            x = bound.metas[bound.program.outputs[0]]
        self.memories: list[Memory] = [stage.memory for stage in self._stages]
        self.needs = [_needs_of(stage.bound) for stage in self._stages]
        self._all_weights = [weight for call in calls for weight in call.planned.weights]
        self._settings = [call.planned.own.scalars for call in calls], capture.library_settings()
        self._size = tuple(
            (stage.bound, stage.memory.window, *own) for stage, own in zip(self._stages, self._tables, strict=True)
        )

    def _bound(self, planned: Planned, given: Given, x: Meta, hidden: Tensor) -> Bound:
        whole, own = planned.whole, planned.own
        if given.children or whole.traits.reads_shared or whole.nones is not None or set(whole.table_axes) - {1}:
            raise Refused("its blocks have children that run their own code, or share keys")
        if not all(type(table) is Tensor and table.shape[:2] in ((1, 1), (self._rows, 1)) for table in given.tables):
            raise Refused("its rotary tables do not lie position by position")
        if isinstance(weights := planned.metas(hidden), str):
            raise Refused(weights)
        tables = [Meta((1, self._rows, *table.shape[2:]), table.dtype, False) for table in given.tables]
        layout = layouts.unchanged(self._rows, 1, None, True)
        call = Call(
            own.scalars,
            own.modules,
            backends.choose(hidden),
            autocast.active_dtype(hidden),
            hidden,
            False,
            False,
            layout,
        )
        if isinstance(bound := for_decoding(whole.program).bind((x, *tables, *weights), call), str):
            raise Refused(bound)
        attentions = [step.inputs[1:3] for step in bound.program.steps if isinstance(step, CachedAttentionStep)]
        exported = [tuple(whole.program.outputs[1 + place] for place in places) for places in whole.exports]
        if (
            len(attentions) > 1
            or any(keys not in attentions for keys in exported)
            or bool(attentions) != bool(exported)
        ):
            raise Refused("its blocks cache something other than their attention's keys and values")
        return bound

    def step(self, hidden: Tensor, tables: Sequence[Tensor], slots: Tensor) -> tuple[Tensor, bool]:
        """The last block's hidden states, and whether a graph has given them."""
        inputs = [x.expand(self._rows, *x.shape[1:]).transpose(0, 1) for x in (hidden, *tables)] + [slots]
        request = Request(
            self._passes, 1, inputs, self._all_weights, "decode", self._settings, self._size, True, 0, clock.step()
        )
        with outside_inference_mode():
            lease = self._graphs.lease(request, may_capture=True)
        try:
            results: Any = next(self._passes(inputs, self._all_weights)) if lease is None else lease.replay(0, inputs)
        finally:
            if lease is not None:  # A traceback would keep it alive.
                lease.end()
        # With a transpose's strides, torch would read the head's weights once for each row.
        return results[0].view(self._rows, 1, -1), lease is not None

    def rehearse(self, hidden: Tensor, tables: Sequence[Tensor], slots: Tensor) -> None:
        """Start compiling the kernels of every kind of block."""
        x, *tables = [each.expand(self._rows, *each.shape[1:]).transpose(0, 1) for each in (hidden, *tables)]
        for stage, numbers, weights in zip(self._stages, self._tables, self._weights, strict=True):
            if None not in stage.bound.rehearsed:
                staged = stage._replace(memory=stage.memory._replace(slots=slots))
                node.rehearse(staged, (x, *[tables[number] for number in numbers], *weights))

    def _passes(self, inputs: Sequence[Tensor], weights: Sequence[Tensor]) -> Iterator[Results]:
        (x, *tables, slots), each, tensors = inputs, iter(weights), []
        for numbers, own in zip(self._tables, self._weights, strict=True):
            tensors += [tables[number] for number in numbers] + [w if w is None else next(each) for w in own]
        chain = [stage._replace(memory=stage.memory._replace(slots=slots)) for stage in self._stages]
        yield node.forward(chain, (x, *tensors))[0]


def _window(config: Any, place: int) -> int | None:
    """How many earlier keys this block's attention sees. transformers sizes its own cache by the same settings."""
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    if getattr(config, "attention_chunk_size", None) is not None:
        raise Refused("its attention works in chunks")
    return window - 1 if window is not None and (kinds is None or kinds[place] == "sliding_attention") else None


def _needs_of(bound: Bound) -> Needs:
    needs = Needs()
    for step, settings in bound.steps:
        if isinstance(step, CachedAttentionStep):
            _, heads, _, width = bound.metas[step.inputs[1]].shape
            needs = needs._replace(keys=Piece((2, heads, width), settings.dtype))
        elif isinstance(step, CachedConvStep):
            channels, _, width = bound.metas[step.inputs[1]].shape
            needs = needs._replace(conv=Piece((width - 1, channels), bound.metas[step.inputs[0]].dtype))
        elif isinstance(step, CachedDeltaRuleStep):
            _, key_width, heads, width = step.heads
            needs = needs._replace(recurrent=Piece((heads, key_width, width), torch.float32))
    return needs
