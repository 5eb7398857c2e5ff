"""`explain` opens with the verdict, and one warning says if the first steps are not fast."""

import copy
import sys
import warnings

import pytest
import torch
import transformers
from torch import nn

import fusewire as fw
from fusewire.patching import first_steps, report
from tests.support import architectures, padding
from tests.support.surroundings import decoder

FULL = ("1111", "1111")


def by_loss(model, batch):
    return model(**batch).loss


def by_logits(model, batch):
    return model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits.sum()


def warnings_by_step(model, loss_of=by_loss, rows=padding.RIGHT, steps=4):
    found = []
    for _ in range(steps):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            loss_of(model, padding.batch(rows)).backward()
        found.append([str(each.message) for each in caught if str(each.message).startswith("fusewire")])
    return found


def only_warning(model, *arguments, step=0, **keywords):
    found = warnings_by_step(model, *arguments, **keywords)
    assert [len(each) for each in found] == [index == step for index in range(len(found))]
    return found[step][0]


def test_the_report_opens_with_the_verdict():
    model = fw.patch(decoder(lora={}, checkpoints=False))
    assert repr(fw.explain(model)).startswith("Padding, graphs and recomputation: none, since no training step")
    assert not any(warnings_by_step(model))
    found = fw.explain(model)
    dropped, graphs, recomputed, fused, more = repr(found).splitlines()[:5]
    assert dropped == "Padding: dropped 11 of 33 positions"
    assert graphs == f"Graphs: {found.last_step['graphs']}"
    assert recomputed == "Recomputation: 2 blocks recompute everything"
    assert {"linear_cross_entropy", "swiglu_mlp ×2"} <= set(fused.removeprefix("Fused: ").split(", "))
    assert more.startswith('For more: If there is memory to spare, recompute="auto"')
    assert list(found.last_step) == ["unpad", "graphs", "recompute"]


def test_what_stepped_aside_does_not_count_as_fused():
    model = fw.patch(decoder(), unpad=True)
    assert not any(warnings_by_step(model, by_logits))
    *_, fused = fw.explain(model).verdict
    assert "linear_cross_entropy" not in fused
    assert fused.endswith("modules stepped aside")


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_kept_padding_is_warned_of_once_with_its_cause_and_the_way_out(attention):
    model = decoder()
    model.set_attn_implementation(attention)
    warning = only_warning(fw.patch(model), by_logits)
    assert "The padding was kept: the loss is neither fused nor TRL's" in warning
    assert warning.count("unpad=True") == 1
    assert "pass unpad=True" in fw.explain(model).verdict[-1]


def test_unpad_is_not_offered_where_it_would_not_help():
    model = fw.patch(decoder(checkpoints=False))
    for block in model.model.layers:
        block._gradient_checkpointing_func = lambda function, *arguments: function(*arguments)
    warning = only_warning(model)
    assert "checkpoints with a function or with settings of its own" in warning
    assert "unpad=True" not in warning


def test_reading_the_logits_is_warned_of_when_the_padding_comes_back():
    def reading(model, batch):
        outputs = model(**batch)
        outputs.logits.argmax(-1)
        return outputs.loss

    assert "logits or cache were read" in only_warning(fw.patch(decoder()), reading, step=1)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(("rows", "options"), [(FULL, {}), (FULL, {"unpad": True}), (padding.RIGHT, {"unpad": False})])
def test_no_warning_without_padding_or_if_it_is_to_be_kept(rows, options, attention):
    model = decoder()
    model.set_attn_implementation(attention)
    assert not any(warnings_by_step(fw.patch(model, **options), by_logits, rows))


def test_passes_that_do_not_train_leave_the_warning_to_the_first_that_does():
    model, batch = fw.patch(decoder()), padding.batch()
    for _ in range(2):
        by_logits(model.eval(), batch)
        with torch.no_grad():
            by_logits(model.train(), batch)
    assert "padding was kept" in only_warning(model, by_logits)


def test_a_new_patch_and_a_copy_are_looked_at_anew_but_new_adapters_are_not():
    model = fw.patch(decoder())
    only_warning(model, by_logits)
    only_warning(copy.deepcopy(model), by_logits)
    only_warning(fw.patch(model), by_logits)
    assert not any(warnings_by_step(padding.with_lora(model), by_logits))


def test_options_without_effect_share_the_one_warning():
    model = fw.patch(nn.Sequential(architectures.MlpBlock()), recompute="auto", quantize_small=True)
    warning = only_warning(model, lambda model, _: model(torch.randn(3, 32)).sum())
    assert 'recompute="auto" had no effect: the patch covers no module with a transformers config' in warning
    assert "quantize_small=True had no effect" in warning
    assert "padding" not in warning


def test_a_precision_is_warned_of_only_if_no_layer_ran_in_it():
    model = fw.patch(decoder(), precision="int8", quantize_small=True)
    assert not any(warnings_by_step(model, rows=FULL, steps=1))
    fw.patch(model, precision="int8", quantize_small=True).model.eval()
    assert 'precision="int8" had no effect: 8 bits apply in training mode only' in only_warning(model, rows=FULL)


def test_later_steps_are_not_looked_at(monkeypatch):
    model = fw.patch(decoder())
    warnings_by_step(model, steps=2)
    monkeypatch.delattr(report, "step_of")
    monkeypatch.delattr(first_steps, "_is_full")
    assert not any(warnings_by_step(model))


def test_the_warning_comes_late_rather_than_wait_for_the_device(monkeypatch):
    model, answers = fw.patch(decoder()), iter([False, False, False, True, True])
    monkeypatch.setattr(first_steps.HostCopy, "is_ready", lambda _: next(answers))
    assert "padding was kept" in only_warning(model, by_logits, step=3, steps=5)


@pytest.mark.gpu
def test_looking_at_the_mask_does_not_wait_for_the_gpu():
    mask = padding.batch(device="cuda")["attention_mask"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        check = first_steps._is_full(mask)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert check.is_ready()
    assert not check.get()


def test_a_listener_gets_the_verdict_once(monkeypatch):
    heard = []
    monkeypatch.setattr(first_steps, "listeners", {lambda lines: heard.append(lines[0])})
    warnings_by_step(fw.patch(decoder()))
    assert heard == ["Padding: dropped 11 of 33 positions"]


@pytest.mark.parametrize(
    ("version", "is_named"), [("4.57.6", True), ("5.3.0", True), ("5.4.0", False), ("5.10.1", False)]
)
def test_the_reason_names_a_transformers_that_is_too_old(version, is_named, monkeypatch):
    model = fw.patch(decoder(), skip="model.layers.*")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    warning = only_warning(model, steps=1)
    assert (f"transformers {version} is older than 5.4" in padding.did(model, "unpad")) == is_named
    assert (version in warning) == ("upgrade transformers" in warning) == is_named


def test_under_label_smoothing_the_way_out_is_unpad(tmp_path, monkeypatch):
    """`Trainer` then takes the labels away, and computes the loss from the logits."""
    from accelerate.state import AcceleratorState

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # Trainer may leave its choice there.
    batch, model = padding.batch(), decoder()
    rows = [{name: column[row] for name, column in batch.items()} for row in range(3)]
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}

    def trained(model):
        arguments = transformers.TrainingArguments(tmp_path, max_steps=2, label_smoothing_factor=0.1, **quiet)
        try:
            return transformers.Trainer(model, arguments, train_dataset=rows).train().training_loss
        finally:
            AcceleratorState._reset_state(True)

    kept, dropped = fw.patch(copy.deepcopy(model)), fw.patch(copy.deepcopy(model), unpad=True)
    with pytest.warns(UserWarning, match="padding was kept.*pass unpad=True"):
        trained(kept)
    assert "pass unpad=True" in fw.explain(kept).verdict[-1]
    assert trained(dropped) == pytest.approx(trained(model), rel=1e-5)
    assert fw.explain(dropped).verdict[0].startswith("Padding: dropped")
