"""Measure the manual's figures on this machine's GPU, or without one on its CPU, a piece at a time.

A piece's jobs warm up side by side, and are timed alone. Each job's rows go to a file in the folder as it ends, and a
job whose file is there is not run again.
"""

import argparse
import concurrent.futures
import contextlib
import hashlib
import json
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

import fusewire
from fusewire.bench import machine, results
from fusewire.bench.results import Row
from tools import pieces
from tools.jobs import Job

DIGEST_FILE = "source.sha256"


def source_digest() -> str:
    """Of the package's source, which a machine without git can tell too."""
    root, digest = Path(fusewire.__file__).parent, hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.suffix in (".py", ".cpp", ".h", ".cu", ".cuh"):
            digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def claim(folder: Path) -> None:
    """All the figures in a folder are of one source."""
    noted, digest = folder / DIGEST_FILE, source_digest() + "\n"
    if noted.exists() and noted.read_text(encoding="utf-8") != digest:
        raise ValueError(f"the figures in {folder} are of another version of the source: name a new folder")
    folder.mkdir(parents=True, exist_ok=True)
    noted.write_text(digest, encoding="utf-8")


def measure(jobs: Mapping[str, Job], device: torch.device, folder: Path) -> list[str]:
    """The jobs that have failed. Rows of `compare` and `bench` go to NAME.jsonl, and other rows to NAME.json."""
    failed, start = [], time.monotonic()
    stacks = {name: contextlib.ExitStack() for name in jobs if not list(folder.glob(f"{name}.json*"))}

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
                    _write(warm[name].result()(), folder / name)
                say(f"{name} has ended")
            except Exception as error:  # The other jobs have paid for their warm-up already.
                say(f"{name} has failed: {error!r}")
                failed.append(name)
    return failed


def _write(rows: Sequence[Row], stem: Path) -> None:
    if "kind" in rows[0]:
        with results.writer(stem.with_name(f"{stem.name}.jsonl")) as write:
            for row in rows:
                write(row)
    else:
        stem.with_name(f"{stem.name}.json").write_text(json.dumps(rows, indent=1) + "\n", encoding="utf-8")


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
        claim(options.folder)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    failed = []
    for names in rounds:
        failed += measure({name: job for piece in names for name, job in known[piece].items()}, device, options.folder)
    if failed:
        sys.exit(f"These jobs have failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
