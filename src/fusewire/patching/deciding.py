"""Deciding, before the first block of a stack runs, what is done about padding, graphs and recomputation."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fusewire.patching import budgeting, state, unpadding
from fusewire.patching.batch_layouts import Layouts, callers_mask, packing_positions
from fusewire.patching.decision import NOT_NEEDED, Cause, Decision, Refusal
from fusewire.patching.match import libraries, sharding
from fusewire.patching.match.attentions import MaskKind
from fusewire.patching.rewrite.packed import Given, Traits, Whole
from fusewire.patching.shared_prompts import SharedPrompts, Stack
from fusewire.patching.stack_batch import Batch, is_plain_batch
from fusewire.patching.stack_blocks import Planned
from fusewire.plan import limits, segment
from fusewire.plan.recompute import Level
from fusewire.runtime import backends


class Lead(NamedTuple):
    """What is known of a call at its first block."""

    owner: Any
    keywords: dict[str, Any]
    plans: list[Planned | Refusal]
    # The first block that can run whole, and what it is given.
    planned: Any
    given: Given
    wishes: budgeting.Wishes
    history: budgeting.History
    # Why the padding must stay, if a trial has shown that.
    why_padded: str | None
    # Whether one loop of the owner's is proved to hand each block's result to the next, apart from its known breaks.
    is_one_loop: bool = False

    @property
    def wholes(self) -> list[Whole]:
        return [plan.whole for plan in self.plans if isinstance(plan, Planned)]

    @property
    def has_full_rows(self) -> bool:
        """As far as that shows without a look at any tensor's values."""
        masking, keywords = self.given.masking, self.keywords
        others = [masking.mask, masking.cu_seqlens, masking.seq_idx]
        if masking.kind in (MaskKind.RECURRENT, MaskKind.NONE):
            others.append(packing_positions(keywords, self.given.cache))
        if masking.kind is MaskKind.NONE:
            others.append(callers_mask(keywords))
        return all(each is None for each in others) and self.why_unmasked is None

    @property
    def why_unmasked(self) -> str | None:
        """Why a recurrent layer runs over the padding that attention is told to ignore."""
        mask = callers_mask(self.keywords)
        if mask is None or getattr(mask, "ndim", 0) == 2 or not any(each.traits.has_recurrence for each in self.wholes):
            return None
        return "its recurrent layers are not told of the padding by a mask that is not [batch, length]"


def decide(lead: Lead, options: state.Options) -> tuple[Decision, Batch]:
    hidden, scoring, wholes = lead.given.hidden, unpadding.current.scoring, lead.wholes
    traits = {whole.traits for whole in wholes}
    # A block that is not known to keep its tokens apart might read the zeros that the others leave.
    mixing = next((plan for plan in lead.plans if isinstance(plan, Refusal)), None)
    if (refusal := mixing if lead.planned is None else _why_not_whole(lead, traits)) is not None:
        return Decision(refusal), Batch(Layouts(lead.keywords))

    multiplications = max(sum(whole.multiplications for whole in wholes) // len(wholes), 1)
    has_full_rows, graphs = lead.has_full_rows, _why_launched(lead, options)
    most = limits.limits_of(hidden, multiplications, lead.planned.whole.has_adapters, has_full_rows)
    why_padded = mixing.reason if mixing else lead.why_padded or lead.why_unmasked
    why_read = None if why_padded else _why_padded(lead, options)
    most_rounded = most.small if graphs or has_full_rows else most.replayed
    stack = Stack(lead.owner, lead.keywords, lead.plans, lead.planned, lead.given, lead.is_one_loop)
    layouts = Layouts(
        lead.keywords,
        most_rounded,
        why_padded or why_read,
        None if options.unpad or scoring is None else scoring.scored,
        max(each.padding for each in traits),
        None if has_full_rows else SharedPrompts(stack, most_rounded),
        packing_positions(lead.keywords, lead.given.cache),
    )
    batch, cause = Batch(layouts), Cause.MIGHT_BE_READ if why_read else Cause.OBSTACLE
    if isinstance(layout := layouts.of(hidden, lead.given.masking), str):
        return Decision(Refusal(layout, cause if layout == why_read else Cause.OBSTACLE)), batch
    unpad = None if has_full_rows or layouts.why_padded is None else Refusal(layouts.why_padded, cause)
    graphs = graphs or unpad or (NOT_NEEDED if layout.real > most.replayed else None)
    saves_memory = lead.wishes.checkpointed or lead.wishes.offloads_everything or options.recompute
    gains = saves_memory or any(each.has_recurrence for each in traits)
    if layout.rows is None and graphs and not gains:
        return Decision(NOT_NEEDED, unpad, graphs), batch
    avoids_8_bits = not segment.mode.quantizes or (layout.real <= most.small and not options.quantize_small)
    decision = Decision(None, unpad, graphs, layout.batch * layout.length, layout.real, avoids_8_bits)

    def bytes_kept() -> list[int] | None:
        prepared = batch.prepared(lead.planned, lead.given, Level.NOTHING, decision, [])
        return None if isinstance(prepared, str) else prepared.block.stage.bytes_kept

    call = budgeting.Call(lead.owner, lead.plans, lead.planned, hidden, layout.tokens)
    memory = budgeting.plan_for(call, lead.wishes, lead.history, bytes_kept)
    graphs = graphs or (Refusal("a graph keeps its activations on the GPU") if memory.offloads else None)
    return replace(decision, graphs=graphs, memory=memory), batch


def _why_not_whole(lead: Lead, traits: set[Traits]) -> Refusal | None:
    if not is_plain_batch(lead.given.hidden):
        return Refusal("its hidden states are not a plain batch on a GPU or the CPU")
    if not any(whole.multiplications or whole.has_children_by_token for whole in lead.wholes):
        return Refusal("all its products lie in children that mix tokens, and run their own code")
    if (cache := lead.given.cache) is None:
        return None
    # A checkpoint withholds the cache from its block. Only the later releases do not when there are no gradients.
    first = lead.wishes.checkpointed[:1]
    withholds = [torch.is_grad_enabled() or libraries.checkpoints_in_call(type(b)) for b in first]
    if any(withholds) or not libraries.is_fresh_cache(cache):
        return Refusal("its blocks are given a cache that is not a new, plain one; use_cache=False does without one")
    scoring = unpadding.current.scoring
    if any(each.skips_cache for each in traits) and not (scoring is not None and scoring.can_put_off_the_cache()):
        return Refusal("only the model's own code can fill its cache; use_cache=False does without one")
    return None


def _why_padded(lead: Lead, options: state.Options) -> str | None:
    if options.unpad is not None:
        return None if options.unpad else "unpad=False"
    if (scoring := unpadding.current.scoring) is None:
        return "the loss is neither fused nor TRL's, so the caller may read it; unpad=True drops it anyway"
    if lead.given.cache is not None and not (scoring.completes_outputs or scoring.is_prefill):
        return "the model makes a cache, which would show the padded positions; use_cache=False does without it"
    return scoring.refusal(lead.owner, state.of(lead.owner).fusions["forward"].blocks.modules)


def _why_launched(lead: Lead, options: state.Options) -> Refusal | None:
    if not options.graphs:
        return Refusal("graphs=False")
    if getattr(unpadding.current.scoring, "is_prefill", False):
        return Refusal("a graph would have to hold all the prompts' keys")
    if backends.choose(lead.given.hidden) == "reference" or torch.is_inference_mode_enabled():
        return Refusal("neither the reference back end nor inference mode is captured")
    if sharding.moves_weights(lead.planned.block):
        return Refusal("FSDP or ZeRO-3 moves the weights in every step")
    return None
