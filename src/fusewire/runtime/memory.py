"""How much memory a device has for this process."""

import functools
import math
import time
from pathlib import Path

import psutil
import torch

_SECONDS = 2
_LARGE_CACHE = 1 / 16
_CONTAINER = Path("/sys/fs/cgroup")


def free_bytes(device: torch.device) -> float:
    """The allocator's cache counts as free, and so does the host's page cache."""
    if device.type != "cuda":
        return min(psutil.virtual_memory().available, _left_in_container())
    return capacity(device) - torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]


def _left_in_container() -> float:
    """Past its limit the process is killed, however much the machine has."""
    if not (_CONTAINER / "memory.max").exists() or (limit := (_CONTAINER / "memory.max").read_text().strip()) == "max":
        return math.inf
    counts = dict(line.split() for line in (_CONTAINER / "memory.stat").read_text().splitlines())
    used = int((_CONTAINER / "memory.current").read_text())
    return int(limit) - used + int(counts["active_file"]) + int(counts["inactive_file"])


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
