"""Tables as Markdown, CSV and a self-contained HTML page."""

import csv
import io
from collections.abc import Iterable, Sequence

from fusewire.bench.reports import figures
from fusewire.bench.reports.escaping import for_csv, for_html, for_markdown
from fusewire.bench.reports.tables import Table
from fusewire.bench.results import Row

_STYLE = """
body { font: 14px sans-serif; margin: 2em; color: #1a1a1a; background: #fff; }
h2 { font-size: 1.1em; margin-top: 2em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: 3px 10px; text-align: right; white-space: nowrap; border-bottom: 1px solid #ddd; }
th:first-child, td:first-child { text-align: left; }
div { overflow-x: auto; }
ul { list-style: none; margin: 0 0 1em; padding: 0.5em 1em; border-left: 3px solid #888; background: #f5f5f5; }
li { margin: 0.25em 0; overflow-wrap: anywhere; }
p { color: #555; margin: 0.4em 0; }
svg { max-width: 100%; margin: 1em 1em 0 0; vertical-align: top; }
"""


def markdown(tables: Sequence[Table]) -> str:
    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(for_markdown, cells))} |"

    blocks = []
    for table in tables:
        rule = "| --- |" + " ---: |" * (len(table.header) - 1)
        blocks += [f"**{for_markdown(table.title)}**"]
        blocks += ["\n".join(f"- {for_markdown(each)}" for each in table.verdict)] * bool(table.verdict)
        blocks += ["\n".join([line(table.header), rule, *map(line, table.rows)])]
        blocks += [" ".join(map(for_markdown, table.notes))] * bool(table.notes)
    return "\n\n".join(blocks) + "\n"


def as_csv(header: Sequence[str], lines: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    rows = ([for_csv(cell) if isinstance(cell, str) else cell for cell in line] for line in (header, *lines))
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def results_csv(rows: Sequence[Row]) -> str:
    """A line per case and contender, with plain numbers."""
    timings = [(key, field) for key in figures.PASSES for field in ("us", "spread")]
    plain = ["error", "peak_bytes", "step_ms", "tokens_per_second", "held_out_loss"]
    plain += ["spread", "reserved_bytes", "first_pass_ms", "new_batches_ms"]
    header = ["case", "device", "contender", "status", *map("_".join, timings), "speed_up", *plain]
    lines = (
        [
            row["case"],
            row["machine"]["device"],
            name,
            entry["status"],
            *(entry[key][field] if row["kind"] == "operator" and key in entry else None for key, field in timings),
            figures.speed_up(row, entry) if row["kind"] == "operator" and name in figures.ours(row) else None,
            *map(entry.get, plain),
        ]
        for row in rows
        for name, entry in row["contenders"].items()
    )
    return as_csv(header, lines)


def page(tables: Sequence[Table], plots: Iterable[str], rows: Sequence[Row]) -> str:
    def line(tag: str, cells: Iterable[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{for_html(cell)}</{tag}>" for cell in cells) + "</tr>"

    def machine(row: Row) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in row["machine"]["versions"].items())
        return f"{row['machine']['device']}: {versions}"

    machines = dict.fromkeys(map(machine, rows))
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><title>fusewire results</title>',
        f"<style>{_STYLE}</style>",
    ]
    parts += ["<h1>fusewire results</h1>", *(f"<p>{for_html(machine)}</p>" for machine in machines)]
    for table in tables:
        parts += [f"<h2>{for_html(table.title)}</h2>"]
        parts += ["<ul>", *(f"<li>{for_html(each)}</li>" for each in table.verdict), "</ul>"] * bool(table.verdict)
        parts += ["<div><table>", line("th", table.header)]
        parts += [*(line("td", cells) for cells in table.rows), "</table></div>"]
        parts += [f"<p>{for_html(note)}</p>" for note in table.notes]
    return "\n".join([*parts, "<h2>Plots</h2>", *plots, "</html>\n"])
