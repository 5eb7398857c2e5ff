"""`fusewire bench`."""

import contextlib
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from fusewire.bench import cases, machine, operators, peers, results, workers
from fusewire.bench.reports import tables
from fusewire.bench.reports.escaping import printable
from fusewire.cli import display, options

_AGAINST = f"The peers to time, if installed: {', '.join(peers.PEERS)}. By default all, and for smoke the uncompiled."


def bench(
    targets: Annotated[
        list[str] | None,
        typer.Argument(metavar="[SUITE | OPERATOR | FILE]...", help="See --list. A file is a manifest."),
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A shape such as 8x1024x4096. May be repeated.")] = None,
    shapes: Annotated[Path | None, typer.Option(metavar="FILE", help="A table of shapes.")] = None,
    op: Annotated[str | None, typer.Option(help="A manifest's operator. By default, from its case names.")] = None,
    preset: Annotated[str | None, typer.Option(help="smoke for a quick subset, or a manifest's preset.")] = None,
    dtype: Annotated[str | None, typer.Option(help="By default bfloat16 on a GPU and float32 on the CPU.")] = None,
    against: Annotated[str | None, typer.Option(help=_AGAINST)] = None,
    filter: Annotated[str | None, typer.Option(help="Only the cases whose name holds this text.")] = None,
    list_: Annotated[bool, typer.Option("--list", help="List the targets, or the given targets' cases.")] = False,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="Processes that compile kernels before timing starts.")] = 1,
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Check operators' results, then time them beside their peers and the floor."""
    if list_ and not targets and not preset:
        typer.echo("\n".join(cases.targets()))
        return
    chosen_device = machine.pick_device(device)
    usual = [peer for peer in peers.PEERS if (preset or "").lower() != "smoke" or peer not in peers.COMPILED_PEERS]
    chosen_peers = usual if against is None else options.names("--against", against, peers.PEERS)
    chosen = cases.select(cases.Request(targets or [], shape or [], shapes, op, preset, dtype, filter), chosen_device)
    if list_:
        typer.echo("\n".join(printable(case.summary) for case in chosen))
        return

    rows = []
    with results.writer(out, overwrite) as write, contextlib.ExitStack() as stack:
        measured: Iterable[results.Row] = (operators.measure(case, chosen_device, chosen_peers) for case in chosen)
        if jobs > 1:
            with display.progress("compiling", len(chosen)) as advance:
                ahead = workers.compiled_ahead(chosen, chosen_device, chosen_peers, jobs, lambda: advance(""))
                measured = stack.enter_context(ahead)
        with display.progress("measuring", len(chosen)) as advance:
            for row in measured:
                rows.append(row)
                write(row)
                advance(row["case"])
    for table in tables.tables_of(rows):
        display.show(table)
    if any(results.is_ours(n) and e["status"] == "wrong" for row in rows for n, e in row["contenders"].items()):
        raise typer.Exit(1)
