"""In evaluation with labels, the loss is fused and the padding dropped, and the caller sees the unpatched outputs."""

import functools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import fusewire as fw
from fusewire.patching.loss.fusions import LossFusion
from fusewire.runtime import memory
from tests.support import families, padding, replaying
from tests.support.padding import did
from tests.support.replaying import REPLAYED, replays  # noqa: F401
from tests.support.surroundings import assert_unchanged, decoder, one_step

DROPPED = "dropped 11 of 33 positions"
slow = pytest.mark.slow


def evaluated(model, option):
    return fw.explain(model).last_evaluation[option]


@torch.no_grad()
def evaluation_loss(model, inputs):
    return model.eval()(**inputs).loss


@pytest.fixture
def passes():
    """Counts the runs of a language model's forward, the repeated ones too."""
    with mock.patch.object(LossFusion, "_forward", autospec=True, side_effect=LossFusion._forward) as forward:
        yield forward


@pytest.mark.parametrize(
    "family", ["llama", *[pytest.param(f, marks=slow) for f in ("gpt2", "bert", "qwen3_moe", "qwen3_5_text")]]
)
def test_the_loss_and_then_the_logits(family, fastest):
    def script(model, inputs):
        with torch.no_grad():
            outputs = model.eval()(**inputs)
        said.append(fw.explain(model).last_evaluation)
        return outputs.loss, outputs.logits + 0

    said = []
    assert_unchanged(families.language_model(family), script, device=fastest.device)
    assert (said[0]["loss"], said[0]["unpad"]) == ("fused", DROPPED)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_reading_costs_two_repeated_passes_in_all_and_leaves_training_alone(mode, passes):
    def script(model, inputs):
        found = []
        for _ in range(3):
            with mode():
                outputs = model.eval()(**inputs)
            (cache,) = [value for value in outputs.values() if hasattr(value, "layers")]
            found += outputs.logits + 0, cache.layers[1].keys + 0
        return found

    patched = assert_unchanged(decoder(), script)
    assert passes.call_count == 3 + 2
    assert "were read" in evaluated(patched, "unpad")
    one_step(patched.train(), padding.batch())
    assert did(patched, "unpad") == DROPPED


def test_reading_in_training_leaves_evaluation_alone():
    def script(model, inputs):
        return model(**inputs).logits + 0, one_step(model, inputs), evaluation_loss(model, inputs)

    patched = assert_unchanged(decoder(checkpoints=False), script)
    assert "were read" in did(patched, "unpad")
    assert evaluated(patched, "unpad") == DROPPED


def test_the_logits_outlast_a_return_to_training_without_dropout():
    @torch.no_grad()
    def script(model, inputs):
        outputs = model.eval()(**inputs)
        model.train()
        return outputs.logits + 0

    assert_unchanged(decoder(), script)


def test_logits_that_are_read_under_other_adapters_raise():
    model = fw.patch(decoder(lora={})).eval()
    with torch.no_grad(), model.disable_adapter():
        logits = model(**padding.batch()).logits
    with pytest.raises(RuntimeError, match="have changed since"):
        logits.argmax()


def test_with_gradients():
    patched = assert_unchanged(decoder(checkpoints=False, attention_dropout=0.5).eval())
    assert evaluated(patched, "unpad") == DROPPED


def test_8_bits_do_not_apply(fastest):
    model, inputs = decoder().to(fastest.device), padding.batch(device=fastest.device)
    expected = evaluation_loss(fw.patch(model), inputs)
    found = evaluation_loss(fw.patch(model, precision="int8", quantize_small=True), inputs)
    assert torch.equal(found, expected)


def test_a_call_without_labels_or_with_a_cache_gets_plain_outputs():
    @torch.no_grad()
    def script(model, inputs):
        first = model.eval()(inputs["input_ids"], inputs["attention_mask"])
        ((name, cache),) = [item for item in first.items() if hasattr(item[1], "layers")]
        mask = inputs["attention_mask"].repeat(1, 2)
        second = model(**inputs | {"attention_mask": mask, name: cache})
        assert type(first.logits) is type(second.logits) is torch.Tensor
        return first.logits, second.logits, second.loss

    patched = assert_unchanged(decoder(), script)
    assert evaluated(patched, "loss") == "not fused: the evaluation is given a cache"
    assert evaluated(patched, "unpad").startswith("kept any padding: the loss is neither fused")


@slow
def test_a_compiled_evaluation_returns_a_tensor():
    @torch.no_grad()
    def script(model, inputs):
        logits = torch.compile(model.eval(), backend="eager")(**inputs, use_cache=False).logits
        assert type(logits) is torch.Tensor
        return logits

    assert_unchanged(decoder(num_hidden_layers=1), script, ["1111"])


def test_a_sharded_model_computes_its_logits_at_once():
    (patched, plain), inputs = padding.twins(decoder().eval()), padding.batch()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        for module in (*patched.model.layers, patched):
            fully_shard(module, mesh=init_device_mesh("cpu", (1,)))
        with torch.no_grad():
            torch.testing.assert_close(patched(**inputs).logits, plain(**inputs).logits, rtol=1e-4, atol=2e-5)
    finally:
        dist.destroy_process_group()
    assert "sharded weights" in evaluated(patched, "loss")


@pytest.mark.usefixtures("replays")
@pytest.mark.parametrize("lora", [None, pytest.param({"lora_dropout": 0.1}, marks=slow)], ids=["full", "lora"])
def test_graphs_of_training_and_of_evaluation_take_turns(lora, monkeypatch):
    both, said = replaying.warmed(lora=lora), []
    for _ in range(2):
        for _ in range(2):
            replaying.assert_alike(both, functools.partial(evaluation_loss, inputs=replaying.batch()))
            said.append(evaluated(both[0], "graphs"))
        replaying.assert_alike([model.train() for model in both])
        assert did(both[0], "graphs") == REPLAYED
        for weight in (*both[0].parameters(), *both[1].parameters()):
            weight.data.mul_(1.5)
    assert said == ["launched 2 blocks", "captured 2 blocks", REPLAYED, REPLAYED]

    graphs = replaying.graphs_of(both[0]).graphs
    monkeypatch.setattr(memory, "capacity", lambda device, held=graphs.nbytes: 15 * held)
    both[0].eval()
    assert graphs.nbytes == 0
