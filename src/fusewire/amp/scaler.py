"""A drop-in for torch's gradient scaler."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.amp.grad_scaler import OptState

from fusewire.amp.functional import Rules, update_scale
from fusewire.ops import multi_tensor
from fusewire.ops.multi_tensor import batches
from fusewire.ops.multi_tensor.statistics import on_device
from fusewire.optim import AdamW, partitioning
from fusewire.runtime import checks

_TORCH_KEYS = ("scale", "growth_factor", "backoff_factor", "growth_interval", "_growth_tracker")


def _checked_scale(name: str, scale: float) -> float:
    # A scale of 0 is no use, but torch's scaler can reach it, and save it.
    return checks.number(name, scale, 0.0, torch.finfo(torch.float32).max)


class GradScaler(torch.amp.GradScaler):
    """`torch.amp.GradScaler`, with the same methods, state dict and, by default, sequence of scales.

    The scale shrinks after `backoff_interval` overflows in a row, and never below `min_scale`. fusewire's
    optimizers unscale and check within their own step. An optimizer that cannot take `found_inf` costs one
    synchronisation. Under FSDP2, an overflow on one rank skips the step on all. FSDP1 needs its own scaler.
    """

    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        *,
        backoff_interval: int = 1,
        min_scale: float = 0.0,
    ) -> None:
        rules = Rules(growth_interval, backoff_interval, growth_factor, backoff_factor, min_scale).checked()
        if _checked_scale("init_scale", init_scale) == 0:
            raise ValueError(f"init_scale must be above 0, got {init_scale}")
        super().__init__(
            torch.device(device).type, float(init_scale), growth_factor, backoff_factor, growth_interval, enabled
        )
        self._backoff_interval, self._min_scale = rules.backoff_interval, rules.min_scale
        self._init_bad_steps = 0
        self._bad_steps: Tensor | None = None

    def _unscale_grads_(
        self, optimizer: torch.optim.Optimizer, inv_scale: Tensor, found_inf: Tensor, allow_fp16: bool
    ) -> dict[torch.device, Tensor]:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        if partitioning.is_fsdp1(params):
            partitioning.check_scaler(self)
        grads = [param.grad for param in params if param.grad is not None]
        if not batches.is_uniform(grads):
            grads = [grad._values() if grad.is_sparse else grad for grad in grads]
        split = batches.split("gradients", batches.distinct(grads))
        if not allow_fp16 and any(batch.tensors[0].dtype is torch.float16 for batch in split):
            raise ValueError("float16 gradients would underflow when unscaled: keep the parameters in float32")
        if not split:
            return {}
        with torch.no_grad():
            found_inf = multi_tensor.measure(split, inv_scale, write=True)[1].sign()
        return {found_inf.device: found_inf}

    def step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Unscale if `unscale_` has not, and take the optimizer's step unless a gradient overflowed."""
        if not self._enabled or not isinstance(optimizer, AdamW) or optimizer._wrapper is partitioning.FSDP1:
            return super().step(optimizer, *args, **kwargs)
        if any(closure is not None for closure in (*args, kwargs.pop("closure", None))):  # accelerate passes None.
            raise RuntimeError("a closure cannot be used while the scaler is enabled")
        state = self._per_optimizer_states[id(optimizer)]
        if state["stage"] is not OptState.READY:
            return super().step(optimizer, **kwargs)
        optimizer.grad_scale = self._check_scale_growth_tracker("step")[0]  # type: ignore[attr-defined]
        try:
            result = optimizer.step(**kwargs)
        finally:
            del optimizer.grad_scale  # type: ignore[attr-defined]
        state["stage"] = OptState.STEPPED
        if optimizer._statistics is not None:
            state["found_inf_per_device"] = {optimizer._statistics.device: optimizer._statistics[1]}
        return result

    def update(self, new_scale: float | Tensor | None = None) -> None:
        """Move the scale on by this iteration's overflows, or set it to `new_scale`."""
        if not self._enabled or new_scale is not None:
            super().update(
                new_scale
                if new_scale is None or isinstance(new_scale, Tensor)
                else _checked_scale("new_scale", new_scale)
            )
            return
        scale, good_steps = self._check_scale_growth_tracker("update")
        flags = [
            flag for state in self._per_optimizer_states.values() for flag in state["found_inf_per_device"].values()
        ]
        if not flags:
            raise RuntimeError("update() needs a step() or an unscale_() of an optimizer with gradients before it")
        if self._bad_steps is None:
            self._bad_steps = torch.full_like(good_steps, self._init_bad_steps)
        found_inf = functools.reduce(torch.add, [on_device(flag, scale.device) for flag in flags])
        rules = Rules(
            self._growth_interval, self._backoff_interval, self._growth_factor, self._backoff_factor, self._min_scale
        )
        update_scale(found_inf, scale, good_steps, self._bad_steps, rules.checked())
        self._per_optimizer_states.clear()

    def _bad_step_count(self) -> int:
        return self._init_bad_steps if self._bad_steps is None else int(self._bad_steps)

    def state_dict(self) -> dict[str, Any]:
        """torch's entries, and three more if `backoff_interval` or `min_scale` is in use, which torch ignores."""
        state = super().state_dict()
        if state and (self._backoff_interval != 1 or self._min_scale):
            state |= {
                "backoff_interval": self._backoff_interval,
                "min_scale": self._min_scale,
                "_bad_steps": self._bad_step_count(),
            }
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if not self._enabled:
            return
        if missing := [key for key in _TORCH_KEYS if key not in state_dict]:
            raise ValueError(f"state_dict lacks {', '.join(missing)}: was it saved by a disabled scaler?")
        ours: dict[str, Any] = {
            "backoff_interval": self._backoff_interval,
            "min_scale": self._min_scale,
            "_bad_steps": 0,
        } | state_dict
        rules = Rules(*(ours[field] for field in Rules._fields)).checked()
        _checked_scale("scale", ours["scale"])
        for counter in ("_growth_tracker", "_bad_steps"):
            checks.integer(counter, ours[counter], 0)
        super().load_state_dict(state_dict)
        self._backoff_interval, self._min_scale = rules.backoff_interval, rules.min_scale
        self._init_bad_steps = ours["_bad_steps"]
        if self._bad_steps is not None:
            self._bad_steps.fill_(self._init_bad_steps)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_init_bad_steps": self._bad_step_count(), "_bad_steps": None}
