"""Loss scaling as functions on device tensors."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.ops import multi_tensor
from fusewire.ops.multi_tensor import batches
from fusewire.ops.multi_tensor.statistics import on_device
from fusewire.runtime import checks

_FLAG_DTYPES = (torch.bool, torch.float32, torch.float16, torch.bfloat16, torch.float64)


class Rules(NamedTuple):
    """How a scale grows and shrinks."""

    growth_interval: int
    backoff_interval: int
    growth_factor: float
    backoff_factor: float
    min_scale: float

    def checked(self) -> "Rules":
        rules = Rules(
            checks.integer("growth_interval", self.growth_interval, 1),
            checks.integer("backoff_interval", self.backoff_interval, 1),
            checks.number("growth_factor", self.growth_factor),
            checks.number("backoff_factor", self.backoff_factor),
            checks.number("min_scale", self.min_scale, 0.0),
        )
        if rules.growth_factor <= 1:
            raise ValueError(f"growth_factor must be above 1, got {rules.growth_factor}")
        if not 0 < rules.backoff_factor < 1:
            raise ValueError(f"backoff_factor must lie between 0 and 1, got {rules.backoff_factor}")
        return rules


def _one_element(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes[:2]))}, got {tensor.dtype}")
    if tensor.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {tuple(tensor.shape)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device} like scale, got {tensor.device}")


def _present(grads: Iterable[Tensor | None] | Tensor) -> list[Tensor]:
    if not isinstance(grads, Iterable):
        raise TypeError(f"grads must be a list of tensors, got {type(grads).__name__}")
    return batches.distinct([grads] if isinstance(grads, Tensor) else [grad for grad in grads if grad is not None])


@torch.no_grad()
def unscale_and_check(grads: Iterable[Tensor | None], scale: Tensor) -> Tensor:
    """Divide the gradients by `scale` in place. Returns `found_inf` on the device: 1 if any is not finite, else 0."""
    _one_element("scale", scale, (torch.float32,))
    split = batches.split("grads", _present(grads))
    if not split:
        return scale.new_zeros(())
    return on_device(multi_tensor.measure(split, scale, divide=True, write=True)[1], scale.device).sign()


@torch.no_grad()
def update_loss_scaling(
    grads: Iterable[Tensor | None],
    found_inf: Tensor,
    scale: Tensor,
    good_steps: Tensor,
    bad_steps: Tensor,
    *,
    growth_interval: int = 2000,
    backoff_interval: int = 1,
    growth_factor: float = 2.0,
    backoff_factor: float = 0.5,
    min_scale: float = 1.0,
    stop_update: bool = False,
) -> None:
    """Zero the gradients on overflow, and move the scale and its counters on, all in place.

    After `backoff_interval` overflows in a row the scale shrinks, down to `min_scale`. After
    `growth_interval` finite steps in a row it grows, if it stays finite. `stop_update` only zeroes.
    """
    _one_element("scale", scale, (torch.float32,))
    _one_element("found_inf", found_inf, _FLAG_DTYPES, scale.device)
    _one_element("good_steps", good_steps, (torch.int32,), scale.device)
    _one_element("bad_steps", bad_steps, (torch.int32,), scale.device)
    rules = Rules(growth_interval, backoff_interval, growth_factor, backoff_factor, min_scale).checked()
    # Zeros are the same in every dtype, so one launch serves a whole device.
    merged: dict[tuple[Any, torch.device], list[Tensor]] = {}
    for batch in batches.split("grads", _present(grads)):
        merged.setdefault((batch.backend, batch.tensors[0].device), []).extend(batch.tensors)
    for (backend, device), tensors in merged.items():
        backend.zero_if(tensors, on_device(found_inf, device))
        batches.mark_changed(tensors)
    if not stop_update:
        update_scale(found_inf, scale, good_steps, bad_steps, rules)


def update_scale(found_inf: Tensor, scale: Tensor, good_steps: Tensor, bad_steps: Tensor, rules: Rules) -> None:
    batches.backend_for(scale).update_scale(found_inf, scale, good_steps, bad_steps, *rules)
    batches.mark_changed([scale, good_steps, bad_steps])
