"""Whether rows that begin alike may compute that beginning once.

The gradient of a shared token reaches only its first copy. So equal values are not enough: each copy must be the same
function of the weights, and nobody may read the copies' gradients one by one.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusewire.patching import state, unpadding
from fusewire.patching.decision import Refusal
from fusewire.patching.match import children, libraries, sharding
from fusewire.patching.rewrite.packed import Given
from fusewire.patching.stack_blocks import Planned
from fusewire.plan import limits, prefixes
from fusewire.plan.attention_step import AttentionStep
from fusewire.plan.light_steps import DropoutStep
from fusewire.plan.module_step import ModuleStep
from fusewire.plan.norm_step import NormStep
from fusewire.plan.prefixes import Prefixes, Sharing
from fusewire.plan.product_step import ProductStep
from fusewire.plan.program import Program

# Besides the tokens, these have a number for each position, from which the blocks' inputs may follow.
_BY_POSITION = ("position_ids", "token_type_ids", "mm_token_type_ids")
_NOT_INPUTS = ("attention_mask", "labels", "shift_labels", "num_items_in_batch", "cache_position", "support_ids")


class Stack(NamedTuple):
    """A call of a stack of blocks, as its first block finds it."""

    owner: Any
    keywords: dict[str, Any]
    plans: Sequence[Planned | Refusal]
    # The first block, and what it is given.
    planned: Planned
    given: Given
    # Whether one loop of the owner's is proved to hand each block's result to the next, apart from its known breaks.
    is_one_loop: bool


class SharedPrompts:
    """Those of one batch. The first of its layouts decides, and the others follow while they have its sequences."""

    def __init__(self, stack: Stack, most_rounded: float) -> None:
        self._stack, self._most_rounded = stack, most_rounded
        self._root, self._keywords = _call_with_the_tokens(stack)
        ids, hidden = self._keywords.get("input_ids"), stack.given.hidden
        is_usable = type(ids) is Tensor and ids.shape == hidden.shape[:2] and ids.device == hidden.device
        # The tokens to read along with the first mask.
        self.ids: Tensor | None = ids if is_usable and len(hidden) > 1 else None
        self._found: tuple[Tensor, Prefixes, Sharing] | None = None
        # By identity, the tensors that are known to be equal at all copies. Each entry keeps its tensor alive.
        self._checked: dict[int, Tensor] = {}
        self._why_not: str | None = None
        self._repeats = 0

    def sharing(self, is_real: Tensor, ids: Tensor | None, lengths: list[int]) -> Sharing | None:
        """For a layout with these real positions and causal sequences. The tensors lie on the CPU."""
        found, self.ids = self._found, None
        if found is None and ids is None:
            return None
        counts = is_real.sum(1, dtype=torch.int32).tolist()
        has_one_for_each_row = lengths == [count for count in counts if count]
        if found is not None:
            return found[2] if has_one_for_each_row and torch.equal(is_real, found[0]) else None
        # Without padding the model may give its other blocks no mask, and those would not be read.
        if ids is not None and has_one_for_each_row and sum(lengths) < is_real.numel():
            self._look(is_real, ids, counts)
        return None if self._found is None else self._found[2]

    def _look(self, is_real: Tensor, ids: Tensor, counts: list[int]) -> None:
        found, hidden = prefixes.of_tokens(ids, is_real), self._stack.given.hidden
        real, repeats = sum(counts), sum(found.copied)
        if (sizes := limits.shared_sizes(real - repeats, real, hidden, self._most_rounded)) is None:
            return
        if (reason := self._obstacle()) is not None:
            self._why_not = reason
            return
        given, axes = self._stack.given, self._stack.planned.whole.table_axes
        numbers = [x for name in _BY_POSITION if isinstance(x := self._keywords.get(name), Tensor)]
        # With images, positions have one more axis in front.
        numbers = [x.movedim(0, -1) if x.ndim == 3 else x for x in numbers]
        tensors = [(hidden, 1), *zip(given.tables, axes, strict=True), *[(x, 1) for x in numbers]]
        agreement = self._agreement(found, tensors)
        sharing = found.sharing(counts, *sizes, hidden.device)  # The device compares meanwhile.
        if agreement is None or agreement.item():
            self._found, self._repeats = (is_real, found, sharing), repeats
        else:
            self._why_not = "their embeddings or positions differ"

    def _agreement(self, found: Prefixes, tensors: list[tuple[Any, int]]) -> Tensor | None:
        """Each tensor comes with the axis of its length. None if there is nothing new to compare."""
        (batch, length), rows = found.is_copy.shape, []
        for tensor, axis in tensors:
            # One for all rows is equal anyway, and one of any other shape keeps its block from running whole.
            has_rows = isinstance(tensor, Tensor) and tensor.ndim > axis and len(tensor) == batch
            if has_rows and tensor.shape[axis] == length and id(tensor) not in self._checked:
                self._checked[id(tensor)] = tensor
                rows.append(tensor.transpose(1, axis))
        return found.agreement(rows) if rows else None

    def check(self, inputs: list[tuple[Tensor, int]]) -> None:
        """Before a span that shares. It may have other tables than the first block, or follow a break in the loop."""
        agreement = None if self._found is None else self._agreement(self._found[1], inputs)
        if agreement is not None and not agreement.item():
            raise RuntimeError(
                "rows that begin alike are given different inputs in a later block: pass unpad=False to fusewire.patch"
            )

    def stop(self) -> bool:
        """No later layout shares. Says whether an earlier one does."""
        was_sharing, self.ids, self._found = self._found is not None, None, None
        if was_sharing:
            self._why_not = "from one block on, the blocks have other sequences than the first or do not run whole"
        return was_sharing

    @property
    def described(self) -> str:
        """What follows a report's count of the dropped positions."""
        repeats = f", {self._repeats} of them repeats of a shared prompt" if self._repeats else ""
        return repeats + (f"; rows that begin alike were computed apart: {self._why_not}" if self._why_not else "")

    def _obstacle(self) -> str | None:
        stack, known = self._stack, ("input_ids", *_BY_POSITION, *_NOT_INPUTS)
        for name, value in self._keywords.items():
            if name not in known and (isinstance(value, (Tensor, list, dict)) or type(value) is tuple):
                return f"the call is given {name}"
        if not stack.is_one_loop:
            return "the model may run other code between its blocks"
        for plan in stack.plans:
            if isinstance(plan, Refusal):
                return plan.reason
            if mixers := plan.whole.traits.mixers:
                return f"{mixers[0]} mixes tokens with its own code"
            if _draws(plan):
                return f"{state.of(plan.block).name} has dropout, or may draw other random numbers for each row"
            if sharding.has_users_hooks(plan.block, libraries.is_idle):
                return f"{state.of(plan.block).name} has a hook"
        # Equal embeddings do not rule this out: a new adapter adds zeros, whatever its dropout draws.
        if any("lora_dropout" in each._modules and _may_draw(each) for each in _outside_lists(self._root)):
            return "an adapter outside the blocks has dropout"
        return _why_watched(self._root, stack.owner)


def _call_with_the_tokens(stack: Stack) -> tuple[nn.Module, dict[str, Any]]:
    """The innermost module that may be given them by name, and its keywords. A model with towers embeds them itself."""
    scoring, keywords = unpadding.current.scoring, stack.keywords
    if scoring is not None and keywords.get("input_ids") is None:
        has_towers = getattr(scoring.model, "config", stack.owner.config) is not stack.owner.config
        if has_towers or keywords.get("inputs_embeds") is None:
            return scoring.model, scoring.keywords
    return stack.owner, keywords


def _draws(planned: Planned) -> bool:
    places, names = _sources_of_randomness(planned.whole.program)
    has_dropout = any(planned.own.scalars[place] for place in places)
    return has_dropout or any(_may_draw(planned.block.get_submodule(name)) for name in names)


def _may_draw(child: nn.Module) -> bool:
    """An adapter's dropout is a module. A router may add noise, and other code may call dropout as a function."""
    training = [module for module in child.modules() if module.training]
    if training and not children.works_by_token(child):
        return True
    return any(vars(module).get("p") or "experts" in module._modules for module in training)


@functools.lru_cache(maxsize=64)
def _sources_of_randomness(program: Program) -> tuple[set[int], list[str]]:
    """The places of its dropouts' probabilities among the scalars, and the children that run their own code."""
    places, names = set[int](), []
    for step in program.steps:
        match step:
            case AttentionStep() | NormStep():
                places.add(step.dropout)
            case DropoutStep():
                places.add(step.probability)
            case ProductStep():
                places.update(layer.lora_dropout for layer in step.layers)
            case ModuleStep():
                names.append(step.child.name)
    return places, names


def _why_watched(root: nn.Module, owner: nn.Module) -> str | None:
    """Why someone may see or change what lies between the tokens and the first block."""
    for module in _outside_lists(root):
        kind, name = type(module), getattr(state.of(module), "name", "") or "the model"
        if kind.forward is not nn.Module.forward and not libraries.has_genuine_forward(kind):
            return f"{name} is a {kind.__name__} whose code is not known"
        # Whatever wraps the root sees only tokens and results, unless it replaces the tokens that were read here.
        if module is root:
            if root is not owner and root._forward_pre_hooks and not sharding.moves_weights(root):
                return f"{name} has a hook"
        elif sharding.has_users_hooks(module, libraries.is_harmless):
            return f"{name} has a hook"
        elif state.has_foreign_forward(module) and not libraries.only_places_tensors(module):
            return f"{name} has had its forward replaced"
    return None


def _outside_lists(module: nn.Module) -> Iterator[nn.Module]:
    """The lists hold the blocks, and the layers of towers that a call without images does not run."""
    yield module
    for child in module._modules.values():
        if child is not None and not isinstance(child, nn.ModuleList):
            yield from _outside_lists(child)
