"""Training steps on full batches."""

from fusewire.bench.reports import figures
from fusewire.bench.reports.tables import figure
from fusewire.bench.results import OURS, Row
from fusewire.quant.recipe import RECIPES
from tools.manual.rows import Machines, our_runs, peak_gib, training
from tools.manual.tables import markdown


def full_batches(machines: Machines) -> list[tuple[str, Row]]:
    return [(machine, row) for machine, row in training(machines) if "fine_tuning" not in row]


def time_and_memory(run: Row) -> str:
    return f"{figure(run['step_ms'])} / {peak_gib(run):.1f}"


def over_fastest_peer(row: Row, precision: str | None) -> float:
    return figures.fastest_peer(row, precision is not None)["step_ms"] / our_runs(row)[precision]["step_ms"]


def steps(machines: Machines) -> str:
    rows = [(machine, row) for machine, row in full_batches(machines) if None in our_runs(row)]
    runs = [(machine, row, figures.peer_runs(row, False)) for machine, row in rows]
    names = sorted({name for _, _, peers in runs for name in peers}, key=lambda name: (name != "eager", name))
    lines = []
    for machine, row, peers in runs:
        ours, eager = our_runs(row)[None], peers.get("eager")
        judge = eager or figures.fastest_peer(row, False)
        lines.append(
            {
                "case": row["case"],
                "machine": machine,
                **{name: time_and_memory(peers[name]) if name in peers else "" for name in names},
                OURS: time_and_memory(ours),
                "speed over eager": f"{eager['step_ms'] / ours['step_ms']:.2f}×" if eager else "",
                "over the fastest peer": f"{over_fastest_peer(row, None):.2f}×" if set(peers) - {"eager"} else "",
                "our first step, s": f"{ours['first_step_seconds']:.2f}",
                "held-out loss, ours / a peer's": f"{ours['held_out_loss']:.4f} / {judge['held_out_loss']:.4f}",
            }
        )
    return markdown("Without 8 bits: ms per step / peak GiB", lines)


def steps_in_8_bits(machines: Machines) -> str:
    lines = []
    for machine, row in full_batches(machines):
        ours = {
            f"{OURS} {precision}": f"{time_and_memory(run)} ({over_fastest_peer(row, precision):.2f}×)"
            for precision, run in our_runs(row).items()
            if precision
        }
        if ours:
            runs = figures.peer_runs(row, True)
            peers = {name: time_and_memory(run) for name, run in runs.items() if figures.is_quantized(name)}
            in_order = {f"{OURS} {precision}": "" for precision in RECIPES if precision}
            lines.append({"case": row["case"], "machine": machine, **peers, **in_order | ours})
    return markdown("In 8 bits: ms per step / peak GiB (speed over the fastest peer in any precision)", lines)


def headline(rows: list[Row]) -> dict[str, dict[str, float]]:
    """For each model that was trained beside a compiled peer, our speed over the fastest peer."""
    found: dict[str, dict[str, float]] = {}
    for row in rows:
        if row["kind"] == "training" and "fine_tuning" not in row and any("compile" in x for x in row["contenders"]):
            found[row["case"]] = {"16 bits, over 16-bit peers": over_fastest_peer(row, None)}
            if quantized := [over_fastest_peer(row, precision) for precision in our_runs(row) if precision]:
                found[row["case"]]["8 bits, over all peers"] = max(quantized)
    return found
