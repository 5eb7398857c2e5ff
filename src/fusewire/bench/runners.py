"""A process for each contender of `compare`, which gives it a clean peak memory and a true first step."""

import concurrent.futures
import contextlib
import dataclasses
import importlib
import math
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fusewire.bench import data, models, training, training_peers, unsloth_peer
from fusewire.bench.errors import UsageError, first_line
from fusewire.bench.results import Row

# The fields of a result that can be NaN or infinite, which JSON cannot hold.
_LOSS_FIELDS = ("losses", "held_out_loss")


@dataclasses.dataclass(frozen=True)
class Comparison:
    recipe: models.Recipe
    batches: data.Batches
    device: torch.device
    # Our contenders by name. The first is "fusewire", and the others are named for their options.
    precisions: dict[str, str | None]
    profile: bool = False
    verbose: bool = False


@contextlib.contextmanager
def runners(
    comparison: Comparison, contenders: Sequence[str]
) -> Iterator[Callable[[str, Callable[[float], None]], Row]]:
    """Yields `run(contender, on_step)`. The processes load their libraries side by side, and train one at a time."""
    context = multiprocessing.get_context("spawn")
    started: dict[str, tuple[Any, Any]] = {}
    recipe, device = comparison.recipe, comparison.device
    refused: dict[str, Row] = {
        contender: {"status": "unsupported", "detail": reason}
        for contender in contenders
        if (reason := training_peers.refusal(contender, recipe, device))
    }

    def run(contender: str, on_step: Callable[[float], None]) -> Row:
        if contender in refused:
            return refused[contender]
        process, connection = started[contender]
        try:
            if (message := connection.recv()) == "ready":
                connection.send(comparison)
                while isinstance(message := connection.recv(), float):
                    on_step(message)
            process.kill()  # Its work is done, and an orderly exit takes seconds.
        except (EOFError, ConnectionError):
            message = None
        process.join()
        if isinstance(message, UsageError):
            raise message
        return message or {"status": "failed", "detail": f"its process ended with status {process.exitcode}"}

    with tempfile.TemporaryDirectory(prefix="fusewire-") as scratch:
        try:
            for contender in (name for name in contenders if name not in refused):
                ours, theirs = context.Pipe()
                arguments = contender, recipe, Path(scratch), comparison.verbose, theirs
                process = context.Process(target=_work, args=arguments)
                process.start()
                theirs.close()
                started[contender] = process, ours
            if unsloth_peer.NAME in started:
                with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
                    saving = pool.submit(unsloth_peer.save, recipe, device, _saved_model(Path(scratch)))
                if error := saving.exception():
                    refused[unsloth_peer.NAME] = _failure(error, comparison.verbose)
            for _, connection in started.values():
                connection.poll(None)
            yield run
        finally:
            for process, _ in started.values():
                process.kill()
                process.join()


def _saved_model(scratch: Path) -> Path:
    return scratch / "model"


def _work(contender: str, recipe: models.Recipe, scratch: Path, verbose: bool, sender: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    # Standard output is for the table, and not for the banners that libraries print.
    sys.stdout = sys.stderr if verbose else open(os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    try:
        if contender == unsloth_peer.NAME:
            unsloth_peer.start(scratch)
            recipe = dataclasses.replace(recipe, source=str(_saved_model(scratch)))
        _import_libraries(contender, recipe)
        sender.send("ready")
        job = sender.recv()
        if job.device.type == "cuda" and job.device.index is not None:
            torch.cuda.set_device(job.device)
        precision = job.precisions.get(contender)
        found = training.train(contender, recipe, job.batches, job.device, precision, sender.send, job.profile, verbose)
        sender.send({"status": "ok", **found, **{field: _finite(found[field]) for field in _LOSS_FIELDS}})
    except UsageError as error:
        sender.send(error)
    except Exception as error:
        sender.send(_failure(error, verbose))


def _import_libraries(contender: str, recipe: models.Recipe) -> None:
    models.quieten()
    # Its default lock is a semaphore, which Python reports as leaked once this process is killed.
    importlib.import_module("tqdm").tqdm.set_lock(threading.RLock())
    libraries = ["transformers.modeling_utils", *training_peers.packages(contender)]
    libraries += ["peft"] * recipe.has_adapters + ["trl.trainer.sft_trainer"] * recipe.trainer
    libraries += ["torch._inductor.compile_fx"] * ("compile" in contender)
    for library in libraries:
        with contextlib.suppress(ImportError):  # The run reports it.
            importlib.import_module(library)


def _failure(error: BaseException, verbose: bool) -> Row:
    if isinstance(error, training_peers.Unsupported):
        return {"status": "unsupported", "detail": str(error)}
    if verbose:
        traceback.print_exception(error)
    if isinstance(error, torch.OutOfMemoryError):
        return {"status": "out of memory", "detail": "try a smaller --batch-size"}
    return {"status": "failed", "detail": f"{type(error).__name__}: {first_line(error)}"}


def _finite(value: Any) -> Any:
    return [_finite(item) for item in value] if isinstance(value, list) else value if math.isfinite(value) else None
