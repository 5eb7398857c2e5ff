"""Training one model with fusewire, without it and with its peers, each in a process of its own."""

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

from fusewire.bench import data, machine, models, training, training_peers
from fusewire.bench.errors import UsageError, first_line, require
from fusewire.bench.results import OURS, Row, is_ours
from fusewire.quant.recipe import check as check_precision
from fusewire.runtime import backends

LOSS_TOLERANCE = 0.01
# The fields of a result that can be NaN or infinite, which JSON cannot hold.
_LOSS_FIELDS = ("losses", "held_out_loss")


@dataclasses.dataclass(frozen=True)
class Comparison:
    recipe: models.Recipe
    batches: data.Batches
    device: torch.device
    # Our contenders by name. The first is "fusewire", and the others are named for their precisions.
    precisions: dict[str, str | None]
    profile: bool = False


def prepare(
    model: str | None,
    device: torch.device,
    text: Path | None,
    precision: str | None,
    *,
    profile: bool = False,
    compiled: bool = False,
    **overrides: Any,
) -> Comparison:
    """Check all that can be checked before training. `overrides` replace fields of the recipe."""
    require("transformers", "transformers", "fusewire compare")
    if overrides.get("lora"):
        require("peft", "peft", "fusewire compare --lora")
    if profile and device.type != "cuda":
        raise UsageError(f"--profile needs a GPU, got the device {device}")
    ours = _precisions(precision, device)
    if compiled:
        ours[training.COMPILED] = ours[OURS]
    _quieten()
    given = {name: value for name, value in overrides.items() if value is not None}
    recipe = dataclasses.replace(models.recipe_for(model, device), **given)  # type: ignore[arg-type]
    config = models.load_config(recipe)
    longest = getattr(config, "max_position_embeddings", None) or recipe.length
    if ("length" in given or recipe.vary_lengths) and recipe.images:
        raise UsageError(f"--length and --vary-lengths do not apply to {recipe.name}, which trains on images")
    if "length" in given and recipe.length > longest:
        raise UsageError(f"--length must be at most {longest} for {recipe.name}, got {recipe.length}")
    recipe = dataclasses.replace(recipe, length=min(recipe.length, longest))
    return Comparison(recipe, data.batches_for(recipe, config, text), device, ours, profile)


def _precisions(given: str | None, device: torch.device) -> dict[str, str | None]:
    names = dict.fromkeys(name.strip().lower() for name in (given or "none").split(","))
    chosen = [None if name == "none" else name for name in names]
    try:
        for precision in chosen:
            check_precision(precision, torch.empty(0, device=device))
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    return {f"{OURS} {precision or 'none'}" if index else OURS: precision for index, precision in enumerate(chosen)}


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
            process.kill()  # Its work is done, and an orderly exit takes seconds.
        except (EOFError, ConnectionError):
            message = None
        process.join()
        if isinstance(message, UsageError):
            raise message
        return message or {"status": "failed", "detail": f"its process ended with status {process.exitcode}"}

    try:
        for contender in contenders:
            ours, theirs = context.Pipe()
            process = context.Process(target=_work, args=(contender, comparison.recipe, comparison.device, theirs))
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


def _work(contender: str, recipe: models.Recipe, device: torch.device, sender: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    _quieten()
    for library in ("transformers.modeling_utils", *training_peers.packages(contender), *["peft"] * bool(recipe.lora)):
        with contextlib.suppress(ImportError):  # The run reports it.
            importlib.import_module(library)
    sender.send("ready")
    comparison = sender.recv()
    try:
        if device.type == "cuda" and device.index is not None:
            torch.cuda.set_device(device)
        precision = comparison.precisions.get(contender)
        found = training.train(
            contender, recipe, comparison.batches, device, precision, sender.send, comparison.profile
        )
        sender.send({"status": "ok", **found, **{field: _finite(found[field]) for field in _LOSS_FIELDS}})
    except UsageError as error:
        sender.send(error)
    except training_peers.Unsupported as reason:
        sender.send({"status": "unsupported", "detail": str(reason)})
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
    """How far our held-out losses lie from eager's at most, as a share of it. None if one of these runs failed."""
    runs = [contenders["eager"], *(entry for name, entry in contenders.items() if is_ours(name))]
    if any(run["status"] != "ok" for run in runs):
        return None
    eager, *ours = losses = [run["held_out_loss"] for run in runs]
    return math.inf if None in losses else max(abs(loss - eager) for loss in ours) / max(abs(eager), 1e-6)


def row(comparison: Comparison, contenders: dict[str, Row]) -> Row:
    recipe, precision = comparison.recipe, comparison.precisions[OURS]
    details = {
        precision: precision,
        f"seed {recipe.seed}": recipe.seed,
        f"LoRA {recipe.lora}": recipe.lora,
        "varying lengths": recipe.vary_lengths,
    }
    return {
        "kind": "training",
        "case": " ".join(
            [f"{recipe.name} {recipe.batch_size}x{recipe.length}", *(f"{k}" for k, on in details.items() if on)]
        ),
        "model": recipe.name,
        "batch_size": recipe.batch_size,
        "length": recipe.length,
        "steps": recipe.steps,
        "precision": precision,
        "backend": backends.describe(comparison.device.type),
        "machine": machine.describe(comparison.device),
        "contenders": contenders,
    }
