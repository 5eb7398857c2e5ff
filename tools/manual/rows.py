"""Picking rows of `compare` and `bench`, and the runs in them."""

from collections.abc import Iterator

from fusewire.bench.reports import figures
from fusewire.bench.results import OURS, Row

# Such rows, by the name of their machine's folder.
Machines = dict[str, list[Row]]


def peak_gib(run: Row) -> float:
    return run["peak_bytes"] / 2**30


def training(machines: Machines) -> list[tuple[str, Row]]:
    every = ((machine, row) for machine, rows in machines.items() for row in rows)
    return [(machine, row) for machine, row in every if row["kind"] == "training"]


def our_runs(row: Row) -> dict[str | None, Row]:
    """Our first run in each precision, unless it asked for 8 bits and no layer took them."""
    runs: dict[str | None, Row] = {}
    for name, run in figures.finished(row).items():
        if (precision := figures.precision_of(row, name)) is None or run["layers_in_8_bits"]:
            runs.setdefault(precision, run)
    return runs


def operator_entries(machines: Machines) -> Iterator[tuple[str, str, Row, Row]]:
    """Each timed entry of ours, after its machine, its operator with any precision, and its row."""
    for machine, rows in machines.items():
        for (operator, _), group in figures.grouped(rows).items():
            for row in group:
                for name, entry in figures.ours(row).items():
                    yield machine, operator + name.removeprefix(OURS), row, entry
