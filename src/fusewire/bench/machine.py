"""The device to measure on, and the facts that go with a measurement."""

import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

import torch

from fusewire import __version__
from fusewire.bench.errors import UsageError, first_line

_PACKAGES = (
    "torch",
    "triton",
    "transformers",
    "peft",
    "trl",
    "liger-kernel",
    "torchao",
    "unsloth",
    "fla-core",
    "onnxruntime",
)


def pick_device(name: str | None) -> torch.device:
    """The device of this name, or the best one present."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise RuntimeError("torch sees no GPU")
        torch.ones(1, device=device).cpu()
    except Exception as error:  # torch raises a different type for each missing back end.
        raise UsageError(f"--device {name} cannot be used: {first_line(error)[:200]}") from None
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    return device


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type != "cpu":
        return str(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    models = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return models[0] if models else platform.processor() or platform.machine()


def available_memory() -> int | None:
    info = Path("/proc/meminfo")
    found = re.search(r"MemAvailable:\s*(\d+)", info.read_text()) if info.exists() else None
    return None if found is None else 1024 * int(found[1])


def versions() -> dict[str, str | None]:
    found: dict[str, str | None] = {"fusewire": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = None
    return found


def describe(device: torch.device) -> dict[str, Any]:
    threads = {"threads": torch.get_num_threads()} if device.type == "cpu" else {}
    installed = {package: version for package, version in versions().items() if version}
    return {"device": device_name(device), **threads, "versions": installed}
