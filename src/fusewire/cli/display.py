"""Tables and progress in the terminal."""

import contextlib
import time
from collections.abc import Callable, Iterator

import rich.box
import rich.table
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.text import Text

from fusewire.bench.reports.escaping import printable
from fusewire.bench.reports.tables import Table

_SECONDS_BETWEEN_LOG_LINES = 5


def show(table: Table) -> None:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for index, name in enumerate(table.header):
        drawn.add_column(Text(printable(name)), justify="right" if index else "left", no_wrap=True)
    for row in table.rows:
        drawn.add_row(*(Text(printable(cell)) for cell in row))
    # A narrow terminal wraps long lines, where Rich would cut the figures short.
    console = Console(width=1000, highlight=False, markup=False, emoji=False)
    console.print(Text(printable(table.title), style="bold"))
    console.print(drawn)
    for note in table.notes:
        console.print(printable(note))


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[str], None]]:
    """Yields a function to call, with a note, as each item is done. A log gets a line now and then, not a bar."""
    console = Console(stderr=True)
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
    )
    # Redrawn only between items: a background thread would disturb the timings.
    with Progress(
        *columns, console=console, transient=True, auto_refresh=False, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=total, note="")
        start = logged = time.monotonic()
        done = 0

        def advance(note: str) -> None:
            nonlocal done, logged
            done, note = done + 1, printable(note)
            bar.update(task, completed=done, note=note, refresh=True)
            now = time.monotonic()
            if not console.is_terminal and (done == total or now - logged > _SECONDS_BETWEEN_LOG_LINES):
                logged = now
                console.out(f"{title} {done}/{total}, {(now - start) * (total - done) / done:.0f} s left  {note}")

        yield advance
