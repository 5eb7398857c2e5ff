"""Whether anyone could notice that a stack of blocks has dropped a batch's padding."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewire.patching.match import libraries, tokenwise
from fusewire.runtime.internals import saved_tensor_hooks

IGNORED = -100
# These read the last hidden states one position at a time, and only for their loss.
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration", "GenerationDecoder")
_EXPOSING = ("hidden_states", "attentions", libraries.ROUTER_LOGITS)


def autograd_modes() -> tuple[Any, ...]:
    """They differ inside a checkpoint, whose second run comes after the model's call has ended."""
    return torch.is_grad_enabled(), None if torch.compiler.is_compiling() else saved_tensor_hooks(True)


@dataclass
class Scoring:
    """A call whose hidden states are read only at known positions, such as those that predict a label."""

    model: Any
    labels: Any
    keywords: dict[str, Any]
    modes: tuple[Any, ...]
    # Why the padded positions will be seen after all, if that is known.
    why_seen: str | None = None
    # Whether router logits, and a cache that the model makes unasked, can be completed later.
    completes_outputs: bool = False
    # Whether each position predicts its own label, and not the next one's.
    keeps_labels_in_place: bool = False
    # Once padding has been dropped, the `places` of the layout.
    places: Tensor | None = None
    # Whether a block has left its part of such a cache empty.
    has_put_off_the_cache: bool = False
    # For a known reader that takes no labels: from the hidden states, the positions that it reads.
    read: Callable[[Tensor], Tensor] | None = None
    # Whether it reads the prompts of a `generate` whose cache nobody else sees.
    is_prefill: bool = False

    def can_put_off_the_cache(self) -> bool:
        return self.completes_outputs and self.why_seen is None and not self._asks_for_a_cache()

    def _asks_for_a_cache(self) -> bool:
        keywords = self.keywords
        return keywords.get("use_cache") or libraries.has_cache(keywords.values())

    def _hides_router_logits(self) -> bool:
        """Whether only the auxiliary loss reads them in this call, which leaves the padding out."""
        if libraries.asks_for_trls_head(self.keywords):
            return True
        returns_dict = self.keywords.get("return_dict") is not False and self.model.config.return_dict
        has_mask = self.keywords.get("attention_mask") is not None
        return self.completes_outputs and returns_dict and has_mask and tokenwise.masks_router_logits(self.model)

    def refusal(self, owner: Any, blocks: list[nn.Module]) -> str | None:
        if self.why_seen is not None:
            return self.why_seen
        model, config = self.model, getattr(self.model, "config", None)
        has_known_reader = self.read is not None or type(model).__name__.endswith(_LANGUAGE_MODELS)
        is_known = libraries.is_from_transformers(model) and has_known_reader
        if not is_known or config.is_encoder_decoder or owner.config is not config.get_text_config():  # type: ignore[union-attr]
            return f"a {type(model).__name__} might read padded positions; unpad=True says that it does not"
        if self.modes != autograd_modes():
            return "the blocks run inside a checkpoint of the whole model"
        unseen = [libraries.ROUTER_LOGITS] if self._hides_router_logits() else []
        options = [f"output_{kind}" for kind in _EXPOSING if kind not in unseen] + ["return_shared_kv_states"]
        if asked := [name for name in options if self.keywords.get(name) or getattr(config, name, False)]:
            return f"{asked[0]} shows the padded positions"
        if self._asks_for_a_cache():
            return "the call asks for a cache"
        if type(kept := self.keywords.get("logits_to_keep", 0)) is not int or kept:
            return "logits_to_keep picks positions of its own"

        return tokenwise.why_not(model, owner, blocks, lambda hook: libraries.is_harmless(hook, unseen))

    def targets(self) -> Tensor | None:
        """The label that each position is expected to predict. The fused loss checks that."""
        shifted = self.keywords.get("shift_labels")
        labels = self.labels if shifted is None else shifted
        if not isinstance(labels, Tensor) or labels.ndim != 2 or self.keywords.get("ignore_index", IGNORED) != IGNORED:
            return None
        is_masked = type(self.model).__name__.endswith("ForMaskedLM")
        is_in_place = shifted is not None or is_masked or self.keeps_labels_in_place
        return labels if is_in_place else F.pad(labels[:, 1:], (0, 1), value=IGNORED)

    def scored(self, hidden: Tensor) -> Tensor | str:
        """The positions that a label or a reward is predicted from."""
        if self.read is not None:
            is_read = self.read(hidden).to(hidden.device)
            return is_read if is_read.shape == hidden.shape[:2] else "it reads other positions than its blocks get"
        if (targets := self.targets()) is None or targets.shape != hidden.shape[:2]:
            return "its labels do not lie position by position"
        return targets.to(hidden.device) != IGNORED


class _Current(threading.local):
    scoring: Scoring | None = None


current = _Current()
