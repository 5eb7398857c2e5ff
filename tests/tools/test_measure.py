import contextlib
from pathlib import Path

import pytest
import torch

from fusewire.bench import machine, results
from tools import measure, pieces, result_folders

MACHINE = {"machine": machine.describe(torch.device("cpu"))}
TIMED = results.read(Path(__file__).parents[1] / "fixtures" / "results_1.jsonl")[0] | MACHINE


@pytest.fixture
def events(monkeypatch):
    """What happens to three jobs in two pieces. A job fails while its name is first in this list."""
    log = []

    def job(name, row):
        def timed():
            if log[:1] == [name]:
                raise RuntimeError("wrong")
            log.append(f"time {name}")
            return [row]

        @contextlib.contextmanager
        def run(device):
            log.append(f"warm {name}")
            yield timed

        return run

    known = {"first": {"a": job("a", TIMED), "b": job("b", MACHINE)}, "second": {"c": job("c", MACHINE)}}
    monkeypatch.setattr(pieces, "ON_A_CPU", known)
    monkeypatch.setattr(pieces, "ON_A_GPU", known)
    monkeypatch.setattr(machine, "pick_device", lambda name: torch.device("cpu"))
    return log


def sources(folder):
    return {job: rows[0]["source"] for job, rows in result_folders.read(folder).items()}


def test_joined_pieces_all_warm_up_before_any_is_timed(tmp_path, events):
    measure.main([str(tmp_path / "new"), "first+second"])
    assert sorted(events[:3]) + events[3:] == ["warm a", "warm b", "warm c", "time a", "time b", "time c"]
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["a.jsonl", "b.json", "c.json"]


def test_it_resumes(tmp_path, events):
    measure.main([str(tmp_path), "first"])
    events.clear()
    measure.main([str(tmp_path)])
    assert events == ["warm c", "time c"]
    assert sources(tmp_path) == dict.fromkeys("abc", result_folders.source_digest())


def test_a_job_with_a_disturbed_timing_is_named_and_runs_again(tmp_path, events, capsys, monkeypatch):
    with monkeypatch.context() as noisy:
        noisy.setitem(TIMED["contenders"]["eager"]["forward"], "spread", 2.4)
        measure.main([str(tmp_path)])
    assert f"{TIMED['case']} had disturbed timings" in capsys.readouterr().out
    events.clear()
    measure.main([str(tmp_path)])
    assert events == ["warm a", "time a"]
    assert "disturbed" not in capsys.readouterr().out


def test_a_new_source_replaces_the_rows_of_the_jobs_that_end_well(tmp_path, events, monkeypatch):
    measure.main([str(tmp_path)])
    old = result_folders.source_digest()
    monkeypatch.setattr(result_folders, "source_digest", lambda: "new")
    events[:] = "a"
    with pytest.raises(SystemExit, match=r"These jobs have failed: a$"):
        measure.main([str(tmp_path)])
    assert sources(tmp_path) == {"a": old, "b": "new", "c": "new"}


@pytest.mark.parametrize(("piece", "message"), [("first", "ran on another GPU"), ("third", "no piece 'third'")])
def test_it_refuses_before_it_runs_anything(tmp_path, events, capsys, piece, message):
    result_folders.write(tmp_path, "c", [{"machine": {"device": "another GPU"}}])
    with pytest.raises(SystemExit):
        measure.main([str(tmp_path), piece])
    assert message in capsys.readouterr().err
    assert not events
