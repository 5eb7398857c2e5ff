"""What later releases keep: everything that users have saved, and the names that the manual shows."""

import inspect
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import typer.main
from torch import nn

import fusewire as fw
from fusewire import cli
from fusewire.bench import results
from fusewire.bench.reports import tables

FIXTURES = Path(__file__).parent / "fixtures"


def public_surface():
    def plain(function):
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
        return str(inspect.Signature(parameters))

    modules = {"fw": fw, "fw.nn": fw.nn, "fw.optim": fw.optim, "fw.amp": fw.amp}
    named = {f"{prefix}.{name}": getattr(module, name) for prefix, module in modules.items() for name in module.__all__}
    surface = {name: plain(value) for name, value in named.items() if callable(value)}
    for name, command in typer.main.get_command(cli.app).commands.items():
        surface[f"fusewire {name}"] = " ".join(option for parameter in command.params for option in parameter.opts)
    return surface


def test_public_names_signatures_and_flags():
    """A new name, keyword or flag joins the fixture. One may go only if users gain, with a step in the changelog."""
    assert public_surface() == json.loads((FIXTURES / "public_surface.json").read_text())


def test_importing_loads_nothing_heavy_and_does_not_start_cuda():
    code = (
        "import sys, torch; before = set(sys.modules); import fusewire;"
        "print(torch.cuda.is_initialized(), *sorted(set(sys.modules) - before))"
    )
    started, *loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split()
    assert started == "False"
    assert "fusewire" in loaded
    heavy = ("triton", "transformers", "sympy", "rich", "typer", "torch._dynamo", "torch._inductor", "fusewire.bench")
    assert [name for name in loaded if name.startswith(heavy)] == []


@pytest.mark.parametrize("name", ["AdamW", "StableAdamW"])
def test_saved_modules_and_optimizers_resume(name):
    saved = torch.load(FIXTURES / "state_dicts_1.pt")[name]
    model = nn.Sequential(fw.nn.LayerNorm(4), fw.nn.SwitchBackLinear(4, 4), fw.nn.PolyNorm(), fw.nn.RMSNorm(4))
    optimizer = getattr(fw.optim, name)(model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    for parameter, gradient in zip(model.parameters(), saved["gradients"], strict=True):
        parameter.grad = gradient
    optimizer.step()
    torch.testing.assert_close(model.state_dict(), saved["model after a step"])


def test_a_saved_scaler_resumes_between_two_overflows():
    scaler, parameter = fw.amp.GradScaler("cpu"), torch.ones(1, requires_grad=True)
    scaler.load_state_dict(torch.load(FIXTURES / "state_dicts_1.pt")["GradScaler"])
    scaler.scale(parameter * torch.inf).backward()
    scaler.step(fw.optim.AdamW([parameter]))
    scaler.update()
    assert scaler.get_scale() == 256


def test_saved_results_open_whole():
    path = FIXTURES / "results_1.jsonl"
    rows = results.read(path)
    assert rows == [json.loads(line) for line in path.read_text().splitlines()]
    titles = " ".join(table.title for table in tables.tables_of(rows))
    assert all(row.get("operator", row["case"]) in titles for row in rows)
