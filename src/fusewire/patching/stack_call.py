"""One call of a stack of blocks. Each block's call is recorded, and the last of a span runs them all."""

import contextlib
import functools
from collections.abc import Hashable
from dataclasses import replace
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu

from fusewire.patching import late_masks, state, unpadding
from fusewire.patching.budgeting import History, Wishes
from fusewire.patching.deciding import Lead, decide
from fusewire.patching.decision import Decision, Outcome, Refusal
from fusewire.patching.match import libraries
from fusewire.patching.match.blocks import CallKind, kind_of
from fusewire.patching.match.loop import loop_of
from fusewire.patching.rewrite.packed import Given
from fusewire.patching.stack_batch import Batch, Prepared
from fusewire.patching.stack_blocks import Blocks, Planned, is_fused, is_unobserved
from fusewire.plan.memory_plan import is_checkpointed
from fusewire.plan.module_step import ReadsPadding
from fusewire.plan.recurrent_steps import ConvStep, DeltaRuleStep
from fusewire.plan.span import Span
from fusewire.runtime import offload, randomness
from fusewire.runtime.graphs import Graphs
from fusewire.runtime.internals import saved_tensor_hooks, without_saved_tensor_hooks
from fusewire.runtime.offload import Offloader

_RECURRENCES: dict[type, str] = {ConvStep: "causal_conv1d", DeltaRuleStep: "gated_delta_rule"}
_NO_BLOCK = Refusal("no block came to run whole: each has code that is in no fused step, or is called in another way")


class _BlockCall(NamedTuple):
    block: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    kind: CallKind


def _kinds_of(calls: list[_BlockCall]) -> Hashable:
    return torch.is_grad_enabled(), *[call.kind for call in calls]


def _with_masks_made(call: _BlockCall) -> _BlockCall:
    kwargs = {name: late_masks.made(value) for name, value in call.kwargs.items()}
    return call._replace(args=tuple(map(late_masks.made, call.args)), kwargs=kwargs)


def _given_to(planned: Planned, call: _BlockCall) -> Given:
    """A child that mixes tokens with its own code may read the mask."""
    call = _with_masks_made(call) if planned.whole.traits.mixers else call
    return planned.whole.fetch_given(planned.block, call.args, call.kwargs)


class StackCall:
    def __init__(
        self,
        owner: nn.Module,
        blocks: Blocks,
        graphs: Graphs,
        history: History,
        wishes: Wishes,
        refusal: str | None,
        keywords: dict[str, Any],
    ) -> None:
        self._owner, self._blocks, self._graphs, self._history, self._wishes = owner, blocks, graphs, history, wishes
        checkpointed, self._offloader = wishes.checkpointed, Offloader()
        self._options, self._modes = state.of(owner).options, unpadding.autograd_modes()
        self.places = {block: place for place, block in enumerate(blocks.modules)}
        decision = Decision(None, _NO_BLOCK) if refusal is None else Decision(Refusal(refusal), Refusal(refusal))
        self.outcome = Outcome(decision, bool(checkpointed) or self._options.recompute == "auto")
        self._keywords = keywords
        self._batch: Batch | None = None
        self._waiting: list[_BlockCall] = []
        self._planned: dict[nn.Module, Planned | Refusal] = {}
        self._checked: set[Any] = set()
        # A checkpoint in a block's `__call__` would be outside its fusion, so it is switched off for this call.
        suspends = (block for block in checkpointed if libraries.checkpoints_in_call(type(block)) and is_fused(block))
        self._suspended = set() if refusal else set(suspends)
        # The owner's loop, and how many blocks it calls in a row. It is 0 unless it is proved to do nothing else.
        self._loop, self._in_a_row = None if refusal else loop_of(owner), 0
        # The blocks before which it runs other code after all.
        self._breaks: tuple[int, ...] = ()
        if self._loop is not None and len(self.places) == len(blocks.modules):
            members, stop, self._breaks = self._loop.extent(owner)
            if type(members) is nn.ModuleList and list(members._modules.values()) == blocks.modules:
                self._in_a_row = len(blocks.modules[:stop])

    def set_checkpoints(self, are_on: bool) -> None:
        for block in self._suspended:
            vars(block)["gradient_checkpointing"] = are_on

    def call(self, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call, following = _BlockCall(block, args, kwargs, kind_of(args, kwargs)), self.places[block] + 1
        if self.outcome.decision.whole or unpadding.autograd_modes() != self._modes:
            refusal = self.outcome.decision.whole or Refusal("its blocks run inside checkpoints of the model's own")
            if self._batch is None:
                self.outcome.decision = replace(self.outcome.decision, unpad=refusal)
            return self._as_usual(call, refusal)
        self._waiting.append(call)
        if following < self._in_a_row and following not in self._breaks and self._loop.is_calling():  # type: ignore[union-attr]
            is_unseen = len(self._waiting) > 1 or is_unobserved(block)
            if is_unseen and is_unobserved(self._blocks.modules[following]):
                return args[0]
        calls, self._waiting = self._waiting, []
        if self._batch is None:
            if len(calls) == self._in_a_row > 1 and (result := self._as_expected(calls)) is not None:
                return result
            self._decide(calls)
        while True:
            span, refusal = self._span_of(calls)
            outputs = span and without_saved_tensor_hooks(functools.partial(self._outputs, span, may_capture=True))
            if len(span) == self._in_a_row and self.outcome.graphs.keys() - {"launched"}:
                self._blocks.note(_kinds_of(calls), [each.planned for each in span])
            result = self._finished(span, outputs) if span else self._as_usual(calls[0], refusal)
            self._planned, self._checked = {}, set()  # The model's own code may now change anything.
            if not (calls := calls[len(span) or 1 :]):
                return result
            calls[0] = calls[0]._replace(args=(result, *calls[0].args[1:]))

    def _as_expected(self, calls: list[_BlockCall]) -> Any:
        """Replays the blocks as they were in the last calls, and checks that they still are while the GPU works."""
        if self._wishes.offloads_everything or (expected := self._blocks.expected(kinds := _kinds_of(calls))) is None:
            return None
        self._planned = {planned.block: planned for planned in expected}
        self._decide(calls)
        span, generator = self._span_of(calls)[0], randomness.generator_of(calls[0].args[0])
        random_state = generator.get_state()
        outputs = self._outputs(span, may_capture=False) if len(span) == len(calls) else None
        self._planned = {}
        if [self._plan(call.block, call.kind) for call in calls] != expected:
            self._blocks.note_surprise(kinds)
        elif outputs is not None:
            return self._finished(span, outputs)
        generator.set_state(random_state)
        self.outcome.graphs.clear()
        return None

    def _plan(self, block: nn.Module, kind: CallKind) -> Planned | Refusal:
        if block not in self._planned:
            found = self._blocks.planned(block, kind, self._checked)
            self._planned[block] = (self._why_refused(found) if isinstance(found, Planned) else None) or found
        return self._planned[block]

    def _why_refused(self, planned: Planned) -> Refusal | None:
        if planned.refusal is not None:
            return planned.refusal
        owner, config, whole = self._owner, self._owner.config, planned.whole
        if whole.traits.needs_causal_model and not libraries.generates_with_a_cache(owner):
            return Refusal(f"in {state.of(planned.block).name}, a child runs its own code, and might mix tokens")
        if whole.traits.hides_weights:
            is_asked = self._keywords.get("output_attentions") or getattr(config, "output_attentions", False)
            is_asked = is_asked or dict(planned.kind.arguments).get("output_attentions")
            if is_asked or not (libraries.has_genuine_forward(type(owner)) and is_unobserved(planned.block)):
                return Refusal("its attention weights may be read")
        return None

    def _decide(self, calls: list[_BlockCall]) -> None:
        """Blocks whose calls are yet to come are expected to be called as the first one is."""
        by_block, first = {call.block: call for call in calls}, calls[0]
        plans = [self._plan(block, by_block.get(block, first).kind) for block in self._blocks.modules]
        # What another block shares is not there yet.
        ready = [plan for plan in plans if isinstance(plan, Planned) and not plan.whole.traits.reads_shared]
        known = [plan for plan in ready if plan.block in by_block] or ready

        def given_to(planned: Planned) -> Given:
            return _given_to(planned, by_block.get(planned.block, first))

        if not ready and not any(isinstance(plan, Refusal) for plan in plans):
            plans = [_NO_BLOCK]
        planned, given = (known[0], given_to(known[0])) if known else (None, Given(None))
        why_padded, is_one_loop = self._blocks.why_padded, self._in_a_row == len(self._blocks.modules)
        lead = Lead(
            self._owner, self._keywords, plans, planned, given, self._wishes, self._history, why_padded, is_one_loop
        )
        try:
            self.outcome.decision, self._batch = decision, batch = decide(lead, self._options)
            # Binding tries a child that mixes tokens. That must happen before any padding is gone.
            for each in {
                plan.plan.fits: plan for plan in known if plan.whole.traits.mixers and not decision.whole
            }.values():
                batch.prepared(each, given_to(each), decision.memory.levels[self.places[each.block]], decision, [])
        except ReadsPadding as reason:
            self._blocks.why_padded = str(reason)
            if (scoring := unpadding.current.scoring) is not None:
                scoring.places = None
            return self._decide(calls)
        if decision.graphs or decision.whole:
            self._graphs.idle()
        return None

    def _span_of(self, calls: list[_BlockCall]) -> tuple[list[Prepared], Any]:
        """The longest span that these calls begin with, and the `Refusal` that ends it."""
        span: list[Prepared] = []
        for call in calls:
            if isinstance(found := self.outcome.decision.whole or self._prepared(call, span), Refusal):
                return span, found
            span.append(found)
        return span, None

    def _prepared(self, call: _BlockCall, span: list[Prepared]) -> Prepared | Refusal:
        if isinstance(planned := self._plan(call.block, call.kind), Refusal):
            return planned
        assert self._batch is not None
        if planned.whole.traits.reads_shared and any(each.planned.whole.traits.writes_shared for each in span):
            return Refusal("it reads what a block of this span has yet to share")
        given = _given_to(planned, call)
        if span and (given.hidden is not call.args[0] or span[-1].planned.whole.nones is not None):
            return Refusal("it does not take the last block's result as its hidden states")
        decision = self.outcome.decision
        level = decision.memory.levels[self.places[call.block]]
        try:
            found = self._batch.prepared(planned, given, level, decision, span)
        except ReadsPadding as reason:
            raise RuntimeError(f"{reason}, which earlier blocks have dropped: pass unpad=False") from None
        return Refusal(found) if isinstance(found, str) else found

    def _outputs(self, prepared: list[Prepared], may_capture: bool) -> Any:
        """Unless it `may_capture`, it only replays, and gives None if it cannot."""
        first, outcome, layout = prepared[0], self.outcome, prepared[0].layout
        if layout.sharing is not None and self._batch is not None:
            self._batch.check_shared_inputs(prepared, self.places[first.planned.block] in self._breaks)
        offloader = self._offloader if outcome.decision.memory.offloads else None
        span, outputs = Span([each.block for each in prepared], layout.packed(first.given.hidden), offloader), None
        if outcome.decision.graphs is None and all(each.can_be_captured for each in prepared):
            name = self.places[first.planned.block], len(prepared)
            replayed = span.replay(self._graphs, name, [each.planned.own.scalars for each in prepared], may_capture)
            outputs, verb = replayed or (None, "launched")
            outcome.graphs[verb] += len(prepared)
            outcome.why_launched = None if replayed else self._graphs.refusal
        elif children := [child for each in prepared for child in each.given.children]:
            outcome.why_launched = f"a {type(children[0].module).__name__} in its blocks runs its own code"
        elif layout.rows is not None and not layout.lengths:
            outcome.why_launched = "its attention mask is not one of whole sequences or sliding windows"
        if outputs is None and may_capture:
            self._graphs.make_room(2 * span.expected_bytes)
            outputs = span.launch()
        return outputs

    def _finished(self, prepared: list[Prepared], outputs: Any) -> Any:
        """What the last block returns."""
        outcome, layout = self.outcome, prepared[0].layout
        y, *others = outputs
        remaining, scoring = iter(others), unpadding.current.scoring
        assert self._batch is not None
        outcome.stops_leaks = self._batch.layouts.stops_leaks
        outcome.prompts = "" if self._batch.layouts.prompts is None else self._batch.layouts.prompts.described
        for each in prepared:
            outcome.levels[each.block.stage.level] += 1
            outcome.offloaded += outcome.decision.memory.offloads and is_checkpointed(each.block.stage.level)
            state.of(each.planned.block).fusions["forward"].note_whole_call()
            if (whole := each.planned.whole).outputs:
                exported = [layout.unpacked(next(remaining), output.axis) for output in whole.outputs]
                for receive, places in zip(each.given.receivers, whole.exports, strict=True):
                    receive(*[exported[place] for place in places])
            if whole.traits.has_recurrence:
                outcome.recurrences.update(filter(None, (_RECURRENCES.get(type(step)) for step in whole.program.steps)))
            if whole.traits.mixers:
                outcome.mixers |= dict.fromkeys(whole.traits.mixers)
            if whole.traits.skips_cache and scoring is not None:
                scoring.has_put_off_the_cache = True
        y, nones = layout.unpacked(y), prepared[-1].planned.whole.nones
        return y if nones is None else (y, *[None] * nones)

    def _as_usual(self, call: _BlockCall, refusal: Refusal) -> Any:
        self.outcome.refusals.append(refusal)
        if self._batch is not None:
            self._batch.layouts.stop_sharing()
        # Hooks of the caller's, or of a checkpoint around the block, stay in charge.
        has_checkpoint = call.block in self._wishes.checkpointed and torch.is_grad_enabled()
        offloads = self._options.offload and has_checkpoint and saved_tensor_hooks(True) is None
        offloads = bool(offloads) and offload.can_offload(next(call.block.parameters()).device)
        self.outcome.offloaded += offloads
        with save_on_cpu(pin_memory=True) if offloads else contextlib.nullcontext():
            return self._by_its_own_plan(*_with_masks_made(call)[:3])

    def _by_its_own_plan(self, block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A method, since a framework's checkpoint may look for the block in what it is given.
        run = MethodType(state.of(block).fusions["forward"].run_as_usual, block)
        if block not in self._suspended:
            return run(*args, **kwargs)
        # The block's checkpoint was suspended for this call, so apply it here. It must not fill a cache twice.
        if not getattr(block, "_can_checkpoint_with_cache", False):
            kwargs = {name: None if libraries.is_cache(type(value)) else value for name, value in kwargs.items()}
        return block._gradient_checkpointing_func(functools.partial(run, **kwargs), *args)
