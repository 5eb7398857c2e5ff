"""How much memory a device has for this process."""

import functools
import math
import time
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

_SECONDS = 2
_LARGE_CACHE = 1 / 16
_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class _Names(NamedTuple):
    limit: str
    used: str
    page_cache: tuple[str, str]


# By controller: version 2 of control groups has none.
_FILES = {
    "": _Names("memory.max", "memory.current", ("active_file", "inactive_file")),
    "memory": _Names("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
}


def free_bytes(device: torch.device) -> float:
    """The allocator's cache counts as free, and so does the host's page cache."""
    if device.type != "cuda":
        return min(psutil.virtual_memory().available, _left_in_container())
    return capacity(device) - torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]


def _left_in_container() -> float:
    """Past the limit of its control group, or of one around that, the process is killed however much the host has."""
    left = math.inf
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, path = line.split(":", 2)
        if (names := _FILES.get(controller)) is None:
            continue
        for group in (own := Path(path.lstrip("/")), *own.parents):
            folder = _GROUPS / controller / group
            if (folder / names.limit).exists() and (limit := (folder / names.limit).read_text().strip()) != "max":
                counts = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                cached = sum(int(counts.get(name, 0)) for name in names.page_cache)
                left = min(left, int(limit) - int((folder / names.used).read_text()) + cached)
    return left


def drop_cache(device: torch.device) -> None:
    """Only if it is large, since the driver takes long to give memory out again."""
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        if idle > _LARGE_CACHE * capacity(device):
            torch.cuda.empty_cache()


def capacity(device: torch.device) -> float:
    """What other processes leave of a GPU to this one."""
    return _capacity(device, torch.cuda.get_per_process_memory_fraction(device), time.monotonic() // _SECONDS)


def peak_bytes(device: torch.device) -> int:
    return torch.cuda.max_memory_allocated(device)


@functools.lru_cache(maxsize=16)
def _capacity(device: torch.device, fraction: float, period: float) -> float:
    """The driver takes milliseconds to tell, so it is asked once a period."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device), total * fraction)
