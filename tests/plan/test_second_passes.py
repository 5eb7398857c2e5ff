"""A checkpoint's second pass repeats its first, dropout does not depend on the route, and gradients have gradients."""

import contextlib

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.nn.modules.module import register_module_forward_hook
from torch.utils.flop_counter import FlopCounterMode

import fusewire as fw
from fusewire.plan import attention_step, span
from tests.support import models, padding
from tests.support.replaying import DEVICE, REPLAYED, batch, replays, warmed  # noqa: F401
from tests.support.surroundings import assert_unchanged, decoder, gradients_of


def looking_hook(model):
    layer = next(module for name, module in model.named_modules() if name.endswith("up_proj"))
    return layer.register_forward_hook(lambda *_: None)


OBSERVERS = {
    "a hook": looking_hook,
    "a global hook": lambda model: register_module_forward_hook(lambda *_: None),
    "a dispatch mode": lambda model: FlopCounterMode(display=False),
}


def checkpointed(how):
    if not how.startswith("wrapper"):
        return decoder(lora={"lora_dropout": 0.3}, checkpoints="reentrant" in how)
    model = decoder(lora={"lora_dropout": 0.3}, use_cache=False)
    model.enable_input_require_grads()
    layers, kind = (
        model.get_decoder().layers,
        CheckpointImpl.REENTRANT if "reentrant" in how else CheckpointImpl.NO_REENTRANT,
    )
    for index, block in enumerate(layers):
        layers[index] = checkpoint_wrapper(block, kind)
    return model


@pytest.mark.parametrize("how", ["own", "own, reentrant", "wrapper", "wrapper, reentrant"])
@pytest.mark.parametrize("observer", OBSERVERS)
def test_an_observer_may_come_or_go_between_the_passes(observer, how):
    """Of two forward passes that await their backward, one is observed. Observing backward changes nothing."""
    model, inputs, found = fw.patch(checkpointed(how)), padding.batch(), []
    for observes_backward in (False, True):
        torch.manual_seed(2)
        with OBSERVERS[observer](model):
            loss = model(**inputs).loss
        loss = loss + model(**inputs).loss
        with OBSERVERS[observer](model) if observes_backward and "mode" not in observer else contextlib.nullcontext():
            found.append(gradients_of(model, loss))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("how", ["own", "wrapper", "wrapper, reentrant"])
def test_evaluation_mode_may_come_between_the_passes(how):
    model, inputs, found = fw.patch(checkpointed(how)), padding.batch(), []
    for is_training in (True, False):
        torch.manual_seed(2)
        loss = model.train()(**inputs).loss
        found.append(gradients_of(model.train(is_training), loss))
    torch.testing.assert_close(*found)


DROPOUTS = [
    {"lora": {"lora_dropout": 0.2}},
    {"attention_dropout": 0.2},
    {"family": "gpt2", "resid_pdrop": 0.2, "attn_pdrop": 0.2},
]


@pytest.mark.parametrize("settings", DROPOUTS, ids=str)
def test_one_seed_gives_one_loss_with_and_without_gradients(settings, fastest):
    model = fw.patch(decoder(checkpoints=False, **settings).to(fastest.device))
    inputs, losses = padding.batch(device=fastest.device), []
    for has_gradients in (True, False):
        torch.manual_seed(2)
        with torch.set_grad_enabled(has_gradients):
            losses.append(model(**inputs).loss)
    torch.testing.assert_close(*losses)


@pytest.mark.parametrize("checkpoints", [None, False])
@pytest.mark.parametrize("family", ["qwen3", "gpt2", "bert"])
def test_a_gradient_penalty_and_batched_gradients(family, checkpoints):
    def script(model, inputs):
        loss, weights = model(**inputs).loss, list(model.parameters())[2:6]
        batched = torch.autograd.grad(loss, weights, torch.tensor([1.0, 2.0]), True, is_grads_batched=True)
        penalty = sum(each.square().sum() for each in torch.autograd.grad(loss, weights, create_graph=True))
        return batched, gradients_of(model, loss + penalty)

    # Only the attention in plain operations has a second derivative. Switching the others off would end the unpadding.
    plain = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with plain, pytest.MonkeyPatch.context() as patched:
        patched.setattr(torch.backends.cuda, "flash_sdp_enabled", lambda: True)
        model = assert_unchanged(decoder(family, checkpoints=checkpoints), script)
    assert padding.did(model, "unpad").startswith("dropped")


@pytest.mark.usefixtures("replays")
@pytest.mark.parametrize("options", [{"lora": {"lora_dropout": 0.3}}, {"family": "phi3", "resid_pdrop": 0.3}], ids=str)
def test_create_graph_gives_the_gradients_of_the_same_masks(options, monkeypatch):
    monkeypatch.setattr(span, "_MOST_GRADIENT_BYTES", 1)
    both, inputs = warmed(**options), batch()
    for model in both:
        weights, found = [weight for weight in model.parameters() if weight.requires_grad], []
        for create_graph in (False, True):
            torch.manual_seed(2)
            gradients = torch.autograd.grad(model(**inputs).loss, weights, create_graph=create_graph)
            found.append(torch.cat([each.flatten().float() for each in gradients]))
        assert found[1].requires_grad
        assert (found[0] - found[1]).norm() < (0.05 if DEVICE == "cuda" else 1e-4) * found[0].norm()
    assert padding.did(both[0], "graphs") == REPLAYED


@pytest.mark.usefixtures("replays")
def test_rows_of_one_token_each():
    (model, plain), inputs = warmed(), padding.batch(["10"] * 128, DEVICE)
    # Rows whose positions differ share nothing.
    inputs["position_ids"] = torch.arange(128, device=DEVICE)[:, None] + torch.arange(2, device=DEVICE)
    inputs["shift_labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    found, expected = (padding.flat(models.loss_and_gradients(m, inputs)) for m in (model, fw.unpatch(plain)))
    assert (found - expected).norm() < (0.05 if DEVICE == "cuda" else 1e-4) * expected.norm()
    assert padding.did(model, "unpad").startswith("dropped 128 of 256 positions")


@pytest.mark.gpu
@pytest.mark.needs("graphs")
def test_another_flash_attention_is_not_called_directly(monkeypatch):
    x = torch.empty(0, device="cuda")
    assert attention_step.has_flash(x, torch.float16, 64)
    monkeypatch.setattr("torch.nn.attention._registry._FLASH_ATTENTION_ACTIVE", ("FA3", None))
    assert not attention_step.has_flash(x, torch.float16, 64)
