"""Measuring cases in several processes, which compile side by side and then time one after another."""

import concurrent.futures
import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from fusewire.bench import operators
from fusewire.bench.results import OURS, Row


@contextlib.contextmanager
def compiled_ahead(
    cases: Sequence[Any], device: torch.device, against: Sequence[str], jobs: int, on_compiled: Callable[[], None]
) -> Iterator[Iterator[Row]]:
    """Yields the cases' rows, each measured on demand in the process that compiled it."""
    with contextlib.ExitStack() as stack:
        context = multiprocessing.get_context("spawn")
        pools = [concurrent.futures.ProcessPoolExecutor(1, context) for _ in range(min(jobs, len(cases)))]
        for pool in pools:
            stack.callback(pool.shutdown, cancel_futures=True)
        owners = [pools[index % len(pools)] for index in range(len(cases))]
        futures = [pool.submit(operators.warm, case, device, against) for pool, case in zip(owners, cases, strict=True)]
        for _ in concurrent.futures.as_completed(futures):
            on_compiled()
        yield _rows(cases, owners, device, against)


def _rows(
    cases: Sequence[Any], owners: Sequence[concurrent.futures.Executor], device: torch.device, against: Sequence[str]
) -> Iterator[Row]:
    """Each process holds memory, so a case that does not fit beside them is measured once they have ended."""
    crowded_out = []
    for pool, case in zip(owners, cases, strict=True):
        row = pool.submit(_measure, case, device, against).result()
        if row["contenders"][OURS]["status"] == "out of memory":
            crowded_out.append(case)
        else:
            yield row
    if crowded_out:
        for pool in set(owners):
            pool.shutdown()
    for case in crowded_out:
        yield _measure(case, device, against)


def _measure(case: Any, device: torch.device, against: Sequence[str]) -> Row:
    row = operators.measure(case, device, against)
    if device.type == "cuda":
        torch.cuda.empty_cache()  # The next process needs the memory.
    return row
