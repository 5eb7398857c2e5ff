"""The work on lists of tensors, on the C++ kernels. `reference` has the same functions, and defines them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusewire.kernels.adamw_work import Groups, Guard, Slots
from fusewire.kernels.torch import multi_tensor as reference
from fusewire.runtime import native


def _statistics(found: tuple[float, bool]) -> Tensor:
    return torch.tensor(found, dtype=torch.float32, device="cpu")


def measure(tensors: Sequence[Tensor], factor: Tensor | None, divide: bool, write: bool) -> Tensor:
    number = 1.0 if factor is None else (factor.reciprocal() if divide else factor).item()
    return _statistics(native.kernels.measure(tensors, number, write))


def clip(tensors: Sequence[Tensor], statistics: Tensor, max_norm: float) -> None:
    factor = reference.clip_factor(statistics, max_norm).item()
    if factor != 1:
        native.kernels.measure(tensors, factor, True)


def zero_if(tensors: Sequence[Tensor], found_inf: Tensor) -> None:
    if found_inf:
        native.kernels.zero_all(tensors)


def update_scale(found_inf: Tensor, scale: Tensor, good: Tensor, bad: Tensor, *rules: float) -> None:
    native.kernels.update_scale(bool(found_inf), scale, good, bad, *rules)


def adamw(
    slots: Slots,
    grads: Sequence[Tensor],
    groups: Groups,
    guard: Guard,
    stable: bool,
    sum_over_ranks: Callable[[Tensor], Tensor] | None,
) -> Tensor | None:
    skip, factor = reference.verdict(guard, grads[0].device)
    state = (slots.params, slots.exp_avgs, slots.exp_avg_sqs, slots.max_exp_avg_sqs, slots.steps)
    settings = [(float(group.lr), *group[1:]) for group in groups]
    work = ((*state, slots.groups, slots.places, slots.full_sizes), grads, settings, factor.item())
    ratios = None
    if stable:  # Even for a skipped step: the other ranks wait for this sum.
        ratios = grads[0].new_empty(len(grads), dtype=torch.float32)
        native.kernels.adamw_ratios(*work, ratios)
        ratios = ratios if sum_over_ranks is None else sum_over_ranks(ratios)
    if skip:
        return measure(grads, None, False, False) if guard.statistics is None else None
    found = native.kernels.adamw_update(*work, ratios)
    return _statistics(found) if guard.statistics is None else None
