"""transformers' other attentions keep the fast path: eager, FlashAttention and flex."""

import pytest
import torch
from transformers.integrations import flash_attention

from tests.plan.test_mixed_blocks import LEFT
from tests.support import families, models, padding
from tests.support.padding import assert_same_step, did, twins

MODELS = [("llama", {}), ("mistral", {"sliding_window": 3}), ("gemma2", {})]


def pair(family, settings, attention, device):
    """The patched model asks for an attention whose package need not be there. The other has the same in eager."""
    settings = settings | {"attn_implementation": "eager", "use_cache": False}
    patched, plain = twins(families.language_model(family, **settings), device)
    patched.config._attn_implementation = attention
    return patched, plain


@pytest.mark.parametrize("attention", ["eager", "flash_attention_2", "flex_attention"])
@pytest.mark.parametrize(("family", "settings"), MODELS)
@pytest.mark.slow(when=lambda attention: attention == "flex_attention")  # transformers compiles its mask.
def test_padding_is_dropped(family, settings, attention, fastest):
    patched, plain = pair(family, settings, attention, fastest.device)
    for rows in (padding.RIGHT, LEFT):
        assert_same_step(patched, plain, padding.batch(rows, fastest.device))
        assert did(patched, "unpad").startswith("dropped")


@pytest.mark.parametrize("with_bounds", [False, True])
def test_flash_attentions_packed_row(with_bounds, fastest):
    patched, plain = pair(*MODELS[1], "flash_attention_2", fastest.device)
    inputs = padding.batch(["1" * 9], fastest.device)
    del inputs["attention_mask"]
    inputs["position_ids"] = torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1, 2]], device=fastest.device)
    expected = models.loss_and_gradients(plain, inputs)
    if with_bounds:
        bounds = torch.tensor([0, 5, 6, 9], dtype=torch.int32, device=fastest.device)
        inputs |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 5, "max_length_k": 5}
    torch.testing.assert_close(models.loss_and_gradients(patched, inputs), expected, rtol=1e-4, atol=2e-5)


def test_flash_attentions_sequences_begin_at_the_least_position():
    (patched, plain), inputs = pair(*MODELS[0], "flash_attention_2", "cpu"), padding.batch(["1" * 9])
    patched.gradient_checkpointing_enable()
    del inputs["attention_mask"]
    assert_same_step(patched, plain, inputs | {"position_ids": torch.tensor([[1, 2, 3, 4, 5, 1, 2, 3, 4]])})


def test_a_replaced_flash_attention_runs(monkeypatch):
    calls, (patched, _) = [], pair(*MODELS[0], "flash_attention_2", "cpu")
    patched(**padding.batch())
    monkeypatch.setattr(flash_attention, "_flash_attention_forward", lambda q, *_, **__: calls.append(q.shape) or q)
    patched(**padding.batch())
    assert calls == [(3, 11, 2, 16)] * 2


def test_eager_attention_with_kept_padding_runs_its_own_code():
    (patched, plain), inputs = pair(*MODELS[0], "eager", "cpu"), padding.batch(LEFT, labels=None)
    patched.gradient_checkpointing_enable()
    torch.testing.assert_close(patched(**inputs).logits, plain(**inputs).logits, rtol=1e-4, atol=2e-5)
