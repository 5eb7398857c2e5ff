"""`fusewire run`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from fusewire.bench.errors import UsageError
from fusewire.bench.reports.escaping import printable
from fusewire.frameworks import child
from fusewire.frameworks.request import Request
from fusewire.quant import recipe

# Everything after the command's name is the command's.
SETTINGS = {"allow_interspersed_args": False}
_NOTHING_PATCHED = (
    "fusewire: no model was patched, because none on this machine was given to transformers' Trainer, accelerate,"
    " Lightning or DeepSpeed. In a training loop of your own, call fusewire.patch(model)."
)
# As in a shell.
_NOT_FOUND, _NOT_EXECUTABLE = 127, 126


def run(
    command: Annotated[
        list[str],
        typer.Argument(metavar="COMMAND...", help="Such as `python train.py`, `trl sft ...` or `torchrun ...`."),
    ],
    precision: Annotated[str | None, typer.Option(help="int8, fp8 or fp8-all, for the blocks' linear layers.")] = None,
    recompute: Annotated[
        str | None, typer.Option(metavar="auto", help="Keep as many activations as fit in memory.")
    ] = None,
    offload: Annotated[
        bool, typer.Option("--offload", help="Keep the inputs of checkpointed blocks in host memory.")
    ] = False,
    unpad: Annotated[
        bool, typer.Option("--unpad", help="Drop the padding even if the trainer reads the model's outputs.")
    ] = False,
) -> None:
    """Run a command, and patch each model in it as a trainer takes it."""
    precision = None if precision == "none" else precision
    try:
        recipe.check_name(precision)
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    if recompute not in (None, "auto"):
        raise UsageError(f"--recompute takes auto, got {recompute!r}")
    options = {"precision": precision, "recompute": recompute, "offload": offload, "unpad": unpad}

    with tempfile.TemporaryDirectory(prefix="fusewire-") as folder:
        receipt = Path(folder, "patched")
        request = Request({name: value for name, value in options.items() if value}, str(receipt))
        try:
            status = child.run(command, request.environment())
        except OSError as error:
            typer.echo(printable(f"fusewire: the command {command[0]!r} cannot be run: {error.strerror}"), err=True)
            raise typer.Exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE) from None
        if not receipt.exists():
            typer.echo(_NOTHING_PATCHED, err=True)
    child.end_as(status)
