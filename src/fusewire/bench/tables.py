"""Result rows as tables of text."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusewire.bench.results import Row

_OURS = "fusewire"


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _pair(entry: Row | None, first: str = "forward", second: str = "backward") -> str:
    if entry is None:
        return ""
    if first not in entry:
        return entry["status"] if entry["status"] != "ok" else ""
    return f"{_figure(entry[first]['us'])} / {_figure(entry[second]['us'])}" + "*" * (entry["status"] == "wrong")


def _total(entry: Row) -> float:
    return entry["forward"]["us"] + entry["backward"]["us"]


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["contenders"]))


def _problems(rows: Sequence[Row]) -> list[str]:
    return [
        f"{row['case']}: {name}: {entry['status']}: {entry['detail']}"
        for row in rows
        for name, entry in row["contenders"].items()
        if entry["status"] != "ok"
    ]


def operator_tables(rows: Sequence[Row]) -> list[Table]:
    names = _names(rows)
    lines = []
    for row in rows:
        entries = row["contenders"]
        ours = entries[_OURS]
        peers = [
            _total(entry) for name, entry in entries.items() if name not in (_OURS, "floor") and "forward" in entry
        ]
        over_floor = speed_up = ""
        if "forward" in ours:
            over_floor = " / ".join(
                f"{ours[key]['us'] / entries['floor'][key]['us']:.2f}" for key in ("forward", "backward")
            )
            speed_up = f"{min(peers) / _total(ours):.2f}×" if peers else ""
        lines.append([row["case"], *(_pair(entries.get(name)) for name in names), over_floor, speed_up])
    header = ["case", *names, "over floor", "speed-up"]
    notes = ["Speed-up: forward plus backward, over the fastest peer. *: outside the tolerance rule.", *_problems(rows)]
    tables = [Table(f"{rows[0]['machine']['device']}: µs, forward / backward", header, lines, notes)]

    hosted = [row for row in rows if "host_forward" in row["contenders"][_OURS]]
    if hosted:
        names = [name for name in _names(hosted) if name != "floor"]
        lines = [
            [row["case"], *(_pair(row["contenders"].get(name), "host_forward", "host_both") for name in names)]
            for row in hosted
        ]
        tables.append(Table("Host time: µs, forward / forward and backward", ["case", *names], lines, []))
    return tables


def training_table(row: Row) -> Table:
    eager = row["contenders"]["eager"]
    lines = []
    for name, entry in row["contenders"].items():
        if entry["status"] != "ok":
            lines.append([name, entry["status"], *[""] * 5])
            continue
        lines.append(
            [
                name,
                f"{entry['tokens_per_second']:,.0f}",
                f"{eager['step_ms'] / entry['step_ms']:.2f}×" if eager["status"] == "ok" else "",
                f"{entry['peak_bytes'] / 2**30:.2f}" if entry["peak_bytes"] else "",
                f"{entry['first_step_seconds']:.2f}",
                *(
                    "not finite" if loss is None else f"{loss:.4f}"
                    for loss in (entry["losses"][0], entry["held_out_loss"])
                ),
            ]
        )
    header = ["", "tokens/s", "speed", "peak GiB", "first step, s", "first loss", "final loss"]
    title = f"{row['case']}, {row['steps']} steps, {row['machine']['device']}"
    notes = [f"fusewire used {row['backend']}. The final loss is on held-out data.", *_problems([row])]
    return Table(title, header, lines, notes)
