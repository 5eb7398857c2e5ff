"""Padding is dropped wherever nobody can tell, and is kept and reported everywhere else."""

import copy
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fusewire as fw
from fusewire import kernels as back_ends
from fusewire.bench.accuracy import relative_error
from fusewire.patching.loss import logits
from fusewire.plan import layout
from tests.patching.autograd_graph import SEGMENT, node_names
from tests.support import models, padding
from tests.support.padding import assert_same_step, did, twins

ROWS = {
    "right": padding.RIGHT,
    "left": ("11111111", "00000111", "01111111"),
    "middle": ("11100111", "01011010", "11111111"),
    "one token": ("10000", "11111", "00100"),
    "no token": ("00000", "11110", "00000"),
}


def assert_dropped(patched, inputs):
    mask = inputs["attention_mask"]
    assert did(patched, "unpad") == f"dropped {(mask == 0).sum()} of {mask.numel()} positions"
    assert not fw.explain(patched).stepped_aside


@pytest.mark.parametrize("rows", ROWS)
@pytest.mark.parametrize("family", ["llama", "gpt2", "bert"])
def test_padding_anywhere_in_a_row(family, rows, fastest):
    patched, plain = twins(models.language_model(family), fastest.device)
    assert_same_step(patched, plain, inputs := padding.batch(ROWS[rows], fastest.device))
    assert_dropped(patched, inputs)


def test_the_products_see_only_the_real_tokens_on_every_back_end(backend):
    patched, plain = twins(models.language_model("qwen3"), backend.device)
    inputs = padding.of_lengths(*(300, 20, 30) if backend.device == "cuda" else (30, 2, 5), device=backend.device)
    with backend.proves_kernels_ran(20):
        assert_same_step(patched, plain, inputs)
    with mock.patch("fusewire.quant.wide.linear", side_effect=torch.nn.functional.linear) as linear:
        loss = patched(**inputs).loss
    assert node_names(loss).count("_MoveBackward") == 2
    assert max(len(call.args[0]) for call in linear.call_args_list) < inputs["labels"].numel() / 2


@pytest.mark.parametrize("family", ["mistral", "qwen2", "gemma", "gemma3_text", "olmo2", "phi3", "gpt_neox", "roberta"])
def test_other_families(family, fastest):
    patched, plain = twins(models.language_model(family), fastest.device)
    assert_same_step(patched, plain, inputs := padding.batch(device=fastest.device))
    assert_dropped(patched, inputs)


@pytest.mark.parametrize(
    ("family", "settings"), [("qwen3", {}), ("bert", {}), ("gpt2", {}), ("mistral", {"sliding_window": 7})]
)
def test_under_autocast_the_error_is_at_most_twice_eager(family, settings, fastest):
    patched, plain = twins(models.language_model(family, **settings), fastest.device)
    inputs = padding.of_lengths(*(200, 1, 37, 131) if fastest.device == "cuda" else (20, 1, 13), device=fastest.device)
    exact = padding.flat(models.loss_and_gradients(plain, inputs))
    with torch.autocast(fastest.device, torch.bfloat16):
        for _ in range(3):  # On a GPU the third is replayed.
            ours, theirs = (
                relative_error(padding.flat(models.loss_and_gradients(m, inputs)), exact) for m in (patched, plain)
            )
            assert 0 < ours <= 2 * theirs
    assert_dropped(patched, inputs)


@pytest.mark.parametrize("rows", ["right", "middle"])
def test_sliding_windows_beside_full_attention(rows, fastest):
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    patched, plain = twins(models.language_model("gemma3_text", **layers), fastest.device)
    assert_same_step(patched, plain, inputs := padding.batch(ROWS[rows], fastest.device))
    assert_dropped(patched, inputs)


@pytest.mark.parametrize("use_cache", [False, None])
@pytest.mark.parametrize("beside_ones", [False, True])
def test_packed_rows_get_the_boundaries_that_the_model_draws(beside_ones, use_cache, fastest):
    patched, plain = twins(models.language_model("llama"), fastest.device)
    positions = torch.tensor([[0, 1, 2, 0, 0, 1, 2, 3], [0, 0, 1, 2, 3, 4, 0, 1]], device=fastest.device)
    inputs = padding.batch(["1" * 8] * 2, fastest.device, position_ids=positions, use_cache=use_cache)
    if not beside_ones:
        del inputs["attention_mask"]
    assert_same_step(patched, plain, inputs)
    if use_cache is False and not beside_ones:
        assert node_names(patched(**inputs).loss).count(SEGMENT) == 1 + 1  # The blocks, and the last norm.


def test_a_prefix_mask_of_four_dimensions(fastest):
    patched, plain = twins(models.language_model("llama"), fastest.device)
    inputs = padding.batch(device=fastest.device)
    real, place = inputs["attention_mask"].bool(), torch.arange(11, device=fastest.device)
    mask = (((place <= place[:, None]) | (place < 3)) & real[:, None])[:, None]
    assert_same_step(patched, plain, inputs | {"attention_mask": mask})
    assert_dropped(patched, inputs)
    assert_same_step(patched, plain, inputs | {"attention_mask": torch.where(mask, 0.0, -1e9)})
    assert "not one of booleans" in did(patched, "unpad")
    mask[1, 0, 0, 9] = True
    assert_same_step(patched, plain, inputs | {"attention_mask": mask})
    assert "does not attend to itself" in did(patched, "unpad")


@given(
    st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=4), min_size=1, max_size=3),
    st.integers(1, 6),
    st.booleans(),
)
def test_a_layout_allows_what_its_mask_allows(rows, window, causal):
    """A row is its sequences' lengths, with a padded position after each."""
    numbers = [[n for index, length in enumerate(row, 1) for n in [index] * length + [0]] for row in [[1], *rows]]
    sequence = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, numbers)), batch_first=True)
    ahead = (place := torch.arange(sequence.shape[1])) - place[:, None]
    mask = (sequence[:, None] == sequence[..., None]) & (sequence[:, None] > 0) & (ahead.abs() <= window)
    mask = mask & (ahead <= 0) if causal else mask
    found, _ = layout.of_mask(mask[:, None], None, lambda tokens: tokens + 3)

    real = found.rows[: found.real].long()
    assert torch.equal(real, (sequence > 0).flatten().nonzero()[:, 0])
    assert found.rows[found.real :].tolist() == [-1] * 3
    token = torch.arange(found.real)
    assert torch.equal(found.places[real].long(), token)
    number, ahead = torch.bucketize(token, found.cu_seqlens, right=True), token - token[:, None]
    left, right = (found.real if reach is None else reach for reach in found.window)
    allowed = (number == number[:, None]) & (ahead >= -left) & (ahead <= (0 if found.causal else right))
    assert torch.equal(allowed, torch.block_diag(*mask)[real][:, real])


@pytest.mark.parametrize(("rows", "place"), [("right", (1, 6)), ("left", (1, 5))])
@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_label_predicted_from_padding_keeps_it(rows, place, checkpoints, fastest):
    plain = models.language_model("llama")
    if checkpoints:
        plain.gradient_checkpointing_enable()
    patched, plain = twins(plain, fastest.device)
    inputs = padding.batch(ROWS[rows], fastest.device)
    inputs["labels"][place] = 7
    assert_same_step(patched, plain, inputs)
    assert did(patched, "unpad") == "kept any padding: a label is predicted from a padded position"


def test_shifted_labels_and_a_count_of_items(fastest):
    patched, plain = twins(models.language_model("llama"), fastest.device)
    inputs = padding.batch(device=fastest.device, num_items_in_batch=50)
    inputs["shift_labels"] = inputs["labels"].roll(-1, 1).contiguous()
    inputs["shift_labels"][:, -1] = -100
    assert_same_step(patched, plain, inputs)
    assert_dropped(patched, inputs)
    inputs["shift_labels"][1, 4] = 7
    assert_same_step(patched, plain, inputs)
    assert "padded position" in did(patched, "unpad")


@pytest.mark.parametrize("name", ["model.layers.0", "model.layers.1.mlp", "model.norm", "model"])
def test_a_hook_sees_the_padded_positions(name):
    seen = []
    for model in (pair := twins(models.language_model("llama"))):
        model.get_submodule(name).register_forward_hook(lambda module, args, output: seen.append(output[0]))
    assert_same_step(*pair, padding.batch(ROWS["right"][::-1]))
    torch.testing.assert_close(*seen)
    assert "has a hook" in did(pair[0], "unpad")


@pytest.mark.parametrize("checkpoints", [False, True])
def test_the_hooks_that_transformers_leaves_behind_count_only_when_they_record(checkpoints):
    (patched, plain), inputs = twins(models.language_model("llama")), padding.batch()
    if checkpoints:
        patched.gradient_checkpointing_enable()
    for _ in range(2):
        found, expected = (model(**inputs, output_hidden_states=True).hidden_states for model in (patched, plain))
        torch.testing.assert_close(found, expected)
        assert_same_step(patched, plain, inputs)
        assert_dropped(patched, inputs)


def test_what_the_caller_sees_keeps_the_padding():
    (patched, plain), inputs = twins(models.language_model("llama")), padding.batch()
    for model_inputs, read, reason in (
        (inputs | {"labels": None}, lambda outputs: outputs.logits, "neither fused nor TRL's"),
        (inputs | {"output_hidden_states": True}, lambda outputs: outputs.hidden_states, "kept any padding"),
    ):
        torch.testing.assert_close(*(read(model(**model_inputs)) for model in (patched, plain)))
        assert reason in did(patched, "unpad")


def test_the_cache_that_a_model_makes_unasked_can_be_used_and_differentiated(fastest):
    (patched, plain), inputs = (
        twins(models.language_model("llama"), fastest.device),
        padding.batch(device=fastest.device),
    )
    mask, results = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1), []
    for model in (plain, patched):
        first = model(**inputs)
        if model is patched:
            assert_dropped(patched, inputs)
        cache = first["cache" if "cache" in first else "past_key_values"]
        later = model(inputs["input_ids"][:, :2], mask, None, cache).logits
        results.append((later, torch.autograd.grad(first.loss + later.square().mean(), list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


def test_true_always_drops_and_false_never(fastest):
    plain, inputs = models.language_model("bert").bert.to(fastest.device), padding.batch(device=fastest.device)
    del inputs["labels"]
    expected = plain(**inputs).last_hidden_state
    for unpad, kept in ((True, inputs["attention_mask"][..., None]), (None, 1), (False, 1)):
        patched = fw.patch(copy.deepcopy(plain), unpad=unpad)
        with torch.no_grad():
            torch.testing.assert_close(patched(**inputs).last_hidden_state, expected * kept, rtol=1e-4, atol=2e-5)
        torch.testing.assert_close(patched.eval()(**inputs).last_hidden_state, expected * kept, rtol=1e-4, atol=2e-5)
    assert did(patched, "unpad") == "kept any padding: unpad=False"


@pytest.mark.parametrize("labelled", [0, 5])
def test_the_loss_skips_rows_without_a_label(labelled, fastest):
    (patched, plain), inputs = (
        twins(models.language_model("llama"), fastest.device),
        padding.of_lengths(200, device=fastest.device),
    )
    inputs["labels"][:, 1 + labelled :] = -100
    with mock.patch.object(logits, "linear_cross_entropy", side_effect=fw.linear_cross_entropy) as loss:
        assert_same_step(patched, plain, inputs)
    assert len(loss.call_args.args[0]) <= 64


@pytest.mark.parametrize(
    ("option", "error"),
    [({"unpad": 1}, TypeError), ({"graphs": None}, TypeError), ({"recompute": True}, ValueError)],
    ids=str,
)
def test_a_wrong_option_is_named(option, error):
    with pytest.raises(error, match=f"{next(iter(option))} must be"):
        fw.patch(model := models.language_model("llama"), **option)
    assert not fw.explain(model).fused


@pytest.mark.parametrize("row", [(1,), (37,), (3, 8), (5000,)], ids=str)
def test_the_gather_writes_zeros_where_there_is_no_row(row, triton_backend):
    x = torch.randn(4, 3, *row, device=triton_backend.device).transpose(0, 1)
    index = torch.tensor([11, -1, 0, 5, 5, -1, 7], dtype=torch.int32, device=x.device)
    with triton_backend.proves_kernels_ran():
        found = back_ends.load("triton").gather_rows(x, index, x.new_full((1, 7, *row), torch.nan))
    expected = torch.cat([x.flatten(0, 1), x.new_zeros(1, *row)])[index.long()]
    assert torch.equal(found[0], expected)
