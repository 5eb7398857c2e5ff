"""`fusewire compare`."""

import json
import time
from pathlib import Path
from typing import Annotated

import typer

from fusewire.bench import compare as comparing
from fusewire.bench import course, machine, results, runners, training_peers
from fusewire.bench.errors import UsageError
from fusewire.bench.presets import PRESETS
from fusewire.bench.reports import tables
from fusewire.cli import display, options


def compare(
    model: Annotated[
        str | None,
        typer.Argument(
            help=f"A hub name, a model's or a PEFT folder, or a preset: {', '.join(PRESETS)}. By default one that fits."
        ),
    ] = None,
    text: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Text to train on. By default, Python's standard library.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, help="Training steps.")] = None,
    batch_size: Annotated[int | None, typer.Option(min=1, help="Sequences or images per step.")] = None,
    length: Annotated[int | None, typer.Option(min=2, help="Tokens per sequence.")] = None,
    precision: Annotated[
        str | None, typer.Option(help="For fusewire's side: none, int8, fp8 or fp8-all, or several with commas.")
    ] = None,
    against: Annotated[
        str, typer.Option(help=f"The peers to train beside eager: {', '.join(training_peers.PEERS)}.")
    ] = "",
    lora: Annotated[int | None, typer.Option(min=1, max=4096, metavar="RANK", help="Train LoRA adapters.")] = None,
    vary_lengths: Annotated[bool, typer.Option("--vary-lengths", help="A new sequence length on every step.")] = False,
    compiled: Annotated[bool, typer.Option("--compiled", help="Also train the patched model compiled.")] = False,
    profile: Annotated[
        bool | None, typer.Option(help="Time the kernels of every run, or of none. By default, ours on a GPU.")
    ] = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31, help="The seed of a preset's weights.")] = None,
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Chats, prompts with answers, pairs or texts: JSON or CSV.")
    ] = None,
    recompute: Annotated[
        str | None, typer.Option(metavar="auto", help='Also train with recompute="auto", in each precision.')
    ] = None,
    checkpointing: Annotated[
        bool | None, typer.Option(help="The model's gradient checkpointing. By default on in fine-tuning jobs.")
    ] = None,
    trainer: Annotated[
        bool | None, typer.Option(help="Fine-tune through TRL's trainer, or in a plain loop. By default as the preset.")
    ] = None,
    passes: Annotated[
        int | None, typer.Option(min=2, help="Passes over a fine-tuning job's batches. The last is the steady one.")
    ] = None,
    no_eager: Annotated[bool, typer.Option("--no-eager", help="Leave eager out.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show each run's figures as it ends, what was fused, and tracebacks.")
    ] = False,
    four_bit: Annotated[bool, typer.Option("--four-bit", help="Keep the layers under the adapters in nf4.")] = False,
    no_warm_up: Annotated[
        bool, typer.Option("--no-warm-up", help="Let each run compile for itself, for a true first step.")
    ] = False,
    quick_tuning: Annotated[
        bool, typer.Option("--quick-tuning", help="Let Triton's autotuner try only two settings for each kernel.")
    ] = False,
    ignore_fields: Annotated[
        str, typer.Option(metavar="NAMES", help="Fields of the records in --data to leave out, with commas.")
    ] = "",
    offload: Annotated[bool, typer.Option("--offload", help="Also train with offload=True.")] = False,
) -> None:
    """Train a model with and without fusewire from the same weights. Fails if the losses part."""
    peers = options.names("--against", against if no_eager else f"eager,{against}", training_peers.PEERS)
    recomputes = bool(options.names("--recompute", recompute or "", ["auto"]))
    with results.writer(out, overwrite) as write:
        comparison = comparing.prepare(
            model,
            machine.pick_device(device),
            text,
            precision,
            chats=data,
            ignore_fields=[name for name in ignore_fields.split(",") if name.strip()],
            peers=peers,
            recompute=recomputes,
            offload=offload,
            verbose=verbose,
            checkpointing=checkpointing,
            trainer=trainer,
            passes=passes,
            profile=profile,
            warm_up=not no_warm_up,
            quick_tuning=quick_tuning,
            compiled=compiled,
            steps=steps,
            batch_size=batch_size,
            length=length,
            seed=seed,
            lora=lora,
            four_bit=four_bit,
            vary_lengths=vary_lengths,
        )
        row = _measure(comparison, peers, write)
    for table in tables.tables_of([row]):
        display.show(table)
    _judge(comparison.recipe.name, row["contenders"])


def _measure(comparison: runners.Comparison, peers: list[str], write: results.Write) -> results.Row:
    """Saves the row after each run. Ours go first, since a row without them cannot be read."""
    order, shown = [*comparison.precisions, *peers], [*peers, *comparison.precisions]
    ended: dict[str, results.Row] = {}
    start = time.monotonic()
    with runners.runners(comparison, order) as run:
        for name in order:
            with display.progress(name, len(course.updates(comparison.recipe))) as advance:
                ended[name] = found = run(name, lambda loss: advance(f"loss {loss:.4f}"))
            unfinished = order[len(ended) :]
            row = comparing.row(comparison, {other: ended[other] for other in shown if other in ended}, unfinished)
            write(row, is_draft=bool(unfinished))
            outcome = f"{tables.figure(found['step_ms'])} ms a step" if found["status"] == "ok" else found["status"]
            typer.echo(f"{name}: {outcome}, {time.monotonic() - start:.0f} s after the start", err=True)
            if comparison.verbose:
                typer.echo(f"{name}: {json.dumps(found)}", err=True)
    return row


def _judge(model: str, contenders: dict[str, results.Row]) -> None:
    gap, reference = comparing.loss_gap(contenders), comparing.reference(contenders)
    if reference is not None and contenders[reference]["status"] != "ok":
        raise UsageError(f"{model} does not train here without fusewire, so nothing was compared")
    if gap is None:
        raise typer.Exit(1)
    if gap > comparing.LOSS_TOLERANCE:
        typer.echo(f"The losses part: they differ by {gap:.2%}, more than {comparing.LOSS_TOLERANCE:.0%}.", err=True)
        raise typer.Exit(1)
    if reference is None:
        typer.echo("No peer trained, so the losses were not checked against one.")
    else:
        against = "" if reference == "eager" else f" with {reference}'s"
        typer.echo(f"The losses agree{against}: they differ by {gap:.3%}.")
