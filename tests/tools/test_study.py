"""The study of how well 8 bits learn: its pairing, its intervals, and that it resumes."""

import concurrent.futures
import dataclasses
import json
import statistics
from unittest import mock

import pytest
import torch

from fusewire.bench.models import Recipe
from tools import study_precision as study
from tools.update_docs import ROOT

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY = Recipe("tiny", "llama", 2, 16, SIZES | {"vocab_size": 256}, learning_rate=1e-2, steps=3)
CPU = torch.device("cpu")


def test_a_seed_repeats_and_8_bits_stay_near_it(monkeypatch):
    monkeypatch.setattr("fusewire.bench.text.standard_library", lambda: "def f(x):\n    return x\n" * 99)
    first, again, other, in_8_bits = (
        study.train(TINY, study.RUNS[run], seed, CPU)
        for run, seed in (("bfloat16", 0), ("bfloat16", 0), ("bfloat16", 1), ("int8", 0))
    )
    assert first == again
    assert (
        0
        < abs(in_8_bits["held_out_loss"] - first["held_out_loss"])
        < abs(other["held_out_loss"] - first["held_out_loss"])
    )
    assert (first["layers_in_8_bits"], in_8_bits["layers_in_8_bits"]) == (0, 14)


def test_it_resumes_and_pairs_runs_by_their_seed(tmp_path, monkeypatch):
    def train(recipe, run, seed, device):
        loss = (2 + seed) * (1 + 0.01 * (1 + seed) * (run.precision == "fp8"))
        return {"held_out_loss": loss, "layers_in_8_bits": 0, "device": "none"}

    monkeypatch.setattr(study, "train", trained := mock.Mock(side_effect=train))
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        study.study(path := tmp_path / "study.json", {"tiny": TINY}, 2, CPU, pool)
        results = study.study(path, {"tiny": TINY}, 3, CPU, pool)
        with pytest.raises(SystemExit, match="other settings"):
            study.study(path, {"tiny": dataclasses.replace(TINY, steps=4)}, 3, CPU, pool)
    assert trained.call_count == 3 * len(study.RUNS)
    assert json.loads(path.read_text()) == results
    # For 1%, 2% and 3%, Student's t of 4.303 gives 2% ± 2.48%.
    assert "+2.00% | -0.48% to +4.48%" in study.table(results)


@pytest.mark.parametrize("precision", ["int8", "fp8", "fp8-all"])
def test_the_manual_gives_the_published_runs(precision):
    results = json.loads((ROOT / "results" / "precision-study.json").read_text(encoding="utf-8"))
    cells = []
    for setting in study.SETTINGS:
        found = [100 * difference for difference in study.differences(results["runs"], setting, precision)]
        cells.append("{:+.2f}% ({:+.2f} to {:+.2f})".format(statistics.fmean(found), *study.interval(found)))
    assert f'| `"{precision}"` | {" | ".join(cells)}' in (ROOT / "docs" / "precision.md").read_text(encoding="utf-8")
