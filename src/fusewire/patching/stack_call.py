"""One call of a stack of blocks: what is decided at its first block, and the running of each."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.patching import expert_padding, state, unpadding
from fusewire.patching.match import libraries, sharding
from fusewire.patching.match.blocks import CallKind, kind_of
from fusewire.patching.rewrite.packed import ONLY_EXPERTS, Fetched, PackedPlan
from fusewire.patching.stack_batch import Batch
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

    # Whether the blocks' masks are made in this call, from one of [batch, length].
    makes_masks = False

    def __init__(
        self,
        owner: Any,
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
        self._batch = Batch(0, None, None)
        # Why nothing is replayed.
        self._launched: str | None = None
        self._ran: list[Run] = []
        # For `mark_padding`: whether it has looked at all the blocks, and the layout that their experts follow.
        self._has_read_experts = False
        self._skipped: Layout | None = None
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

    def mark_padding(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """If only their experts keep the blocks from running as one node, have those skip the padding."""
        mask = kwargs.get("attention_mask")
        if not (self.refusal or "").endswith(ONLY_EXPERTS) or type(mask) is not Tensor or not args:
            return
        if not self._has_read_experts:
            self._has_read_experts, kind = True, kind_of(args, kwargs)
            found = (_plan_of(block, kind) for block in self.levels)
            refusal = next((each for each in found if isinstance(each, str) and not each.endswith(ONLY_EXPERTS)), None)
            self._batch = self._new_batch(0, refusal)
        layout = self._batch.layout(args[0], mask, True)
        if not isinstance(layout, str) and layout.real < layout.batch * layout.length:
            self._skipped = layout
            if mask not in expert_padding.by_mask:
                is_real = (layout.places >= 0)[:, None]
                expert_padding.by_mask[mask] = expert_padding.Padding(is_real, bool(self._options.unpad))
            if self._scoring is not None:
                self._scoring.has_dropped_padding = True

    def _new_batch(self, most_small: float, refusal: str | None = None) -> Batch:
        scored = None if self._options.unpad or self._scoring is None else self._scoring.scored
        return Batch(most_small, refusal or self._why_padded(), scored)

    def _run(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if unpadding.autograd_modes() != self._modes:
            return "its blocks run inside checkpoints of the model's own"
        kind = kind_of(args, kwargs)
        # Only a hook, or a model's own code between its blocks, could have changed a block since the first one ran.
        known = self._plans.get(block) if kind == self._kind and not block._forward_pre_hooks else None
        plan = known or _plan_of(block, kind)
        if isinstance(plan, str):
            return plan
        fetched = plan.fetch(block, args, kwargs)
        if not _is_plain_batch(fetched.tensors[0]):
            return "its hidden states are not a plain batch on a GPU or the CPU"
        if self._kind is None and (refusal := self._begin(block, plan, kind, fetched)) is not None:
            return refusal
        if isinstance(run := self._prepared(block, plan, fetched), str):
            return run
        self._ran.append(run)
        y, *heads = plan.block(run, fetched.tensors)
        if heads:
            fetched.fill_cache(*heads)
        return y if plan.nones is None else (y, *[None] * plan.nones)

    def _prepared(self, block: nn.Module, plan: PackedPlan, fetched: Fetched) -> Run | str:
        """How the block runs. It puts the rotary tables among the fetched tensors in the layout."""
        tensors, hidden, is_first = fetched.tensors, fetched.tensors[0], not self._ran
        if isinstance(layout := self._batch.layout(hidden, fetched.mask, bool(fetched.causal)), str):
            return layout
        if is_first and layout.rows is None and not self._recomputes:
            return _NOT_NEEDED
        if self._scoring is not None and self._batch.kept is not None:
            self._scoring.has_dropped_padding = True
        for place in plan.block.tables:
            if (table := self._batch.table(tensors[place], layout, hidden)) is None:
                return "its rotary tables learn, or do not lie position by position"
            tensors[place] = table
        scalars, is_small = fetched.scalars, self._batch.is_small(layout.real)
        if is_small and self._options.precision is not None and not self._options.quantize_small:
            scalars, self.avoided_8_bits = tuple([None if type(s) is str else s for s in scalars]), True
        binding = plan.block.bind(tensors, scalars, fetched.modules, layout.tokens)
        if isinstance(binding, str):
            return binding
        if is_first and self._options.recompute == "auto" and torch.is_grad_enabled():
            self._choose_levels(plan, binding, hidden)
        uses_flash, level = binding.has_flash and bool(layout.lengths), self.levels[block]
        if level is Level.PRODUCTS and not uses_flash:  # No other attention's results can be kept on their own.
            level = Level.ATTENTION
        replays = self._launched is None and uses_flash and is_small
        return Run(binding, layout, level if any(binding.bound.needs) else None, self._graphs if replays else None)

    @property
    def _recomputes(self) -> bool:
        return bool(self._checkpointed) or self._options.recompute == "auto"

    def _begin(self, block: nn.Module, plan: PackedPlan, kind: CallKind, fetched: Fetched) -> str | None:
        hidden, cache, has_mask = fetched.tensors[0], fetched.cache, fetched.mask is not None
        self._kind, most_small = kind, replay.most_tokens(hidden, plan.multiplications, not has_mask)
        if not has_mask and not self._recomputes and hidden.shape[0] * hidden.shape[1] > most_small:
            return _NOT_NEEDED
        if cache is not None and (self._checkpointed or not _is_fresh(cache)):
            return "it is given a cache that is not a new, plain one"
        self._batch = self._new_batch(most_small)
        if self._batch.why_padded is not None and has_mask and not self._recomputes:
            return _NOT_NEEDED
        # A block that mixes tokens in another way would read the zeros that the others leave.
        plans = {}
        for other in self.levels:
            if isinstance(found := plan if other is block else _plan_of(other, kind), str):
                return found
            plans[other] = found
        self._plans = plans if libraries.is_from_transformers(self._owner) else {}
        if not self._options.graphs:
            self._launched = "graphs=False"
        elif backends.choose(hidden) == "reference" or torch.is_inference_mode_enabled():
            self._launched = "neither the reference back end nor inference mode is captured"
        elif sharding.moves_weights(block):
            self._launched = "FSDP or ZeRO-3 moves the weights in every step"
        return None

    def _why_padded(self) -> str | None:
        if self._options.unpad is not None:
            return None if self._options.unpad else "unpad=False"
        if self._scoring is None:
            return "the loss is neither fused nor TRL's, so the caller may read it; unpad=True drops it anyway"
        return self._scoring.refusal(self._owner, self.levels)

    def _choose_levels(self, plan: PackedPlan, binding: Binding, hidden: Tensor) -> None:
        model = self._owner if self._scoring is None else self._scoring.model
        gradients = _bytes_of_missing_gradients(model)
        classes, width = getattr(self._owner.config, "vocab_size", 0), hidden.shape[2]
        loss = recompute.loss_bytes(hidden.shape[0] * hidden.shape[1], width, classes, self._scoring is not None)
        free = recompute.free_bytes(hidden.device) - gradients - loss
        levels = recompute.levels_within(free, plan.block.passes.bytes_kept(binding.bound), len(self.levels))
        self.levels = dict(zip(self.levels, levels, strict=True))

    def outcome(self) -> dict[str, str]:
        """For the report."""
        first = self._ran[0] if self._ran else None
        padded = self._batch.why_padded if first is None or first.layout.mask is not None else None
        refusal = None if self.refusal == _NOT_NEEDED else self.refusal
        if first is not None and first.layout.real < first.layout.batch * first.layout.length:
            positions = first.layout.batch * first.layout.length
            unpad = f"dropped {positions - first.layout.real} of {positions} positions"
        elif self._skipped is not None:
            positions = self._skipped.batch * self._skipped.length
            unpad = f"the experts skipped {positions - self._skipped.real} of {positions} positions"
        else:
            reason = padded if self._has_read_experts and padded else refusal or padded
            unpad = f"kept any padding: {reason}" if reason else "found no padding"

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


def _is_plain_batch(x: Any) -> bool:
    return type(x) in PLAIN_TYPES and x.ndim == 3 and x.numel() > 0 and (x.is_cuda or x.is_cpu)


def _bytes_of_missing_gradients(model: nn.Module) -> int:
    """A watched model has its layers listed, since walking it takes longer than a small batch's block."""
    watcher = getattr(state.of(model), "fusions", {}).get("train")
    parameters = model.parameters() if watcher is None else watcher.outline.parameters()
    return sum({id(p): p.nbytes for p in parameters if p is not None and p.requires_grad and p.grad is None}.values())


def _is_fresh(cache: Any) -> bool:
    """The cache that a model makes for itself unless it is told `use_cache=False`."""
    is_plain = type(cache).__name__ == "DynamicCache" and not cache.offloading
    return is_plain and not any(getattr(layer, "is_initialized", True) for layer in cache.layers)
