"""Tables of the rows that the programs in `tools` measure."""

from fusewire.bench.reports.tables import figure
from fusewire.bench.results import is_ours
from tools.manual.tables import plain
from tools.result_folders import Jobs

_RIGHT = "---:"


def generation(jobs: Jobs) -> str:
    header = ["preset", "`generate`", "one step", "its floor", "step over floor", "gap, patched", "gap, unpatched"]
    lines = [
        [
            f"`{row['preset']}`",
            f"{figure(row['generate'])} ms",
            *(f"{row[name]:.2f} ms" for name in ("step", "floor")),
            f"{row['step over floor']:.1f}",
            *(f"{row[name]:.3f}" for name in ("patched mean", "unpatched mean")),
        ]
        for row in jobs["generation"] + jobs["generation-hybrid"]
    ]
    return plain(header, lines, _RIGHT)


def growth(jobs: Jobs) -> str:
    lines: dict[int, list[str]] = {}
    for row in sorted(jobs["growth"], key=lambda row: row["padded"]):
        line = lines.setdefault(row["length"], [f"{row['length']:,}"])
        line += [f"{row['seconds']:.2f}", f"{row['GiB beside the weights']:.2f}"]
    return plain(["tokens", "seconds", "GiB beside the weights", "padded: seconds", "GiB"], lines.values(), _RIGHT)


def longest_row(jobs: Jobs) -> str:
    rows = jobs["longest-row"]
    header = ["peak GiB at", *(f"{length:,} tokens" for length in rows[0]["lengths"]), "the longest row in 24 GiB"]
    lines = [
        [
            "`offload=True`" if is_ours(row["contender"]) else "Unsloth",
            *(f"{peak:.1f}" for peak in row["GiB"]),
            f"{round(row['longest row'], -3):,}",
        ]
        for row in rows
    ]
    return plain(header, lines, _RIGHT)


def first_update(jobs: Jobs) -> str:
    (row,) = jobs["first-update"]
    return f"From an empty cache, our first update in `{row['preset']}` takes {row['seconds']:.0f} s.\n"
