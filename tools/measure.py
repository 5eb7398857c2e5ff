"""Measure the manual's figures for a GPU, a piece at a time. A piece's jobs warm up side by side, and are timed alone.

Each job's result goes to a file in the folder as it ends, and a job whose file is there is not run again.
"""

import argparse
import concurrent.futures
import contextlib
import functools
import json
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from fusewire.bench import compare, machine, models, results, runners
from fusewire.bench.presets import PRESETS
from fusewire.bench.processes import OnStep, Process
from fusewire.bench.results import Row
from tools import measure_long_rows, time_generation

DEVICE = torch.device("cuda")
# transformers' lazy imports fail if two threads make them at once.
_importing = threading.Lock()
# Entering one warms it up. It gives the function that measures.
Job = Callable[[], contextlib.AbstractContextManager[Callable[[], list[Row]]]]


def compared(preset: str, peers: str = "", **options: Any) -> Job:
    """As `fusewire compare --no-eager`."""

    @contextlib.contextmanager
    def job() -> Iterator[Callable[[], list[Row]]]:
        settings = {"precision": None} | options
        with _importing:
            comparison = compare.prepare(preset, DEVICE, None, peers=peers.split(), **settings)
        with runners.runners(comparison, [*comparison.precisions, *peers.split()]) as run:
            names = [*peers.split(), *comparison.precisions]
            yield lambda: [checked(compare.row(comparison, {name: run(name, lambda loss: None) for name in names}))]

    return job


def checked(row: Row) -> Row:
    if (gap := compare.loss_gap(row["contenders"])) is None or gap > compare.LOSS_TOLERANCE:
        raise RuntimeError(f"a run of ours has failed, or the losses part: {json.dumps(row)}")
    return row


_prepared: list[Callable[[], list[Row]]] = []


def _prepare(prepare: Callable[..., Callable[[], list[Row]]], *arguments: Any) -> None:
    _prepared.append(prepare(*arguments))
    torch.cuda.empty_cache()


def _finish(on_step: OnStep) -> Row:
    return {"found": _prepared[0](), "machine": machine.describe(DEVICE)}


def in_a_process(prepare: Callable[..., Callable[[], list[Row]]], *arguments: Any) -> Job:
    """For another program in `tools`. `prepare` warms up, and returns the function that measures."""

    @contextlib.contextmanager
    def job() -> Iterator[Callable[[], list[Row]]]:
        process = Process(functools.partial(_prepare, prepare, *arguments), verbose=True)
        try:
            process.wait_until_loaded()
            yield lambda: [process.run(_finish)]
        finally:
            process.kill()

    return job


@contextlib.contextmanager
def longest_rows() -> Iterator[Callable[[], list[Row]]]:
    """It measures only memory, so it runs while the others warm up."""
    with _importing:
        models.load_config(PRESETS["chat-lora"])
    found = measure_long_rows.longest_rows()
    yield lambda: [{"status": "ok", "found": found, "machine": machine.describe(DEVICE)}]


def benched(*arguments: str) -> Job:
    """As `fusewire bench`, which warms up by itself."""

    def rows() -> list[Row]:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", "fusewire", "bench", *arguments, "--jobs", "12", "--out", f"{folder}/rows"]
            subprocess.run(command, check=True)
            return results.read(Path(folder, "rows"))

    return lambda: contextlib.nullcontext(rows)


_ALL_PRECISIONS, _BOTH = "none,int8,fp8,fp8-all", "none,fp8-all"
_RECURRENCES = "gated_delta_rule", "gated_delta_rule.packed", "causal_conv1d", "causal_conv1d.packed"
PIECES: dict[str, dict[str, Job]] = {
    "rollouts": {
        "generation": in_a_process(time_generation.prepared, "grpo"),
        "generation-hybrid": in_a_process(time_generation.prepared, "grpo-hybrid"),
        "grpo": compared("grpo", "unsloth"),
        "grpo-ragged": compared("grpo-ragged"),
        "grpo-hybrid": compared("grpo-hybrid"),
        "dpo": compared("dpo", "unsloth", passes=3),
    },
    "long-rows": {
        "growth": in_a_process(measure_long_rows.growth),
        "longest-row": longest_rows,
        "long": compared("long", "unsloth", offload=True, profile=False),
    },
    "fine-tuning": {
        "notebook": compared("notebook", "compile unsloth", steps=6, passes=3),
        "chat-full": compared("chat-full", "compile unsloth", steps=6, passes=3, recompute=True),
        "chat-lora": compared("chat-lora", "unsloth", trainer=True, recompute=True, profile=False),
    },
    "four-bits": {
        "chat-lora-nf4": compared("chat-lora", "unsloth", four_bit=True, recompute=True),
        "notebook-nf4": compared("notebook", "unsloth", four_bit=True),
    },
    "families": {
        "hybrid": compared("hybrid", "unsloth", quick_tuning=True),
        "gemma": compared("gemma", "unsloth"),
        "experts-lora": compared("experts-lora", "unsloth"),
    },
    "decoders": {
        "llama-1b": compared("llama-1b", "eager compile liger torchao", precision=_ALL_PRECISIONS, steps=10),
        "llama-8b-8l": compared("llama-8b-8l", "eager compile liger torchao", precision=_ALL_PRECISIONS, steps=8),
    },
    "other-models": {
        "vit-h": compared("vit-h", "compile torchao", precision=_BOTH, steps=10),
        "bert-large": compared("bert-large", "eager compile-padded torchao", precision=_ALL_PRECISIONS, steps=10),
        "gpt2": compared("gpt2", "compile-padded", steps=30),
        "experts": compared("experts", "compile", precision=_BOTH, steps=12),
    },
    "norms": {"norms": benched("layernorm", "polynorm", "rms_norm", "layer_norm.channels")},
    "products": {"products": benched("gemm-gelu", "switchback", "linear_cross_entropy")},
    "expert-layers": {"expert-layers": benched("experts")},
    "other-operators": {"other-operators": benched("loss-scaling", "rope", *_RECURRENCES)},
}


def measure(jobs: Mapping[str, Job], folder: Path) -> list[str]:
    """The jobs that have failed. Rows of `compare` and `bench` go to NAME.jsonl, and other results to NAME.json."""
    failed, start = [], time.monotonic()
    stacks = {name: contextlib.ExitStack() for name in jobs if not list(folder.glob(f"{name}.json*"))}
    with contextlib.ExitStack() as everything:
        for stack in stacks.values():
            everything.push(stack)
        with concurrent.futures.ThreadPoolExecutor(len(jobs)) as threads:
            warm = {name: threads.submit(stack.enter_context, jobs[name]()) for name, stack in stacks.items()}
        print(f"Warmed up after {time.monotonic() - start:.0f} s.", flush=True)
        for name, stack in stacks.items():
            try:
                with stack:
                    _write(warm[name].result()(), folder / name)
                print(f"{name} has ended after {time.monotonic() - start:.0f} s.", flush=True)
            except Exception as error:  # The other jobs have paid for their warm-up already.
                print(f"{name} has failed: {error}", file=sys.stderr, flush=True)
                failed.append(name)
    return failed


def _write(rows: Sequence[Row], stem: Path) -> None:
    if "kind" in rows[0]:
        with results.writer(stem.with_name(f"{stem.name}.jsonl")) as write:
            for row in rows:
                write(row)
    elif rows[0]["status"] == "ok":
        stem.with_name(f"{stem.name}.json").write_text(json.dumps(rows[0], indent=1) + "\n", encoding="utf-8")
    else:
        raise RuntimeError(rows[0]["detail"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pieces", nargs="*", metavar="PIECE", help=f"By default all: {', '.join(PIECES)}.")
    options = parser.parse_args()
    if unknown := [name for name in options.pieces if name not in PIECES]:
        parser.error(f"there is no piece {unknown[0]!r}: choose among {', '.join(PIECES)}")
    if not torch.cuda.is_available():
        parser.error("it needs a GPU")
    options.folder.mkdir(parents=True, exist_ok=True)
    failures = [name for piece in options.pieces or PIECES for name in measure(PIECES[piece], options.folder)]
    sys.exit(f"These jobs have failed: {', '.join(failures)}" if failures else 0)
