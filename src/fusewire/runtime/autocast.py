"""What torch's autocast would do to an operator of the same name."""

import contextlib

import torch
from torch import Tensor

from fusewire.runtime.internals import any_autocast, has_kernel

_KEYS = {"cuda": "AutocastCUDA", "cpu": "AutocastCPU", "xpu": "AutocastXPU", "mps": "AutocastMPS"}
_NOTHING = contextlib.nullcontext()


def float32_devices(aten_name: str) -> tuple[str, ...]:
    """The device types on which autocast runs this norm in float32. torch's list differs between releases."""
    return tuple(device for device, key in _KEYS.items() if has_kernel(f"aten::{aten_name}", key))


def device_type(tensor: Tensor) -> str:
    return "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type


def in_float32(tensor: Tensor, devices: tuple[str, ...]) -> bool:
    if not any_autocast():
        return False
    device = device_type(tensor)
    return device in devices and torch.is_autocast_enabled(device)


def active_dtype(tensor: Tensor) -> torch.dtype | None:
    """The autocast dtype on `tensor`'s device, or None outside autocast."""
    device = device_type(tensor)
    if (device in _KEYS or torch.amp.is_autocast_available(device)) and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    return None


class _Disabled:
    """`torch.autocast(enabled=False)`, at a tenth of its cost."""

    def __init__(self, device: str) -> None:
        self._device = device

    def __enter__(self) -> None:
        torch.set_autocast_enabled(self._device, False)

    def __exit__(self, *exception: object) -> None:
        torch.set_autocast_enabled(self._device, True)


def disabled(tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    """For code that has already chosen its dtypes."""
    if active_dtype(tensor) is None:
        return _NOTHING
    device = device_type(tensor)
    return torch.autocast(device, enabled=False) if torch.compiler.is_compiling() else _Disabled(device)


def as_it_was(like: Tensor, dtype: torch.dtype | None) -> torch.autocast:
    """The autocast under which `active_dtype(like)` gave `dtype`."""
    return torch.autocast(like.device.type, dtype, enabled=dtype is not None)


def uncached(like: Tensor, dtype: torch.dtype) -> torch.autocast:
    """A cached cast of a weight would outlast the graph that it was made in."""
    return torch.autocast(like.device.type, dtype, cache_enabled=False)
