"""`fusewire compare`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from fusewire.bench import compare as comparing
from fusewire.bench import course, machine, results, runners, training_peers
from fusewire.bench.errors import UsageError
from fusewire.bench.models import PRESETS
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
    profile: Annotated[bool, typer.Option("--profile", help="Also give GPU time by kind of kernel.")] = False,
    seed: Annotated[int | None, typer.Option(min=0, max=2**31, help="The seed of a preset's weights.")] = None,
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Chats, or prompts and completions, as JSON Lines or CSV.")
    ] = None,
    recompute: Annotated[
        str | None, typer.Option(metavar="auto", help='Also train with recompute="auto", in each precision.')
    ] = None,
    checkpointing: Annotated[
        bool | None, typer.Option(help="The model's gradient checkpointing. By default on in fine-tuning jobs.")
    ] = None,
    trainer: Annotated[bool, typer.Option("--trainer", help="Fine-tune through TRL's SFTTrainer.")] = False,
    passes: Annotated[
        int | None, typer.Option(min=2, help="Passes over a fine-tuning job's batches. The last is the steady one.")
    ] = None,
    no_eager: Annotated[bool, typer.Option("--no-eager", help="Leave eager out.")] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Show each run's figures as it ends, what was fused, and tracebacks.")
    ] = False,
    four_bit: Annotated[bool, typer.Option("--four-bit", help="Keep the layers under the adapters in nf4.")] = False,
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
            peers=peers,
            recompute=recomputes,
            verbose=verbose,
            checkpointing=checkpointing,
            trainer=trainer,
            passes=passes,
            profile=profile,
            compiled=compiled,
            steps=steps,
            batch_size=batch_size,
            length=length,
            seed=seed,
            lora=lora,
            four_bit=four_bit,
            vary_lengths=vary_lengths,
        )
        names, contenders = (*peers, *comparison.precisions), {}
        with runners.runners(comparison, names) as run:
            for name in names:
                with display.progress(name, len(course.updates(comparison.recipe))) as advance:
                    contenders[name] = run(name, lambda loss: advance(f"loss {loss:.4f}"))
                if verbose:
                    typer.echo(f"{name}: {json.dumps(contenders[name])}", err=True)
        row = comparing.row(comparison, contenders)
        write(row)
    for table in tables.tables_of([row]):
        display.show(table)
    _judge(comparison.recipe.name, contenders)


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
