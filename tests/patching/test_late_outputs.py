"""Beside a fused loss, the logits and an unasked cache are computed if they are read, and are then the call's own."""

import copy
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from accelerate.utils import convert_to_fp32, send_to_device

import fusewire as fw
from fusewire.patching.loss.logits import DeferredLogits
from tests.support import padding
from tests.support.padding import did
from tests.support.surroundings import assert_unchanged, decoder, gradients_of


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy


@pytest.fixture
def computed():
    with mock.patch.object(
        DeferredLogits, "computed_from", autospec=True, side_effect=DeferredLogits.computed_from
    ) as m:
        yield m


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {}),
        ("llama", {"checkpoints": False, "lora": {}}),
        ("gemma3_text", {"final_logit_softcapping": 2.0}),
        ("bert", {}),
    ],
    ids=str,
)
def test_values_and_gradients_at_every_position(family, settings, fastest):
    def script(model, inputs):
        found = []
        for _ in range(2):
            outputs = model(**inputs)
            found += outputs.logits + 0, gradients_of(model, outputs.loss + outputs.logits.square().mean())
        return found

    patched = assert_unchanged(decoder(family, **settings), script, device=fastest.device)
    assert "were read" in did(patched, "unpad")


def test_they_behave_as_a_tensor():
    def script(model, inputs):
        logits = model(**inputs).logits
        assert isinstance(logits, torch.Tensor)
        assert (logits.requires_grad, len(logits), f"{logits.shape}") == (True, 3, "torch.Size([3, 11, 99])")
        assert "tensor" in repr(logits)
        copies = pickle.loads(pickle.dumps(logits)), torch.tensor(logits.tolist()), torch.cat([logits, logits])
        logits /= 2
        return *copies, logits.detach().numpy(), logits[0, -1].argmax()

    assert_unchanged(decoder(), script)


def test_with_dropout_they_give_the_calls_own_loss(fastest):
    model, inputs = (
        fw.patch(decoder(lora={"lora_dropout": 0.3}).to(fastest.device)),
        padding.batch(device=fastest.device),
    )
    with torch.autocast(fastest.device, torch.bfloat16):
        outputs = model(**inputs)
    draws = torch.get_rng_state()
    loss = F.cross_entropy(outputs.logits[:, :-1].flatten(0, 1).float(), inputs["labels"][:, 1:].flatten())
    torch.testing.assert_close(loss, outputs.loss, rtol=2e-3, atol=0)
    assert torch.equal(draws, torch.get_rng_state())
    assert did(model, "unpad").startswith("dropped")


def step_of_fused_adamw(model):
    torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.01, fused=True).step()


@pytest.mark.parametrize(
    ("lora", "rows", "change"),
    [
        (None, ["1111"], step_of_fused_adamw),
        (None, ["1111"], lambda model: model.lm_head.weight.data[7].mul_(2)),
        ({}, padding.RIGHT, step_of_fused_adamw),
        ({}, padding.RIGHT, lambda model: model.disable_adapter_layers()),
        ({"lora_dropout": 0.3}, padding.RIGHT, lambda model: model.eval()),
        ({}, padding.RIGHT, fw.unpatch),
    ],
)
def test_after_a_change_that_they_depend_on_reading_raises(lora, rows, change):
    model = fw.patch(decoder(lora=lora))
    outputs = model(**padding.batch(rows))
    outputs.loss.backward()
    change(model)
    with pytest.raises(RuntimeError, match=r"have changed since.*fuse_loss=False"):
        outputs.logits.argmax()


def test_without_padding_they_outlast_a_change_of_the_adapters():
    def script(model, inputs):
        with model.disable_adapter():
            logits = model(**inputs).logits
        return logits + 0

    assert_unchanged(decoder(lora={}), script, ["1111"])


def test_with_unpad_the_padding_holds_the_logits_of_zeros():
    (patched, plain), inputs = padding.twins(decoder(), unpad=True), padding.batch()
    expected = plain(**inputs).logits * inputs["attention_mask"][..., None]
    for _ in range(2):
        torch.testing.assert_close(patched(**inputs).logits + 0, expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("wrapper", ["accelerate", "DDP"])
def test_wrappers_pass_them_on_uncomputed(wrapper, computed):
    def script(model, inputs):
        before = computed.call_count
        if wrapper == "DDP":
            outputs = (ddp := torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True))(**inputs)
            assert ddp.module is model
        else:
            outputs = convert_to_fp32(send_to_device(model(**inputs), "cpu"))
        assert computed.call_count == before
        return gradients_of(model, outputs.loss + outputs.logits.square().mean())

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert_unchanged(decoder(), script, ["1111"])
    finally:
        dist.destroy_process_group()
    assert computed.called


def test_accelerate_widens_them_without_computing_them(computed):
    logits = convert_to_fp32(fw.patch(decoder().bfloat16())(**padding.batch())).logits
    assert (logits.dtype, computed.called) == (torch.float32, False)
    assert (logits + 0).dtype is torch.float32


def test_a_custom_function_gets_their_gradient_or_an_error():
    def script(model, inputs, rows=slice(0, 1)):
        return gradients_of(model, Doubled.apply(model(**inputs).logits)[rows].square().mean())

    assert_unchanged(decoder(tie_word_embeddings=True), script)
    with pytest.raises(RuntimeError, match="unpad=False"):
        script(fw.patch(decoder()), padding.batch(), slice(None))


def test_a_hook_that_the_loss_would_never_call_is_refused():
    with pytest.raises(RuntimeError, match="fuse_loss=False"):
        fw.patch(decoder())(**padding.batch()).logits.retain_grad()


@pytest.mark.parametrize(("family", "settings"), [("llama", {}), ("mistral", {"sliding_window": 5})], ids=str)
def test_the_cache_that_a_model_makes_unasked_is_whole(family, settings):
    def script(model, inputs):
        outputs = model(**inputs)
        said.append(fw.explain(model).last_step.get("unpad", ""))
        (cache,) = [value for value in outputs.values() if hasattr(value, "layers")]
        return [(layer.keys + 0, layer.values + 0) for layer in cache.layers]

    said = []
    assert_unchanged(decoder(family, **settings), script)
    assert said[0].startswith("dropped")


def test_under_the_compiler():
    def script(model, inputs):
        return torch.compile(model, backend="eager")(**inputs, use_cache=False).logits.softmax(-1)

    assert_unchanged(decoder(num_hidden_layers=1), script, ["1111"])


def test_on_the_meta_device():
    inputs = {name: value.to("meta") for name, value in padding.batch(["1111"]).items() if name != "attention_mask"}
    outputs = fw.patch(copy.deepcopy(decoder()).to("meta"))(**inputs)
    assert (outputs.loss.shape, outputs.logits.shape) == ((), (1, 4, 99))
