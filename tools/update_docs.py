"""Write docs/results.md and its plots from the files in results/, and the table of families in docs/models.md."""

import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fusewire.bench import results
from fusewire.bench.peers import QUANTIZED_PEERS
from fusewire.bench.reports import figures, formats, plots
from fusewire.bench.reports.tables import Table, figure, over_steady
from fusewire.bench.results import OURS, Row, is_ours
from fusewire.quant.recipe import RECIPES
from tools import family_table

ROOT = Path(__file__).resolve().parent.parent
PAGE = """# Results

<!-- Written by `make docs` from the files in results/. -->

This page has whole training steps, a summary of the single operators, and the cases where a peer wins.
[benchmarks.md](benchmarks.md) describes the models, the peers and the method. Every ratio is from one run.
[Generation](generation.md#speed), [long rows](long-rows.md#speed-and-memory) and
[learning in 8 bits](precision.md#how-well-they-learn) have their other figures on their own pages.

All other rows are in `results/`, which has a file for each [machine](#machines): every shape with its error and its
floor, every peer's time, and each step's time by kind of kernel. To read one:

```sh
fusewire report results/h100.jsonl
```

Rows are from different commits, and each ratio holds within its row only. The H100's steps and products, but for
its experts, are without [Hopper's GEMM](architecture.md#hoppers-gemm).

{fine_tuning}## Training steps

These come from `fusewire compare MODEL`. A case is named by its model and its batch, as sequences × tokens.

{step_plots}

{steps}
Where the host is the limit, as for a batch of 1×512 or for `gpt2`, times depend on its CPU.

First steps were timed with the compilers' disk caches filled, ours and the peers' alike. From an empty cache, the first
step of `llama-1b` in `"fp8-all"` takes 9.4 s on an H200.

{steps_in_8_bits}
torchao runs in 8 bits, so it counts as a peer of our 8-bit runs only. A model whose layers are all
[too small for 8 bits](precision.md#when-8-bits-pay), such as `gpt2`, has no line here.

In 8 bits `bert-large` waits for the host. In `"fp8-all"` its kernels take 122 ms, where the compiled peer's take 165.

## Operators

These come from `fusewire bench`, with the name of a suite or an operator. A speed-up is over the fastest peer that runs
the same passes in the case's own dtype, forward and backward together. The error is relative, against float64. `update`
is the scaler, clipping and AdamW together, and its error is against torch's fused AdamW. The only peer of
`gelu_mlp` and of `causal_conv1d` is eager. That of `gated_delta_rule` is flash-linear-attention 0.6.2, which tuned each
kernel over at most three settings, with its refusal of Triton 3.6 on Hopper lifted.

{operators}
{loss_memory}
## Experts

These come from `fusewire bench experts`. The widths are those of Qwen3-30B-A3B, OLMoE and Mixtral, and the floor is
torch's six grouped products alone. Liger tuned each kernel over 2 to 4 of its configurations, those with large tiles,
in place of all. At Mixtral's widths Liger broke the tolerance rule.

{experts}
## Where a peer wins

A ratio is the peer's figure over ours, so 0.80× means that the peer needs a fifth less. Ratios that round to 1.00×
count as ties and are left out.

{lost_times}
{lost_otherwise}
Host time is what the CPU spends on a call while the GPU works, and is measured for small cases only. ONNX Runtime has
no backward, so it is compared by the forward pass alone. [cpu.md](cpu.md#limits) explains the losses on a CPU.

## Machines

{machines}"""
FINE_TUNING = """## Fine-tuning jobs

These come from `fusewire compare` with the [fine-tuning presets](benchmarks.md#fine-tuning-jobs). A case is named by
its preset and its update, as batches × rows. The steady time is the mean update of a pass in which no shape is new.
The first pass meets every batch for the first time, and includes all compiling and capturing. "New batches" is that
pass without its first update. The ratios in brackets are over the steady time. A short run on a few layers had filled
the compilers' disk caches, for fusewire and for its peers.

Small updates wait for the host, the peers' most of all, so their ratios depend on its CPU. `hybrid` ran with
`--quick-tuning`, which may slow Unsloth's delta rule. From an empty cache, our first update in `hybrid` takes 19 s.

{plots}

{tables}
"""

# Result rows by the name of their file.
Machines = dict[str, list[Row]]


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


def markdown(title: str, lines: list[dict[str, str]]) -> str:
    """A table of lines that map columns to cells. Columns that are empty throughout are left out."""
    header = [
        name for name in dict.fromkeys(name for line in lines for name in line) if any(x.get(name) for x in lines)
    ]
    return formats.markdown([Table(title, header, [[line.get(name, "") for name in header] for line in lines], [])])


def training(machines: Machines) -> list[tuple[str, Row]]:
    every = ((machine, row) for machine, rows in machines.items() for row in rows)
    return [(machine, row) for machine, row in every if row["kind"] == "training"]


def full_batches(machines: Machines) -> list[tuple[str, Row]]:
    return [(machine, row) for machine, row in training(machines) if "fine_tuning" not in row]


def our_runs(row: Row) -> dict[str | None, Row]:
    """Our first run in each precision, unless it asked for 8 bits and no layer took them."""
    runs: dict[str | None, Row] = {}
    for name, run in figures.finished(row).items():
        if (precision := figures.precision_of(row, name)) is None or run["layers_in_8_bits"]:
            runs.setdefault(precision, run)
    return runs


def peer_runs(row: Row, in_8_bits: bool) -> dict[str, Row]:
    finished = {name: run for name, run in row["contenders"].items() if run["status"] == "ok" and not is_ours(name)}
    return {name: run for name, run in finished.items() if (name.partition("+")[0] in QUANTIZED_PEERS) == in_8_bits}


def time_and_memory(run: Row) -> str:
    return f"{figure(run['step_ms'])} / {run['peak_bytes'] / 2**30:.1f}"


def over_fastest_peer(row: Row, precision: str | None) -> float:
    return figures.fastest_peer(row, precision is not None)["step_ms"] / our_runs(row)[precision]["step_ms"]


def steps(machines: Machines) -> str:
    runs = [(machine, row, peer_runs(row, False)) for machine, row in full_batches(machines) if None in our_runs(row)]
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
            peers = {name: time_and_memory(run) for name, run in peer_runs(row, True).items()}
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
            "spread": f"{run['spread']:.1%}" if run["spread"] is not None else "",
            "over the fastest peer": f"{speed_ups[name]:.2f}×" if name in speed_ups else "",
            "first pass, ms": over_steady(run, "first_pass_ms"),
            "new batches, ms": over_steady(run, "new_batches_ms"),
            "peak GiB": f"{run['peak_bytes'] / 2**30:.1f}",
            "reserved GiB": f"{run['reserved_bytes'] / 2**30:.1f}" if run.get("reserved_bytes") else "",
            "held-out loss": f"{run['held_out_loss']:.4f}",
        }
        for name, run in row["contenders"].items()
        if run["status"] == "ok"
    ]
    real_share = row["fine_tuning"]["real_share"]
    return markdown(f"{row['case']}, passes of {row['steps']}, {real_share:.0%} real tokens, {machine}", lines)


def fine_tuning(machines: Machines) -> tuple[str, dict[str, str]]:
    """The page's section, which is empty without such jobs, and its plots by file name."""
    tables, files = [], {}
    for machine, rows in machines.items():
        jobs = [row for row in rows if "fine_tuning" in row]
        tables += [job_table(machine, row) for row in jobs]
        if values := {row["case"]: found for row in jobs if (found := job_speed_ups(row))}:
            title = f"Fine-tuning on {jobs[0]['machine']['device']}: speed over the fastest peer"
            files[f"plots/{machine}-fine-tuning.svg"] = plots.bars(title, values) + "\n"
    links = "\n".join(f"![Speed over the fastest peer]({file})" for file in files)
    return FINE_TUNING.format(plots=links, tables="\n".join(tables)) if tables else "", files


def operator_entries(machines: Machines) -> Iterator[tuple[str, str, Row, Row]]:
    """Each timed entry of ours, after its machine, its operator with any precision, and its row."""
    for machine, rows in machines.items():
        for (operator, _), group in figures.grouped(rows).items():
            for row in group:
                for name, entry in figures.ours(row).items():
                    yield machine, operator + name.removeprefix(OURS), row, entry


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
        memory = f" / {entry['peak_bytes'] / 2**30:.1f}" if entry.get("peak_bytes") else ""
        return figure(figures.total(entry) / 1e3) + memory

    lines = [
        {"case": row["case"], "machine": machine} | {name: cell(each) for name, each in row["contenders"].items()}
        for machine, operator, row, _ in operator_entries(machines)
        if operator in ("moe_mlp", "moe_mlp.skewed")
    ]
    return markdown("One layer, forward and backward: ms / peak GiB beyond the inputs", lines)


def step_figures(run: Row) -> dict[str, float]:
    return {"step, ms": run["step_ms"], "peak GiB": run["peak_bytes"] / 2**30}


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
            peers = peer_runs(row, False) | (peer_runs(row, True) if precision else {})
            names = machine, f"training in {precision}" if precision else "training", row["case"]
            yield from against(names, step_figures(run), {name: step_figures(peer) for name, peer in peers.items()})
    for machine, operator, row, entry in operator_entries(machines):
        others = {n: e for n, e in row["contenders"].items() if not is_ours(n) and n not in ("floor", *QUANTIZED_PEERS)}
        names = machine, operator, row["case"].removeprefix(f"{row['operator']} ")
        peers = {name: operator_figures(other, entry) for name, other in others.items()}
        yield from against(names, operator_figures(entry, entry), peers)


def defeats(machines: Machines) -> dict[str, str]:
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
    return {"lost_times": formats.markdown([by_time]), "lost_otherwise": formats.markdown([otherwise])}


def descriptions(machines: Machines) -> str:
    lines = []
    for name, rows in machines.items():
        for machine in {str(row["machine"]): row["machine"] for row in rows}.values():
            versions = ", ".join(f"{package} {version}" for package, version in machine["versions"].items())
            lines.append({"machine": name, "device": machine["device"], "versions": versions})
    return markdown("Each machine's rows are in results/MACHINE.jsonl", list({str(x): x for x in lines}.values()))


def documents() -> dict[Path, str]:
    machines = {path.stem: results.read(path) for path in sorted((ROOT / "results").glob("*.jsonl"))}
    step_plots = {}
    for name, rows in machines.items():
        if values := headline(rows):
            title = f"Training steps on {rows[0]['machine']['device']}: speed over the fastest peer"
            step_plots[f"plots/{name}-steps.svg"] = plots.bars(title, values) + "\n"
    jobs, job_plots = fine_tuning(machines)
    page = PAGE.format(
        fine_tuning=jobs,
        step_plots="\n".join(f"![Speed over the fastest peer]({file})" for file in step_plots),
        steps=steps(machines),
        steps_in_8_bits=steps_in_8_bits(machines),
        operators=operators(machines),
        experts=experts(machines),
        loss_memory=loss_memory(machines),
        machines=descriptions(machines),
        **defeats(machines),
    )
    files = {**job_plots, **step_plots, "results.md": page}
    files["models.md"] = family_table.refreshed((ROOT / "docs" / "models.md").read_text(encoding="utf-8"))
    return {ROOT / "docs" / file: text for file, text in files.items()}


if __name__ == "__main__":
    for path, text in documents().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
