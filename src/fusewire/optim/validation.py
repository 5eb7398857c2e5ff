"""Checking AdamW's hyperparameters and saved state, before anything changes."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels.adamw_work import Settings
from fusewire.runtime import checks, devices

MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def _number(name: str, value: Any, high: float = torch.inf) -> float:
    if isinstance(value, Tensor):
        if value.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {tuple(value.shape)}")
        if devices.is_capturing():
            way_out = "keep it on the parameters' device" if name == "lr" else "pass a number"
            raise ValueError(
                f"{name} is a tensor on {value.device}, whose present value a CUDA graph would keep for good: {way_out}"
            )
        value = value.item()
    return checks.number(name, value, 0.0, high)


def norm_limit(name: str, value: Any) -> float:
    """A norm to clip to. Infinity only measures."""
    return torch.inf if value == torch.inf else _number(name, value)


def settings_of(group: Mapping[str, Any], read_rate: bool = False) -> Settings:
    """A group's checked hyperparameters. A rate on an accelerator stays there, unchecked, unless `read_rate`."""
    lr, betas = group["lr"], group["betas"]
    if read_rate or not isinstance(lr, Tensor) or lr.is_cpu or lr.numel() != 1:
        lr = _number("lr", lr)
    if not isinstance(betas, Sequence) or len(betas) != 2:
        raise ValueError(f"betas must be two numbers, got {betas!r}")
    beta1, beta2 = _number("betas[0]", betas[0], 1.0), _number("betas[1]", betas[1], 1.0)
    if 1 in (beta1, beta2):
        raise ValueError(f"betas must be below 1, got {betas!r}")
    if group.get("differentiable"):
        raise ValueError("differentiable must be False: autograd cannot follow this optimizer's step")
    eps, weight_decay = _number("eps", group["eps"]), _number("weight_decay", group["weight_decay"])
    if weight_decay and not group.get("decoupled_weight_decay", True):
        raise ValueError("decoupled_weight_decay must be True: these settings are Adam's, not AdamW's")
    return Settings(
        lr, beta1, beta2, eps, weight_decay, bool(group.get("maximize")), bool(group.get("stochastic_rounding"))
    )


def check_state(name: str, state: Mapping[str, Any], param: Tensor, amsgrad: bool) -> None:
    """One parameter's state, which may be empty."""
    if not state:
        return
    for key in ("step", *MOMENTS[: 2 + amsgrad]):
        if key not in state:
            raise ValueError(f"{name} lacks {key!r}: it has {', '.join(map(str, state))}")
        if key == "step":
            if torch.as_tensor(state[key]).numel() != 1:
                raise ValueError(f"{name}['step'] must have one element, got {state[key]!r}")
        elif not isinstance(state[key], Tensor) or state[key].shape != param.shape:
            found = tuple(state[key].shape) if isinstance(state[key], Tensor) else type(state[key]).__name__
            raise ValueError(f"{name}[{key!r}] must have its parameter's shape {tuple(param.shape)}, got {found}")


def check_state_dict(state_dict: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]) -> None:
    if not isinstance(state_dict, Mapping) or not {"state", "param_groups"} <= state_dict.keys():
        raise ValueError("state_dict must be a dict with 'state' and 'param_groups'")
    saved_groups = state_dict["param_groups"]
    saved_sizes, sizes = ([len(group["params"]) for group in some] for some in (saved_groups, groups))
    if saved_sizes != sizes:
        raise ValueError(f"state_dict has groups of {saved_sizes} parameters, and this optimizer of {sizes}")
    for saved, group in zip(saved_groups, groups, strict=True):
        if missing := [key for key in ("lr", "betas", "eps", "weight_decay") if key not in saved]:
            raise ValueError(f"state_dict is not AdamW's: a group lacks {', '.join(missing)}")
        settings_of(saved, read_rate=True)
        for key, param in zip(saved["params"], group["params"], strict=True):
            name = f"state_dict['state'][{key!r}]"
            check_state(name, state_dict["state"].get(key, {}), param, bool(saved.get("amsgrad")))
