"""Timers. Contenders take turns, so that a change in the machine's speed falls on all of them alike."""

import ctypes
import functools
import platform
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypedDict

import torch

# The stages of one run, such as forward and backward. Each is timed, and gets the result of the one before.
Stages = Sequence[Callable[[Any], Any]]

_FLUSH_BYTES = 256 * 2**20
_SLEEP_CYCLES_PER_SECOND = 2e9
_LEAST_REPEATS, _MOST_REPEATS = 15, 101
_GPU_SECONDS_PER_CONTENDER = 0.04
_CPU_TURNS, _CPU_SECONDS_PER_TURN = 5, 0.05
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


class Timing(TypedDict):
    """The median in microseconds, and the interquartile range as a share of it."""

    us: float
    spread: float


def summarise(samples: Sequence[float]) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4)
    return {"us": round(median, 3), "spread": round((high - low) / median, 4)}


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def run(stages: Stages) -> None:
    value = None
    for stage in stages:
        value = stage(value)


def time_stages(contenders: Mapping[str, Stages], device: torch.device) -> dict[str, list[Timing]]:
    """Each stage's time: on a GPU the device's, with a cold L2 and no launch cost; elsewhere the wall's."""
    on_gpu = device.type == "cuda"
    if device.type == "cpu":
        _steady_allocator()
    rehearsals = {name: _rehearse(stages, device) for name, stages in contenders.items()}
    turns = {name: _turns(total, on_gpu) for name, (_, total) in rehearsals.items()}
    samples: dict[str, list[list[float]]] = {name: [] for name in contenders}
    for turn in range(max(map(len, turns.values()), default=0)):
        for name in _shuffled([name for name in contenders if turn < len(turns[name])], turn):
            stages, host_seconds = contenders[name], rehearsals[name][0]
            for _ in range(turns[name][turn]):
                samples[name].append(_by_events(stages, device, host_seconds) if on_gpu else _by_clock(stages, device))
    return {name: [summarise(stage) for stage in zip(*runs, strict=True)] for name, runs in samples.items()}


def _shuffled(names: Sequence[str], turn: int) -> list[str]:
    """Each turn has an order of its own, since a contender's heat and throttling carry over to the next."""
    return random.Random(turn).sample(names, len(names))


def _turns(seconds_per_run: float, on_gpu: bool) -> list[int]:
    """The runs in each of a contender's turns.

    On the CPU a turn is long. In its first milliseconds the caches hold the last contender's code and data,
    and that contender's threads still spin.
    """
    if on_gpu:
        runs = round(_GPU_SECONDS_PER_CONTENDER / (seconds_per_run + 1e-3))
        return [1] * min(max(runs, _LEAST_REPEATS), _MOST_REPEATS)
    return [max(round(_CPU_SECONDS_PER_TURN / seconds_per_run), _LEAST_REPEATS // _CPU_TURNS)] * _CPU_TURNS


def time_host(calls: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, Timing]:
    """The time that a call keeps the host busy, in bursts short enough never to fill the GPU's queue."""
    return _time_bursts(calls, device, bursts=_LEAST_REPEATS, burst=100, wait=False)


def time_wall(calls: Mapping[str, Callable[[], object]], device: torch.device) -> dict[str, Timing]:
    """The time per call of calls made back to back, as in training: host and device, whichever is slower."""
    return _time_bursts(calls, device, bursts=4, burst=3, wait=True)


def _time_bursts(
    calls: Mapping[str, Callable[[], object]], device: torch.device, bursts: int, burst: int, wait: bool
) -> dict[str, Timing]:
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(bursts):
        for name in _shuffled(list(calls), turn):
            call = calls[name]
            synchronize(device)
            call()
            if wait:
                # Timed from within the queue, so that no call starts on an idle device.
                begin, end = torch.Event(device, enable_timing=True), torch.Event(device, enable_timing=True)
                begin.record()
            start = time.perf_counter()
            for _ in range(burst):
                call()
            seconds = time.perf_counter() - start
            if wait:
                end.record()
                end.synchronize()
                seconds = begin.elapsed_time(end) / 1e3
            samples[name].append(seconds * 1e6 / burst)
    return {name: summarise(found) for name, found in samples.items()}


@functools.cache
def _steady_allocator() -> None:
    """Keep freed memory up to 32 MiB a block. By itself glibc does so in some runs and not in others."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**25)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def _rehearse(stages: Stages, device: torch.device) -> tuple[float, float]:
    """Warm up, and return the seconds that the host and the whole run take."""
    for _ in range(2):
        synchronize(device)
        start = time.perf_counter()
        run(stages)
        host = time.perf_counter() - start
        synchronize(device)
    return host, time.perf_counter() - start


@functools.cache
def _flush_buffer(device: torch.device) -> torch.Tensor:
    return torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)


def _by_events(stages: Stages, device: torch.device, host_seconds: float) -> list[float]:
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in stages]
    # The device sleeps while the host queues the whole run.
    torch.cuda._sleep(int(min(2 * host_seconds + 3e-4, 0.1) * _SLEEP_CYCLES_PER_SECOND))
    value = None
    for stage, (start, end) in zip(stages, events, strict=True):
        _flush_buffer(device).zero_()
        start.record()
        value = stage(value)
        end.record()
    synchronize(device)
    return [start.elapsed_time(end) * 1e3 for start, end in events]


def _by_clock(stages: Stages, device: torch.device) -> list[float]:
    value, times = None, []
    for stage in stages:
        start = time.perf_counter()
        value = stage(value)
        synchronize(device)
        times.append((time.perf_counter() - start) * 1e6)
    return times
