"""The fused loss of a patched model: the model's own value, whatever it does on the way there."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import fusewire as fw
from fusewire.patching.loss.late import LateTensor
from tests.support import architectures, models


def both(model, batch):
    expected = models.loss_and_gradients(model, batch)
    torch.testing.assert_close(models.loss_and_gradients(fw.patch(model), batch), expected, rtol=1e-4, atol=2e-6)
    return fw.explain(model).stepped_aside


@pytest.mark.parametrize(
    "extra",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(7)},
        {"shift_labels": torch.arange(18).view(2, 9) % 5, "ignore_index": 3},
        {"position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 0, 1, 2]] * 2), "use_cache": False},
        {"attention_mask": torch.tensor([[1] * 9, [1] * 5 + [0] * 4])},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_the_models_own_options(extra):
    assert not both(models.language_model("llama"), models.tokens() | extra)


def test_a_tight_cap_on_the_logits():
    assert not both(models.language_model("gemma2", final_logit_softcapping=0.05), models.tokens())


def _masked_in_place(logits):
    view = logits[:, 1:]
    logits[..., 0] = -5.0
    view /= 2
    return logits


@pytest.mark.parametrize(
    ("finish", "fused"),
    [
        (lambda z: 0.3 * z.float().contiguous(), True),
        (lambda z: torch.tanh(z / 2) * 5 / 3, True),
        (lambda z: z[..., :, :].flatten(0, 1).to(z.device).reshape((2, 9, 99)), True),
        (lambda z: z.tanh().tanh(), False),
        (lambda z: -z * -2, False),
        (lambda z: z * torch.tensor(2.0) + 1, False),
        (lambda z: z.log_softmax(-1), False),
        (lambda z: torch.cat([z[:1], z[1:]]), False),
        (lambda z: z.view(2, 99, 9).view(2, 9, 99), False),
        (lambda z: z.half().float(), False),
        (_masked_in_place, False),
    ],
)
def test_whatever_happens_to_the_logits(finish, fused):
    model, batch = architectures.LanguageModel(architectures.PlainBlock, finish), models.tokens()
    assert (not both(model, batch)) == fused
    assert isinstance(model(**batch)[0], LateTensor) == fused


def test_logits_read_without_gradients_do_not_cut_the_loss_off():
    def finish(logits):
        with torch.no_grad():
            assert logits.argmax(-1).shape == (2, 9)
        return logits

    both(architectures.LanguageModel(architectures.PlainBlock, finish), models.tokens())


def test_a_custom_autograd_function_never_loses_its_gradient_silently():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, logits):
            return logits + logits

    model = fw.patch(architectures.LanguageModel(architectures.PlainBlock, Doubled.apply))
    with pytest.raises(RuntimeError, match=r"custom autograd function.*fuse_loss=False"):
        model(**models.tokens())


def test_logits_are_right_in_evaluation_without_labels_or_on_request():
    model, batch = models.language_model("llama"), models.tokens()
    expected = model(**batch).logits
    torch.testing.assert_close(fw.patch(model)(batch["input_ids"]).logits, expected)
    torch.testing.assert_close(model.eval()(**batch).logits, expected)
    torch.testing.assert_close(fw.patch(model.train(), fuse_loss=False)(**batch).logits, expected)
    torch.testing.assert_close(fw.patch(model, skip="lm_head")(**batch).logits, expected)
    torch.testing.assert_close(fw.patch(model)._replicate_for_data_parallel()(**batch).logits, expected)


def test_tuples_and_positional_labels():
    model, ids = fw.patch(models.language_model("llama")), models.tokens()["input_ids"]
    loss, logits, *_ = model(ids, None, None, None, None, ids, return_dict=False)
    assert loss.requires_grad
    assert isinstance(logits, LateTensor)


def test_a_hook_on_the_head_gets_the_logits():
    model = models.language_model("bert")
    model.cls.predictions.register_forward_hook(lambda module, args, logits: logits * isinstance(logits, torch.Tensor))
    assert both(model, models.tokens())[""] == "predictions has a hook"


def test_a_loss_function_of_the_users_own_gets_the_logits():
    model = models.language_model("llama")
    model.loss_function = lambda logits, **_: logits.square().mean()
    assert "loss function of its own" in both(model, models.tokens())[""]


def test_resized_embeddings():
    model, batch = models.language_model("gpt2"), models.tokens()
    patched = fw.patch(copy.deepcopy(model))
    for resized in (model, patched):
        torch.manual_seed(1)
        resized.resize_token_embeddings(130, mean_resizing=False)
    torch.testing.assert_close(*(models.loss_and_gradients(m, batch) for m in (patched, model)), rtol=1e-4, atol=2e-6)


def test_a_classifier_keeps_its_logits():
    model = transformers.AutoModelForSequenceClassification.from_config(models.language_model("bert").config)
    outputs = fw.patch(model)(models.tokens()["input_ids"], labels=torch.tensor([0, 1]))
    assert outputs.logits.shape == (2, 2)


def test_a_failed_forward_leaves_the_head_as_it_was():
    model = fw.patch(models.language_model("llama"))
    with pytest.raises(IndexError):
        model(**models.tokens() | {"labels": torch.full((2, 9), 99)})
    assert isinstance(model.lm_head(torch.ones(32)), torch.Tensor)


class Wrapped(nn.Module):
    """Hands its head and its loss to `part`."""

    def __init__(self, part):
        super().__init__()
        self.embedding, self.head, self.criterion = nn.Embedding(99, 8), nn.Linear(8, 99), nn.CrossEntropyLoss()
        self.part = part

    def loss(self, logits, labels):
        return self.criterion(logits.view(-1, 99), labels.view(-1))

    def forward(self, input_ids, labels):
        return None, self.part(self, self.embedding(input_ids) * 2, labels)


def _checkpointed(model, hidden, labels):
    return checkpoint(lambda hidden: model.loss(model.head(hidden), labels), hidden, use_reentrant=False)


def _with_new_data(model, hidden, labels):
    logits = model.head(hidden)
    logits.data = logits.data * 3
    return model.loss(logits, labels)


def _with_a_changed_input(model, hidden, labels):
    logits = model.head(hidden)
    hidden += 1
    return model.loss(logits, labels)


def _with_a_late_hook(model, hidden, labels):
    loss = model.loss(logits := model.head(hidden), labels)
    logits.register_hook(torch.neg)
    return loss


@pytest.mark.parametrize("part", [_checkpointed, _with_new_data])
def test_a_checkpointed_head_and_replaced_data(part):
    assert both(Wrapped(part), models.tokens())


def test_an_input_changed_after_the_head():
    model, batch = Wrapped(_with_a_changed_input), models.tokens()
    with torch.autocast("cpu"):
        torch.testing.assert_close(model(**batch)[1], fw.patch(model)(**batch)[1], rtol=1e-2, atol=0)
    with pytest.raises(RuntimeError, match=r"in place.*fuse_loss=False"):
        model(**batch)


def test_a_hook_that_comes_too_late_is_never_lost_silently():
    with pytest.raises(RuntimeError, match=r"register_hook.*fuse_loss=False"):
        fw.patch(Wrapped(_with_a_late_hook))(**models.tokens())


def test_a_head_is_found_past_a_table_of_positions():
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "num_mel_bins": 4, "max_source_positions": 5}
    heads = {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "pad_token_id": 0, "decoder_start_token_id": 1}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(vocab_size=99, **sizes, **heads))
    assert not both(model, {"input_features": torch.randn(2, 4, 10), "labels": models.tokens()["labels"]})
    assert fw.explain(model).fused["proj_out"] == "head of a fused loss"
