"""Single operators."""

import statistics

from fusewire.bench.reports import figures
from fusewire.bench.reports.tables import figure
from fusewire.bench.results import Row
from tools.manual.rows import Machines, operator_entries, peak_gib
from tools.manual.tables import markdown


def operators(machines: Machines) -> str:
    groups: dict[tuple[str, str], list[tuple[float, float | None]]] = {}
    for machine, operator, row, entry in operator_entries(machines):
        if speed_up := figures.speed_up(row, entry):
            groups.setdefault((operator, machine), []).append((speed_up, entry.get("error")))
    lines = []
    for (operator, machine), found in groups.items():
        speed_ups, errors = [speed_up for speed_up, _ in found], [error for _, error in found if error is not None]
        spread = {"worst": min(speed_ups), "median": statistics.median(speed_ups), "best": max(speed_ups)}
        line = {"operator": operator, "machine": machine, "cases": str(len(found))}
        line |= {name: f"{value:.2f}×" for name, value in spread.items()}
        lines.append(line | {"largest error": f"{max(errors):.1e}" if errors else ""})
    return markdown("Speed-up over the fastest peer", lines)


def loss_memory(machines: Machines) -> str:
    lines = [
        {"case": row["case"].removeprefix(f"{operator} "), "machine": machine}
        | {name: figure(e["peak_bytes"] / 2**20) for name, e in row["contenders"].items() if e.get("peak_bytes")}
        for machine, operator, row, entry in operator_entries(machines)
        if operator == "linear_cross_entropy" and entry.get("peak_bytes")
    ]
    return markdown("linear_cross_entropy: peak MiB beyond the inputs, gradients included", lines)


def experts(machines: Machines) -> str:
    def cell(entry: Row) -> str:
        memory = f" / {peak_gib(entry):.1f}" if entry.get("peak_bytes") else ""
        return figure(figures.total(entry) / 1e3) + memory + " (wrong)" * (entry["status"] == "wrong")

    lines = [
        {"case": row["case"], "machine": machine} | {name: cell(each) for name, each in row["contenders"].items()}
        for machine, operator, row, _ in operator_entries(machines)
        if operator in ("moe_mlp", "moe_mlp.skewed")
    ]
    return markdown("One layer, forward and backward: ms / peak GiB beyond the inputs", lines)
