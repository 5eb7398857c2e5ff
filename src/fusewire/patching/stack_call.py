"""One call of a stack of blocks: what is decided at its first block, and the running of each."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fusewire import kernels
from fusewire.patching import state, unpadding
from fusewire.patching.match import libraries
from fusewire.patching.match.blocks import CallKind, kind_of
from fusewire.patching.rewrite.packed import Fetched, PackedPlan
from fusewire.plan import layout as layouts
from fusewire.plan import recompute, replay
from fusewire.plan.layout import Layout
from fusewire.plan.packed_block import Binding, Run
from fusewire.plan.recompute import Level
from fusewire.runtime import backends
from fusewire.runtime.graphs import Graphs
from fusewire.runtime.guards import PLAIN_TYPES

_NOT_NEEDED = "not needed"
_RECOMPUTED = ("nothing", "their norms", "all but their attention", "everything")


class StackCall:
    """Once there is a `refusal`, the remaining blocks run their usual plans."""

    def __init__(
        self,
        owner: nn.Module,
        blocks: list[nn.Module],
        checkpointed: list[Any],
        options: state.Options,
        graphs: Graphs,
        refusal: str | None,
    ) -> None:
        self._owner, self._options, self._graphs, self.refusal = owner, options, graphs, refusal
        self._checkpointed, self._suspended = checkpointed, checkpointed[:0]
        self.levels = dict.fromkeys(blocks, Level.NOTHING) | dict.fromkeys(checkpointed, Level.ATTENTION)
        self._modes, self._scoring = unpadding.autograd_modes(), unpadding.current.scoring
        self._kind: CallKind | None = None
        self._plans: dict[nn.Module, PackedPlan] = {}
        # By the identity of a mask or of a rotary table, which each entry keeps alive.
        self._layouts: dict[tuple[int, bool], Layout] = {}
        self._tables: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        # Why the padding stays and why nothing is replayed, and the positions that have not been dropped.
        self._padded: str | None = None
        self._launched: str | None = None
        self._kept: Tensor | None = None
        self._ran: list[Run] = []
        # Quantising the weights for so few tokens would take longer than it saves.
        self.avoided_8_bits = False
        self._counts = graphs.counts.copy()

    def suspend_checkpoints(self) -> None:
        """Some releases of transformers checkpoint in a block's `__call__`, which is outside its fusion."""
        if self.refusal is None:
            self._suspended = [block for block in self._checkpointed if type(block).__call__ is not nn.Module.__call__]
        for block in self._suspended:
            vars(block)["gradient_checkpointing"] = False

    def resume_checkpoints(self) -> list[Any]:
        suspended, self._suspended = self._suspended, []
        for block in suspended:
            vars(block)["gradient_checkpointing"] = True
        return suspended

    def run(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The block's output, or None if it must run its usual plan."""
        outcome = self._run(block, args, kwargs)
        if isinstance(outcome, str):
            self.refusal = outcome
            return None
        return outcome

    def _run(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if unpadding.autograd_modes() != self._modes:
            return "its blocks run inside checkpoints of the model's own"
        kind = kind_of(args, kwargs)
        # Only a hook, or a model's own code between its blocks, could have changed a block since the first one ran.
        plan = self._plans.get(block) if kind == self._kind and not block._forward_pre_hooks else None
        if isinstance(plan := plan or _plan_of(block, kind), str):  # type: ignore[assignment]
            return plan
        fetched = plan.fetch(block, args, kwargs)  # type: ignore[union-attr]
        tensors, hidden = fetched.tensors, fetched.tensors[0]
        if (
            type(hidden) not in PLAIN_TYPES
            or hidden.ndim != 3
            or not hidden.numel()
            or not (hidden.is_cuda or hidden.is_cpu)
        ):
            return "its hidden states are not a plain batch on a GPU or the CPU"
        is_first = self._kind is None
        if is_first and (refusal := self._begin(block, plan, kind, fetched)) is not None:  # type: ignore[arg-type]
            return refusal
        if isinstance(layout := self._layout(fetched), str):
            return layout
        if is_first and layout.rows is None and not self._recomputes:
            return _NOT_NEEDED
        for place in plan.block.tables:  # type: ignore[union-attr]
            if (table := self._table(tensors[place], layout, hidden)) is None:
                return "its rotary tables learn, or do not lie position by position"
            tensors[place] = table
        scalars, is_small = fetched.scalars, self._is_small(layout.real)
        if is_small and self._options.precision is not None and not self._options.quantize_small:
            scalars, self.avoided_8_bits = tuple([None if type(s) is str else s for s in scalars]), True
        binding = plan.block.bind(tensors, scalars, fetched.modules, layout.tokens)  # type: ignore[union-attr]
        if isinstance(binding, str):
            return binding
        if is_first and self._options.recompute == "auto" and torch.is_grad_enabled():
            self._choose_levels(plan, binding, hidden)  # type: ignore[arg-type]
        uses_flash, level = binding.has_flash and bool(layout.lengths), self.levels[block]
        if level is Level.PRODUCTS and not uses_flash:  # No other attention's results can be kept on their own.
            level = Level.ATTENTION
        replays = self._launched is None and uses_flash and is_small
        run = Run(binding, layout, level if any(binding.bound.needs) else None, self._graphs if replays else None)
        self._ran.append(run)
        y, *heads = plan.block(run, tensors)  # type: ignore[union-attr]
        if heads:
            fetched.fill_cache(*heads)
        return y if plan.nones is None else (y, *[None] * plan.nones)  # type: ignore[union-attr]

    @property
    def _recomputes(self) -> bool:
        return bool(self._checkpointed) or self._options.recompute == "auto"

    def _is_small(self, tokens: int) -> bool:
        return tokens <= self._most_small

    def _begin(self, block: nn.Module, plan: PackedPlan, kind: CallKind, fetched: Fetched) -> str | None:
        hidden, cache = fetched.tensors[0], fetched.cache
        self._kind, self._most_small = kind, replay.most_tokens(hidden, plan.multiplications, fetched.mask is None)
        if fetched.mask is None and not self._recomputes and not self._is_small(hidden.shape[0] * hidden.shape[1]):
            return _NOT_NEEDED
        if cache is not None and (self._checkpointed or not _is_fresh(cache)):
            return "it is given a cache that is not a new, plain one"
        self._padded = self._why_padded()
        if self._padded is not None and fetched.mask is not None and not self._recomputes:
            return _NOT_NEEDED
        # A block that mixes tokens in another way would read the zeros that the others leave.
        plans = {other: plan if other is block else _plan_of(other, kind) for other in self.levels}
        if (refusal := next((each for each in plans.values() if isinstance(each, str)), None)) is not None:
            return refusal
        self._plans = plans if libraries.is_from_transformers(self._owner) else {}  # type: ignore[assignment]
        if not self._options.graphs:
            self._launched = "graphs=False"
        elif backends.choose(hidden) == "reference" or torch.is_inference_mode_enabled():
            self._launched = "neither the reference back end nor inference mode is captured"
        elif libraries.is_sharded(block):
            self._launched = "FSDP2 moves the weights in every step"
        return None

    def _why_padded(self) -> str | None:
        if self._options.unpad is not None:
            return None if self._options.unpad else "unpad=False"
        if self._scoring is None:
            return "the loss is neither fused nor TRL's, so the caller may read it; unpad=True drops it anyway"
        return self._scoring.refusal(self._owner, self.levels)

    def _layout(self, fetched: Fetched) -> Layout | str:
        hidden, mask, causal = fetched.tensors[0], fetched.mask, bool(fetched.causal)
        batch, length, _ = hidden.shape
        layout = self._layouts.get((id(mask), causal))
        if layout is not None and (layout.batch, layout.length) == (batch, length):
            return layout
        if mask is not None and (type(mask) is not Tensor or mask.requires_grad or mask.shape[2:] != (length, length)):
            return "its attention mask learns, or is not a square one"
        layout, seen = layouts.unchanged(batch, length, mask, causal), None

        def rounded(tokens: int) -> int:
            return replay.rounded(tokens, hidden, self._is_small(tokens))

        if mask is None and self._is_small(layout.tokens):
            layout = layouts.of_full_rows(batch, length, causal, rounded(layout.tokens), hidden.device)
        elif mask is not None and self._padded is None:
            scored = None if self._options.unpad or self._scoring is None else self._scoring.scored(hidden)
            if mask.dtype is not torch.bool or mask.shape[1] != 1:
                scored = "its attention mask is not one of booleans that all heads share"
            found, seen = (
                (scored, None)
                if isinstance(scored, str)
                else layouts.of_mask(mask.expand(batch, -1, -1, -1), scored, rounded)
            )
            if isinstance(found, str):
                self._padded = found
            else:
                layout = found
        if self._kept is not None and (seen is None or seen.shape != self._kept.shape or (seen > self._kept).any()):
            raise RuntimeError(
                "a block attends to padding that an earlier block has dropped: pass unpad=False to fusewire.patch"
            )
        if layout.real < batch * length:
            self._kept = seen
            if self._scoring is not None:
                self._scoring.has_dropped_padding = True
        # The layout's own mask may be a view, so the key's is held too.
        self._layouts[id(mask), causal] = layout = layout._replace(mask=mask)
        return layout

    def _table(self, table: Any, layout: Layout, hidden: Tensor) -> Tensor | None:
        if (id(table), id(layout)) not in self._tables:
            if type(table) is not Tensor or table.requires_grad or table.ndim != 3 or table.device != hidden.device:
                return None
            if table.shape[0] not in (1, layout.batch) or table.shape[1] != layout.length:
                return None
            rows = layout.packed(kernels.load(backends.choose(table)), table.expand(layout.batch, -1, -1))
            self._tables[id(table), id(layout)] = table, rows
        return self._tables[id(table), id(layout)][1]

    def _choose_levels(self, plan: PackedPlan, binding: Binding, hidden: Tensor) -> None:
        model = self._owner if self._scoring is None else self._scoring.model
        gradients = sum([p.nbytes for p in _parameters_of(model) if p.requires_grad and p.grad is None])
        classes, width = getattr(self._owner.config, "vocab_size", 0), hidden.shape[2]  # type: ignore[union-attr]
        loss = recompute.loss_bytes(hidden.shape[0] * hidden.shape[1], width, classes, self._scoring is not None)
        free = recompute.free_bytes(hidden.device) - gradients - loss
        levels = recompute.levels_within(free, plan.block.passes.bytes_kept(binding.bound), len(self.levels))
        self.levels = dict(zip(self.levels, levels, strict=True))

    def outcome(self) -> dict[str, str]:
        """For the report."""
        first = self._ran[0] if self._ran else None
        padded = self._padded if first is None or first.layout.mask is not None else None
        refusal = None if self.refusal == _NOT_NEEDED else self.refusal
        if first is not None and first.layout.real < first.layout.batch * first.layout.length:
            positions = first.layout.batch * first.layout.length
            unpad = f"dropped {positions - first.layout.real} of {positions} positions"
        else:
            unpad = f"kept any padding: {reason}" if (reason := refusal or padded) else "found no padding"

        if counts := self._graphs.counts - self._counts:
            graphs = ", ".join(f"{verb} {count} blocks" for verb, count in counts.items())
            graphs += f"; {self._graphs.refusal}" * bool(self._graphs.refusal)
        else:
            graphs = f"none: {refusal or self._launched or padded or _why_launched(first)}"

        levels = Counter(run.level for run in self._ran if run.level is not None)
        recomputed = [f"{count} blocks recompute {_RECOMPUTED[level]}" for level, count in sorted(levels.items())]
        if refusal and self._recomputes:
            recomputed.append(f"{len(self.levels) - len(self._ran)} blocks checkpoint as the model asks: {refusal}")
        return {"unpad": unpad, "graphs": graphs, "recompute": ", ".join(recomputed) or "nothing"}


def _why_launched(run: Run | None) -> str:
    if run is not None and run.layout.rows is not None and not run.layout.lengths:
        return "its attention mask is not one of whole sequences or sliding windows"
    return "they pay only on a GPU with FlashAttention, in 16 bits, with so few tokens that the host is the limit"


def _plan_of(block: nn.Module, kind: CallKind) -> PackedPlan | str:
    own = state.of(block)
    fusion = own and own.fusions.get("forward")
    if not hasattr(fusion, "packed_plan") or block._compiled_call_impl is not None or state.has_foreign_forward(block):
        return f"{getattr(own, 'name', 'a block')} is skipped or compiled, or its forward has been replaced"
    plan = fusion.packed_plan(block, kind)
    return f"in {own.name}, {plan}" if isinstance(plan, str) else plan


def _parameters_of(model: nn.Module) -> Iterable[Tensor]:
    """From the modules that a watched model has listed, since walking it takes longer than a small batch's block."""
    watcher = getattr(state.of(model), "fusions", {}).get("train")
    if watcher is None:
        return model.parameters()
    return {
        id(p): p for module in watcher.outline.modules for p in module._parameters.values() if p is not None
    }.values()


def _is_fresh(cache: Any) -> bool:
    """The cache that a model makes for itself unless it is told `use_cache=False`."""
    is_plain = type(cache).__name__ == "DynamicCache" and not cache.offloading
    return is_plain and not any(getattr(layer, "is_initialized", True) for layer in cache.layers)
