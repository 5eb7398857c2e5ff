"""The contenders of `compare` warm up side by side, and are then timed alone, each in a process of its own.

A warm-up trains a few blocks of the model in another process, only to fill the compilers' disk caches. It has ended
before anything is timed, so it cannot change a peak of memory, and if it fails the timed run compiles for itself.
"""

import concurrent.futures
import contextlib
import functools
import importlib
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fusewire.bench import data, models, training, training_peers, unsloth_peer
from fusewire.bench.errors import UsageError
from fusewire.bench.processes import OnStep, Process
from fusewire.bench.recipe import Recipe
from fusewire.bench.results import Row

# The fields of a result that can be NaN or infinite, which JSON cannot hold.
_LOSS_FIELDS = ("losses", "held_out_loss")
_WARM_UP_STEPS = 6
_UNSLOTH = unsloth_peer.NAME


@dataclass(frozen=True)
class Comparison:
    recipe: Recipe
    batches: data.Batches
    device: torch.device
    # Our contenders by name. The first is "fusewire", and the others are named for their options.
    precisions: dict[str, str | None]
    # The contenders whose kernels are timed too.
    profiled: frozenset[str] = frozenset()
    warms_up: bool = False
    quick_tuning: bool = False
    verbose: bool = False


def warm_up_of(comparison: Comparison) -> Comparison:
    """The same shapes, and so the same kernels, in a fraction of the memory and the time."""
    recipe = comparison.recipe
    layers = min(recipe.warm_up_layers, models.load_config(recipe).num_hidden_layers)
    config = (recipe.config or {}) | {"num_hidden_layers": layers}
    short = replace(recipe, config=config, steps=min(recipe.steps, _WARM_UP_STEPS), passes=2, repeats=1)
    return replace(comparison, recipe=short, profiled=frozenset())


def warming(comparison: Comparison, contenders: Sequence[str]) -> list[str]:
    """Eager has little to compile. One contender would gain nothing, and keeps its true first step."""
    compiling = [name for name in contenders if name != "eager"]
    return compiling if comparison.warms_up and len(compiling) > 1 else []


class _Field:
    """The processes of some contenders, which start to load their libraries at once."""

    def __init__(self, comparison: Comparison, contenders: Sequence[str], stack: contextlib.ExitStack) -> None:
        self._comparison, self._stack = comparison, stack
        self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fusewire-")))
        self.processes = {name: self._start(name) for name in contenders}
        # Unsloth changes transformers for its whole process, so another one saves the weights that it loads.
        self._saver = self._start("eager") if _UNSLOTH in contenders else None
        self._saved: Row = {"status": "ok"}

    def _start(self, contender: str) -> Process:
        comparison = self._comparison
        load = functools.partial(_load, contender, comparison.recipe, self._scratch, comparison.quick_tuning)
        process = Process(load, comparison.verbose)
        self._stack.callback(process.kill)
        return process

    def save_weights(self) -> None:
        if self._saver is not None:
            self._saved = self._saver.run(functools.partial(_save, self._comparison, self._scratch))

    def save_again_if_failed(self) -> None:
        if self._saved["status"] != "ok":
            self._saver = self._start("eager")
            self.save_weights()

    def run(self, contender: str, on_step: OnStep = lambda loss: None) -> Row:
        if contender == _UNSLOTH and self._saved["status"] != "ok":
            self.processes[contender].kill()
            return self._saved
        task = functools.partial(_train, contender, self._comparison, self._scratch)
        return self.processes[contender].run(task, on_step)

    def warm_up(self, contender: str) -> float | None:
        """The seconds that it took, or None if it failed."""
        start = time.monotonic()
        with contextlib.suppress(UsageError):  # The timed run reports it.
            if contender == _UNSLOTH:
                self.save_weights()
            if self.run(contender)["status"] == "ok":
                return time.monotonic() - start
        self.processes[contender].kill()
        return None


@contextlib.contextmanager
def runners(comparison: Comparison, contenders: Sequence[str]) -> Iterator[Callable[[str, OnStep], Row]]:
    """Yields `run(contender, on_step)` once every warm-up has ended and every other process is idle."""
    refused: dict[str, Row] = {
        contender: {"status": "unsupported", "detail": reason}
        for contender in contenders
        if (reason := training_peers.refusal(contender, comparison.recipe, comparison.device))
    }
    able = [name for name in contenders if name not in refused]
    warmed = warming(comparison, able)
    at_once = comparison.recipe.warm_ups_at_once or max(len(warmed), 1)
    with contextlib.ExitStack() as stack:
        # It is closed last, since its threads end only with the processes that they wait for.
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(at_once))
        timed = _Field(comparison, able, stack)
        warm_ups = {}
        if warmed:
            short = _Field(warm_up_of(comparison), warmed, stack)
            warm_ups = {name: threads.submit(short.warm_up, name) for name in warmed}
        timed.save_weights()
        seconds = {name: future.result() for name, future in warm_ups.items()}
        if warmed:  # They may have taken the memory that saving needs.
            timed.save_again_if_failed()
        for process in timed.processes.values():
            process.wait_until_loaded()

        def run(contender: str, on_step: OnStep) -> Row:
            if contender in refused:
                return refused[contender]
            warm_up = {"warm_up_seconds": seconds[contender]} if seconds.get(contender) else {}
            return timed.run(contender, on_step) | warm_up

        yield run


def _load(contender: str, recipe: Recipe, scratch: Path, quick_tuning: bool) -> None:
    if contender == _UNSLOTH:
        unsloth_peer.start(scratch)
    if quick_tuning:
        training_peers.shorten_tuning()
    models.quieten()
    # Its default lock is a semaphore, which Python reports as leaked once this process is killed.
    importlib.import_module("tqdm").tqdm.set_lock(threading.RLock())
    libraries = ["transformers.modeling_utils", *training_peers.packages(contender)]
    libraries += ["peft"] * recipe.has_adapters + [f"trl.trainer.{recipe.method.lower()}_trainer"] * recipe.trainer
    libraries += ["torch._inductor.compile_fx"] * ("compile" in contender)
    for library in libraries:
        with contextlib.suppress(ImportError):  # The run reports it.
            importlib.import_module(library)


def _saved_model(scratch: Path) -> Path:
    return scratch / "model"


def _save(comparison: Comparison, scratch: Path, on_step: OnStep) -> Row:
    unsloth_peer.save(comparison.recipe, comparison.device, _saved_model(scratch))
    return {}


def _train(contender: str, comparison: Comparison, scratch: Path, on_step: OnStep) -> Row:
    recipe, device = comparison.recipe, comparison.device
    if contender == _UNSLOTH:
        recipe = replace(recipe, source=str(_saved_model(scratch)))
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    precision, profile = comparison.precisions.get(contender), contender in comparison.profiled
    found = training.train(
        contender, recipe, comparison.batches, device, precision, on_step, profile, comparison.verbose
    )
    return found | {field: _finite(found[field]) for field in _LOSS_FIELDS}


def _finite(value: Any) -> Any:
    return [_finite(item) for item in value] if isinstance(value, list) else value if math.isfinite(value) else None
