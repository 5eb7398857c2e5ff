import copy
import csv
import io
import json
import re
import xml.etree.ElementTree
from pathlib import Path

import pytest

from fusewire.bench import operators

NAME = "=1+1 | <script>x</script> [red]*a*[/red] \x1b[2J"


def timed(forward, backward, spread=0.02):
    return {
        "status": "ok",
        "forward": {"us": forward, "spread": spread},
        "backward": {"us": backward, "spread": spread},
    }


ROW = {
    "format": 1,
    "kind": "operator",
    "case": "poly_norm 1x1024x2048 bfloat16",
    "operator": "poly_norm",
    "shape": [1, 1024, 2048],
    "backend": "the triton back end",
    "machine": {"device": "A GPU", "versions": {"torch": "2.11"}},
    "forward_work": {"unit": "B", "amount": 8e6},
    "contenders": {"fusewire": timed(10, 15), "eager": timed(40, 60), "compile": timed(20, 30), "floor": timed(8, 10)},
}


def save(name, *rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def changed(**contenders):
    row = copy.deepcopy(ROW)
    row["contenders"] |= contenders
    return row


def test_the_figures(fusewire):
    done = fusewire("report", save("a.jsonl", ROW), "--format", "markdown")
    assert (
        "| 1x1024x2048 bfloat16 | 10.0 / 15.0 | 40.0 / 60.0 | 20.0 / 30.0 |"
        " 8.0 / 10.0 | 1.25 / 1.50 | 800 GB/s | 2.00× | 3.02× |" in done.out
    )
    assert "from other hardware, by Motif" in done.out


@pytest.mark.parametrize(
    ("newer", "verdict"),
    [
        (changed(fusewire=timed(10.5, 14)), None),
        (changed(fusewire=timed(10, 19.5)), "SLOWER"),
        (changed(fusewire=timed(13, 19.5, spread=0.9)), None),
        (changed(fusewire=timed(13, 19.5), eager=timed(52, 78), compile=timed(26, 39), floor=timed(10, 13)), None),
        (changed(fusewire=timed(11, 15), eager=timed(34, 51), compile=timed(17, 26), floor=timed(7, 9)), "SLOWER"),
        (changed(fusewire={"status": "wrong", "detail": "output 0"}), "BROKEN"),
    ],
    ids=["same", "30% slower", "noisy", "a slower machine", "30% slower on a faster machine", "wrong"],
)
def test_before_and_after(fusewire, newer, verdict):
    done = fusewire("report", save("a.jsonl", ROW), save("b.jsonl", newer))
    assert done.status == (1 if verdict else 0)
    assert re.findall("SLOWER|BROKEN", done.out) == [verdict] * bool(verdict)


def test_a_name_stays_text(fusewire):
    save("a.jsonl", ROW | {"case": NAME})
    terminal, markdown, table, page = (
        fusewire("report", "a.jsonl", "--format", f).out for f in ("terminal", "markdown", "csv", "html")
    )
    assert "\x1b" not in terminal + markdown + table + page
    assert "[red]*a*[/red]" in terminal
    assert r"=1+1 \| \<script\>x\</script\> \[red\]\*a\*" in markdown
    assert next(csv.DictReader(io.StringIO(table)))["case"].startswith("'=1+1 | <script>")
    assert "<script" not in page
    assert "&lt;script&gt;" in page


def test_the_page_is_self_contained_with_well_formed_plots(fusewire):
    run = {
        "status": "ok",
        "step_ms": 1,
        "tokens_per_second": 9,
        "first_step_seconds": 1,
        "losses": [3, None, 2],
        "held_out_loss": 2,
    }
    training = ROW | {"kind": "training", "steps": 3, "contenders": {"eager": run, "fusewire": run}}
    assert fusewire("report", save("a.jsonl", ROW, training), "--out", "page.html").status == 0
    page = Path("page.html").read_text()
    assert not re.search("src=|href=|url[(]", page)
    assert len([xml.etree.ElementTree.fromstring(plot) for plot in re.findall("<svg.*?</svg>", page, re.DOTALL)]) == 3


def test_an_interrupted_run_keeps_its_rows(fusewire, monkeypatch):
    def measure(case, device, against):
        if case.shape == (3, 3):
            raise KeyboardInterrupt
        return ROW

    monkeypatch.setattr(operators, "measure", measure)
    assert fusewire("bench", "rms_norm", "--shape", "2x2", "--shape", "3x3", "--out", "a.jsonl").status == 130
    with Path("a.jsonl").open("a") as file:
        file.write(json.dumps(ROW)[:50])
    assert fusewire("report", "a.jsonl", "--format", "csv").out.count("fusewire") == 1


@pytest.mark.parametrize(
    ("rows", "arguments", "message"),
    [
        ([], [], "holds no results"),
        ([ROW | {"format": 2}], [], "line 1: it has format 2"),
        ([ROW, {"dim": 3}], [], "line 2: this is not a fusewire result"),
        ([changed(eager=timed(0, 1))], [], "eager: forward is missing or malformed"),
        ([ROW], ["other.jsonl"], "no case in common"),
        ([ROW], ["--format", "pdf"], "--format takes"),
        ([ROW], ["--format", "csv", "--out", "other.jsonl"], "exists already"),
    ],
)
def test_bad_input_gets_one_message(fusewire, rows, arguments, message):
    save("other.jsonl", ROW | {"case": "another"})
    done = fusewire("report", save("a.jsonl", *rows), *arguments)
    assert done.status == 2
    assert message in done.err
    assert "another" in Path("other.jsonl").read_text()


def trained(**more):
    times = dict.fromkeys(("step_ms", "kernel_total_ms", "first_pass_ms", "new_batches_ms"), 12345)
    sizes = {"peak_bytes": 2**36, "reserved_bytes": 2**36, "tokens_per_second": 1e6, "first_step_seconds": 100}
    return {"status": "ok", "losses": [12], "held_out_loss": 11, "spread": 0.1} | times | sizes | more


def comparison(verdict):
    recomputing = trained(verdict=[*verdict, "Recomputation: nothing"])
    contenders = {"eager": trained(), "unsloth": trained(), "fusewire": trained(verdict=verdict)}
    contenders["fusewire recompute=auto fp8-all"] = recomputing
    return ROW | {"kind": "training", "steps": 3, "fine_tuning": {"real_share": 0.5}, "contenders": contenders}


@pytest.mark.parametrize("format", ["terminal", "markdown", "html"])
def test_a_comparison_opens_with_the_verdict_as_text(fusewire, format):
    out = fusewire("report", save("a.jsonl", comparison(["Padding: dropped 3", NAME])), "--format", format).out
    assert out.count("Padding: dropped 3") == 1
    assert out.index("Padding") < out.index("fp8-all: Recomputation: nothing") < out.index("tokens/s")
    assert "\x1b" not in out
    assert ("<script>" in out) == (format == "terminal")


def test_a_comparison_fits_100_columns_with_all_its_figures(fusewire):
    lines = fusewire("report", save("a.jsonl", comparison(["Padding: " + "long " * 40]))).out.splitlines()
    assert max(map(len, lines)) <= 100
    figures = [cell for line in lines if line.startswith(" unsloth") for cell in line.split()[1:]]
    assert " ".join(figures) == (
        "1,000,000 12,345 12,345 1.00× 10.0% 1.00× 64.00 64.00 100.00 12,345 (1.00×) 12,345 (1.00×) 12.0000 11.0000"
    )
