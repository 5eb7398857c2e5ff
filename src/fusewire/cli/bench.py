"""`fusewire bench`."""

from typing import Annotated

import typer

from fusewire.bench import cases, machine, operators, peers, results, tables
from fusewire.cli import display, options


def bench(
    targets: Annotated[list[str] | None, typer.Argument(metavar="[SUITE | OPERATOR]...", help="See --list.")] = None,
    shape: Annotated[list[str] | None, typer.Option(help="A shape such as 8x1024x4096. May be repeated.")] = None,
    dtype: Annotated[str | None, typer.Option(help="By default bfloat16 on a GPU and float32 on the CPU.")] = None,
    against: Annotated[str, typer.Option(help="The peers to time, if installed.")] = ",".join(peers.PEERS),
    filter: Annotated[str | None, typer.Option(help="Only the cases whose name holds this text.")] = None,
    list_: Annotated[bool, typer.Option("--list", help="List the targets, or the given targets' cases.")] = False,
    jobs: Annotated[int, typer.Option(min=1, max=64, help="Processes that compile kernels before timing starts.")] = 1,
    device: options.Device = None,
    out: options.Out = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Check operators' results, then time them beside their peers and the floor."""
    if list_ and not targets:
        typer.echo("\n".join(cases.targets()))
        return
    chosen_device = machine.pick_device(device)
    chosen_peers = options.names("--against", against, peers.PEERS)
    chosen = cases.select(targets or [], shape or [], dtype, filter, chosen_device)
    if list_:
        typer.echo("\n".join(case.name for case in chosen))
        return

    rows = []
    with results.writer(out, overwrite) as write:
        if jobs > 1:
            with display.progress("compiling", len(chosen)) as advance:
                for _ in operators.compile_ahead(chosen, chosen_device, chosen_peers, jobs):
                    advance("")
        with display.progress("measuring", len(chosen)) as advance:
            for case in chosen:
                rows.append(operators.measure(case, chosen_device, chosen_peers))
                write(rows[-1])
                advance(case.name)
    for table in tables.operator_tables(rows):
        display.show(table)
    if any(results.is_ours(n) and e["status"] == "wrong" for row in rows for n, e in row["contenders"].items()):
        raise typer.Exit(1)
