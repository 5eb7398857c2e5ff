"""Checkpointed blocks keep their inputs in host memory. Without a GPU, the host stands in for both sides."""

import copy
import gc
import inspect
from unittest import mock

import pytest
import torch
import transformers
from torch.autograd.graph import save_on_cpu

import fusewire as fw
from fusewire.ops import mlp_tiles
from fusewire.plan import plain_attention
from fusewire.runtime import memory, offload
from tests.support import families, models, padding
from tests.support.padding import assert_same_step, did, twins
from tests.support.replaying import DEVICE

LAYERS = 4
OFFLOADED = f"{LAYERS} blocks recompute everything, {LAYERS} blocks offload their inputs to the host"
pytestmark = pytest.mark.usefixtures("offloads", "fastest")


def decoder(family="llama", checkpoints=True, **settings):
    model = families.language_model(family, num_hidden_layers=LAYERS, use_cache=False, **settings)
    if checkpoints:
        model.gradient_checkpointing_enable()
    return model


def batch():
    return padding.of_lengths(40, 9, 23, device=DEVICE)


def parked():
    return [each for each in gc.get_objects() if type(each) is offload._Parked]


def on_the_device():
    return sum(each._tensor is not None for each in parked() if len(each._shape) == 3)


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text", "qwen3_moe"])
@pytest.mark.slow(when=lambda family: family.startswith("qwen"))
def test_the_unpatched_gradients(family, monkeypatch):
    monkeypatch.setattr(offload, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(mlp_tiles, "_rows_in_a_tile", lambda *arguments: 16)
    # A delta net's first outputs can be nearly zero. With a small eps, their norm magnifies eager's rounding and ours.
    settings = {"layer_types": None, "rms_norm_eps": 1e-2} if family == "qwen3_5_text" else {}
    patched, plain = twins(decoder(family, **settings), DEVICE, offload=True)
    assert_same_step(patched, plain, batch())
    assert did(patched, "recompute") == OFFLOADED
    assert did(patched, "unpad").startswith("dropped")


def test_long_full_rows_attend_with_half_of_the_heads_at_a_time(monkeypatch):
    monkeypatch.setattr(plain_attention, "_LEAST_HALVED", 16)
    patched, plain = twins(decoder(num_attention_heads=4, num_key_value_heads=2), DEVICE, offload=True, graphs=False)
    with mock.patch.object(plain_attention, "attend_in_halves", side_effect=plain_attention.attend_in_halves) as halves:
        assert_same_step(patched, plain, padding.of_lengths(20, 20, device=DEVICE))
    assert halves.call_count >= LAYERS  # On a GPU, a rehearsal adds one.


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_with_dropout_the_same_bits_as_without_offloading(dtype):
    model, inputs, results = padding.with_lora(decoder().to(DEVICE, dtype), lora_dropout=0.3, r=16), batch(), []
    for option in (False, True):
        torch.manual_seed(1)
        results.append(models.loss_and_gradients(fw.patch(model, offload=option, graphs=False), inputs))
    torch.testing.assert_close(*results, rtol=0, atol=0 if dtype is torch.float32 and DEVICE == "cpu" else 1e-4)
    assert did(model, "recompute") == OFFLOADED


def test_each_input_leaves_and_comes_back_one_block_ahead():
    gc.collect()
    model, counts = fw.patch(decoder().to(DEVICE), offload=True), []
    for block in model.model.layers:
        block.mlp.up_proj.weight.register_hook(lambda grad: counts.append(on_the_device()))
    loss = model(**batch()).loss
    assert (len(parked()), on_the_device()) == (LAYERS, 1)
    loss.backward()
    assert counts == [1, 1, 1, 0]
    assert not parked()
    assert offload._Pinned.now == 0


def test_a_retained_graph_a_second_derivative_and_a_forward_without_backward():
    both, inputs, results = twins(decoder(attn_implementation="eager"), DEVICE, offload=True), batch(), []
    for model in both:
        loss, weights = model(**inputs).loss, list(model.parameters())
        model(**inputs)
        first, second = (torch.autograd.grad(loss, weights, retain_graph=True) for _ in range(2))
        norm = sum(grad.square().sum() for grad in torch.autograd.grad(loss, weights, create_graph=True))
        results.append((first, second, torch.autograd.grad(norm, weights)))
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    del loss, norm
    gc.collect()
    assert not parked()


def test_an_input_that_is_changed_in_place_is_noticed():
    model = fw.patch(decoder().to(DEVICE), offload=True)
    embeddings = torch.randn(2, 16, 32, device=DEVICE, requires_grad=True) * 1
    model.model.layers[0].register_forward_hook(
        lambda module, args, result: args[0].detach().zero_()[:0].sum() + result
    )
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model.model(inputs_embeds=embeddings).last_hidden_state.sum().backward()


@pytest.mark.parametrize("checkpoints", [True, False])
@pytest.mark.parametrize("option", [None, False])
def test_save_on_cpu_keeps_the_fast_path(option, checkpoints):
    patched, plain = twins(decoder(checkpoints=checkpoints), DEVICE, offload=option)
    with save_on_cpu(pin_memory=True):
        assert_same_step(patched, plain, batch())
    assert did(patched, "unpad").startswith("dropped")
    assert (did(patched, "recompute") == OFFLOADED) == (option is None)


def test_other_hooks_still_see_every_saved_tensor():
    patched, plain = twins(decoder(checkpoints=False), DEVICE)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        assert_same_step(patched, plain, batch())
    assert "is watching every operation" in did(patched, "unpad")


def test_transformers_offloaded_checkpoints_keep_the_fast_path(monkeypatch):
    if DEVICE == "cpu":  # The unpatched model would ask for pinned memory.
        monkeypatch.setattr(transformers.modeling_utils, "save_on_cpu", lambda **options: save_on_cpu(), raising=False)
    enable = getattr(transformers.PreTrainedModel, "activation_checkpointing_enable", None)
    enable = enable or transformers.PreTrainedModel.gradient_checkpointing_enable
    if "offload" not in inspect.signature(enable).parameters:
        pytest.skip("this transformers does not offload")
    enable(plain := decoder(checkpoints=False), offload=True)
    patched, plain = twins(plain, DEVICE)
    assert_same_step(patched, plain, batch())
    assert did(patched, "recompute") == OFFLOADED
    assert did(patched, "unpad").startswith("dropped")


def test_blocks_that_run_as_usual_offload_too():
    plain = decoder()
    plain.model.layers[1].mlp.act_fn.register_forward_hook(lambda *arguments: None)
    patched, plain = twins(plain, DEVICE, offload=True)
    assert_same_step(patched, plain, batch())
    assert did(patched, "recompute").endswith(f"{LAYERS} blocks offload their inputs to the host")


@pytest.mark.parametrize("recompute", [None, "auto"])
@pytest.mark.parametrize(
    ("option", "on_device", "on_host", "expected"),
    [(None, 2**36, 2**36, False), (None, 0, 2**36, True), (None, 0, 0, False), (False, 0, 2**36, False)],
)
def test_by_default_only_a_batch_that_would_not_fit(option, on_device, on_host, expected, recompute, monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 2**20)
    monkeypatch.setattr(memory, "free_bytes", lambda device: on_device)
    monkeypatch.setattr(offload, "room_on_host", lambda: on_host)
    patched, plain = twins(decoder(), DEVICE, offload=option, recompute=recompute, graphs=False)
    assert_same_step(patched, plain, batch())
    assert (did(patched, "recompute") == OFFLOADED) == expected


def test_a_model_without_a_head_does_not_offload_for_its_logits(monkeypatch):
    monkeypatch.setattr(memory, "capacity", lambda device: 2**20)
    monkeypatch.setattr(memory, "free_bytes", lambda device: 2**23)
    model = fw.patch(decoder(vocab_size=20_000).model.to(DEVICE), graphs=False)
    model.embed_tokens.requires_grad_(False)
    model(batch()["input_ids"]).last_hidden_state.sum().backward()
    assert did(model, "recompute") == f"{LAYERS} blocks recompute everything"


def test_when_host_memory_is_short_the_error_names_the_sizes():
    patched, plain = twins(decoder(), DEVICE, offload=True)
    sizes = r"needs \d\d\.\d KiB .* has 1.0 KiB free.*offload=False"
    with (
        mock.patch.object(offload, "room_on_host", return_value=1000),
        pytest.raises(torch.OutOfMemoryError, match=sizes),
    ):
        patched(**batch())
    assert_same_step(patched, plain, batch())


def test_without_checkpoints_it_says_that_it_had_no_effect():
    model = fw.patch(decoder(checkpoints=False).to(DEVICE), offload=True)
    with pytest.warns(UserWarning, match="offload=True had no effect"):
        [model(**batch()).loss.item() for _ in range(3)]


def test_a_copy_and_a_bad_argument():
    model = fw.patch(decoder().to(DEVICE), offload=True)
    models.loss_and_gradients(model, batch())
    models.loss_and_gradients(twin := copy.deepcopy(model), batch())
    assert did(twin, "recompute") == OFFLOADED
    with pytest.raises(TypeError, match="offload must be None, True or False, got 'cpu'"):
        fw.patch(model, offload="cpu")


@pytest.mark.gpu
def test_on_a_gpu_memory_does_not_grow_with_the_depth_and_no_copy_is_overtaken():
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "head_dim": 64, "num_hidden_layers": 32}
    model = padding.with_lora(families.language_model("llama", use_cache=False, **sizes).cuda().bfloat16(), r=16)
    model.gradient_checkpointing_enable()
    inputs, results, peaks = padding.of_lengths(*[600] * 40, 77, device="cuda"), [], []
    for option in (False, True, True):
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        results.append(padding.flat(models.loss_and_gradients(fw.patch(model, offload=option), inputs)).cpu())
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert torch.equal(results[1], results[2])
    assert (results[1] - results[0]).norm() < 0.02 * results[0].norm()
    assert peaks[2] < 0.4 * peaks[0]
