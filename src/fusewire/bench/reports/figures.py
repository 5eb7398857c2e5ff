"""The figures that follow from an operator's result row."""

import functools
import json
from collections.abc import Sequence
from importlib import resources
from typing import Any

from fusewire.bench.peers import QUANTIZED_PEERS
from fusewire.bench.results import Row, is_ours
from fusewire.quant.recipe import RECIPES

PASSES = ("forward", "backward")


def total(entry: Row) -> float:
    """Microseconds over both passes."""
    return sum(entry[key]["us"] for key in PASSES if key in entry)


def ours(row: Row) -> dict[str, Row]:
    """Our contenders whose results were right, and so were timed."""
    return {n: e for n, e in row["contenders"].items() if is_ours(n) and e["status"] == "ok" and "forward" in e}


def is_quantized(peer: str) -> bool:
    return peer.partition("+")[0] in QUANTIZED_PEERS


def peer_entries(row: Row) -> dict[str, Row]:
    """An operator's peers that compute in the case's own dtype."""
    return {n: e for n, e in row["contenders"].items() if not (is_ours(n) or n == "floor" or is_quantized(n))}


def speed_up(row: Row, entry: Row) -> float | None:
    """Over the fastest peer that has the same passes."""
    others = peer_entries(row).values()
    times = [total(other) for other in others if all((key in other) == (key in entry) for key in PASSES)]
    return min(times) / total(entry) if times else None


def over_floor(row: Row, entry: Row) -> list[float]:
    floor = row["contenders"].get("floor", {})
    return [entry[key]["us"] / floor[key]["us"] for key in PASSES if key in entry and key in floor]


def rate(row: Row, entry: Row) -> str:
    """Of the forward pass."""
    work = row.get("forward_work")
    if work is None:
        return ""
    per_second = work["amount"] / entry["forward"]["us"] * 1e6
    return (
        f"{per_second / 1e12:,.3g} TFLOP/s"
        if work["unit"] == "FLOP"
        else f"{per_second / 1e9:,.{(per_second < 1e11) * 1}f} GB/s"
    )


@functools.cache
def _published() -> dict[str, Any]:
    return json.loads(resources.files(__package__).joinpath("published.json").read_text())


def published(row: Row) -> tuple[float, str] | None:
    """Another project's speed-up at this shape, on its hardware and over its own baseline, and the source."""
    found = _published().get(row["operator"], {"speed_ups": {}})
    value = found["speed_ups"].get("x".join(map(str, row["shape"])), found["speed_ups"].get("any"))
    return None if value is None else (value, found["source"])


def grouped(rows: Sequence[Row]) -> dict[tuple[str, str], list[Row]]:
    """Operator rows by operator and device."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        if row["kind"] == "operator":
            groups.setdefault((row["operator"], row["machine"]["device"]), []).append(row)
    return groups


def precision_of(row: Row, name: str) -> str | None:
    """Of one of our runs in a training row."""
    suffix = name.rpartition(" ")[2]
    return suffix if suffix in RECIPES else None if suffix == "none" else row.get("precision")


def peer_runs(row: Row, in_8_bits: bool) -> dict[str, Row]:
    """The finished runs that are not ours. Peers in 8 bits count only against our own 8 bits."""
    return {
        name: run
        for name, run in row["contenders"].items()
        if run["status"] == "ok" and not is_ours(name) and (in_8_bits or not is_quantized(name))
    }


def fastest_peer(row: Row, in_8_bits: bool) -> Row | None:
    runs = [{"name": name, **run} for name, run in peer_runs(row, in_8_bits).items()]
    return min(runs, key=lambda run: run["step_ms"], default=None)


def is_within_spread(run: Row, other: Row) -> bool:
    """Whether two training runs' times differ by less than the larger of their spreads."""
    faster, slower = sorted((run["step_ms"], other["step_ms"]))
    return slower / faster - 1 < max(run.get("spread") or 0, other.get("spread") or 0)


def finished(row: Row) -> dict[str, Row]:
    """Our runs in a training row that ended well."""
    return {name: run for name, run in row["contenders"].items() if is_ours(name) and run["status"] == "ok"}
