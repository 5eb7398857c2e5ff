"""Measuring a run's updates: first their time and memory, and then their kernels."""

import sys
import time
from collections import defaultdict
from typing import Any

import torch

from fusewire.bench import kernel_kinds
from fusewire.bench.timing import synchronize


class Stopwatch:
    """Times the first `timed` updates from an idle device until it is idle again, and profiles any that follow."""

    def __init__(self, device: torch.device, timed: int) -> None:
        self.device, self.timed = device, timed
        self.seconds: list[float] = []
        # The peaks as they stood after each timed update.
        self.memory: list[dict[str, int | None]] = []
        self._start = 0.0
        self._recording: kernel_kinds.Recording | None = None
        self._profiled = 0
        self._kernel_ms: dict[str, float] = defaultdict(float)

    def restart(self) -> None:
        synchronize(self.device)
        self._start = time.perf_counter()

    def begin_update(self, counts_the_gap: bool = False) -> None:
        """With `counts_the_gap`, the update's time runs from the end of the one before, or from `restart`."""
        if len(self.seconds) == self.timed:
            synchronize(self.device)
            # One recording for each update, since the profiler drops what does not fit in its buffers.
            self._recording = kernel_kinds.Recording(self.device)
        elif not counts_the_gap:
            self.restart()

    def end_update(self) -> None:
        start = self._start
        self.restart()
        if self._recording is None:
            self.seconds.append(self._start - start)
            self.memory.append(_peak_memory(self.device))
            return
        for name, milliseconds in kernel_kinds.milliseconds(self._recording.stop()).items():
            self._kernel_ms[name] += milliseconds
        self._profiled += 1

    def kernel_times(self) -> dict[str, Any]:
        """The mean over the profiled updates. Nothing if there were none, or the profiler cannot see this device."""
        if not any(self._kernel_ms.values()):
            return {}
        kinds = {kind: total / self._profiled for kind, total in kernel_kinds.by_kind(self._kernel_ms).items()}
        return {"kernel_total_ms": sum(kinds.values()), "kernel_ms": {k: round(ms, 3) for k, ms in kinds.items()}}


def _peak_memory(device: torch.device) -> dict[str, int | None]:
    """The allocator's peaks on a GPU, and the process's peak resident memory on the CPU."""
    if device.type == "cuda":
        return {
            "peak_bytes": torch.cuda.max_memory_allocated(device),
            "reserved_bytes": torch.cuda.max_memory_reserved(device),
        }
    if device.type != "cpu" or sys.platform == "win32":
        return {"peak_bytes": None}
    import resource

    return {
        "peak_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    }
