"""Whether anyone could notice that a stack of blocks has dropped a batch's padding."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewire.patching.match import libraries, sharding
from fusewire.runtime.internals import saved_tensor_hooks

IGNORED = -100
# These read the last hidden states one position at a time, and only for their loss.
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForMaskedLM", "ForConditionalGeneration")
_EXPOSING = ("hidden_states", "attentions", "router_logits")


def autograd_modes() -> tuple[Any, ...]:
    """They differ inside a checkpoint, whose second run comes after the model's call has ended."""
    return torch.is_grad_enabled(), None if torch.compiler.is_compiling() else saved_tensor_hooks(True)


@dataclass
class Scoring:
    """A call of a language model whose logits nobody sees, so that only the positions with a label count."""

    model: Any
    labels: Any
    keywords: dict[str, Any]
    modes: tuple[Any, ...]
    has_dropped_padding: bool = False

    def refusal(self, owner: Any, blocks: Any) -> str | None:
        model, config = self.model, getattr(self.model, "config", None)
        is_known = libraries.is_from_transformers(model) and type(model).__name__.endswith(_LANGUAGE_MODELS)
        if not is_known or config.is_encoder_decoder or owner.config is not config.get_text_config():  # type: ignore[union-attr]
            return f"a {type(model).__name__} might read padded positions; unpad=True says that it does not"
        if self.modes != autograd_modes():
            return "the blocks run inside a checkpoint of the whole model"
        # TRL's head returns only the auxiliary loss of the router's logits, which leaves the padding out.
        unseen = ["router_logits"] if libraries.asks_for_trls_head(self.keywords) else []
        options = (f"output_{kind}" for kind in _EXPOSING if kind not in unseen)
        if asked := [name for name in options if self.keywords.get(name) or getattr(config, name, False)]:
            return f"{asked[0]} shows the padded positions"
        if self.keywords.get("use_cache") or any(libraries.is_cache(type(value)) for value in self.keywords.values()):
            return "the call asks for a cache"
        # An embedding's hooks run before the blocks, and the model's own see only the loss.
        is_idle = functools.partial(libraries.is_idle, unseen=unseen)
        waiting = [(name, child) for name, child in model._modules.items()]
        for name, module in waiting:
            if module is not None and not isinstance(module, nn.Embedding):
                if sharding.has_users_hooks(module, is_idle):
                    return f"{name} has a hook, which would see zeros at the padded positions"
                waiting += [] if module in blocks else [(f"{name}.{n}", child) for n, child in module._modules.items()]
        return None

    def scored(self, hidden: Tensor) -> Tensor | str:
        """The positions that a label is predicted from."""
        shifted = self.keywords.get("shift_labels")
        labels = self.labels if shifted is None else shifted
        if (
            not isinstance(labels, Tensor)
            or labels.shape != hidden.shape[:2]
            or self.keywords.get("ignore_index", IGNORED) != IGNORED
        ):
            return "its labels do not lie position by position"
        has_label = labels.to(hidden.device) != IGNORED
        if shifted is not None or type(self.model).__name__.endswith("ForMaskedLM"):
            return has_label
        return F.pad(has_label[:, 1:], (0, 1))


class _Current(threading.local):
    scoring: Scoring | None = None


current = _Current()


@contextlib.contextmanager
def scoring(model: nn.Module, labels: Any, keywords: dict[str, Any]) -> Iterator[Scoring]:
    previous, current.scoring = current.scoring, Scoring(model, labels, keywords, autograd_modes())
    try:
        yield current.scoring
    finally:
        current.scoring = previous
