"""Two runs side by side, and which of our slowdowns exceed the noise."""

import statistics
from collections.abc import Iterator, Sequence

from fusewire.bench.reports import figures
from fusewire.bench.reports.tables import Table, figure
from fusewire.bench.results import Row, is_ours

# What two runs of the same code differ by, however steady each one is.
_LEAST_NOISE = 0.12
# A median of 15 samples is uncertain by about a quarter of their interquartile range.
_SPREAD_SHARE = 0.25
# Peers that got faster do not make a steady time a regression.
_LEAST_SLOWDOWN = 0.05
SLOWER = "SLOWER"


def _times(entry: Row) -> dict[str, tuple[float, float]]:
    """Microseconds and spread, by pass."""
    if entry["status"] == "ok" and "step_ms" in entry:
        return {"step": (1e3 * entry["step_ms"], entry.get("spread") or 0.0)}
    return {key: (entry[key]["us"], entry[key]["spread"]) for key in figures.PASSES if key in entry}


def _drift(old: Row, new: Row, stage: str) -> float:
    """How the times of the peers and the floor changed, whose code did not change: the machine's share."""
    pairs = [(_times(old[name]), _times(new[name])) for name in old.keys() & new.keys() if not is_ours(name)]
    ratios = [after[stage][0] / before[stage][0] for before, after in pairs if stage in before and stage in after]
    return statistics.median(ratios) if ratios else 1.0


def _lines(case: str, old: Row, new: Row) -> Iterator[list[str]]:
    for name in filter(is_ours, old):
        entry = new.get(name)
        if entry is None or entry["status"] != "ok" or old[name]["status"] != "ok":
            status = "absent" if entry is None else entry["status"]
            broke = entry is not None and status != "ok" and old[name]["status"] == "ok"
            yield [case, name, old[name]["status"], status, "", "", "BROKEN" * broke]
            continue
        after = _times(entry)
        for stage, (before_us, before_spread) in _times(old[name]).items():
            if stage in after:
                change, drift = after[stage][0] / before_us, _drift(old, new, stage)
                noise = drift * (1 + _LEAST_NOISE + _SPREAD_SHARE * (before_spread + after[stage][1])) - 1
                noise = max(noise, _LEAST_SLOWDOWN)
                cells = figure(before_us), figure(after[stage][0]), f"{change - 1:+.1%}", f"{noise:.0%}"
                yield [case, f"{name} {stage}", *cells, SLOWER * (change - 1 > noise)]


def _key(row: Row) -> tuple[str, object]:
    """A fine-tuning job with more steps has other batches, and so another time."""
    return row["case"], row["steps"] if row["kind"] == "training" and row.get("fine_tuning") else row.get("dtype")


def compare(older: Sequence[Row], newer: Sequence[Row]) -> tuple[Table, int]:
    """The change per case, and the number of regressions. The table has no rows if no case is in both."""
    old, new = ({_key(row): row for row in rows} for rows in (older, newer))
    lines = [
        line for key in old if key in new for line in _lines(key[0], old[key]["contenders"], new[key]["contenders"])
    ]
    regressions = sum(bool(line[-1]) for line in lines)
    notes = [f"Regressions: {regressions}. Noise counts both runs' spread, and how the peers' times changed."]
    for which, these, those in (("older", old, new), ("newer", new, old)):
        if only := [key[0] for key in these if key not in those]:
            notes.append(f"Only in the {which} file: {', '.join(only)}.")
    devices = [sorted({row["machine"]["device"] for row in rows}) for rows in (older, newer)]
    if devices[0] != devices[1]:
        notes.append(f"The devices differ: {', '.join(devices[0])} before, {', '.join(devices[1])} after.")
    return Table(
        "Before and after: µs", ["case", "what", "before", "after", "change", "noise", "verdict"], lines, notes
    ), regressions
