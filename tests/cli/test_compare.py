import contextlib
import importlib.util
import json
from pathlib import Path

import pytest
import torch

from fusewire.bench import runners
from fusewire.bench.data import TextBatches
from tests.support import models

QUICK = ("--steps", 4, "--batch-size", 2, "--length", 32, "--device", "cpu")
# The default text takes seconds to tokenize.
SHORT_TEXT = ("--text", __file__)


def test_trains_both_to_the_same_loss(fusewire):
    done = fusewire("compare", "polynorm-tiny", *QUICK, "--out", "run.jsonl")
    assert done.status == 0, done.err
    assert "The losses agree" in done.out
    assert "fusewire 4/4" in done.err
    contenders = json.loads(Path("run.jsonl").read_text())["contenders"]
    eager, ours = contenders["eager"], contenders["fusewire"]
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-4)
    assert ours["held_out_loss"] < ours["losses"][0]
    assert eager["fused_modules"] == 0
    assert ours["fused_modules"] >= 13


@pytest.mark.parametrize(("loss", "status"), [(2.01, 0), (2.03, 1), (None, 1)])
def test_fails_if_the_losses_part(fusewire, monkeypatch, loss, status):
    def run(contender, on_step):
        figures = dict.fromkeys(["step_ms", "tokens_per_second", "peak_bytes", "first_step_seconds"], 1.0)
        return {"status": "ok", "losses": [3.0], "held_out_loss": 2.0 if contender == "eager" else loss, **figures}

    monkeypatch.setattr(runners, "runners", lambda *_: contextlib.nullcontext(run))
    done = fusewire("compare", *QUICK, *SHORT_TEXT)
    assert done.status == status
    assert ("The losses part" in done.err) == bool(status)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no such model"], "is not a preset (tiny,"),
        (["."], "does not load"),
        (["weights-only"], "tokenizer"),
        (["--text", "missing.txt"], "--text missing.txt cannot be read: No such file"),
        (["--text", "."], "cannot be read: Is a directory"),
        (["--text", "binary"], "is not utf-8 text"),
        (["--text", "short"], "has 2 tokens, and sequences of"),
        (["vit-h", "--text", "short"], "trains on images"),
        (["gpt2", "--length", 5000], "--length must be at most 1024"),
        (["--precision", "int4"], "--precision must be one of"),
        (["--precision", "int8,int4"], "--precision must be one of"),
        (["--against", "apex"], "--against takes eager, compile,"),
        (["--profile", "--device", "cpu"], "--profile needs a GPU"),
        (["vit-h", "--vary-lengths"], "trains on images"),
        (["--device", "gpu"], "--device gpu cannot be used"),
        (["--device", "meta"], "--device meta cannot be used"),
        (["--out", "short"], "exists already"),
        (["--out", "missing/run.jsonl"], "cannot be written"),
        (["no such model", "--out", "short", "--overwrite"], "is not a preset"),
    ],
)
def test_bad_input_gets_one_message(fusewire, arguments, message):
    Path("binary").write_bytes(b"\x89PNG\xff")
    Path("short").write_text("two words")
    models.language_model("gpt2").config.save_pretrained("weights-only")
    done = fusewire("compare", *arguments)
    assert done.status == 2
    assert message in done.err
    assert len(done.err.splitlines()) == 1
    assert Path("short").read_text() == "two words"


def test_without_transformers_it_names_the_extra(fusewire, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    done = fusewire("compare")
    assert done.status == 2
    assert "pip install 'fusewire[transformers]'" in done.err


def test_peers_precisions_lora_and_varying_lengths(fusewire):
    options = ("--against", "liger", "--precision", "none,int8", "--lora", 4, "--vary-lengths", "--out", "run.jsonl")
    done = fusewire("compare", "tiny", *QUICK, *SHORT_TEXT, *options)
    assert done.status == 0, done.err
    row = json.loads(Path("run.jsonl").read_text())
    assert row["case"] == "tiny 2x32 LoRA 4 varying lengths"
    statuses = {name: entry["status"] for name, entry in row["contenders"].items()}
    assert statuses == {"eager": "ok", "liger": "unsupported", "fusewire": "ok", "fusewire int8": "ok"}
    assert "it needs a GPU" in done.out


def test_varying_lengths_never_repeat_and_masked_batches_hide_their_labels():
    batches = TextBatches(list(range(2, 9000)), 2, 256, masked=True, vary_lengths=True)
    assert sorted(batches(step, "cpu")["input_ids"].shape[1] for step in range(16)) == list(range(136, 257, 8))
    batch = batches(0, "cpu")
    assert torch.equal(batch["input_ids"] == 1, batch["labels"] != -100)
