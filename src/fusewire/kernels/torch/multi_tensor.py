"""The work on lists of tensors in portable PyTorch: the specification, and the fallback. Nothing waits for the host."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fusewire.kernels.adamw_work import Groups, Guard, Settings, Slots
from fusewire.kernels.torch import hashing
from fusewire.runtime.tensors import widened

CLIP_EPS = 1e-6


def _precise(tensor: Tensor) -> Tensor:
    """In float64 where the device surely has it."""
    return tensor.double() if tensor.is_cpu or tensor.is_cuda else tensor.float()


def _zeroed_if(flag: Tensor, tensor: Tensor) -> Tensor:
    """On the CPU, reading the flag costs nothing and spares a pass."""
    if tensor.is_cpu and not torch.compiler.is_compiling():
        return tensor.zero_() if flag else tensor
    return tensor.masked_fill_(flag, 0)


def measure(tensors: Sequence[Tensor], factor: Tensor | None, divide: bool, write: bool) -> Tensor:
    if factor is not None:
        factor = (factor.reciprocal() if divide else factor).reshape(())
    squares, faults = [], []
    for tensor in tensors:
        value = tensor.to(widened(tensor))
        if factor is not None:
            value = value * factor
        if write:
            value = tensor.copy_(value).to(value.dtype)
        squares.append(value.square().sum().float())
        faults.append(~torch.stack(value.aminmax()).isfinite().all() if value.numel() else squares[-1].isnan())
    return torch.stack([_precise(torch.stack(squares)).sum().float(), torch.stack(faults).any().float()])


def clip_factor(statistics: Tensor, max_norm: float) -> Tensor:
    return (max_norm / (statistics[0].sqrt() + CLIP_EPS)).clamp(max=1.0)


def clip(tensors: Sequence[Tensor], statistics: Tensor, max_norm: float) -> None:
    factor = clip_factor(statistics, max_norm)
    for tensor in tensors:
        tensor.copy_(tensor.to(widened(tensor)) * factor)


def zero_if(tensors: Sequence[Tensor], found_inf: Tensor) -> None:
    overflow = found_inf.reshape(()) != 0
    for tensor in tensors:
        _zeroed_if(overflow, tensor)


def update_scale(
    found_inf: Tensor,
    scale: Tensor,
    good: Tensor,
    bad: Tensor,
    growth_interval: int,
    backoff_interval: int,
    growth_factor: float,
    backoff_factor: float,
    min_scale: float,
) -> None:
    overflow = found_inf.reshape(()) != 0
    now_good, now_bad = torch.where(overflow, 0, good + 1), torch.where(overflow, bad + 1, 0)
    grows, shrinks = (now_good >= growth_interval).reshape(()), (now_bad >= backoff_interval).reshape(())
    grown, shrunk = (
        (_precise(scale) * growth_factor).float(),
        (_precise(scale) * backoff_factor).clamp(min=min_scale).float(),
    )
    scale.copy_(torch.where(shrinks, shrunk, torch.where(grows & grown.isfinite(), grown, scale)))
    good.copy_(torch.where(grows, 0, now_good))
    bad.copy_(torch.where(shrinks, 0, now_bad))


def verdict(guard: Guard, device: torch.device) -> tuple[Tensor, Tensor]:
    """Whether to skip, and the gradients' factor."""
    skip, factor = torch.zeros((), dtype=torch.bool, device=device), torch.ones((), dtype=torch.float32, device=device)
    if guard.scale is not None:
        factor = guard.scale.reshape(()).reciprocal()
    if guard.found_inf is not None:
        skip = guard.found_inf.reshape(()) != 0
    if guard.statistics is not None:
        skip = skip | (guard.statistics[1] != 0)
        if guard.max_norm is not None:
            skip = skip | guard.statistics[0].isinf()
            factor = factor * clip_factor(guard.statistics, guard.max_norm)
    return skip, factor


def _rounded(value: Tensor, like: Tensor, step: Tensor, salt: int) -> Tensor:
    """To bfloat16, up or down with a probability that keeps the mean."""
    order = sorted(range(like.ndim), key=like.stride, reverse=True)
    stored = value.permute(order).contiguous()
    key = hashing.mix((hashing.mix(step.long()) + salt) & hashing.WORD)
    noise = hashing.sequence(key, stored.numel()).view(stored.shape) & 0xFFFF
    rounded = torch.where(
        stored.isfinite(), ((stored.view(torch.int32) + noise.int()) & -0x10000).view(torch.float32), stored
    )
    return rounded.permute([order.index(axis) for axis in range(like.ndim)])


def adamw(
    slots: Slots,
    grads: Sequence[Tensor],
    groups: Groups,
    guard: Guard,
    stable: bool,
    sum_over_ranks: Callable[[Tensor], Tensor] | None,
) -> Tensor | None:
    """One step. Returns the gradients' statistics if the guard has none."""
    skip, factor = verdict(guard, grads[0].device)

    def prepared(i: int) -> tuple[Settings, Tensor, Tensor]:
        settings = groups[slots.groups[i]]
        grad = grads[i].to(widened(grads[i])) * (-factor if settings.maximize else factor)
        return settings, _zeroed_if(skip, grad), _precise(slots.steps[i]) + 1

    def ratio_sum(i: int) -> Tensor:
        settings, grad, step = prepared(i)
        second = slots.exp_avg_sqs[i].to(grad.dtype) * settings.beta2 + grad * grad * (1 - settings.beta2)
        if (largest := slots.max_exp_avg_sqs[i]) is not None:
            second = torch.maximum(largest.to(grad.dtype), second)
        corrected = second / (1 - settings.beta2**step).to(grad.dtype)
        return (grad * grad / corrected.clamp(min=settings.eps**2)).nan_to_num(0.0).sum().float()

    if stable:
        ratios = torch.stack([ratio_sum(i) for i in range(len(grads))])
        ratios = ratios if sum_over_ranks is None else sum_over_ranks(ratios)

    for i, param in enumerate(slots.params):
        settings, grad, step = prepared(i)
        lr = _precise(settings.lr.reshape(())) if isinstance(settings.lr, Tensor) else step.new_full((), settings.lr)
        if stable:
            lr = lr / (ratios[i] / max(slots.full_sizes[i], 1)).sqrt().clamp(min=1.0)
        # A skipped step is one with a zero gradient, no rate and no decay, which is exactly no change.
        lr, one = lr * ~skip, torch.ones_like(step)
        decay, rate, correction, beta1, beta2 = (
            number.to(grad.dtype)
            for number in (
                1 - lr * settings.weight_decay,
                lr / (1 - settings.beta1**step),
                (1 - settings.beta2**step).rsqrt(),
                torch.where(skip, one, settings.beta1),
                torch.where(skip, one, settings.beta2),
            )
        )
        # float32 and float64 tensors change in place, and 16-bit ones through a copy.
        largest = slots.max_exp_avg_sqs[i]
        first = slots.exp_avgs[i].to(grad.dtype).mul_(beta1).add_(grad, alpha=1 - settings.beta1)
        second = slots.exp_avg_sqs[i].to(grad.dtype).mul_(beta2).addcmul_(grad, grad, value=1 - settings.beta2)
        divisor = second if largest is None else torch.maximum(largest.to(grad.dtype), second)
        change = torch.div(first, torch.sqrt(divisor, out=grad).mul_(correction).add_(settings.eps), out=grad)
        value = param.to(grad.dtype).mul_(decay).addcmul_(_zeroed_if(skip, change), rate, value=-1)
        targets = (param, slots.exp_avgs[i], slots.exp_avg_sqs[i], largest)
        for role, (target, new) in enumerate(zip(targets, (value, first, second, divisor), strict=True)):
            if target is not None and target is not new:
                rounds = settings.stochastic_rounding and target.dtype is torch.bfloat16
                target.copy_(_rounded(new, target, step, 4 * slots.places[i] + role) if rounds else new)
        slots.steps[i].add_(~skip)
    return measure(grads, None, False, False) if guard.statistics is None else None
