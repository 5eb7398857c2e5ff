"""Measure the manual's figures on this machine's GPU, or without one on its CPU, a piece at a time.

A piece's jobs warm up side by side, and are timed alone. As a job ends, its rows replace its old ones in the folder.
A job whose rows are of the present source is not run again, unless its timings were disturbed.
"""

import argparse
import concurrent.futures
import contextlib
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from fusewire.bench import machine
from fusewire.bench.errors import UsageError
from fusewire.bench.reports import figures
from fusewire.bench.results import Row
from tools import pieces, result_folders
from tools.jobs import Job


def check_device(folder: Path, device: torch.device) -> None:
    """A folder is for one machine, so another must not replace its rows."""
    ours = machine.device_name(device)
    for job, rows in result_folders.read(folder).items():
        if (theirs := rows[0]["machine"]["device"]) != ours:
            raise UsageError(f"{job} in {folder} ran on {theirs}, and this machine has {ours}: name another folder")


def disturbed(rows: Sequence[Row]) -> list[str]:
    """The cases in which a pass's quartiles lie further apart than its median is long, for any contender."""

    def is_disturbed(entry: Row) -> bool:
        return any(entry[stage]["spread"] > 1 for stage in figures.PASSES if stage in entry)

    return [row["case"] for row in rows if any(map(is_disturbed, row.get("contenders", {}).values()))]


def measure(jobs: Mapping[str, Job], device: torch.device, folder: Path) -> list[str]:
    """The jobs that have failed."""
    failed, start, saved = [], time.monotonic(), result_folders.read(folder)
    done = {name for name, rows in saved.items() if result_folders.is_current(rows) and not disturbed(rows)}
    stacks = {name: contextlib.ExitStack() for name in jobs if name not in done}
    if not stacks:
        return []

    def say(news: str) -> None:
        print(f"{time.monotonic() - start:.0f} s: {news}", flush=True)

    with contextlib.ExitStack() as everything:
        for stack in stacks.values():
            everything.push(stack)
        with concurrent.futures.ThreadPoolExecutor(len(jobs)) as threads:
            warm = {name: threads.submit(stack.enter_context, jobs[name](device)) for name, stack in stacks.items()}
            for name, future in warm.items():
                future.add_done_callback(lambda _, name=name: say(f"{name} is ready"))
        say("timing begins")
        for name, stack in stacks.items():
            try:
                with stack:
                    rows = warm[name].result()()
                    result_folders.write(folder, name, rows)
                cases = ", ".join(disturbed(rows))
                say(f"{name} has ended" + (f", but should run again: {cases} had disturbed timings" if cases else ""))
            except Exception as error:  # The other jobs have paid for their warm-up already.
                say(f"{name} has failed: {error!r}")
                failed.append(name)
    return failed


def main(arguments: Sequence[str] | None = None) -> None:
    device = machine.pick_device(None)
    known = pieces.ON_A_GPU if device.type == "cuda" else pieces.ON_A_CPU
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    about = f"By default all: {', '.join(known)}. Pieces that are joined by + warm up together."
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help=about)
    options = parser.parse_args(arguments)
    rounds = [joined.split("+") for joined in options.pieces or known]
    if unknown := [name for names in rounds for name in names if name not in known]:
        parser.error(f"there is no piece {unknown[0]!r} for this machine: choose among {', '.join(known)}")
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        check_device(options.folder, device)
    except (OSError, UsageError) as error:
        parser.error(str(error))
    failed = []
    for names in rounds:
        failed += measure({name: job for piece in names for name, job in known[piece].items()}, device, options.folder)
    if failed:
        sys.exit(f"These jobs have failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
