"""Fine-tuning jobs, on padded batches."""

import statistics

from fusewire.bench import course
from fusewire.bench.reports import figures
from fusewire.bench.reports.tables import figure, over_steady
from fusewire.bench.results import Row
from tools.manual.rows import Machines, peak_gib, training
from tools.manual.tables import markdown


def median_update(row: Row, run: Row) -> float:
    """Of the pass whose mean is the steady time."""
    return statistics.median(run["update_ms"][course.last_pass(row["steps"], row["fine_tuning"]["passes"])])


def job_speed_ups(row: Row) -> dict[str, float]:
    """Each of our runs over the fastest peer, if the job had a peer."""
    return {
        name: peer["step_ms"] / run["step_ms"]
        for name, run in figures.finished(row).items()
        if (peer := figures.fastest_peer(row, figures.precision_of(row, name) is not None))
    }


def job_table(machine: str, row: Row) -> str:
    speed_ups = job_speed_ups(row)
    lines = [
        {
            "run": name,
            "steady, ms": figure(run["step_ms"]),
            "median, ms": figure(median_update(row, run)) if row["steps"] > 1 else "",
            "spread": f"{run['spread']:.1%}" if run["spread"] is not None else "",
            "over the fastest peer": f"{speed_ups[name]:.2f}×" if name in speed_ups else "",
            "first pass, ms": over_steady(run, "first_pass_ms"),
            "new batches, ms": over_steady(run, "new_batches_ms"),
            "peak GiB": f"{peak_gib(run):.1f}",
            "reserved GiB": f"{run['reserved_bytes'] / 2**30:.1f}" if run.get("reserved_bytes") else "",
            "held-out loss": f"{run['held_out_loss']:.4f}",
        }
        for name, run in row["contenders"].items()
        if run["status"] == "ok"
    ]
    real_share = row["fine_tuning"]["real_share"]
    return markdown(f"{row['case']}, passes of {row['steps']}, {real_share:.0%} real tokens, {machine}", lines)


def job_tables(machines: Machines) -> str:
    return "\n".join(job_table(machine, row) for machine, row in training(machines) if "fine_tuning" in row)


def headline(rows: list[Row]) -> dict[str, dict[str, float]]:
    return {row["case"]: found for row in rows if "fine_tuning" in row and (found := job_speed_ups(row))}
