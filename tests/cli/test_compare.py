import contextlib
import importlib.util
import json
from pathlib import Path

import pytest
import torch

from fusewire.bench import runners, stand_ins
from fusewire.bench.data import TextBatches
from tests.support import models

QUICK = ("--steps", 4, "--batch-size", 2, "--length", 32, "--device", "cpu")
# The default text takes seconds to tokenize.
SHORT_TEXT = ("--text", __file__)


def test_trains_both_to_the_same_loss(fusewire):
    done = fusewire("compare", "polynorm-tiny", *QUICK, "--out", "run.jsonl")
    assert done.status == 0, done.err
    assert "The losses agree" in done.out
    assert done.out.splitlines()[1] == "Padding: found no padding"
    assert "fusewire 4/4" in done.err
    contenders = json.loads(Path("run.jsonl").read_text())["contenders"]
    eager, ours = contenders["eager"], contenders["fusewire"]
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-4)
    assert ours["held_out_loss"] < ours["losses"][0]
    assert eager["fused_modules"] == 0
    assert ours["fused_modules"] >= 13


@pytest.fixture
def our_run_ends_with(monkeypatch):
    """Nothing is trained: every peer takes 100 ms with a spread of 5%, and ends with a loss of 2."""

    def pretend(**ours):
        def run(contender, on_step):
            figures = dict.fromkeys(["step_ms", "tokens_per_second", "peak_bytes", "first_step_seconds"], 100.0)
            found = {"status": "ok", "losses": [3.0], "held_out_loss": 2.0, "spread": 0.05, **figures}
            return found | ours if contender == "fusewire" else found

        monkeypatch.setattr(runners, "runners", lambda *_: contextlib.nullcontext(run))

    return pretend


@pytest.mark.parametrize("peers", [(), ("--no-eager", "--against", "unsloth")], ids=["eager", "another peer"])
@pytest.mark.parametrize(("loss", "status"), [(2.01, 0), (2.03, 1), (None, 1)])
def test_fails_if_the_losses_part(fusewire, our_run_ends_with, peers, loss, status):
    our_run_ends_with(held_out_loss=loss)
    done = fusewire("compare", *QUICK, *SHORT_TEXT, *peers)
    assert done.status == status
    assert ("The losses part" in done.err) == bool(status)


@pytest.mark.parametrize(("time", "spread", "warns"), [(97, 0.01, True), (90, 0.01, False), (110, 0.2, True)])
def test_warns_of_a_difference_within_either_spread(fusewire, our_run_ends_with, time, spread, warns):
    our_run_ends_with(step_ms=time, spread=spread)
    done = fusewire("compare", *QUICK, *SHORT_TEXT)
    assert f"{spread:.1%}" in done.out
    assert ("between fusewire and eager lies within the spread" in done.out) == warns


def test_a_fine_tuning_job_without_any_peer_is_saved_and_reported(fusewire, our_run_ends_with):
    our_run_ends_with(first_pass_ms=250.0, new_batches_ms=120.0, reserved_bytes=3 * 2**30)
    done = fusewire("compare", "chat-tiny", *SHORT_TEXT, "--no-eager", "--no-checkpointing", "--out", "run.jsonl")
    assert done.status == 0, done.err
    assert "the losses were not checked" in done.out
    report = fusewire("report", "run.jsonl").out
    for part in ("chat-tiny 2x4 rows LoRA 8 no checkpointing", "250 (2.50×)", "120 (1.20×)", "3.00", "tokens are real"):
        assert part in report


def test_the_kernels_time_stands_beside_the_steps(fusewire, our_run_ends_with):
    our_run_ends_with(kernel_total_ms=62.5, kernel_ms={"products": 62.5}, warm_up_seconds=12.0)
    done = fusewire("compare", *QUICK, *SHORT_TEXT)
    assert ["fusewire", "100", "100", "62.5", "1.60×"] in [line.split()[:5] for line in done.out.splitlines()]
    assert "disk caches before the first step of fusewire (12 s)" in done.out


def test_a_comparison_that_is_stopped_keeps_its_runs_and_one_that_ends_is_one_row(fusewire, monkeypatch):
    saved = {}

    def run(contender, on_step):
        saved[contender] = Path("run.jsonl").read_text()
        figures = dict.fromkeys(["step_ms", "tokens_per_second", "first_step_seconds"], 100.0)
        return {"status": "ok", "losses": [3.0], "held_out_loss": 2.0, **figures}

    monkeypatch.setattr(runners, "runners", lambda *_: contextlib.nullcontext(run))
    Path("run.jsonl").write_text("older")
    done = fusewire("compare", *QUICK, *SHORT_TEXT, "--against", "compile", "--out", "run.jsonl", "--overwrite")
    assert done.status == 0, done.err
    assert saved["fusewire"] == "older"
    row = json.loads(Path("run.jsonl").read_text())
    assert (list(row["contenders"]), row.get("unfinished")) == (["eager", "compile", "fusewire"], None)
    for during, missing in (("eager", "eager, compile"), ("compile", "compile")):
        Path("stopped.jsonl").write_text(saved[during])
        report = fusewire("report", "stopped.jsonl")
        assert report.status == 0, report.err
        assert f"stopped before it had measured {missing}." in report.out


def test_pairs_make_a_dpo_job_and_what_is_left_out_is_reported(fusewire, our_run_ends_with):
    our_run_ends_with()
    models.language_model("llama").config.save_pretrained("base")
    stand_ins.byte_tokenizer().save_pretrained("base")
    rows = "".join(f"{n},{n}+1=,{n + 1},{n or ''},checked twice\n" for n in range(20))
    Path("sums.csv").write_text("id,prompt,chosen,rejected,notes\n" + rows)
    command = ("compare", "base", "--data", "sums.csv", "--ignore-fields", "notes", *QUICK)
    done = fusewire(*command, "--out", "run.jsonl")
    assert done.status == 0, done.err
    assert json.loads(Path("run.jsonl").read_text())["case"] == "base 2 pairs DPOTrainer"
    for shown in (done.out, fusewire("report", "run.jsonl").out):
        assert "Passed over: 1 of 20 records, without an answer" in shown
        assert "Fields that were not read: id." in shown
    assert "the plain loop has no DPO" in fusewire(*command, "--no-trainer").err


@pytest.mark.slow
def test_trains_a_peft_folder_on_prompts_and_completions(fusewire):
    peft = pytest.importorskip("peft")
    base = models.language_model("llama")
    base.resize_token_embeddings(300, mean_resizing=False)
    base.save_pretrained("base")
    stand_ins.byte_tokenizer().save_pretrained("base")
    base.name_or_path = "base"
    peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).save_pretrained("adapters")
    Path("sums.csv").write_text("prompt,completion\n" + "".join(f"{n**3}+1=,{n**3 + 1}\n" for n in range(40)))
    done = fusewire("compare", "adapters", "--data", "sums.csv", *QUICK, "--against", "unsloth", "--out", "run.jsonl")
    assert done.status == 0, done.err
    row = json.loads(Path("run.jsonl").read_text())
    eager, unsloth, ours = row["contenders"].values()
    assert row["fine_tuning"]["real_share"] < 1
    assert ours["losses"] == pytest.approx(eager["losses"], rel=1e-4)
    assert ours["losses"][4] < ours["losses"][0], "the second pass meets the first batch again"
    assert unsloth["status"] == "unsupported"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["no such model"], "is not a preset (tiny,"),
        (["."], "does not load"),
        (["weights-only"], "tokenizer"),
        (["--text", "missing.txt"], "--text missing.txt cannot be read: No such file"),
        (["--text", "."], "cannot be read: Is a directory"),
        (["--text", "binary"], "is not UTF-8 text"),
        (["--text", "short"], "has 2 tokens, and sequences of"),
        (["vit-h", "--text", "short"], "trains on images"),
        (["gpt2", "--length", 5000], "--length must be at most 1024"),
        (["--precision", "int4"], "--precision must be one of"),
        (["--precision", "int8,int4"], "--precision must be one of"),
        (["--against", "apex"], "--against takes eager, compile,"),
        (["--profile", "--device", "cpu"], "--profile needs a GPU"),
        (["vit-h", "--vary-lengths"], "trains on images"),
        (["--data", "short"], "--data needs a model with a tokenizer"),
        (["weights-only", "--data", "short"], "short has neither JSON records nor a header"),
        (["--ignore-fields", "notes"], "--ignore-fields names fields of the records in --data"),
        (["--data", "short", "--text", "short"], "pass one of them"),
        (["adapters"], "the adapters in adapters belong to './gone', which does not load"),
        (["adapters", "--lora", 4], "holds adapters already"),
        (["tiny", "--trainer"], "--trainer needs a fine-tuning preset (notebook,"),
        (["chat-tiny", "--vary-lengths"], "whose lengths vary already"),
        (["dpo", "--no-trainer"], "the plain loop has no DPO"),
        (["grpo", "--batch-size", 1], "compares at least 2"),
        (["--recompute", "always"], "--recompute takes auto"),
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
    Path("adapters").mkdir()
    Path("adapters/adapter_config.json").write_text('{"base_model_name_or_path": "./gone"}')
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


@pytest.mark.slow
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
