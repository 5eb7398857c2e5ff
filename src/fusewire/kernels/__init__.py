"""The kernels, without modules or autograd nodes. Each back end is a package that offers the functions of `Backend`."""

import importlib

from fusewire.kernels.backend import Backend

_PACKAGES = {"triton": "triton", "cpu": "cpu", "reference": "torch"}
_loaded: dict[str, Backend] = {}


def load(name: str) -> Backend:
    """A back end, imported on first use because Triton is slow to load."""
    if name not in _loaded:
        _loaded[name] = importlib.import_module(f"{__name__}.{_PACKAGES[name]}")  # type: ignore[assignment]
    return _loaded[name]
