"""Whether Triton can build and run kernels for a GPU."""

import functools
import importlib
import importlib.util
import os
import shutil
import warnings

import torch

IS_INSTALLED = importlib.util.find_spec("triton") is not None
MISSING = "Triton is not installed (it comes with CUDA and ROCm builds of torch)"
_LEAST_CAPABILITY = (7, 0)


def problem(index: int) -> str | None:
    """Why it cannot for this GPU, or None. Under `torch.compile`, which needs Triton too, only its age counts."""
    if not IS_INSTALLED:
        return MISSING
    return _why_too_old(index) if torch.compiler.is_compiling() else _known_problem(index)


def _why_too_old(index: int) -> str | None:
    capability = torch.cuda.get_device_capability(index)
    if torch.version.hip or capability >= _LEAST_CAPABILITY:
        return None
    return f"Triton needs a GPU of compute capability 7.0 or more, and this one has {capability[0]}.{capability[1]}"


@functools.cache
def _known_problem(index: int) -> str | None:
    # Without a GPU, such a tensor is a fake one, and nothing will run.
    return (_why_too_old(index) or _why_no_launcher()) if torch.cuda.is_available() else None


def _why_no_launcher() -> str | None:
    # The driver's module may come from Triton's cache, so loading it does not prove that there is a compiler.
    if not any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"])):
        return "Triton needs a C compiler at run time: install gcc or clang, or name one in CC"
    try:
        importlib.import_module("triton").runtime.driver.active  # noqa: B018
    except Exception as error:  # The compiler, the loader and Triton each raise their own types.
        return f"Triton could not build its launcher, for which it needs Python's C headers: {str(error)[:200]}"
    return None


@functools.cache
def warn_once(reason: str) -> None:
    warnings.warn(f"fusewire runs plain PyTorch on the GPU, because {reason}", RuntimeWarning, stacklevel=2)
