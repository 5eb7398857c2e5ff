"""Write docs/results.md and its plots from the files in results/."""

import re
import statistics
from pathlib import Path

from fusewire.bench import results
from fusewire.bench.reports import figures, formats, plots, tables
from fusewire.bench.results import OURS, Row

ROOT = Path(__file__).resolve().parent.parent
INTRODUCTION = """# Results

<!-- Written by `make docs` from the files in results/. -->

[benchmarks.md](benchmarks.md) has the method. Every ratio is from one run. Operator tables come from
`fusewire bench` with the suite's or the operator's name, and training tables from `fusewire compare MODEL`.
First steps reuse the kernels that the runs before them compiled. From an empty cache, that of `llama-1b` in `"fp8-all"`
takes 20 s. Where the host is the limit, as for `gpt2` and a batch of 1×512, times differ by a fifth between hosts.

All tables are of the present kernels. The AMD EPYC's, `gelu_mlp.int8` on a CPU and the H100's loss over 81,920 rows
were taken without the check for negated views, which costs the host about a microsecond a call.
"""


def summary(rows: list[Row]) -> dict[str, dict[str, float]]:
    """The least and the median speed-up of each operator and precision."""
    found: dict[str, list[float]] = {}
    for (operator, _), group in figures.grouped(rows).items():
        for row in group:
            for name, entry in figures.ours(row).items():
                if speed_up := figures.speed_up(row, entry):
                    found.setdefault(operator + name.removeprefix(OURS), []).append(speed_up)
    return {
        f"{name} ({len(values)})": {"median": statistics.median(values), "worst": min(values)}
        for name, values in found.items()
        if len(values) > 2
    }


def learning(rows: list[Row]) -> tuple[tables.Table, str]:
    """The runs of the `learning` preset side by side, each precision beside the bfloat16 run of its own comparison."""
    first = rows[0]["contenders"]["eager"]
    pairs = {}
    for row in rows:
        eager = row["contenders"]["eager"]
        if row["precision"]:
            pairs |= {str(figures.precision_of(row, name)): (run, eager) for name, run in figures.finished(row).items()}
        else:
            pairs["bfloat16, another seed"] = eager, first
    lines = []
    for name, (run, eager) in pairs.items():
        loss, base = run["held_out_loss"], eager["held_out_loss"]
        lines.append([name, str(run["layers_in_8_bits"]), f"{loss:.4f}", f"{base:.4f}", f"{loss / base - 1:+.2%}"])
    header = ["run", "layers in 8 bits", "held-out loss", "bfloat16's", "difference"]
    note = (
        "A 71M Llama, from fusewire compare learning with each --precision, and with --seed 1."
        " The bfloat16 runs of one seed differ too, since they do not repeat bit for bit."
        " The runs shared a GPU, so their times in the result file say nothing."
    )
    losses = {"bfloat16": first["losses"]} | {name: run["losses"] for name, (run, _) in pairs.items()}
    curves = plots.curves("Training loss by precision", losses)
    return tables.Table(f"Learning from scratch, {rows[0]['steps']:,} steps", header, lines, [note]), curves


def headline(rows: list[Row]) -> dict[str, dict[str, float]]:
    """For each model that was trained beside a compiled peer, our speed over the fastest peer."""
    found: dict[str, dict[str, float]] = {}
    for row in rows:
        if row["kind"] == "training" and any("compile" in name for name in row["contenders"]):
            runs = {figures.precision_of(row, n): run for n, run in reversed(figures.finished(row).items())}
            quantized = [run["step_ms"] for run in runs.values() if run["layers_in_8_bits"]]
            times = {"16 bits, over 16-bit peers": (False, runs[None]["step_ms"])}
            times |= {"8 bits, over all peers": (True, min(quantized))} if quantized else {}
            found[row["case"]] = {
                label: figures.fastest_peer(row, in_8_bits)["step_ms"] / ms for label, (in_8_bits, ms) in times.items()
            }
    return found


def documents() -> dict[Path, str]:
    files, sections = {}, [INTRODUCTION]
    for path in sorted((ROOT / "results").glob("*.jsonl")):
        rows = results.read(path)
        learned = [row for row in rows if row.get("model") == "learning"]
        machine = rows[0]["machine"]
        versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
        sections += [f"## {machine['device']}\n", f"{versions}.\n"]
        found, drawn = tables.tables_of([row for row in rows if row not in learned]), {}
        if values := headline(rows):
            drawn["Steps"] = plots.bars(f"Training steps on {machine['device']}: speed over the fastest peer", values)
        if values := summary(rows):
            title = f"Speed-up over the fastest peer measured on {machine['device']}, with the number of shapes"
            drawn["Speed-ups"] = plots.bars(title, values)
        if learned:
            table, drawn["Learning"] = learning(learned)
            found.insert(0, table)
        for name, plot in drawn.items():
            file = f"plots/{path.stem}-{re.sub(r'[^a-z]', '-', name.lower())}.svg"
            files[ROOT / "docs" / file] = plot + "\n"
            sections.append(f"![{name}]({file})\n")
        sections.append(formats.markdown(found))
    return files | {ROOT / "docs" / "results.md": "\n".join(sections)}


if __name__ == "__main__":
    for path, text in documents().items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
