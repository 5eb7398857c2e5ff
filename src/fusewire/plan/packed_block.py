"""A whole block, attention included, as one autograd node over a list of tokens.

Its input and its output keep the batch's shape. In between, padding is gone, backward may compute again what
forward did not keep, and both passes may be replayed from graphs.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire import kernels
from fusewire.kernels import Backend
from fusewire.ops.operator import take_saved
from fusewire.plan import bundle, clock
from fusewire.plan.attention_step import AttentionStep
from fusewire.plan.layout import Layout
from fusewire.plan.recompute import Level, Passes
from fusewire.plan.segment import Bound, Segment
from fusewire.runtime import autocast, backends, warmup
from fusewire.runtime.graphs import Graphs
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.internals import likeness
from fusewire.runtime.tensors import Tensors, in_dtype, with_true_signs

_MOST_BINDINGS = 256
# Backward is replayed only if copying its activations into the graph's memory takes less than launching it.
_MOST_BYTES_REPLAYED = 2**27


@dataclass(eq=False)
class Binding:
    """What was decided for one kind of call. Graphs are keyed on it."""

    bound: Bound
    has_flash: bool


class Run(NamedTuple):
    """One call of a block. Without a level it has no backward."""

    binding: Binding
    layout: Layout
    level: Level | None
    graphs: Graphs | None


class PackedBlock:
    """The segment reads the hidden states first, and gives the block's output, then any keys and values for a cache."""

    def __init__(self, segment: Segment) -> None:
        self.segment, self.passes = segment, Passes(segment)
        # The places of the rotary tables among its tensors, and of the weights.
        self.tables = sorted({segment.inputs.index(register) for register in segment.tables})
        self._weights = [place for place in range(1, len(segment.inputs)) if place not in self.tables]
        self._bindings: dict[Any, Binding | str] = {}
        self._last: tuple[Any, Any, Any] = None, None, None
        self._rehearsed: set[Any] = set()

    def bind(self, tensors: Sequence[Any], scalars: Any, modules: Any, tokens: int) -> Binding | str:
        """`tensors` has the hidden states in the batch's shape, and the tables packed."""
        hidden, given = tensors[0], [tensor for tensor in tensors if tensor is not None]
        # A graph keeps the library kernels that torch's own settings chose.
        settings = torch.backends.cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()
        modes = autocast.active_dtype(hidden), torch.is_grad_enabled(), backends.forced(), settings
        key, (last_key, is_alike, binding) = ([t is None for t in tensors], scalars, modes, tokens), self._last
        if key == last_key and is_alike(*given):
            return binding
        # A stand-in without memory of its own, for the packed hidden states.
        tensors = (
            hidden.new_empty(()).requires_grad_(hidden.requires_grad).expand(1, tokens, hidden.shape[2]),
            *tensors[1:],
        )
        kind = (
            scalars,
            modes,
            *[t if t is None else (type(t), t.shape, t.dtype, t.device, t.requires_grad) for t in tensors],
        )
        if (binding := self._bindings.get(kind)) is None:
            if len(self._bindings) == _MOST_BINDINGS:
                self._bindings.clear()
            binding = self._bindings[kind] = self._bound(tensors, scalars, modules)
        self._last = key, likeness(given), binding
        return binding

    def _bound(self, tensors: tuple[Any, ...], scalars: Any, modules: Any) -> Binding | str:
        bound = self.segment.bind(tensors, scalars, modules, is_watched=False, may_emulate=True)
        if isinstance(bound, str):
            return bound
        if bound.is_composed:
            return "its rotary tables learn, or one of its tensors is not a plain one"
        tokens = tensors[0].shape[1]
        if any(tokens not in bound.metas[step.outputs[0]].shape[1:3] for step in self.segment.steps):
            return "a layer's width has changed"
        return Binding(
            bound, all(settings.has_flash for step, settings in bound.steps if isinstance(step, AttentionStep))
        )

    def __call__(self, run: Run, tensors: Sequence[Any]) -> Tensors:
        self._rehearse(run, tensors)
        if run.level is not None:
            return _apply(self, run, *tensors)
        with torch.no_grad():
            return self.forward(run, tensors)[0]

    def _rehearse(self, run: Run, tensors: Sequence[Any]) -> None:
        """Before the first call in these dtypes, start compiling the kernels of forward and of backward."""
        kind = run.level, run.layout.rows is None, autocast.active_dtype(tensors[0]), tensors[0].dtype
        if kind in self._rehearsed or run.binding.bound.backend != "triton":
            return
        self._rehearsed.add(kind)

        def both_ways() -> None:
            plain = run._replace(graphs=None)
            outputs, kept = self.forward(plain, tensors)
            if run.level is not None:
                self.backward(plain, tensors, kept, (outputs[0], *[None] * len(outputs[1:])), False)

        warmup.rehearse(tensors[0].device, both_ways)

    def forward(self, run: Run, tensors: Sequence[Any]) -> tuple[Tensors, Any]:
        """The outputs, and what `backward` takes."""
        bound, layout = run.binding.bound, run.layout
        backend = kernels.load(bound.backend)
        with autocast.disabled(tensors[0]):
            if run.graphs is None:
                x = layout.packed(backend, tensors[0])
                outputs, *kept = self.passes.forward(backend, bound, (x, *tensors[1:]), layout, run.level)
            else:
                outputs, kept = self._replay_forward(backend, run, tensors)
            y, *heads = outputs
            y = layout.unpacked(backend, y) if layout.rows is not None else y.contiguous().resize_(tensors[0].shape)
            return (y, *[layout.unpacked(backend, each.transpose(1, 2)).transpose(1, 2) for each in heads]), kept

    def backward(self, run: Run, tensors: Sequence[Any], kept: list[Any], grads: Any, last_use: bool) -> Tensors:
        bound, layout = run.binding.bound, run.layout
        backend = kernels.load(bound.backend)
        dy, *heads = grads
        heads = [d if d is None else layout.packed(backend, d.transpose(1, 2)).transpose(1, 2) for d in heads]
        with autocast.disabled(next(grad for grad in grads if grad is not None)):
            if run.graphs is not None:
                return self._replay_backward(backend, run, tensors, kept, [dy, *heads], last_use)
            saved, dy = kept[0] if last_use else list(kept[0]), dy if dy is None else layout.packed(backend, dy)
            dx, *rest = self._backward(backend, run, tensors, layout, saved, kept[1], [dy, *heads], last_use)
            return dx if dx is None else layout.unpacked(backend, dx), *rest

    def _backward(
        self, backend: Backend, run: Run, tensors: Any, layout: Layout, kept: Any, counts: Any, dys: Any, last_use: bool
    ) -> Tensors:
        bound = run.binding.bound
        saved, counts = self.passes.restored(backend, bound, tensors, layout, run.level, kept, counts)  # type: ignore[arg-type]
        found = self.segment.backward(bound, saved, counts, dys, last_use)
        return in_dtype(found[0], bound.metas[self.segment.inputs[0]].dtype), *found[1:]

    def _key(self, run: Run, tensors: Sequence[Any]) -> tuple[Any, ...]:
        """A graph reads the weights where they lay when it was captured."""
        layout, weights = run.layout, [tensors[place] for place in self._weights if tensors[place] is not None]
        spans = layout.bounds.shape, layout.longest, layout.causal, layout.window
        return run.binding, run.level, spans, *map(Tensor.data_ptr, weights), *map(Tensor.stride, weights)

    def _shared(self, run: Run, tensors: Sequence[Any]) -> list[Tensor]:
        return [*run.layout.for_attention.values(), *[tensors[place] for place in self.tables]]

    def _with_shared(self, run: Run, tensors: Sequence[Any], shared: Sequence[Any]) -> list[Any]:
        """The tensors and then the layout, with a graph's own copies of what `_shared` lists."""
        each = iter(shared)
        given = [None, *tensors[1:], run.layout._replace(**{field: next(each) for field in run.layout.for_attention})]
        for place, table in zip(self.tables, each, strict=True):
            given[place] = table
        return given

    def _replay_forward(self, backend: Backend, run: Run, tensors: Sequence[Any]) -> tuple[Any, list[Any]]:
        def forward(x: Tensor, *shared: Tensor) -> tuple[list[Tensor], Any]:
            given = self._with_shared(run, tensors, shared)
            outputs, kept, counts = self.passes.forward(
                backend, run.binding.bound, (x, *given[1:-1]), given[-1], run.level
            )
            pieces, contents = bundle.pieces_of(kept, given)
            return [*outputs, *pieces], (contents, counts)

        x, count = functools.partial(run.layout.packed, backend, tensors[0]), len(self.segment.outputs)
        found, note = run.graphs.run(self._key(run, tensors), forward, x, [], self._shared(run, tensors))  # type: ignore[union-attr]
        return found[:count], [torch.cat(list(found[count:])), *note] if found[count:] else []

    def _replay_backward(
        self, backend: Backend, run: Run, tensors: Sequence[Any], kept: list[Any], dys: list[Any], last_use: bool
    ) -> Any:
        activations, contents, counts = kept

        def backward(dy: Any, activations: Tensor, *shared: Tensor) -> tuple[list[Tensor], Any]:
            given = self._with_shared(run, tensors, shared)
            saved = bundle.values_in(activations, contents, given)
            found = self._backward(backend, run, given[:-1], given[-1], saved, counts, [dy, *dys[1:]], last_use)
            return [grad for grad in found if grad is not None], [grad is not None for grad in found]

        layout, shared = run.layout, self._shared(run, tensors)
        if activations.nbytes > _MOST_BYTES_REPLAYED or any(head is not None for head in dys[1:]):
            layout = layout.without_copies()
            grads, are_given = backward(
                dys[0] if dys[0] is None else layout.packed(backend, dys[0]), activations, *shared
            )
        else:
            dy = functools.partial(layout.packed, backend, dys[0])
            found, are_given = run.graphs.run((self._key(run, tensors), last_use), backward, dy, [activations], shared)  # type: ignore[union-attr]
            # Unpacking copies the input's gradient. One launch copies the others.
            grads, weights = list(found[: are_given[0]]), list(found[are_given[0] :])
            grads += torch._foreach_mul(weights, 1) if weights else ()
        each = iter(grads)
        dx, *rest = [next(each) if is_given else None for is_given in are_given]
        return dx if dx is None else layout.unpacked(backend, dx), *rest


class FusedBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: PackedBlock, run: Run, *tensors: Tensor | None) -> Tensors:
        outputs, ctx.kept = block.forward(run, tensors)
        if run.binding.has_flash and run.layout.lengths:  # Backward would hold the mask for nothing.
            run = run._replace(layout=run.layout._replace(mask=None))
        ctx.kernels, ctx.plan = run.binding.bound.backend, (block, run)
        # Autograd watches these for changes in place. Packed hidden states are a copy, which nobody else can reach.
        ctx.save_for_backward(tensors[0] if run.layout.rows is None else None, *tensors[1:])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Tensors:
        clock.note_backward()
        (block, run), (tensors, last_use) = ctx.plan, take_saved(ctx)
        if needs_reference_backward(grads):
            raise RuntimeError(
                "a block that runs as one node supports neither double backward nor batched gradients:"
                " pass unpad=False, graphs=False to fusewire.patch, and switch gradient checkpointing off"
            )
        kept = ctx.kept
        if last_use:
            del ctx.kept, ctx.plan
        if all(grad is None for grad in grads):
            return (None,) * (2 + len(tensors))
        return None, None, *block.backward(run, tensors, kept, with_true_signs(grads), last_use)


_apply = super(torch.autograd.Function, FusedBlock).apply  # type: ignore[misc]
