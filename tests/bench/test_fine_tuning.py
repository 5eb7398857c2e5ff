import dataclasses
import statistics
from pathlib import Path

import pytest
import torch

from fusewire.bench import compare, course, examples, kernel_kinds, models, training
from fusewire.bench.errors import UsageError
from fusewire.bench.examples import IGNORED, Example, PaddedBatches
from fusewire.bench.kernel_kinds import Kernel

CPU = torch.device("cpu")
NARROW = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 300, "head_dim": 8}
TINY = dataclasses.replace(
    models.PRESETS["chat-tiny"], config=models.PRESETS["chat-tiny"].config | NARROW, steps=2, batch_size=2, length=48
)


def batches_for(recipe):
    return examples.cut_from([3 + index % 250 for index in range(5000)], recipe)


def train(recipe, contender="eager"):
    return training.train(contender, recipe, batches_for(recipe), CPU, None, lambda loss: None)


@pytest.mark.parametrize(("name", "median", "share"), [("notebook", 200, 0.72), ("chat-full", 600, 0.47)])
def test_rows_are_log_normal_and_padded_on_the_right_with_unlabelled_prompts(name, median, share):
    batches = batches_for(dataclasses.replace(models.PRESETS[name], steps=200))
    lengths = [len(row.input_ids) for row in batches.training]
    assert statistics.median(lengths) == pytest.approx(median, rel=0.05)
    assert 16 <= min(lengths) < max(lengths) <= 2048
    assert batches.real_share() == pytest.approx(share, abs=0.02)
    batch = batches(0, CPU)
    for ids, mask, labels, length in zip(*batch.values(), lengths, strict=False):
        place = torch.arange(len(ids))
        assert torch.equal(mask.bool(), place < length)
        assert torch.equal(labels, ids.masked_fill((place < int(0.4 * length)) | (place >= length), IGNORED))


def test_the_last_pass_is_the_steady_one_and_only_real_tokens_count():
    recipe = dataclasses.replace(TINY, steps=3, accumulation=1)
    batches = PaddedBatches([Example([1] * length, [1] * length) for length in (10, 2, 30, 6, 8, 4)], [], 2)
    assert [update.start for update in course.updates(recipe)] == [0, 1, 2, 0, 1, 2, 2, 2, 2, 2]
    found = course.speed(recipe, batches, [9, 4, 2, 1, 4, 1, 1, 1, 1.2, 1.2])
    assert (found["first_pass_ms"], found["new_batches_ms"], found["step_ms"]) == (5000, 3000, 2000)
    assert found["tokens_per_second"] == 10
    assert found["spread"] == 0.2


def test_accumulating_trains_as_one_larger_batch():
    whole = train(dataclasses.replace(TINY, batch_size=4, accumulation=1))
    assert train(TINY)["losses"] == pytest.approx(whole["losses"], rel=1e-5)


def test_profiling_repeats_the_steady_updates_and_changes_no_result():
    assert course.profiled_updates(TINY) == course.updates(TINY)[2:4]
    plain = train(TINY)
    profiled = training.train("eager", TINY, batches_for(TINY), CPU, None, lambda loss: None, profile=True)
    assert (profiled["losses"], profiled["held_out_loss"]) == (plain["losses"], plain["held_out_loss"])
    assert len(profiled["update_ms"]) == len(plain["update_ms"])
    assert profiled["kernel_total_ms"] == pytest.approx(sum(profiled["kernel_ms"].values()), abs=0.01)
    assert "kernel_total_ms" not in plain


def test_kernels_that_overlap_count_once():
    kernels = [Kernel(5 * 10**6, 6 * 10**6, "a"), Kernel(0, 2 * 10**6, "a"), Kernel(10**6, 3 * 10**6, "b")]
    assert kernel_kinds.milliseconds(kernels) == {"a": 3, "b": 1}


def test_a_job_has_checkpointing_and_float32_adapters_with_dropout_on_a_bfloat16_base():
    recipe = dataclasses.replace(models.PRESETS["chat-lora"], config=TINY.config)
    model = models.with_adapters(models.build(recipe, CPU), recipe)
    assert {(p.requires_grad, p.dtype) for p in model.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    assert [module.p for module in model.modules() if isinstance(module, torch.nn.Dropout)] == [0.05] * 7
    assert model.get_base_model().model.layers[0].gradient_checkpointing


def test_a_job_in_4_bits_keeps_only_its_head_wide():
    pytest.importorskip("bitsandbytes")
    recipe = dataclasses.replace(TINY, four_bit=True)
    model = models.with_adapters(models.build(recipe, CPU), recipe)
    bases = [module.base_layer.weight for module in model.modules() if hasattr(module, "base_layer")]
    assert [(weight.dtype, weight.quant_state.quant_type) for weight in bases] == [(torch.uint8, "nf4")] * 7
    assert model.lm_head.weight.dtype is torch.float32
    with pytest.raises(UsageError, match="--four-bit freezes the model"):
        compare.prepare("tiny", CPU, Path(__file__), None, four_bit=True)


def test_recompute_adds_runs_of_ours_and_reaches_only_those(monkeypatch):
    ours = compare.prepare("chat-tiny", CPU, Path(__file__), "none,int8", recompute=True).precisions
    assert ours == {"fusewire": None, "fusewire recompute=auto": None, "fusewire recompute=auto int8": "int8"}
    asked = []
    monkeypatch.setattr(training, "patch", lambda model, **options: asked.append(options.get("recompute")))
    for name in ours:
        train(dataclasses.replace(TINY, steps=1, accumulation=1, lora=0), name)
    assert asked == [None, "auto", "auto"]


@pytest.mark.slow
def test_the_trainer_makes_the_same_updates_as_the_plain_loop():
    pytest.importorskip("trl")
    plain, through = train(TINY), train(dataclasses.replace(TINY, trainer=True))
    assert through["losses"] == pytest.approx(plain["losses"], rel=1e-4)
    assert through["held_out_loss"] == pytest.approx(plain["held_out_loss"], rel=1e-4)
