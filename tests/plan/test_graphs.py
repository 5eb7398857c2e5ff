"""Replayed blocks compute what launched ones do, whatever changes between calls. A CPU emulates the graphs."""

import copy
import gc
import pickle
import weakref
from collections import Counter
from unittest import mock

import pytest
import torch

import fusewire as fw
from fusewire.bench.accuracy import relative_error
from fusewire.plan import limits, span
from fusewire.runtime import capture, graphs, memory
from tests.support import models, padding
from tests.support.padding import did
from tests.support.replaying import DEVICE, REPLAYED, assert_alike, batch, graphs_of, pair, replays, warmed  # noqa: F401

pytestmark = pytest.mark.usefixtures("replays")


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
@pytest.mark.slow(when=lambda options, checkpoints: options != {"family": "qwen3"} and not checkpoints)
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
    for said in ("launched 2 blocks", "captured 2 blocks", REPLAYED):
        ours, theirs = (
            relative_error(padding.flat(models.loss_and_gradients(m, inputs)), exact) for m in (model, plain)
        )
        assert ours <= 2 * theirs
        assert did(model, "graphs") == said


@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.parametrize(
    ("family", "settings"), [("llama", {}), ("bert", {"attention_probs_dropout_prob": 0.2}), ("vit", {})]
)
def test_full_rows_of_middle_size_are_replayed_as_they_are(family, settings, checkpoints, monkeypatch):
    monkeypatch.setattr(limits, "limits_of", lambda *arguments: limits.Limits(small=0, replayed=10_000))
    both, inputs = pair(family, checkpoints=checkpoints, **settings), models.batch_for(family, DEVICE)
    fw.patch(both[1], graphs=False, recompute="auto")  # So that it runs whole too, and draws the same masks.
    inputs = {name: x.to(both[0].dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    for _ in range(3):
        assert_alike(both, lambda model: models.loss_and_gradients(model, inputs))
    draws_again = checkpoints and settings
    assert did(both[0], "graphs").startswith("none" if draws_again else REPLAYED)


def test_a_pass_without_gradients_is_replayed_while_another_awaits_its_backward():
    def step(model):
        loss = model(**inputs).loss
        with model.disable_adapter(), torch.no_grad():
            reference = model(**inputs).loss
        said.append(did(model, "graphs"))
        return reference, torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])

    both, inputs, said = warmed(lora={}, checkpoints=True), batch(), []
    for _ in range(3):
        assert_alike(both, step)
    assert said[-2] == REPLAYED


def test_a_small_batch_stays_in_16_bits_and_says_so():
    wide = {"hidden_size": 1280, "intermediate_size": 1280, "num_hidden_layers": 1}
    both = pair(**wide)
    fw.patch(both[0], precision="int8")
    assert_alike(both)
    assert "too few tokens" in fw.explain(both[0]).stepped_aside["model.layers.0.mlp.up_proj"]


@pytest.mark.parametrize("checkpoints", [False, True])
def test_each_group_of_blocks_delivers_its_gradients_before_the_next_one_runs(checkpoints, monkeypatch):
    monkeypatch.setattr(span, "_MOST_GRADIENT_BYTES", 1)
    both = warmed(checkpoints=checkpoints)
    first, last = (layer.mlp.up_proj.weight for layer in both[0].model.layers)
    order, gradients = [], span._Replay.gradients
    monkeypatch.setattr(span._Replay, "gradients", lambda *given: order.append(given[1]) or gradients(*given))
    for name, weight in (("first", first), ("last", last)):
        weight.register_post_accumulate_grad_hook(lambda _, name=name: order.append(name))
    assert_alike(both)
    assert order == [1, "last", 0, "first"]


@pytest.mark.parametrize("node_bytes", [1, 2**26])
@pytest.mark.parametrize("how", ["twice", "in part first", "a step late", "after its weights have moved"])
def test_an_unusual_backward_gets_the_same_masks_and_gradients(how, node_bytes, monkeypatch):
    monkeypatch.setattr(span, "_MOST_GRADIENT_BYTES", node_bytes)
    both, inputs = warmed(lora={"lora_dropout": 0.3}), [batch(9, 4), batch(3, 10)]

    def step(model):
        weights, found = [p for p in model.parameters() if p.requires_grad], []
        loss = model(**inputs[0]).loss
        assert model is both[1] or did(model, "graphs") == REPLAYED
        if how == "after its weights have moved":
            for weight in model.parameters():
                weight.data, old = weight.data.clone(), weight.data
                old.fill_(torch.nan)
        elif how != "a step late":
            found += torch.autograd.grad(loss, weights if how == "twice" else weights[-1:], retain_graph=True)
        for _ in range(2):
            found += torch.autograd.grad(model(**inputs[1]).loss, weights)
        return found, torch.autograd.grad(loss, weights), torch.rand(1, device=DEVICE)

    assert_alike(both, step)


@pytest.mark.parametrize("is_kept", [False, True])
def test_graphs_go_on_after_a_forward_that_gets_no_backward(is_kept):
    both = warmed()
    kept = [both[0](**batch()).loss] * is_kept
    for _ in range(1 + len(kept)):
        assert_alike(both)
    assert did(both[0], "graphs") == REPLAYED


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

    launched = outputs_of(inputs)
    outputs_of(inputs)
    replayed = outputs_of(inputs)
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


def test_a_replay_that_a_change_has_outdated_leaves_no_trace():
    """It starts before the blocks are checked. Neither its results nor its random draws may count."""
    both, inputs = warmed(lora={"lora_dropout": 0.3}), batch()

    def step(model):
        adapted(model).scale_layer(2)
        return models.loss_and_gradients(model, inputs), torch.rand(1, device=DEVICE)

    with mock.patch.object(graphs.Lease, "replay", autospec=True, side_effect=graphs.Lease.replay) as replay:
        assert_alike(both, step)
    assert replay.call_count == 1
    assert did(both[0], "graphs") == "launched 2 blocks"


def test_many_lengths_make_few_graphs():
    model, longest, counts = pair(num_hidden_layers=1)[0], 1000 if DEVICE == "cuda" else 70, Counter()
    with torch.no_grad():
        for length in range(3, longest):
            model(**batch(length, 2))
            counts += graphs_of(model).outcome.graphs
    assert counts["captured"] <= 9
    assert counts["launched"] == 1


def test_a_scale_that_changes_with_every_update_is_captured_only_a_few_times():
    both, counts = warmed(lora={}, num_hidden_layers=2), Counter()
    for update in range(12):
        for model in both:
            adapted(model).set_scale("default", 0.5 + update / 10)
        for _ in range(2):
            assert_alike(both)
            counts += graphs_of(both[0]).outcome.graphs
    assert counts["captured"] <= 2 * 3
    for _ in range(4):
        assert_alike(both)
    assert did(both[0], "graphs") == REPLAYED


def test_a_capture_that_fails_leaves_the_step_running_and_is_tried_again(monkeypatch):
    passes, both = span._passes, pair()

    def fails(*arguments):
        next(passes(*arguments))
        yield [torch.empty(2**50, device=DEVICE)]

    assert_alike(both)
    with mock.patch.object(span, "_passes", fails), pytest.warns(UserWarning, match="goes on without CUDA graphs"):
        assert_alike(both)
    assert did(both[0], "graphs").startswith("launched 2 blocks; a capture failed")
    for _ in range(2):
        assert_alike(both)
    assert did(both[0], "graphs") == REPLAYED


def test_without_torchs_own_allocator_nothing_is_captured(monkeypatch):
    monkeypatch.setattr(capture, "why_impossible", lambda: "another allocator")
    both = pair()
    for _ in range(3):
        assert_alike(both)
    assert did(both[0], "graphs") == "launched 2 blocks; another allocator"


def test_copies_start_without_graphs():
    model, launching = warmed()
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_alike((twin, launching))
        assert did(twin, "graphs") == "launched 2 blocks"


@pytest.mark.parametrize(("share", "said"), [(1 / 17, REPLAYED), (1 / 15, "captured 2 blocks")])
def test_graphs_outlast_an_evaluation_if_they_hold_a_sixteenth_of_the_memory_at_most(share, said, monkeypatch):
    both = warmed()
    capacity = graphs_of(both[0]).graphs.nbytes / share
    with monkeypatch.context() as patched:
        patched.setattr(memory, "capacity", lambda device: capacity)
        both[0].eval()(batch()["input_ids"])
    assert_alike((both[0].train(), both[1]))
    assert did(both[0], "graphs") == said


def test_graphs_take_no_memory_that_a_launched_step_has_needed(monkeypatch):
    monkeypatch.setattr(memory, "peak_bytes", memory.capacity)
    monkeypatch.setattr(graphs, "_ALWAYS", 0)
    both = pair()
    for _ in range(3):
        assert_alike(both)
    assert did(both[0], "graphs") == "launched 2 blocks; the GPU has no memory to spare for graphs"


def test_graphs_give_way_to_a_launched_batch_that_needs_their_memory(monkeypatch):
    model = warmed()[0]
    monkeypatch.setattr(limits, "limits_of", lambda *arguments: limits.Limits())
    for free, keeps in ((2**40, True), (0, False)):
        monkeypatch.setattr(memory, "free_bytes", lambda device, free=free: free)
        model(**batch())
        assert bool(graphs_of(model).graphs.nbytes) == keeps


@pytest.mark.parametrize("lora", [None, {}])
def test_a_model_is_freed_without_a_collection(lora):
    model = warmed(lora=lora, checkpoints=True)[0]
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.collect()
    gc.disable()
    try:
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


@pytest.mark.gpu
@pytest.mark.parametrize("how", ["del", "unpatch", "out of memory"])
def test_their_memory_is_released(how):
    def pooled():
        torch.cuda.empty_cache()
        return sum(s["total_size"] for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] not in others)

    warmed()  # The first capture of a process makes a pool for cuBLAS's workspaces, which stays.
    others = {segment["segment_pool_id"] for segment in torch.cuda.memory_snapshot()} | {(0, 0)}
    model = warmed()[0]
    assert pooled() > 0
    if how == "out of memory":
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(2**50, device="cuda")
    elif how == "unpatch":
        fw.unpatch(model)
    else:
        del model
    assert pooled() == 0
