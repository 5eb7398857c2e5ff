"""Every level of recomputation gives the gradients of keeping everything, dropout included."""

import contextlib
import gc
from unittest import mock

import pytest
import torch

import fusewire as fw
from fusewire.plan import memory_plan
from fusewire.plan.recompute import Level
from fusewire.runtime import memory
from tests.support import graphs as emulation
from tests.support import models, padding
from tests.support.padding import assert_same_step, did, twins

MODELS = {
    "qwen3": lambda: models.language_model("qwen3"),
    "lora": lambda: padding.with_lora(models.language_model("llama"), lora_dropout=0.3),
    "phi3": lambda: padding.with_lora(models.language_model("phi3", resid_pdrop=0.2)),
    "bert": lambda: models.language_model("bert", hidden_dropout_prob=0.2, attention_probs_dropout_prob=0.2),
    "gpt2": lambda: models.language_model("gpt2", resid_pdrop=0.2, attn_pdrop=0.2),
}


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize(
    ("name", "precision"),
    [*((name, None) for name in MODELS), ("lora", "int8"), ("qwen3", "fp8-all"), ("gpt2", "fp8-all")],
)
def test_every_level_gives_the_same_gradients(name, precision, padded, fastest, monkeypatch):
    model = fw.patch(MODELS[name]().to(fastest.device), recompute="auto", precision=precision, quantize_small=True)
    inputs, results = padding.of_lengths(9, 4 if padded else 9, device=fastest.device), []
    for level in Level:
        monkeypatch.setattr(memory_plan, "levels_within", lambda *arguments, level=level: [level] * 2)
        torch.manual_seed(1)
        with torch.autocast("cuda", torch.bfloat16, enabled=fastest.device == "cuda"):
            results.append(
                models.loss_and_gradients(model, inputs) | {"next draw": torch.rand(1, device=fastest.device)}
            )
        assert did(model, "recompute").startswith("2 blocks recompute")
    for found in results[1:]:
        torch.testing.assert_close(found, results[0], rtol=1e-5, atol=1e-6)


def recomputed_products(loss):
    with mock.patch("fusewire.quant.wide.linear", side_effect=torch.nn.functional.linear) as linear:
        loss.backward()
    return sum(call.args[1].is_contiguous() for call in linear.call_args_list)  # Gradients read it transposed.


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("padded", [True, False])
def test_the_models_own_checkpointing_skips_the_last_product(padded, reentrant, fastest):
    plain = models.language_model("llama")
    plain.gradient_checkpointing_enable({"use_reentrant": reentrant})
    patched, plain = twins(plain, fastest.device)
    assert_same_step(patched, plain, inputs := padding.of_lengths(9, 4 if padded else 9, device=fastest.device))
    assert did(patched, "recompute") == "2 blocks recompute everything"
    assert recomputed_products(patched(**inputs).loss) == 2 * 6
    assert all(layer.gradient_checkpointing for layer in patched.model.layers)


def test_blocks_that_cannot_run_as_one_node_still_checkpoint(fastest):
    plain = models.language_model("llama")
    for block in plain.model.layers:
        block.mlp.act_fn.register_forward_hook(lambda *arguments: None)
    plain.gradient_checkpointing_enable()
    patched, plain = twins(plain, fastest.device, recompute="auto")
    assert_same_step(patched, plain, inputs := padding.batch(device=fastest.device))
    assert did(patched, "recompute").startswith("2 blocks checkpoint as the model asks: in model.layers.0")
    assert recomputed_products(patched(**inputs).loss) == 2 * 4  # The MLP's products are torch's own.


def test_a_checkpoint_of_the_users_own_is_left_in_charge():
    model, calls = fw.patch(models.language_model("llama")), []
    model._set_gradient_checkpointing(True, lambda function, *args: calls.append(1) or function(*args))
    model(**padding.batch()).loss.backward()
    assert len(calls) == 2
    assert "of its own" in did(model, "recompute")


def held_bytes(model, inputs):
    def tensors():
        plain = [value for value in gc.get_objects() if type(value) is torch.Tensor]
        # A batched tensor that an earlier test has left has no storage.
        found = [value.untyped_storage() for value in plain if torch._C._has_storage(value)]
        return {storage.data_ptr(): storage.nbytes() for storage in found}

    before, loss = tensors(), model(**inputs).loss
    held = sum(size for address, size in tensors().items() if address not in before)
    loss.backward()
    return held


def test_auto_recomputes_more_as_batches_grow_or_memory_shrinks(monkeypatch):
    emulation.emulate(monkeypatch)  # Only FlashAttention's results can be kept on their own.
    plain = models.language_model("llama", num_hidden_layers=8)
    plain.gradient_checkpointing_enable()
    patched, plain = twins(plain, recompute="auto", graphs=False)

    def step(free, *lengths):
        monkeypatch.setattr(memory, "free_bytes", lambda device: free)
        assert_same_step(patched, plain, inputs := padding.of_lengths(*lengths))
        held = held_bytes(patched, inputs)
        assert held < free or not free
        return held, did(patched, "recompute")

    roomy, tight, none = (step(free, 60, 20) for free in (10**7, 1.4 * 10**6, 0))
    assert roomy[1] == "8 blocks recompute nothing"
    assert "all but their attention" in tight[1]
    assert none[1] == "8 blocks recompute everything"
    assert roomy[0] > tight[0] > none[0]
    assert step(1.4 * 10**6, 12, 4)[1] == "8 blocks recompute nothing"


def test_cheap_work_is_recomputed_first():
    def levels(room, possible=0, offloads=False):
        """Two blocks' worth is for backward's work, and without offloading 30 are for a second pass."""
        free = (room + 200 + 30 * (not offloads) + 7) / 0.8
        return memory_plan.levels_within(memory_plan.Budget(free, [[100, 90, 20, 10]] * 3, 7, possible), offloads)

    assert levels(301) == [Level.NOTHING] * 3
    assert levels(285) == levels(301, possible=16) == [Level.NORMS, Level.NORMS, Level.NOTHING]
    assert levels(220) == [Level.PRODUCTS, Level.NORMS, Level.NORMS]
    assert levels(55) == [Level.ATTENTION, Level.PRODUCTS, Level.PRODUCTS]
    assert levels(95, offloads=True) == [Level.PRODUCTS, Level.PRODUCTS, Level.NORMS]
    assert levels(-99, offloads=True) == [Level.PRODUCTS] * 3


@pytest.mark.parametrize("option", [None, "auto"])
def test_backward_runs_twice_only_on_a_retained_graph(option, fastest):
    model = models.language_model("llama").to(fastest.device)
    model.gradient_checkpointing_enable()
    loss = fw.patch(model, recompute=option)(**padding.batch(device=fastest.device)).loss
    weights = list(model.parameters())
    torch.testing.assert_close(
        torch.autograd.grad(loss, weights, retain_graph=True), torch.autograd.grad(loss, weights)
    )
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_a_weight_changed_before_backward_is_noticed():
    model = fw.patch(models.language_model("llama"))
    loss = model(**padding.batch()).loss
    with torch.no_grad():
        model.model.layers[0].mlp.up_proj.weight.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.gpu
def test_auto_fits_a_batch_that_would_not_fit_otherwise():
    sizes = {"hidden_size": 512, "intermediate_size": 4096, "head_dim": 64, "num_hidden_layers": 24}
    model = models.language_model("llama", **sizes).cuda().bfloat16()
    short, long = (
        padding.of_lengths(*[length] * 7, length // 2, device="cuda") | {"use_cache": False} for length in (100, 2000)
    )
    with memory_limit(3 * 2**30):
        with pytest.raises(torch.OutOfMemoryError):
            models.loss_and_gradients(fw.patch(model), long)
        models.loss_and_gradients(fw.patch(model, recompute="auto"), short)
        assert did(model, "recompute") == "24 blocks recompute nothing"
        assert models.loss_and_gradients(model, long)["loss"].isfinite()
        assert "all but their attention" in did(model, "recompute")


@contextlib.contextmanager
def memory_limit(nbytes):
    """Beyond what is allocated now."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + nbytes) / torch.cuda.mem_get_info()[1])
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
def test_auto_fits_wherever_checkpointing_does_with_two_passes_and_an_optimizer():
    sizes = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 12, "use_cache": False}
    model = models.language_model("llama", **sizes).cuda().half()
    model.gradient_checkpointing_enable()
    batches, said = [padding.of_lengths(*[length] * 47, 500, device="cuda") for length in (700, 1024, 900)], set()

    def train():
        optimizer = torch.optim.AdamW(model.parameters(), 0.0, eps=1e-4)
        for inputs in batches:
            (model(**inputs).loss + model(**inputs).loss).backward()
            said.add(did(model, "recompute"))
            optimizer.step()
            optimizer.zero_grad()

    fw.patch(model, offload=False, graphs=False)  # What a graph holds does not count as allocated.
    train()
    with memory_limit(2**35):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train()
        needed = torch.cuda.max_memory_allocated() - before
    fw.patch(model, recompute="auto", offload=False)
    for share in (1.3, 1.6, 2.0, 2.6, 3.4, 8.0):
        with memory_limit(share * needed):
            train()
    assert len(said) > 2, said


@pytest.mark.parametrize(
    ("membership", "folder", "limit", "used", "prefix"),
    [
        ("0::/job/step", "job", "memory.max", "memory.current", ""),
        ("4:memory:/docker/1", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    ],
)
def test_the_page_cache_is_free_up_to_a_containers_limit(
    membership, folder, limit, used, prefix, tmp_path, monkeypatch
):
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    monkeypatch.setattr(memory, "_MEMBERSHIPS", tmp_path / "own")
    monkeypatch.setattr(memory.psutil, "virtual_memory", lambda: mock.Mock(available=900, free=100))
    assert memory.free_bytes(torch.device("cpu")) == 900
    (tmp_path / "own").write_text(f"1:cpu:/other\n{membership}\n")
    (group := tmp_path / folder).mkdir()
    (group / used).write_text("700\n")
    (group / "memory.stat").write_text(f"anon 400\n{prefix}active_file 100\n{prefix}inactive_file 200\n")
    for most, free in (("max", 900), ("800", 400)):
        (group / limit).write_text(f"{most}\n")
        assert memory.free_bytes(torch.device("cpu")) == free
