"""Result rows as tables of text."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fusewire.bench.reports import figures
from fusewire.bench.results import OURS, Row, is_ours


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    # Lines that come between the title and the figures.
    verdict: Sequence[str] = ()
    # Whether it has so few rows that a terminal may show its columns in parts, one below the other.
    may_be_cut: bool = False


Column = Callable[[Row], str]
# A padded vocabulary adds a few parameters.
_SAME_PARAMETERS = 1.01


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _table(title: str, rows: Sequence[Row], columns: Mapping[str, Column], notes: list[str]) -> Table:
    """Empty columns are left out."""
    cells = {name: [column(row) for row in rows] for name, column in columns.items()}
    kept = {name: found for name, found in cells.items() if any(found)}
    return Table(title, list(kept), [list(line) for line in zip(*kept.values(), strict=True)], notes)


def _names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row["contenders"]))


def _times(name: str, keys: Sequence[str]) -> Column:
    def column(row: Row) -> str:
        entry = row["contenders"].get(name, {"status": "ok"})
        times = " / ".join(figure(entry[key]["us"]) for key in keys if key in entry)
        return times if entry["status"] == "ok" else f"{times} *" if times else entry["status"]

    return column


def _mebibytes(name: str) -> Column:
    return lambda row: figure(size / 2**20) if (size := row["contenders"].get(name, {}).get("peak_bytes")) else ""


def _of_ours(text: Callable[[Row, Row], str], only_first: bool = False) -> Column:
    def column(row: Row) -> str:
        timed = figures.ours(row)
        names = [OURS] if only_first else list(filter(is_ours, row["contenders"]))
        cells = [text(row, timed[name]) if name in timed else "" for name in names]
        return " ".join(cell or "-" for cell in cells) if any(cells) else ""

    return column


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}×"


def _problems(rows: Sequence[Row]) -> list[str]:
    """Peers outside the tolerance rule are only marked in the table."""
    return [
        f"{row['case']}: {name}: {entry['status']}: {entry.get('detail', '')}"
        for row in rows
        for name, entry in row["contenders"].items()
        if entry["status"] != "ok" and "forward" not in entry
    ]


def _against(peer: str, measure: Callable[[Row], float | None]) -> Column:
    def text(row: Row, entry: Row) -> str:
        ours, theirs = measure(entry), measure(row["contenders"].get(peer, {}))
        return _ratio(theirs / ours) if ours and theirs else ""

    return _of_ours(text)


def _operator_tables(operator: str, device: str, rows: Sequence[Row]) -> Iterator[Table]:
    names = _names(rows)
    case: dict[str, Column] = {"case": lambda row: row["case"].removeprefix(f"{operator} ")}
    backward = any("backward" in entry for row in rows for entry in row["contenders"].values())
    notes = ["Speed-up: over the fastest peer in the same dtype, all passes together."]
    if any("error" in row["contenders"][OURS] for row in rows):
        notes.append(f"Error: relative, against {'torch fused' if operator == 'update' else 'float64'}.")
    if len(ours := list(filter(is_ours, names))) > 1:
        notes.append(f"Where a cell has several figures, they are those of {', '.join(ours)}.")
    if any(entry["status"] == "wrong" and "forward" in entry for row in rows for entry in row["contenders"].values()):
        notes.append("*: this peer's result is outside the tolerance rule.")
    for source in {found[1] for found in map(figures.published, rows) if found}:
        notes.append(f"Published: from other hardware, by {source}.")
    columns = {
        **case,
        **{name: _times(name, figures.PASSES) for name in names},
        "over floor": _of_ours(lambda row, e: " / ".join(f"{r:.2f}" for r in figures.over_floor(row, e)), True),
        "forward rate": _of_ours(figures.rate, True),
        "error": _of_ours(lambda row, entry: "" if entry.get("error") is None else f"{entry['error']:.1e}"),
        "speed-up": _of_ours(lambda row, entry: _ratio(figures.speed_up(row, entry))),
        "published": lambda row: _ratio((figures.published(row) or [None])[0]),
    }
    yield _table(
        f"{operator} on {device}: µs{', forward / backward' * backward}", rows, columns, notes + _problems(rows)
    )

    if hosted := [row for row in rows if "host_forward" in row["contenders"][OURS]]:
        columns = case | {name: _times(name, ("host_forward", "host_both")) for name in names}
        yield _table(f"{operator}, host time: µs, forward / forward and backward", hosted, columns, [])
    if walled := [row for row in rows if "with_host" in row["contenders"][OURS]]:
        columns = case | {name: _times(name, ("with_host",)) for name in names}
        columns["speed-up"] = _against("torch fused", lambda entry: entry.get("with_host", {}).get("us"))
        yield _table(f"{operator}, with the host's time and new gradients on every step: µs", walled, columns, [])
    if operator.startswith("linear_cross_entropy") and any("peak_bytes" in row["contenders"][OURS] for row in rows):
        columns = case | {name: _mebibytes(name) for name in names}
        yield _table(f"{operator}: peak MiB beyond the inputs, gradients included", rows, columns, [])
    if varied := [row for row in rows if "varying_rows" in row["contenders"][OURS]]:
        columns = case | {
            "speed-up over eager, new row count on every call": _against(
                "eager", lambda e: e.get("varying_rows", {}).get("us")
            ),
            "eager's peak memory over ours": _against("eager", lambda entry: entry.get("peak_bytes")),
        }
        yield _table(f"{operator}, back to back and in memory", varied, columns, [])


def over_steady(run: Row, field: str) -> str:
    """A time of a training run, and its ratio to the steady one."""
    return f"{figure(run[field])} ({run[field] / run['step_ms']:.2f}×)" if run.get(field) else ""


def _ties(row: Row) -> Iterator[str]:
    for name, run in figures.finished(row).items():
        fastest = figures.fastest_peer(row, figures.precision_of(row, name) is not None)
        for peer in dict.fromkeys(["eager", fastest["name"]] if fastest else []):
            other = row["contenders"].get(peer, {})
            if other.get("status") == "ok" and figures.is_within_spread(run, other):
                yield f"Warning: the difference between {name} and {peer} lies within the spread of the step times."


def _omissions(row: Row) -> list[str]:
    if not (data := row.get("data")):
        return []
    reasons = {
        "without an answer to train on": data["without_answer"],
        "whose answer starts beyond --length": data["beyond_length"],
    }
    notes = [f"Passed over: {n:,} of {data['records']:,} records, {why}." for why, n in reasons.items() if n]
    if data["ignored_fields"]:
        notes.append(f"Fields that were not read: {', '.join(data['ignored_fields'])}.")
    return notes


def _caveats(row: Row, finished: Sequence[Row]) -> Iterator[str]:
    if warmed := [f"{run['name']} ({run['warm_up_seconds']:.0f} s)" for run in finished if run.get("warm_up_seconds")]:
        yield f"A warm-up filled the compilers' disk caches before the first step of {', '.join(warmed)}."
    if row.get("quick_tuning"):
        yield "Triton's autotuner tried only two settings for each kernel, which may slow the peers that use it."
    counts = {run["name"]: run["trained_parameters"] for run in finished if run.get("trained_parameters")}
    if counts and max(counts.values()) > _SAME_PARAMETERS * min(counts.values()):
        listed = ", ".join(f"{name} {count:,}" for name, count in counts.items())
        yield f"Warning: the runs train different numbers of parameters: {listed}."
    if unfinished := row.get("unfinished"):
        yield f"The comparison was stopped before it had measured {', '.join(unfinished)}."


def _verdict(finished: Sequence[Row]) -> list[str]:
    """That of our first run, and for each further one the lines that differ."""
    verdicts = {run["name"]: run["verdict"] for run in finished if run.get("verdict")}
    first = verdicts.pop(OURS, [])
    return first + [f"{name}: {line}" for name, lines in verdicts.items() for line in lines if line not in first]


def _training_tables(row: Row) -> Iterator[Table]:
    runs = [{"name": name, **entry} for name, entry in row["contenders"].items()]
    finished = [run for run in runs if run["status"] == "ok"]
    eager = next((run["step_ms"] for run in finished if run["name"] == "eager"), None)
    has_peers = any(not is_ours(run["name"]) and run["name"] != "eager" for run in finished)

    def over_peers(run: Row) -> str:
        peer = figures.fastest_peer(row, figures.precision_of(row, run["name"]) is not None)
        return _ratio(peer["step_ms"] / run["step_ms"]) if peer and has_peers and is_ours(run["name"]) else ""

    def loss(value: float | None) -> str:
        return "not finite" if value is None else f"{value:.4f}"

    def gibibytes(field: str) -> Column:
        return lambda run: f"{run[field] / 2**30:.2f}" if run.get(field) else ""

    measures: dict[str, Column] = {
        "step, ms": lambda run: figure(run["step_ms"]),
        "kernels, ms": lambda run: figure(run["kernel_total_ms"]) if run.get("kernel_total_ms") else "",
        "step over kernels": lambda run: _ratio(run.get("kernel_total_ms") and run["step_ms"] / run["kernel_total_ms"]),
        "spread": lambda run: "" if run.get("spread") is None else f"{run['spread']:.1%}",
        "speed": lambda run: _ratio(eager and eager / run["step_ms"]),
        "over the fastest peer": over_peers,
        "peak GiB": gibibytes("peak_bytes"),
        "reserved": gibibytes("reserved_bytes"),
        "first step, s": lambda run: f"{run['first_step_seconds']:.2f}",
        "first pass, ms": lambda run: over_steady(run, "first_pass_ms"),
        "new batches, ms": lambda run: over_steady(run, "new_batches_ms"),
        "first loss": lambda run: loss(run["losses"][0]),
        "final loss": lambda run: loss(run.get("held_out_loss")),
    }
    columns: dict[str, Column] = {
        "run": lambda run: run["name"],
        "tokens/s": lambda run: f"{run['tokens_per_second']:,.0f}" if run in finished else run["status"],
    }
    for name, measure in measures.items():
        columns[name] = lambda run, measure=measure: measure(run) if run in finished else ""  # type: ignore[misc]
    notes = [f"fusewire used {row['backend']}. The final loss is on held-out data.", *_problems([row])]
    if job := row.get("fine_tuning"):
        is_warm = any(run.get("warm_up_seconds") for run in finished)
        first_pass = "includes all compiling that a warm-up has not done" if is_warm else "includes all compiling"
        notes += [
            f"{job['real_share']:.0%} of the batches' tokens are real, and only they are counted."
            " A step is the mean update of the last pass over the same batches.",
            f"The first pass {first_pass}. New batches: that pass without its first update.",
        ]
    notes += [*_omissions(row), *_caveats(row, finished), *_ties(row)]
    if any(run["name"].startswith("torchao") for run in finished):
        notes.append("torchao runs in 8 bits, so it counts as a peer of our 8-bit runs only.")
    table = _table(f"{row['case']}, {row['steps']} steps, {row['machine']['device']}", runs, columns, notes)
    yield replace(table, verdict=_verdict(finished), may_be_cut=True)

    if profiled := [run for run in finished if run.get("kernel_ms")]:
        kinds = list(dict.fromkeys(kind for run in profiled for kind in run["kernel_ms"]))
        lines = [[run["name"], *(f"{run['kernel_ms'].get(kind, 0):.1f}" for kind in kinds)] for run in profiled]
        yield Table(f"{row['case']}: ms by kind of kernel", ["run", *kinds], lines, [], may_be_cut=True)


def tables_of(rows: Sequence[Row]) -> list[Table]:
    training = [table for row in rows if row["kind"] == "training" for table in _training_tables(row)]
    return training + [table for key, group in figures.grouped(rows).items() for table in _operator_tables(*key, group)]
