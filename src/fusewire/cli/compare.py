"""`fusewire compare`."""

from pathlib import Path
from typing import Annotated

import typer

from fusewire.bench import compare as comparing
from fusewire.bench import machine, results
from fusewire.bench.errors import UsageError
from fusewire.bench.models import PRESETS
from fusewire.bench.reports import tables
from fusewire.cli import display, options


def compare(
    model: Annotated[
        str | None,
        typer.Argument(help=f"A hub name, a folder, or a preset: {', '.join(PRESETS)}. By default one that fits."),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to train on. By default, Python's standard library.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Sequences or images per step.")] = None,
    length: Annotated[int | None, typer.Option(min=2, help="Tokens per sequence.")] = None,
    precision: Annotated[str | None, typer.Option(help="int8, fp8 or fp8-all, for fusewire's side.")] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31, help="The seed of a preset's weights.")] = None,
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Train a model with and without fusewire from the same weights. Fails if the losses part."""
    with results.writer(out, overwrite) as write:
        comparison = comparing.prepare(
            model,
            machine.pick_device(device),
            text,
            precision,
            steps=steps,
            batch_size=batch_size,
            length=length,
            seed=seed,
        )
        names, contenders = ("eager", results.OURS), {}
        with comparing.runners(comparison, names) as run:
            for name in names:
                with display.progress(name, comparison.recipe.steps) as advance:
                    contenders[name] = run(name, lambda loss: advance(f"loss {loss:.4f}"))
        row = comparing.row(comparison, contenders)
        write(row)
    display.show(tables.tables_of([row])[0])

    gap = comparing.loss_gap(contenders)
    if gap is None and contenders["eager"]["status"] != "ok":
        raise UsageError(f"{comparison.recipe.name} does not train here without fusewire, so nothing was compared")
    if gap is None:
        raise typer.Exit(1)
    if gap > comparing.LOSS_TOLERANCE:
        typer.echo(f"The losses part: they differ by {gap:.2%}, more than {comparing.LOSS_TOLERANCE:.0%}.", err=True)
        raise typer.Exit(1)
    typer.echo(f"The losses agree: they differ by {gap:.3%}.")
