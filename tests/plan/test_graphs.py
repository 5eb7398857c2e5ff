"""Replayed blocks compute what launched ones do, whatever changes between calls. A CPU emulates the graphs."""

import copy
import pickle

import pytest
import torch

import fusewire as fw
from fusewire.bench.accuracy import relative_error
from fusewire.patching import state
from fusewire.plan import packed_block
from fusewire.runtime import graphs
from tests.support import graphs as emulation
from tests.support import models, padding
from tests.support.padding import did

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
REPLAYED = "replayed 2 blocks"


@pytest.fixture(autouse=True)
def _graphs(monkeypatch, fastest):
    if DEVICE == "cpu":
        emulation.emulate(monkeypatch)


def pair(family="llama", lora=None, checkpoints=False, precision=None, **settings):
    """A model with graphs, and one without."""
    model = models.language_model(family, use_cache=False, **settings).to(DEVICE, DTYPE)
    if checkpoints:
        model.gradient_checkpointing_enable()
    model = model if lora is None else padding.with_lora(model, **lora)
    return [fw.patch(copy.deepcopy(model), graphs=on, precision=precision, quantize_small=True) for on in (True, False)]


def batch(*lengths):
    return padding.of_lengths(*lengths or (9, 4), device=DEVICE)


def assert_alike(both, step=None):
    inputs, results = batch(), []
    for model in both:
        torch.manual_seed(int(inputs["input_ids"].sum()))
        results.append(step(model) if step else models.loss_and_gradients(model, inputs))
    torch.testing.assert_close(*results)
    return results[0]


def warmed(**options):
    both = pair(**options)
    for _ in range(3):
        assert_alike(both)
    assert [did(model, "graphs") for model in both] == [REPLAYED, "none: graphs=False"]
    return both


def graphs_of(model):
    owner = next(module for module in model.modules() if hasattr(module, "layers") and "layers" in module._modules)
    return state.of(owner).fusions["forward"].graphs


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"family": "qwen3"},
        {"family": "mistral", "sliding_window": 3},
        {"family": "bert", "hidden_dropout_prob": 0.2, "attention_probs_dropout_prob": 0.2},
        {"family": "gpt2", "resid_pdrop": 0.2},
        {"lora": {"lora_dropout": 0.2}},
        {"lora": {}, "precision": "int8"},
        {"precision": "fp8-all"},
    ],
    ids=str,
)
def test_replays_match_launches_as_the_lengths_change(options, checkpoints):
    both = warmed(checkpoints=checkpoints, **options)
    for lengths in ((11, 1), (2, 8), (5, 6)):
        inputs = batch(*lengths)
        assert_alike(both, lambda model, inputs=inputs: models.loss_and_gradients(model, inputs))
        assert did(both[0], "graphs") == REPLAYED


@pytest.mark.parametrize("lengths", [(9, 4), (7, 7)])
def test_a_replay_matches_the_unpatched_model(lengths):
    (model, plain), inputs = pair(), batch(*lengths)
    exact = padding.flat(models.loss_and_gradients(copy.deepcopy(fw.unpatch(plain)).double(), inputs))
    for _ in range(3):
        ours, theirs = (
            relative_error(padding.flat(models.loss_and_gradients(m, inputs)), exact) for m in (model, plain)
        )
    assert ours <= 2 * theirs
    assert graphs_of(model).counts == {"launched": 4, "captured": 4, "replayed": 4}


def test_a_small_batch_stays_in_16_bits_and_says_so():
    wide = {"hidden_size": 1280, "intermediate_size": 1280, "num_hidden_layers": 1}
    both = pair(**wide)
    fw.patch(both[0], precision="int8")
    assert_alike(both)
    assert "too few tokens" in fw.explain(both[0]).stepped_aside["model.layers.0.mlp.up_proj"]


def test_large_activations_stay_out_of_backwards_graph(monkeypatch):
    monkeypatch.setattr(packed_block, "_MOST_BYTES_REPLAYED", 0)
    assert graphs_of(warmed()[0]).counts["replayed"] == 2


@pytest.mark.parametrize("checkpoints", [False, True])
def test_nothing_that_someone_holds_is_overwritten(checkpoints):
    batches = [batch(9, 4), batch(3, 10), batch(6, 5)]

    def step(model):
        model.zero_grad()
        first, second = (model(**inputs).loss for inputs in batches[:2])
        first.backward(retain_graph=True)
        kept = [parameter.grad for parameter in model.parameters()]
        model.zero_grad(set_to_none=True)
        (first + 2 * second).backward()
        model(**batches[2]).loss.backward()
        return first, second, kept, [parameter.grad for parameter in model.parameters()]

    both = warmed(checkpoints=checkpoints)
    for _ in range(3):
        assert_alike(both, step)


def test_a_kept_output_and_a_cache_survive_later_calls():
    model, inputs = fw.patch(pair()[0], unpad=True), batch()
    del inputs["labels"]

    def outputs_of(inputs):
        outputs = model.model(**inputs, use_cache=True)
        return outputs[0], outputs[1].layers[0].keys, outputs[1].layers[1].values

    launched, _, replayed = (outputs_of(inputs) for _ in range(3))
    assert did(model, "graphs") == REPLAYED
    outputs_of(inputs | {"input_ids": inputs["input_ids"].flip(1)})
    torch.testing.assert_close(replayed, launched)
    weights = list(model.model.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(sum(y.sin().sum() for y in ys), weights) for ys in (replayed, launched))
    )


def test_each_replay_draws_new_masks():
    model, inputs = warmed(lora={"lora_dropout": 0.5})[0], batch()
    assert len({model(**inputs).loss.item() for _ in range(4)}) == 4
    assert did(model, "graphs") == REPLAYED


def test_training_with_a_schedule_and_a_loss_scale():
    batches = [batch(9, 4 + index % 3) for index in range(5)]

    def train(model):
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), fw.amp.GradScaler(DEVICE, 4.0, growth_interval=1)
        for index, inputs in enumerate(batches):
            optimizer.param_groups[0]["lr"] = 0.1 / (1 + index)
            scaler.scale(model(**inputs).loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return list(model.parameters())

    assert_alike(warmed(), train)


def adapted(model):
    return model.base_model.model.model.layers[0].mlp.up_proj


CHANGES = {
    "moved": lambda model: setattr(adapted(model).weight, "data", -adapted(model).weight.data),
    "loaded": lambda model: model.load_state_dict({name: value / 2 for name, value in model.state_dict().items()}),
    "unfrozen": lambda model: adapted(model).weight.requires_grad_(),
    "frozen": lambda model: adapted(model).lora_A.requires_grad_(False),
    "rescaled": lambda model: adapted(model).scale_layer(3),
    "merged": lambda model: adapted(model).merge(),
    "switched off": lambda model: adapted(model).enable_adapters(False),
    "hooked": lambda model: adapted(model).register_forward_hook(lambda module, args, output: 2 * output),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_counts_on_the_next_call(change):
    both, inputs = warmed(lora={}), batch()
    before = models.loss_and_gradients(both[0], inputs)
    for model in both:
        CHANGES[change](model)
    for _ in range(3):
        after = assert_alike(both, lambda model: models.loss_and_gradients(model, inputs))
    assert not torch.equal(padding.flat(after), padding.flat(before))


def test_many_lengths_make_few_graphs():
    model, longest = pair(num_hidden_layers=1)[0], 1000 if DEVICE == "cuda" else 70
    with torch.no_grad():
        for length in range(3, longest):
            model(**batch(length, 2))
    counts = graphs_of(model).counts
    assert counts["captured"] <= 9
    assert counts["replayed"] > longest - 25


def test_a_capture_that_fails_leaves_the_step_running(monkeypatch):
    capture, both = graphs._capture, pair()

    def fails(function, inputs, pool):
        return capture(lambda *own: (function(*own), torch.empty(2**50, device=DEVICE)), inputs, pool)

    monkeypatch.setattr(graphs, "_capture", fails)
    assert_alike(both)
    with pytest.warns(UserWarning, match="goes on without CUDA graphs"):
        assert_alike(both)
    assert_alike(both)
    assert did(both[0], "graphs").startswith("launched 2 blocks; a capture failed")


def test_copies_start_without_graphs_and_eval_releases_them():
    model, launching = warmed()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model.eval().train()):
        assert_alike((twin, launching))
        assert did(twin, "graphs") == "launched 2 blocks"


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["eval", "unpatch", "out of memory"])
def test_their_memory_is_released(how):
    def pooled():
        torch.cuda.empty_cache()
        return sum(s["total_size"] for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] not in others)

    others = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} | {(0, 0)}
    model = warmed()[0]
    assert pooled() > 0
    if how == "out of memory":
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**50, device="cuda")
    else:
        model.eval() if how == "eval" else fw.unpatch(model)
    assert pooled() == 0
