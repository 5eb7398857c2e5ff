"""Training one model with and without fusewire, each in a process of its own."""

import contextlib
import dataclasses
import importlib
import math
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fusewire.bench import data, machine, models, training
from fusewire.bench.errors import UsageError, first_line, require
from fusewire.bench.results import OURS, Row
from fusewire.runtime import backends, precisions

LOSS_TOLERANCE = 0.01
# The fields of a result that can be NaN or infinite, which JSON cannot hold.
_LOSS_FIELDS = ("losses", "held_out_loss")


@dataclasses.dataclass(frozen=True)
class Comparison:
    recipe: models.Recipe
    batches: data.Batches
    device: torch.device
    precision: str | None


def prepare(
    model: str | None, device: torch.device, text: Path | None, precision: str | None, **overrides: int | None
) -> Comparison:
    """Check all that can be checked before training. `overrides` replace fields of the recipe."""
    require("transformers", "transformers", "fusewire compare")
    try:
        precisions.check(precision, torch.empty(0, device=device))
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    _quieten()
    given = {name: value for name, value in overrides.items() if value is not None}
    recipe = dataclasses.replace(models.recipe_for(model, device), **given)  # type: ignore[arg-type]
    config = models.load_config(recipe)
    longest = getattr(config, "max_position_embeddings", None) or recipe.length
    if "length" in given and recipe.images:
        raise UsageError(f"--length does not apply to {recipe.name}, which trains on images")
    if "length" in given and recipe.length > longest:
        raise UsageError(f"--length must be at most {longest} for {recipe.name}, got {recipe.length}")
    recipe = dataclasses.replace(recipe, length=min(recipe.length, longest))
    return Comparison(recipe, data.batches_for(recipe, config, text), device, precision)


@contextlib.contextmanager
def runners(
    comparison: Comparison, contenders: Sequence[str]
) -> Iterator[Callable[[str, Callable[[float], None]], Row]]:
    """Yields `run(contender, on_step)`. A process each gives them a clean peak memory and a true first step.

    The processes load their libraries side by side, and then train one at a time.
    """
    context = multiprocessing.get_context("spawn")
    started: dict[str, tuple[Any, Any]] = {}

    def run(contender: str, on_step: Callable[[float], None]) -> Row:
        process, connection = started[contender]
        try:
            connection.recv()
            connection.send(comparison)
            while isinstance(message := connection.recv(), float):
                on_step(message)
        except (EOFError, ConnectionError):
            message = None
        process.join()
        if isinstance(message, UsageError):
            raise message
        return message or {"status": "failed", "detail": f"its process ended with status {process.exitcode}"}

    try:
        for contender in contenders:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(contender, theirs))
            process.start()
            theirs.close()
            started[contender] = process, ours
        for _, connection in started.values():
            connection.poll(None)
        yield run
    finally:
        for process, _ in started.values():
            process.kill()
            process.join()


def _work(contender: str, sender: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    _quieten()
    importlib.import_module("transformers.modeling_utils")
    sender.send("ready")
    comparison = sender.recv()
    recipe, device = comparison.recipe, comparison.device
    try:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        found = training.train(contender, recipe, comparison.batches, device, comparison.precision, sender.send)
        sender.send({"status": "ok", **found, **{field: _finite(found[field]) for field in _LOSS_FIELDS}})
    except UsageError as error:
        sender.send(error)
    except torch.OutOfMemoryError:
        sender.send({"status": "out of memory", "detail": "try a smaller --batch-size"})
    except Exception as error:
        sender.send({"status": "failed", "detail": f"{type(error).__name__}: {first_line(error)}"})


def _finite(value: Any) -> Any:
    return [_finite(item) for item in value] if isinstance(value, list) else value if math.isfinite(value) else None


def _quieten() -> None:
    from transformers.utils import logging

    logging.set_verbosity_error()
    logging.disable_progress_bar()


def loss_gap(contenders: dict[str, Row]) -> float | None:
    """How far our held-out loss lies from eager's, as a share of it. None if either run did not finish."""
    ours, eager = contenders[OURS], contenders["eager"]
    if ours["status"] != "ok" or eager["status"] != "ok":
        return None
    if ours["held_out_loss"] is None or eager["held_out_loss"] is None:
        return math.inf
    return abs(ours["held_out_loss"] - eager["held_out_loss"]) / max(abs(eager["held_out_loss"]), 1e-6)


def row(comparison: Comparison, contenders: dict[str, Row]) -> Row:
    recipe = comparison.recipe
    return {
        "kind": "training",
        "case": f"{recipe.name} {recipe.batch_size}x{recipe.length} {comparison.precision or ''}".strip()
        + f" seed {recipe.seed}" * bool(recipe.seed),
        "model": recipe.name,
        "batch_size": recipe.batch_size,
        "length": recipe.length,
        "steps": recipe.steps,
        "precision": comparison.precision,
        "backend": backends.describe(comparison.device.type),
        "machine": machine.describe(comparison.device),
        "contenders": contenders,
    }
