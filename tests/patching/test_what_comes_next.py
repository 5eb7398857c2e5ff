"""Fusions still run after what people do to a patched model."""

import copy

import peft
import pytest
import torch
import transformers

import fusewire as fw
from tests.patching.autograd_graph import node_names, segments_behind
from tests.support import models


def graph_of(model, device):
    return node_names(model(**models.tokens(device)).loss)


@pytest.mark.parametrize("modes", [[True], [True, False], [False, True]], ids=str)
def test_a_loaded_model_changes_its_mode(modes, tmp_path, fastest):
    pytest.importorskip("kernels")  # With it, a loaded model's `train` resets its modules' forwards.
    built = models.language_model("qwen3").to(fastest.device)
    built.save_pretrained(tmp_path)
    loaded = fw.patch(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(fastest.device))
    for mode in modes:
        loaded.train(mode)
    assert segments_behind(loaded(**models.tokens(fastest.device)).loss) == 5
    assert graph_of(loaded, fastest.device) == graph_of(fw.patch(built.train(mode)), fastest.device)


def with_lora(**options):
    def change(model):
        config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, **options)
        return peft.get_peft_model(model, config)

    return change


def resized(model):
    model.resize_token_embeddings(130, mean_resizing=False)
    return model


CHANGES = {
    "LoRA": with_lora(),
    "LoRA for a task": with_lora(task_type="CAUSAL_LM"),
    "a saved head": with_lora(task_type="CAUSAL_LM", modules_to_save=["lm_head"]),
    "saved norms": with_lora(task_type="CAUSAL_LM", modules_to_save=["input_layernorm", "norm"]),
    "merged LoRA": lambda model: with_lora()(model).merge_and_unload().requires_grad_(),
    "more tokens": resized,
    "more tokens and a saved head": lambda model: CHANGES["a saved head"](resized(model)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_first_step_after_a_change_is_fused_as_if_patched_last(change, fastest):
    def changed(model):
        torch.manual_seed(1)
        return CHANGES[change](model)

    model, batch = models.language_model("llama").to(fastest.device), models.tokens(fastest.device)
    early, late = changed(fw.patch(copy.deepcopy(model))), changed(model)
    # Before `explain` or `train`, either of which would let the patch catch up.
    first = graph_of(early, fastest.device)
    found, expected = (models.loss_and_gradients(each, batch) for each in (early, late))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-6)
    report = fw.explain(early)
    assert "linear_cross_entropy" in report.fused.values()
    # PEFT keeps the original of a saved module beside the copy that it calls.
    assert not [name for name in report.stepped_aside if not name.endswith("original_module")]
    assert report.fused == fw.explain(fw.patch(late)).fused
    assert first == graph_of(late, fastest.device)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_weights_that_are_empty_until_they_are_used(precision):
    """ZeRO-3 leaves them so, and keeps their shapes beside them."""
    whole, batch = models.language_model("qwen3"), models.tokens()
    model = copy.deepcopy(whole)
    for parameter in model.parameters():
        parameter.ds_shape, parameter.data = parameter.shape, torch.empty(0)
    for each in (model, whole):
        fw.patch(each, precision=precision, quantize_small=True)
    assert fw.explain(model) == fw.explain(whole)
    for parameter, gathered in zip(model.parameters(), whole.parameters(), strict=True):
        parameter.data = gathered.data
    torch.testing.assert_close(models.loss_and_gradients(model, batch), models.loss_and_gradients(whole, batch))
