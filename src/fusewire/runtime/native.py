"""The C++ kernels: a module per instruction set, of which the best that this processor has is loaded."""

import functools
import importlib
import os
import platform
import warnings
from typing import Any

import torch

# From the widest vectors down.
INSTRUCTION_SETS = ("avx512", "avx2", "neon")
_CAP = os.environ.get("FUSEWIRE_CPU_ISA") or INSTRUCTION_SETS[0]


def check_cap() -> None:
    if _CAP not in INSTRUCTION_SETS:
        raise ValueError(f"FUSEWIRE_CPU_ISA must be one of {INSTRUCTION_SETS}, got {_CAP!r}")


def supported() -> tuple[str, ...]:
    """The instruction sets that this processor has, the best first."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return ("neon",)
    return {"AVX512": ("avx512", "avx2"), "AVX2": ("avx2",)}.get(torch.backends.cpu.get_cpu_capability(), ())


def allowed() -> list[str]:
    """Those that FUSEWIRE_CPU_ISA leaves."""
    within_cap = INSTRUCTION_SETS[INSTRUCTION_SETS.index(_CAP) :] if _CAP in INSTRUCTION_SETS else ()
    return [name for name in supported() if name in within_cap]


def load(instruction_set: str) -> Any:
    return importlib.import_module(f"fusewire.runtime._{instruction_set}")


def _why_unbuilt() -> str:
    try:
        cause = importlib.import_module("fusewire.runtime._unbuilt").CAUSE
    except ImportError:
        cause = "this is a source tree, or the build failed (`pip install --verbose` shows how)"
    return f"the C++ kernels were not built: {cause}"


def _load_best() -> tuple[str | None, Any, str | None]:
    if not supported():
        return None, None, "the C++ kernels need AVX2 or NEON, and torch finds neither on this processor"
    if not allowed():
        return None, None, f"FUSEWIRE_CPU_ISA={_CAP} rules out every instruction set of this processor"
    best = allowed()[0]
    try:
        return best, load(best), None
    except ModuleNotFoundError:
        return None, None, _why_unbuilt()
    except ImportError as error:
        return None, None, f"the C++ kernels do not load: {error}"


# Loaded on import, in a millisecond, since `torch.compile` could not trace a later first use.
instruction_set, kernels, problem = _load_best()


@functools.cache
def warn_once() -> None:
    warnings.warn(f"fusewire runs plain PyTorch on the CPU, because {problem}", RuntimeWarning, stacklevel=2)
