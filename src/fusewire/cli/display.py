"""Tables and progress in the terminal."""

import contextlib
import textwrap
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
_WIDTH, _NARROWEST_HEADING = 100, 8


def show(table: Table) -> None:
    # A narrow terminal wraps long lines, where Rich would cut the figures short.
    console = Console(width=1000, highlight=False, markup=False, emoji=False)
    console.print(Text(_wrapped(table.title), style="bold"))
    for line in table.verdict:
        console.print(_wrapped(line))
    for columns in _parts(table, console):
        console.print(_drawn(table, columns))
    for note in table.notes:
        console.print(_wrapped(note))


def _wrapped(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, subsequent_indent="  ", break_on_hyphens=False)


def _parts(table: Table, console: Console) -> list[list[int]]:
    """The columns of each part that a wide table is cut into. All begin with the first, which names the rows."""
    parts = [[0]]
    for column in range(1, len(table.header)):
        may_cut = table.may_be_cut and len(parts[-1]) > 1
        if may_cut and console.measure(_drawn(table, [*parts[-1], column])).maximum > _WIDTH:
            parts.append([0])
        parts[-1].append(column)
    return parts


def _heading(table: Table, column: int) -> str:
    """Where width is short, a heading takes several lines to be about as narrow as its figures."""
    heading = printable(table.header[column])
    if not table.may_be_cut:
        return heading
    width = max(_NARROWEST_HEADING, *(len(row[column]) for row in table.rows))
    return textwrap.fill(heading, width, break_long_words=False)


def _drawn(table: Table, columns: list[int]) -> rich.table.Table:
    drawn = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False)
    for column in columns:
        drawn.add_column(Text(_heading(table, column)), justify="right" if column else "left", no_wrap=True)
    for row in table.rows:
        drawn.add_row(*(Text(printable(row[column])) for column in columns))
    return drawn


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
