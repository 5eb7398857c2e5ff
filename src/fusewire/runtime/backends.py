"""Which back end serves a call."""

import contextlib
import os
from collections.abc import Iterator

import torch

from fusewire.runtime import native, toolchain

NAMES = ("triton", "cpu", "reference")
KERNEL_DTYPES = frozenset({torch.float32, torch.bfloat16, torch.float16})

# Triton reads this variable once, when it is imported, and so do we.
INTERPRETING = os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")

# Process-wide, not per thread: checkpointing reruns forward on autograd's own threads.
_forced: str | None = os.environ.get("FUSEWIRE_BACKEND") or None


class BackendError(RuntimeError):
    """A forced back end cannot serve a call."""


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Force the back end `"triton"`, `"cpu"` or `"reference"` for the whole process, inside a `with` block.

    A call that it cannot serve raises. Backward always uses the back end that served forward.
    """
    global _forced
    if name not in NAMES:
        raise ValueError(f"name must be one of {NAMES}, got {name!r}")
    previous, _forced = _forced, name
    try:
        yield
    finally:
        _forced = previous


def forced() -> str | None:
    """The back end that `backend` or FUSEWIRE_BACKEND forces, if any."""
    if _forced is not None and _forced not in NAMES:
        raise ValueError(f"FUSEWIRE_BACKEND must be one of {NAMES}, got {_forced!r}")
    native.check_cap()
    return _forced


def why_not(name: str, device_type: str, index: int = 0) -> str | None:
    """Why a back end cannot serve tensors on this device, or None if it can."""
    if name == "triton":
        if device_type == "cuda":
            return toolchain.problem(index)
        if not toolchain.IS_INSTALLED:
            return toolchain.MISSING
        if not (INTERPRETING and device_type == "cpu"):
            return f"it needs GPU tensors, got {device_type} (TRITON_INTERPRET=1 lets it take CPU tensors, slowly)"
    elif name == "cpu":
        return native.problem if device_type == "cpu" else f"it needs CPU tensors, got {device_type}"
    return None


def choose(tensor: torch.Tensor, refusal: str | None = None) -> str:
    """The back end for a call on `tensor`'s device. `refusal` says why no kernel can take this call."""
    if _forced is None:
        if refusal is not None:
            return "reference"
        if tensor.is_cuda:
            if (problem := toolchain.problem(tensor.get_device())) is None:
                return "triton"
            if not torch.compiler.is_compiling():
                toolchain.warn_once(problem)
        if not tensor.is_cpu:
            return "reference"
        if native.problem is None:
            return "cpu"
        native.check_cap()
        if not torch.compiler.is_compiling():
            native.warn_once()
        return "reference"
    if forced() != "reference":
        reason = why_not(_forced, tensor.device.type, tensor.device.index or 0) or refusal
        if reason is not None:
            raise BackendError(f"the forced back end {_forced!r} cannot serve this call: {reason}")
    return _forced


def cpu_serves() -> bool:
    """Whether `choose` gives the cpu back end for an ordinary CPU tensor."""
    return native.problem is None and (_forced is None or _forced == "cpu")


def describe(device_type: str, index: int = 0) -> str:
    """In words, what serves ordinary calls on this device."""
    if forced() is not None:
        return f"the {_forced} back end (forced)"
    name = "triton" if device_type == "cuda" else "cpu"
    reason = why_not(name, device_type, index)
    if reason is not None:
        return f"the reference, in plain PyTorch: {reason}"
    return f"the cpu back end ({native.instruction_set})" if name == "cpu" else f"the {name} back end"
