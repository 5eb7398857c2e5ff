"""What torch's autocast would do to an operator of the same name."""

import contextlib

import torch
from torch import Tensor

_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
_any_autocast = torch._C._is_any_autocast_enabled


def float32_devices(aten_name: str) -> tuple[str, ...]:
    """The device types on which autocast runs this norm in float32. torch's list differs between releases."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(device for device, key in _KEYS.items() if has_kernel(f"aten::{aten_name}", key))  # type: ignore[arg-type]


def device_type(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type


def in_float32(tensor: Tensor, devices: tuple[str, ...]) -> bool:
    if not _any_autocast():
        return False
    device = device_type(tensor)
    return device in devices and torch.is_autocast_enabled(device)


def active_dtype(tensor: Tensor) -> torch.dtype | None:
    """The autocast dtype on `tensor`'s device, or None outside autocast."""
    device = device_type(tensor)
    if (device in _KEYS or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


def disabled(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """For code that has already chosen its dtypes."""
    return (
        contextlib.nullcontext() if active_dtype(tensor) is None else torch.autocast(device_type(tensor), enabled=False)
    )
