"""Optimizers and clipping in a handful of launches, whatever the number of tensors."""

from fusewire.optim.adamw import AdamW, StableAdamW
from fusewire.optim.clipping import clip_grad_norm_

__all__ = ["AdamW", "StableAdamW", "clip_grad_norm_"]
