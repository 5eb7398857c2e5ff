"""`fusewire report`."""

from pathlib import Path
from typing import Annotated

import typer

from fusewire.bench import results as result_files
from fusewire.bench.errors import UsageError
from fusewire.bench.reports import changes, formats, plots, tables
from fusewire.cli import display, options

_FORMATS = {"terminal": "", "markdown": ".md", "csv": ".csv", "html": ".html"}


def report(
    results: Annotated[Path, typer.Argument(help="A file from `bench --out` or `compare --out`.")],
    newer: Annotated[Path | None, typer.Argument(help="A later one, to give the change per case.")] = None,
    format: Annotated[
        str | None, typer.Option(help="terminal, markdown, csv or html. By default, as --out ends.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the report here.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Tables and plots from a results file. With two, before and after: fails on a slowdown beyond the noise."""
    chosen = _format(format, out)
    rows, regressions = result_files.read(results), 0
    found = tables.tables_of(rows)
    if newer is not None:
        older, rows = rows, result_files.read(newer)
        table, regressions = changes.compare(older, rows)
        if not table.rows:
            raise UsageError(f"{results} and {newer} have no case in common")
        found = [table]

    if chosen == "terminal":
        for table in found:
            display.show(table)
    elif chosen == "csv":
        _emit(formats.results_csv(rows) if newer is None else formats.as_csv(table.header, table.rows), out, overwrite)
    else:
        text = formats.markdown(found) if chosen == "markdown" else formats.page(found, plots.plots_of(rows), rows)
        _emit(text, out, overwrite)
    if regressions:
        raise typer.Exit(1)


def _format(given: str | None, out: Path | None) -> str:
    by_suffix = {suffix: name for name, suffix in _FORMATS.items()}
    chosen = given.lower() if given else "terminal" if out is None else by_suffix.get(out.suffix.lower(), "terminal")
    if chosen not in _FORMATS:
        raise UsageError(f"--format takes {', '.join(_FORMATS)}, got {given!r}")
    if chosen == "terminal" and out is not None:
        raise UsageError(f"--out {out} needs --format markdown, csv or html, or a name that ends in .md, .csv or .html")
    return chosen


def _emit(text: str, out: Path | None, overwrite: bool) -> None:
    if out is None:
        print(text, end="")
        return
    try:
        with out.open("w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"--out {out} exists already: choose another name, or pass --overwrite") from None
    except OSError as error:
        raise UsageError(f"--out {out} cannot be written: {error.strerror}") from None
