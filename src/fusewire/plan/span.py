"""Running consecutive blocks on packed rows: launched as a few autograd nodes, or replayed from graphs."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.plan import clock, node
from fusewire.plan.memory_plan import is_checkpointed
from fusewire.plan.program import Stage
from fusewire.plan.recompute import Level
from fusewire.plan.step import Meta
from fusewire.runtime import capture, randomness
from fusewire.runtime.capture import Results
from fusewire.runtime.graphs import Graphs, Lease, Request
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.internals import keeps_graph
from fusewire.runtime.offload import Offloader
from fusewire.runtime.tensors import Tensors, with_true_signs

# One node for all blocks would deliver every gradient at once, which ends DDP's overlap and doubles their memory.
_MOST_GRADIENT_BYTES = 2**26


class Block(NamedTuple):
    """A block's program reads the hidden states, its tables and its weights, in this order.

    A table is any other tensor with a row for each token: a rotation, a per-layer input, another block's keys.
    """

    stage: Stage
    tables: Sequence[Tensor]
    weights: Sequence[Tensor | None]
    # For each output after the hidden states, whether backward usually brings a gradient for it.
    are_read: Sequence[bool]

    def expected_gradients(self) -> list[Meta | None]:
        bound = self.stage.bound
        metas = [bound.metas[register] for register in bound.program.outputs[1:]]
        return [
            meta if is_read and meta.needs_grad else None for meta, is_read in zip(metas, self.are_read, strict=True)
        ]


class Group(NamedTuple):
    """The blocks of one autograd node, and all their tensors but the hidden states."""

    chain: list[Stage]
    tensors: list[Any]


class Span:
    """Its outputs are the last block's hidden states, and then whatever else the blocks hand on."""

    def __init__(self, blocks: Sequence[Block], x: Tensor, offloader: Offloader | None = None) -> None:
        self._blocks, self._x, self._offloader, self.groups, nbytes = blocks, x, offloader, [Group([], [])], 0
        for stage, tables, weights, _ in blocks:
            if stage.level not in stage.bound.rehearsed:
                node.rehearse(stage, (x, *tables, *weights))
            # A child's own fusions take the node for a checkpoint, whose second pass must repeat one block.
            stands_alone = any(each.children for each in (stage, *self.groups[-1].chain[-1:]))
            is_full = nbytes and nbytes + stage.bound.gradient_bytes > _MOST_GRADIENT_BYTES
            if self.groups[-1].chain and (is_full or stands_alone or offloader):
                self.groups.append(Group([], []))
                nbytes = 0
            nbytes += stage.bound.gradient_bytes
            self.groups[-1].chain.append(stage)
            self.groups[-1].tensors.extend((*tables, *weights))

    @property
    def expected_bytes(self) -> int:
        """What all blocks keep, and besides that one block's activations with their gradients and one node's."""
        stages = [block.stage for block in self._blocks]
        kept = sum(stage.bytes_kept[stage.level] for stage in stages if stage.level is not None)
        gradients = sum(stage.bound.gradient_bytes for stage in self.groups[-1].chain)
        return kept + 2 * stages[-1].bytes_kept[Level.NOTHING] + gradients

    def launch(self) -> list[Tensor]:
        x, others = self._x, []
        for chain, tensors in self.groups:
            x, *rest = node.run(chain, (x, *tensors))
            others += rest
            if self._offloader is not None and is_checkpointed(chain[0].level) and x.grad_fn is not None:
                self._offloader.add(x.grad_fn, tensors)
        return [x, *others]

    def replay(self, graphs: Graphs, name: Hashable, scalars: object, may_capture: bool) -> tuple[Any, str] | None:
        """The outputs, and whether this call has "captured" or only "replayed". None if it must be launched."""
        x, last, places, size = self._x, self._blocks[-1].stage, {id(self._x): 0}, []
        inputs, weights = [x], [w for block in self._blocks for w in block.weights if w is not None]
        for stage, tables, _, _ in self._blocks:
            assert stage.layout is not None
            for tensor in (given := (*tables, *stage.layout.graph_inputs)):
                inputs += [tensor] * (places.setdefault(id(tensor), len(inputs)) == len(inputs))
            size.append((stage.bound, stage.level, stage.layout.signature, *[places[id(tensor)] for tensor in given]))
        has_backward, expected = last.level is not None, [last.bound.metas[last.bound.program.outputs[0]]]
        expected += [meta for block in self._blocks if block.are_read for meta in block.expected_gradients()]
        gradients = [_shaped_as(meta, x) for meta in expected if meta is not None and has_backward]

        def passes(own_inputs: Sequence[Tensor], own_weights: Sequence[Tensor]) -> Iterator[Results]:
            own = dict(zip(map(id, (*weights, *inputs)), (*own_weights, *own_inputs), strict=False))
            groups = [_with_tensors(group, own) for group in self.groups]
            each = iter(own_inputs[len(inputs) :])
            return _passes(groups, own_inputs[0], [meta and next(each, None) for meta in expected])

        request = Request(
            passes,
            count=1 + has_backward * len(self.groups),
            inputs=inputs + gradients,
            weights=weights,
            arena=(name, has_backward),
            settings=(scalars, capture.library_settings()),
            size=tuple(size),
            is_bucket=last.layout is not None and last.layout.rows is not None,
            expected_bytes=self.expected_bytes,
            step=clock.step(),
        )
        with torch.no_grad():
            if (lease := graphs.lease(request, may_capture)) is None:
                return None
            random_state = randomness.generator_of(x).get_state() if has_backward else None
            outputs = lease.replay(0, inputs)
        assert outputs is not None
        if has_backward:
            outputs = _Replay(self.groups, lease, weights, random_state, expected).linked(x, outputs)
        return outputs, "captured" if lease.is_new else "replayed"


def _shaped_as(meta: Meta, like: Tensor) -> Tensor:
    """Only its shape and dtype count."""
    is_alike = (meta.shape, meta.dtype) == (like.shape, like.dtype)
    return like if is_alike else like.new_empty((), dtype=meta.dtype).expand(meta.shape)


def _with_tensors(group: Group, own: dict[int, Tensor]) -> Group:
    """With a capture's own tensors in the place of the call's."""
    chain = []
    for stage in group.chain:
        assert stage.layout is not None
        chain.append(stage._replace(layout=stage.layout.with_inputs(own)))
    return Group(chain, [tensor if tensor is None else own[id(tensor)] for tensor in group.tensors])


def _passes(groups: Sequence[Group], x: Tensor, grads: Sequence[Tensor | None]) -> Iterator[Results]:
    """The outputs, and then the gradients of each node from the last one on. Only the first node's include `x`'s."""
    all_kept, others = [], []
    for chain, tensors in groups:
        (x, *rest), kept = node.forward(chain, (x, *tensors))
        all_kept.append(kept)
        others.append(rest)
    yield [x, *itertools.chain(*others)]
    (dx, *given), counts = grads, list(map(len, others))
    del x, kept, rest, others
    for group in reversed(groups):
        own = [dx, *reversed([given.pop() for _ in range(counts.pop())])]
        if all(grad is None for grad in own):
            all_kept.pop()
            yield [None] * (1 + len(group.tensors))
            continue
        dx, *found = node.backward(group.chain, all_kept.pop(), own, True)
        yield [dx if group is groups[0] else None, *found]
        del found


class _Replay:
    """The backward of a span whose forward has been replayed.

    Its graphs serve once, for the `expected` gradients. Any other backward first launches forward again, with the
    same masks.
    """

    def __init__(
        self, groups: list[Group], lease: Lease, weights: list[Tensor], random_state: Any, expected: list[Meta | None]
    ) -> None:
        self.groups, self._lease, self._random_state, self._expected = groups, lease, random_state, expected
        self._weights, self._addresses = weights, list(map(Tensor.data_ptr, weights))
        self._grads: Tensors = ()
        self._launched: Iterator[Results] | None = None

    def linked(self, x: Tensor, outputs: Results) -> list[Tensor]:
        """The outputs, behind a node for each group. Those before the last pass on an empty tensor."""
        link = x
        for index, group in enumerate(self.groups):
            results = outputs if group is self.groups[-1] else [x.new_empty(0)]
            link, *rest = _apply(self, index, [x, *results], link, *group.tensors)
        return [link, *rest]

    def gradients(self, index: int, x: Tensor, grads: Tensors) -> Results:
        number, given = len(self.groups) - index, []
        if number == 1 and needs_reference_backward(grads):
            self._launched = self._of_higher_order(x, grads)
        elif number == 1:
            self._grads, self._launched = with_true_signs(grads), None
            pairs = list(zip(self._grads, self._expected, strict=True))
            is_usual = grads[0] is not None and all(grad is None for grad, meta in pairs if meta is None)
            given = [x.new_zeros(()) if grad is None else grad for grad, meta in pairs if meta is not None]
            if not is_usual or list(map(Tensor.data_ptr, self._weights)) != self._addresses:
                self._lease.end()
        found = None if self._launched else self._lease.replay(number, given)
        if found is None:
            if self._launched is None:
                passes = _passes(self.groups, x, self._grads)
                with randomness.drawing_from(self._random_state, x):
                    next(passes)
                self._launched = itertools.islice(passes, number - 1, None)
            found = next(self._launched)
        if index == 0:
            self._grads, self._launched = (), None
        return found

    def _of_higher_order(self, x: Tensor, grads: Tensors) -> Iterator[Results]:
        chain, tensors = (list(itertools.chain(*parts)) for parts in zip(*self.groups, strict=True))
        dx, *found = node.higher_order_gradients(chain, [x, *tensors], self._random_state, grads)
        for group in reversed(self.groups):
            found, own = found[: -len(group.tensors)], found[-len(group.tensors) :]
            yield [dx if group is self.groups[0] else None, *own]


class ReplayedProgram(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, replay: _Replay, index: int, given: list[Tensor], *tensors: Tensor | None) -> Tensors:
        x, *outputs = given
        ctx.replay, ctx.index = replay, index
        ctx.save_for_backward(x, *tensors[1:])  # Autograd then refuses a change in place, and a second backward.
        ctx.set_materialize_grads(False)
        if index == len(replay.groups) - 1:
            ctx.mark_non_differentiable(*node.constants_among([s for g in replay.groups for s in g.chain], outputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        clock.note_backward()
        x, replay = ctx.saved_tensors[0], ctx.replay
        if not keeps_graph():
            del ctx.replay
        return None, None, None, *replay.gradients(ctx.index, x, grads)


_apply = super(torch.autograd.Function, ReplayedProgram).apply  # type: ignore[misc]
