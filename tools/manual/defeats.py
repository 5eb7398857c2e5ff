"""The cases in which a peer wins."""

from collections.abc import Iterator
from typing import NamedTuple

from fusewire.bench.reports import figures, formats
from fusewire.bench.reports.tables import Table, figure
from fusewire.bench.results import OURS, Row
from tools.manual.rows import Machines, operator_entries, our_runs, peak_gib, training


class Contest(NamedTuple):
    """One figure of ours beside the best peer's."""

    machine: str
    subject: str
    case: str
    measure: str
    ours: float
    peer: str
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours

    @property
    def is_lost(self) -> bool:
        return round(self.ratio, 2) < 1

    def cells(self) -> list[str]:
        return [figure(self.ours), f"{self.peer}: {figure(self.theirs)}", f"{self.ratio:.2f}×"]


def step_figures(run: Row) -> dict[str, float]:
    return {"step, ms": run["step_ms"], "peak GiB": peak_gib(run)}


def operator_figures(entry: Row, ours: Row) -> dict[str, float]:
    """The figures by which this entry can be compared with ours."""
    names = {"host_both": "host time, µs", "with_host": "with host time, µs", "varying_rows": "new row counts, µs"}
    found = {name: entry[key]["us"] for key, name in names.items() if key in entry}
    if "forward" in entry and ("backward" in entry) == ("backward" in ours):
        found["call, µs"] = figures.total(entry)
    if "forward" in entry and (entry is ours or "call, µs" not in found):
        found["forward alone, µs"] = entry["forward"]["us"]
    return found


def contests(machines: Machines) -> Iterator[Contest]:
    def against(names: tuple[str, str, str], ours: dict[str, float], peers: dict[str, Row]) -> Iterator[Contest]:
        for measure, value in ours.items():
            if theirs := {name: found[measure] for name, found in peers.items() if measure in found}:
                best = min(theirs, key=theirs.__getitem__)
                yield Contest(*names, measure, value, best, theirs[best])

    for machine, row in training(machines):
        for precision, run in our_runs(row).items():
            peers = figures.peer_runs(row, precision is not None)
            names = machine, f"training in {precision}" if precision else "training", row["case"]
            yield from against(names, step_figures(run), {name: step_figures(peer) for name, peer in peers.items()})
    for machine, operator, row, entry in operator_entries(machines):
        names = machine, operator, row["case"].removeprefix(f"{row['operator']} ")
        peers = {name: operator_figures(other, entry) for name, other in figures.peer_entries(row).items()}
        yield from against(names, operator_figures(entry, entry), peers)


def defeats(machines: Machines) -> str:
    """Every case that is lost in time, and for the other measures the worst case of each subject."""
    times, groups, results_header = [], {}, [OURS, "best peer", "ratio"]
    for contest in contests(machines):
        if contest.measure not in ("step, ms", "call, µs"):
            groups.setdefault((contest.subject, contest.machine, contest.measure), []).append(contest)
        elif contest.is_lost:
            times.append([contest.subject, contest.machine, contest.case, contest.measure, *contest.cells()])
    others = []
    for names, group in groups.items():
        if lost := [contest for contest in group if contest.is_lost]:
            worst = min(lost, key=lambda contest: contest.ratio)
            others.append([*names, f"{len(lost)} of {len(group)}", worst.case, *worst.cells()])
    by_time = Table("Every case lost in time", ["work", "machine", "case", "measure", *results_header], times, [])
    header = ["work", "machine", "measure", "cases lost", "worst case", *results_header]
    otherwise = Table("Losses by other measures", header, others, [])
    return formats.markdown([table for table in (by_time, otherwise) if table.rows])
