"""The kinds of job that `tools.measure` runs. A job first warms up, beside others, and is then measured alone."""

import contextlib
import functools
import json
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fusewire.bench import cases, compare, machine, runners, workers
from fusewire.bench.processes import OnStep, Process
from fusewire.bench.results import Row, is_ours

Measure = Callable[[], list[Row]]
# Entering its context warms it up, and leaving it ends its processes.
Job = Callable[[torch.device], contextlib.AbstractContextManager[Measure]]
# transformers' lazy imports fail if two threads make them at once.
_importing = threading.Lock()
# In a job's own process, the function that its warm-up has returned.
_prepared: list[Measure] = []


def compared(model: str, peers: str = "", precision: str | None = None, profile: bool = False, **options: Any) -> Job:
    """As `fusewire compare --no-eager`."""

    @contextlib.contextmanager
    def job(device: torch.device) -> Iterator[Measure]:
        with _importing:
            comparison = compare.prepare(
                model, device, None, precision, peers=peers.split(), profile=profile, **options
            )
        names = [*peers.split(), *comparison.precisions]
        with runners.runners(comparison, names) as run:
            yield lambda: [_checked(compare.row(comparison, {name: run(name, lambda loss: None) for name in names}))]

    return job


def _checked(row: Row) -> Row:
    runs, gap = row["contenders"].values(), compare.loss_gap(row["contenders"])
    if any(run["status"] != "ok" for run in runs) or gap is None or gap > compare.LOSS_TOLERANCE:
        raise RuntimeError(f"a run has failed, or the losses part: {json.dumps(row)}")
    return row


def benched(targets: str, peers: str, processes: int = 1, **choice: Any) -> Job:
    """As `fusewire bench --jobs`. `choice` has further fields of `cases.Request`."""

    @contextlib.contextmanager
    def job(device: torch.device) -> Iterator[Measure]:
        chosen = cases.select(cases.Request(targets.split(), **choice), device)
        with workers.compiled_ahead(chosen, device, peers.split(), processes, lambda: None) as rows:
            yield lambda: right(list(rows))

    return job


def right(rows: list[Row]) -> list[Row]:
    """The same rows of operators, unless a result of ours is wrong."""
    for row in rows:
        if any(is_ours(name) and entry["status"] == "wrong" for name, entry in row["contenders"].items()):
            raise RuntimeError(f"our result is wrong: {json.dumps(row)}")
    return rows


def in_a_process(prepare: Callable[..., Measure], *arguments: Any) -> Job:
    """For another program in `tools`. `prepare` warms up, and returns the function that measures."""

    @contextlib.contextmanager
    def job(device: torch.device) -> Iterator[Measure]:
        process = Process(functools.partial(_prepare, prepare, *arguments), verbose=True)

        def measure() -> list[Row]:
            if (ended := process.run(_finish))["status"] != "ok":
                raise RuntimeError(ended["detail"])
            return [row | {"machine": machine.describe(device)} for row in ended["rows"]]

        try:
            process.wait_until_loaded()
            yield measure
        finally:
            process.kill()

    return job


def _prepare(prepare: Callable[..., Measure], *arguments: Any) -> None:
    _prepared.append(prepare(*arguments))
    torch.cuda.empty_cache()


def _finish(on_step: OnStep) -> Row:
    return {"rows": _prepared[0]()}
