"""The evaluations that keep the model's own loss, because logits that are computed late would not serve them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.patching.match import callers, libraries, sharding
from fusewire.runtime.guards import is_recorded


def refusal(model: nn.Module, labels: Any, arguments: Iterable[Any]) -> str | None:
    if torch.compiler.is_compiling() or is_recorded():
        return "the evaluation is compiled, traced or captured, and its logits must be a tensor"
    if not isinstance(labels, Tensor):
        return "its labels are not a tensor"
    if libraries.has_cache(arguments):
        return "the evaluation is given a cache"
    if callers.trainer_keeps_logits():
        return "the trainer keeps the logits, for compute_metrics or predict"
    if any(callers.home_of(frame) == "torch.nn.utils.stateless" for frame in callers.frames()):
        return "functional_call takes its weights away before the logits are read"
    if not callers.only_loss_is_read() and sharding.moves_any_weights(model):
        return "the logits may be read, and sharded weights cannot compute them later"
    return None
