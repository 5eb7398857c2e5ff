"""Result rows as tables of text."""

from collections.abc import Sequence
from dataclasses import dataclass

from fusewire.bench.results import OURS, Row, is_ours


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
    return " / ".join(_figure(entry[key]["us"]) for key in (first, second) if key in entry) + "*" * (
        entry["status"] == "wrong"
    )


def _total(entry: Row) -> float:
    return sum(entry[key]["us"] for key in ("forward", "backward") if key in entry)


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
        ours = entries[OURS]
        peers = [_total(e) for name, e in entries.items() if not is_ours(name) and name != "floor" and "forward" in e]
        over_floor = " / ".join(
            f"{ours[k]['us'] / entries['floor'][k]['us']:.2f}" for k in ("forward", "backward") if k in ours
        )
        speed_up = " ".join(
            f"{min(peers) / _total(e):.2f}×" for n, e in entries.items() if is_ours(n) and "forward" in e and peers
        )
        lines.append([row["case"], *(_pair(entries.get(name)) for name in names), over_floor, speed_up])
    header = ["case", *names, "over floor", "speed-up"]
    notes = ["Speed-up: forward plus backward, over the fastest peer. *: outside the tolerance rule.", *_problems(rows)]
    tables = [Table(f"{rows[0]['machine']['device']}: µs, forward / backward", header, lines, notes)]

    hosted = [row for row in rows if "host_forward" in row["contenders"][OURS]]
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
