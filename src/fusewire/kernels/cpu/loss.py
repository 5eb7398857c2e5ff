"""The linear loss on the C++ kernels, around torch's matrix products."""

import torch
from torch import Tensor

from fusewire.runtime import native


def softmax(
    logits: Tensor,
    classes: int,
    target: Tensor,
    class_weight: Tensor | None,
    gain: Tensor | None,
    entropy: Tensor | None,
    correct: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    temperature: float,
) -> Tensor:
    losses = logits.new_empty(len(logits), dtype=torch.float32)
    cap = 0.0 if softcap is None else max(softcap, torch.finfo(torch.float32).tiny)
    outputs = losses, entropy, None if correct is None else correct.view(torch.int8)
    native.kernels.softmax_loss(
        logits, classes, target.long(), class_weight, gain, *outputs, ignore_index, smoothing, cap, 1 / temperature
    )
    return losses
