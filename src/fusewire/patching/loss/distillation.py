"""TRL's distillation calls the backbones of its student and its teacher itself, and reads only the completions."""

import functools
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from fusewire.patching import unpadding
from fusewire.patching.match import callers, libraries, sharding

_HOME = "trl.trainer.distillation_trainer"
_DIVERGENCE = "_chunked_divergence_loss"
_LOCALS = {"unwrapped_model", "model_inputs", "attention_mask", "logits_to_keep"}


def scoring(keywords: dict[str, Any]) -> unpadding.Scoring | None:
    """For a call of a stack with these keywords, if only TRL's own code lies between it and the divergence."""
    if keywords.get("use_cache") is not False:
        return None
    frames = callers.frames()
    if (fetching := _caller_named("_get_last_hidden_state", frames)) is None:
        return None
    if (computing := _caller_named("_compute_loss", frames)) is None or not _has_trls_divergence(computing):
        return None
    if not (known := fetching.f_locals).keys() >= _LOCALS:
        return None
    model = known["unwrapped_model"]
    # Some releases pass this to the backbone, which ignores it.
    inputs = {name: value for name, value in known["model_inputs"].items() if name != "logits_to_keep"}
    read = functools.partial(_predicting_completions, known["attention_mask"], known["logits_to_keep"])
    # A wrapped teacher returns its hidden states from its own `__call__`.
    teacher = computing.f_locals.get("unwrapped_teacher", model)
    why_seen = "the model has a hook, which may see its hidden states" if sharding.has_users_hooks(teacher) else None
    return unpadding.Scoring(model, None, inputs, unpadding.autograd_modes(), why_seen, read=read)


def _caller_named(name: str, frames: Iterator[FrameType]) -> FrameType | None:
    """None if other code comes first, such as a subclass's method."""
    for frame in frames:
        home = callers.home_of(frame)
        if home == _HOME:
            return frame if frame.f_code.co_name == name else None
        if not callers.passes_on(frame) and home not in ("trl.extras.profiling", "trl.models.utils"):
            break
    return None


def _has_trls_divergence(frame: FrameType) -> bool:
    return _DIVERGENCE in frame.f_code.co_names and libraries.is_trls_divergence(frame.f_globals.get(_DIVERGENCE))


def _predicting_completions(mask: Tensor, completion_length: int, hidden: Tensor) -> Tensor:
    prompt_length = mask.shape[1] - completion_length
    return F.pad(mask[:, prompt_length:] != 0, (prompt_length - 1, 1))
