"""The whole update, from scaled gradients to new weights and the next scale: ours, and torch's."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewire import amp, optim
from fusewire.bench.results import OURS

MAX_GRAD_NORM = 1.0


def build(
    contender: str, params: list[Tensor], scales: bool, **settings: Any
) -> tuple[torch.optim.Optimizer, torch.amp.GradScaler, Callable[[], None]]:
    """The optimizer, the scaler and the update of "fusewire", "torch fused" or "torch foreach"."""
    device, ours = params[0].device.type, contender == OURS
    scaler = (amp.GradScaler if ours else torch.amp.GradScaler)(device, enabled=scales)
    optimizer: torch.optim.Optimizer
    if ours:
        optimizer = optim.AdamW(params, max_grad_norm=MAX_GRAD_NORM, **settings)
    else:
        settings[contender.removeprefix("torch ")] = True
        optimizer = torch.optim.AdamW(params, **settings)

    def update() -> None:
        if not ours:
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(params, MAX_GRAD_NORM)
        scaler.step(optimizer)
        scaler.update()

    return optimizer, scaler, update
