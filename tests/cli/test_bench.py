import dataclasses
import json
from pathlib import Path

import pytest

from fusewire.bench import peers
from fusewire.bench.catalog import all_specs

SMALL = ("--shape", "16x64", "--against", "eager", "--out", "run.jsonl")


def contenders():
    return json.loads(Path("run.jsonl").read_text())["contenders"]


def test_times_us_beside_a_peer_and_the_floor(fusewire):
    done = fusewire("bench", "layer_norm", *SMALL)
    assert done.status == 0
    assert "16x64 " in done.out
    assert list(contenders()) == ["fusewire", "eager", "floor"]
    assert all(entry[key]["us"] > 0 for entry in contenders().values() for key in ("forward", "backward"))


def test_a_wrong_result_is_reported_and_not_timed(fusewire, monkeypatch):
    spec = all_specs()["rms_norm"]
    monkeypatch.setitem(all_specs(), "rms_norm", dataclasses.replace(spec, fused=lambda **t: spec.fused(**t) * 1.05))
    done = fusewire("bench", "rms_norm", *SMALL)
    assert done.status == 1
    assert contenders()["fusewire"]["status"] == "wrong"
    assert "forward" not in contenders()["fusewire"]
    assert "×" not in done.out


def test_a_failing_peer_is_noted(fusewire, monkeypatch):
    monkeypatch.setattr(peers, "implementation", lambda *_: lambda **_: 1 / 0)
    done = fusewire("bench", "rms_norm", *SMALL)
    assert done.status == 0
    assert "eager: failed: division by zero" in done.out


def test_lists(fusewire):
    assert {"polynorm", "poly_norm", "add_rms_norm"} <= set(fusewire("bench", "--list").out.split())
    assert len(fusewire("bench", "polynorm", "--list").out.splitlines()) == 32
    assert len(fusewire("bench", "layernorm", "--list").out.splitlines()) == 28
    assert len(fusewire("bench", "polynorm", "--list", "--filter", " 8x").out.splitlines()) == 8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "name a suite or an operator"),
        (["layer-norm"], "neither a suite nor an operator"),
        (["rms_norm", "--shape", "8x0"], "positive whole numbers"),
        (["rms_norm", "--shape", "999999x999999"], "more than"),
        (["polynorm", "--shape", "8x8"], "is a suite"),
        (["rms_norm", "--dtype", "int8"], "got 'int8'"),
        (["rms_norm", "--against", "apex"], "--against takes"),
        (["rms_norm", "--filter", "nothing"], "matches none"),
    ],
)
def test_bad_input_gets_one_message(fusewire, arguments, message):
    done = fusewire("bench", *arguments)
    assert done.status == 2
    assert message in done.err
    assert len(done.err.splitlines()) == 1
