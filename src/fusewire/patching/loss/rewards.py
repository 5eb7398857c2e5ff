"""The fusion on a sequence classifier, such as a reward model. It tells the blocks which position of a row is read."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from fusewire.patching import state, unpadding
from fusewire.patching.match import libraries
from fusewire.patching.match.pooling import Pooling, pooling_of
from fusewire.patching.state import Fusion, State
from fusewire.runtime import scopes


def match_all(states: dict[nn.Module, State]) -> None:
    for module, own in states.items():
        if "score" in module._modules and not own.skipped and pooling_of(type(module)) is not None:
            own.fusions.setdefault("forward", LastTokenFusion())


class LastTokenFusion(Fusion):
    def run(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_idle = torch.compiler.is_compiling() or state.of(module).options.unpad is False
        if is_idle or len(args) > 1 or (pooling := pooling_of(type(module))) is None:
            return type(module).forward(module, *args, **kwargs)
        input_ids = args[0] if args else kwargs.get("input_ids")
        read = functools.partial(_last_tokens, module, pooling, input_ids)
        scoring = unpadding.Scoring(module, None, kwargs, unpadding.autograd_modes(), read=read)
        has_loss = pooling.calls_loss_function and kwargs.get("labels") is not None
        if has_loss and not libraries.is_pooled_loss(module.loss_function):
            scoring.why_seen = "its loss function is given the scores of all positions"
        forward = functools.partial(type(module).forward, module, *args, **kwargs)
        return scopes.with_attribute(unpadding.current, "scoring", scoring, forward)


def _last_tokens(model: Any, pooling: Pooling, input_ids: Tensor | None, hidden: Tensor) -> Tensor:
    """As the model finds them: by the padding token, whatever the attention mask says."""
    pad_token = (model.config.get_text_config() if pooling.uses_text_config else model.config).pad_token_id
    if pad_token is None or input_ids is None:
        positions = torch.arange(hidden.shape[1], device=hidden.device)
        return (positions == hidden.shape[1] - 1).expand(hidden.shape[:2])
    positions = torch.arange(input_ids.shape[-1], device=input_ids.device)
    return positions == (positions * (input_ids != pad_token)).amax(-1, keepdim=True)
