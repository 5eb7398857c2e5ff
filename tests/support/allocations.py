"""The memory that a call takes on the CPU. A dispatch mode could tell too, but would change the call's route."""

import itertools
from typing import NamedTuple

import torch


class Allocations(NamedTuple):
    largest: int
    peak: int


def of(work):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        work()
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    sizes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return Allocations(max(sizes), max(itertools.accumulate(sizes)))
