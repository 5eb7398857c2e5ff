"""Looks at a model's first training steps, and warns once if they are slower than its caller has reason to expect."""

import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.patching import report, state, verdict
from fusewire.runtime import scopes
from fusewire.runtime.guards import is_recorded
from fusewire.runtime.host_copy import HostCopy
from fusewire.runtime.internals import current_backward

# Each is given the verdict of the last step that is looked at.
listeners: set[Callable[[list[str]], object]] = set()
# A trainer that reads the first step's logits makes the second keep its padding.
_STEPS = 2


def _is_full(mask: Any) -> HostCopy:
    """Whether a mask hides no position."""
    is_plain = type(mask) is Tensor and mask.ndim == 2 and (mask.is_cuda or mask.is_cpu)
    return HostCopy(mask.all() if is_plain else torch.ones((), dtype=torch.bool, device="cpu"))


class _Review:
    """All the modules of a model share one, since a trainer may call the model or any part of it."""

    def __init__(self) -> None:
        self.steps_left, self.is_in_a_call, self._has_warned = _STEPS, False, False
        self.waiting: list[tuple[verdict.Step, HostCopy]] = []

    def run(self, model: nn.Module, mask: Any, call: Callable[[], Any]) -> Any:
        is_full = _is_full(mask if self.steps_left else None)
        outputs = scopes.with_attribute(self, "is_in_a_call", True, call)
        if self.steps_left:
            self.steps_left -= 1
            if (step := report.step_of(model)) is not None:
                self.waiting.append((step, is_full))
        while self.waiting and self.waiting[0][1].is_ready():
            step, is_full = self.waiting.pop(0)
            self._tell(step, not is_full.get())
        return outputs

    def _tell(self, step: verdict.Step, is_padded: bool) -> None:
        if not self._has_warned and (shortfalls := " ".join(verdict.shortfalls(step, is_padded))):
            self._has_warned = True
            warnings.warn(f"fusewire: {shortfalls}", stacklevel=1)
        if not self.steps_left and not self.waiting:
            for listener in listeners:
                listener(verdict.lines(step, is_padded))


_reviews: weakref.WeakKeyDictionary[nn.Module, _Review] = weakref.WeakKeyDictionary()


def start_over(model: nn.Module) -> None:
    for module in model.modules():
        _reviews.pop(module, None)


def watched(model: nn.Module, keywords: dict[str, Any], call: Callable[[], Any]) -> Any:
    """Makes a call of the model. After the first steps, that takes one look-up more."""
    if (review := _reviews.get(model)) is None:
        review = next(filter(None, map(_reviews.get, model.modules())), None) or _Review()
        _reviews.update(dict.fromkeys(model.modules(), review))
    if not (review.steps_left or review.waiting) or review.is_in_a_call or not _is_a_training_step(model):
        return call()
    return review.run(model, keywords.get("attention_mask"), call)


def _is_a_training_step(model: nn.Module) -> bool:
    """A tracer or a capture would record the look at the mask as a part of the step."""
    is_repeated = current_backward() >= 0 or not state.is_reported()
    return model.training and torch.is_grad_enabled() and not (is_repeated or is_recorded())
