"""What a caller may do between an evaluation and its reading of the outputs."""

import copy

import pytest
import torch

import fusewire as fw
from tests.plan.test_shared_prompts import answered
from tests.support import families, padding


def decoder(family="llama", **config):
    torch.manual_seed(0)
    return families.language_model(family, **config).eval()


def assert_same(model, script, inputs=None):
    inputs, results = inputs or padding.batch(), []
    for each in padding.twins(model):
        torch.manual_seed(1)
        results.append(script(each, copy.deepcopy(inputs)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=5e-5)


@torch.no_grad()
def test_a_hybrids_cache_after_an_evaluation_without_padding():
    def script(model, inputs):
        cache = model(**inputs).past_key_values
        return model(input_ids=inputs["input_ids"][:, :1], past_key_values=cache).logits

    assert_same(decoder("qwen3_5_text"), script, padding.batch(["1" * 8]))


@pytest.mark.parametrize("filler", [7, -100])
@torch.no_grad()
def test_tokens_that_are_edited_in_place_before_the_logits_are_read(filler):
    def script(model, inputs):
        outputs = model(**inputs)
        inputs["input_ids"][inputs["attention_mask"] == 0] = filler
        return outputs.logits + 0

    assert_same(decoder(), script)


def test_labels_that_are_edited_in_place_for_decoding():
    def script(model, inputs):
        outputs = model(**inputs)
        inputs["labels"][inputs["labels"] == -100] = 0
        return outputs.logits.detach()

    assert_same(decoder(), script)


@pytest.mark.parametrize(("dtype", "change"), [(torch.float16, 0.002), (torch.bfloat16, 0.005)])
@torch.no_grad()
def test_outputs_after_a_small_change_of_the_blocks_raise(dtype, change):
    def read(outputs):
        return outputs.logits + 0, outputs.past_key_values.layers[-1].values + 0

    model, inputs = decoder("qwen3_5_text").to(dtype), answered()
    outputs = fw.patch(model)(**inputs)
    for weight in model.model.layers.parameters():
        weight.mul_(1 + change)
    with pytest.raises(RuntimeError, match="have changed since"):
        read(outputs)


@torch.no_grad()
def test_an_evaluations_logits_outlast_a_return_to_training_with_dropout():
    def script(model, inputs):
        outputs = model(**inputs)
        model.train()
        return outputs.logits + 0

    assert_same(padding.with_lora(decoder(), lora_dropout=0.1).eval(), script)


@torch.no_grad()
def test_averaged_weights_through_functional_call():
    def script(model, inputs):
        averaged = {name: weight * 0.99 for name, weight in model.named_parameters()}
        return torch.func.functional_call(model, averaged, kwargs=inputs).logits + 0

    assert_same(decoder(), script)


def test_a_metric_in_inference_mode_reads_the_logits_first():
    def script(model, inputs):
        outputs = model(**inputs)
        with torch.inference_mode():
            outputs.logits.argmax(-1)
        (outputs.loss + outputs.logits.square().mean()).backward()
        return [weight.grad for weight in model.parameters()]

    assert_same(decoder(), script)


@torch.no_grad()
def test_the_report_describes_one_call():
    model, inputs = fw.patch(decoder()), padding.batch()
    model(**inputs)
    model(inputs["input_ids"])
    said = fw.explain(model).last_evaluation
    assert said["loss"].startswith("not fused")
    assert "neither fused" in said["unpad"]


@torch.no_grad()
def test_the_memory_of_logits_that_are_not_computed_is_not_handed_out():
    logits = fw.patch(decoder())(**padding.batch()).logits
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.utils.dlpack.to_dlpack(logits)
    assert torch.equal(torch.from_dlpack(logits), logits)
