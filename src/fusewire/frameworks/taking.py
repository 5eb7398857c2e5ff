"""Patching a model for someone who cannot reach it, and so cannot call `explain` either."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torch import nn

from fusewire.frameworks import request
from fusewire.patching import first_steps, patch, state


def take(model: nn.Module, options: dict[str, Any]) -> None:
    """A model that has been patched, by its script or by an outer trainer, stays as it is."""
    if os.environ.get("RANK", "0") == "0":
        first_steps.listeners.add(_show)
    earlier = next(filter(None, map(state.of, model.modules())), None)
    if earlier is None:
        patch(model, **options)
    elif unused := [f"{name}={value!r}" for name, value in options.items() if getattr(earlier.options, name) != value]:
        message = f"this {type(model).__name__} was patched already, so {' and '.join(unused)} had no effect"
        warnings.warn(f"fusewire: {message}. Give the options to that call of fusewire.patch.", stacklevel=2)


def take_for_run(candidates: Iterable[object]) -> None:
    """`candidates` are a trainer's arguments. Frozen models among them, such as a teacher, are left alone."""
    if (asked := request.received()) is None:
        print("fusewire: this process trains unpatched, because its launcher dropped FUSEWIRE_RUN", file=sys.stderr)
        return
    for model in candidates:
        if isinstance(model, nn.Module) and any(parameter.requires_grad for parameter in model.parameters()):
            take(model, asked.options)
            with contextlib.suppress(OSError):  # The folder does not exist on the other machines of a cluster.
                Path(asked.receipt).touch()


def _show(verdict: list[str]) -> None:
    """Not through `logging`, which frameworks filter. The first newline leaves a progress bar's line."""
    print("\nfusewire, in the second training step:", *verdict, sep="\n  ", file=sys.stderr, flush=True)
