"""The `fusewire` command. Exit status: 0 done, 1 a wrong result or a regression, 2 bad usage or input."""

import io
import sys

import typer

from fusewire.bench.errors import UsageError
from fusewire.bench.reports.escaping import printable
from fusewire.cli import bench, compare, info, report, run
from fusewire.runtime import backends

app = typer.Typer(
    help="Fused kernels that make PyTorch transformers train faster.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command(context_settings=run.SETTINGS)(run.run)
app.command()(compare.compare)
app.command()(bench.bench)
app.command()(report.report)
app.command()(info.info)


@app.callback()
def _check_environment() -> None:
    try:
        backends.forced()
    except ValueError as error:
        raise UsageError(str(error)) from None


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal has µ and ×.
        sys.stdout.reconfigure(errors="replace")
    try:
        app()
    except (UsageError, backends.BackendError) as error:
        print(printable(f"fusewire: {error}"), file=sys.stderr)
        sys.exit(2)
