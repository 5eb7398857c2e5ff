"""A sequence classifier that reads one position of each row drops its padding."""

import pytest
import torch
import transformers

import fusewire as fw
from fusewire.patching.match.pooling import pooling_of
from tests.support import models, padding
from tests.support.padding import did
from tests.support.surroundings import assert_unchanged, gradients_of

LEFT = ("11111111111", "00000001111", "00001111111")
DROPPED = "dropped 11 of 33 positions"


def reward_model(family="llama"):
    config = models.language_model(family, initializer_range=0.15, use_cache=False).config
    config.num_labels, config.pad_token_id = 1, 0
    return transformers.AutoModelForSequenceClassification.from_config(config).train()


def rewards(model, inputs, pads=True, **more):
    mask = inputs["attention_mask"]
    outputs = model(inputs["input_ids"] * mask if pads else inputs["input_ids"], attention_mask=mask, **more)
    return outputs.logits, gradients_of(model, outputs.get("loss", outputs.logits.square().sum()))


@pytest.mark.parametrize(("family", "rows"), [("llama", padding.RIGHT), ("llama", LEFT), ("gpt2", padding.RIGHT)])
def test_rewards_and_gradients(family, rows, fastest):
    patched = assert_unchanged(reward_model(family), rewards, rows, fastest.device)
    assert did(patched, "unpad") == DROPPED


def test_with_labels_in_evaluation_and_with_an_adapter():
    model = padding.with_lora(reward_model(), task_type="SEQ_CLS").eval()
    patched = assert_unchanged(model, lambda model, inputs: rewards(model, inputs, labels=torch.ones(3)))
    assert fw.explain(patched).last_evaluation["unpad"] == DROPPED


def test_a_last_token_under_the_mask_keeps_the_padding():
    patched = assert_unchanged(reward_model(), lambda model, inputs: rewards(model, inputs, pads=False))
    assert "from a padded position" in did(patched, "unpad")


def with_pooling_hook(model):
    model.score.register_forward_hook(lambda module, inputs, scores: scores + scores.mean(1, keepdim=True))


def with_loss_of_all_positions(model):
    model.loss_function = lambda logits, **_: logits.square().mean()


def with_forward_that_averages(model):
    def forward(input_ids, attention_mask, labels):
        hidden = model.model(input_ids, attention_mask=attention_mask).last_hidden_state
        return transformers.modeling_outputs.SequenceClassifierOutput(logits=model.score(hidden).mean(1))

    model.forward = forward


@pytest.mark.parametrize("change", [with_pooling_hook, with_loss_of_all_positions, with_forward_that_averages])
def test_code_that_reads_other_positions_keeps_the_padding(change):
    def script(model, inputs):
        change(model)
        return rewards(model, inputs, labels=torch.ones(3))

    assert did(assert_unchanged(reward_model(), script), "unpad").startswith("kept")


def test_the_proof_is_of_the_function(monkeypatch):
    kind = transformers.LlamaForSequenceClassification
    assert pooling_of(kind) is not None
    assert pooling_of(transformers.LlamaForTokenClassification) is None
    assert pooling_of(transformers.BertForSequenceClassification) is None
    monkeypatch.setattr(kind, "forward", lambda self, **inputs: self.score(self.model(**inputs)[0]).mean(1))
    assert pooling_of(kind) is None
