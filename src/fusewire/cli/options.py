"""Options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from fusewire.bench.errors import UsageError

Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU if there is one.")]
Out = Annotated[Path | None, typer.Option(metavar="FILE.jsonl", help="Also write the results here.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Let --out replace an existing file.")]


def names(option: str, given: str, known: Sequence[str]) -> list[str]:
    """A comma-separated choice among `known`."""
    chosen = list(dict.fromkeys(name.strip().lower() for name in given.split(",") if name.strip()))
    for name in chosen:
        if name not in known:
            raise UsageError(f"{option} takes {', '.join(known)}, got {name!r}")
    return chosen
