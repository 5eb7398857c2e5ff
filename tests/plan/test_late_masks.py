"""A mask with an entry for each pair of positions is made only if someone reads it."""

from unittest import mock

import hypothesis
import pytest
import torch
from hypothesis import strategies
from transformers import masking_utils
from transformers.models.llama import modeling_llama

import fusewire as fw
from fusewire.patching import late_masks, stack_batch
from fusewire.plan import attention_step
from fusewire.plan.layout import Layout
from tests.support import allocations, families, models, padding
from tests.support.padding import assert_same_step, did, twins

LENGTH = 12


@pytest.fixture
def made():
    """Counts the dense masks. Every builder gives them this shape."""
    name = "_non_vmap_expansion_sdpa"
    with mock.patch.object(masking_utils, name, side_effect=getattr(masking_utils, name)) as expansion:
        yield expansion


def packed(*lengths):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    ids = torch.randint(2, 99, positions.shape)
    return {"input_ids": ids, "labels": ids, "position_ids": positions, "use_cache": False}


@pytest.mark.parametrize(
    ("family", "attention"), [("llama", "sdpa"), ("gemma3_text", "sdpa"), ("gemma2", "eager"), ("qwen3_5_text", "sdpa")]
)
@pytest.mark.parametrize("rows", ["padded", "full", "packed"])
@pytest.mark.slow(when=lambda family, rows: family != "llama" and rows == "packed")
def test_whole_blocks_make_none(rows, family, attention, made):
    plain = families.language_model(family, attn_implementation=attention, use_cache=False)
    plain.gradient_checkpointing_enable()
    patched, plain = twins(plain)
    inputs = {"padded": padding.batch(), "full": padding.of_lengths(11, 11), "packed": packed(3, 1, 9)}[rows]
    models.loss_and_gradients(patched, inputs)
    assert not made.called
    assert did(patched, "recompute").endswith("blocks recompute everything")
    if (family, rows) != ("qwen3_5_text", "packed"):  # Its own code lets the state cross from one sequence to the next.
        assert_same_step(patched, plain, inputs)


@hypothesis.settings(max_examples=25, deadline=None, derandomize=True, database=None)
@hypothesis.given(
    strategies.lists(strategies.text("01", min_size=LENGTH, max_size=LENGTH), min_size=1, max_size=3),
    strategies.sampled_from([1, 2, 5, LENGTH - 1, LENGTH, None]),
)
def test_the_rule_gives_what_the_dense_mask_gives(rows, window):
    torch.manual_seed(0)
    model, inputs = fw.patch(families.language_model("mistral", sliding_window=window)), padding.batch(rows)
    inputs["labels"][:, 0] = -100
    found, said = models.loss_and_gradients(model, inputs), did(model, "unpad")
    with mock.patch.object(late_masks, "forward_of", lambda kind: kind.forward):
        torch.testing.assert_close(found, models.loss_and_gradients(model, inputs), equal_nan=True)
    assert said == did(model, "unpad")


def test_memory_grows_in_proportion_to_the_length():
    model = fw.patch(families.language_model("llama", use_cache=False, max_position_embeddings=8192))
    model.gradient_checkpointing_enable()

    def peak(length):
        inputs = padding.of_lengths(length, length // 2)
        return allocations.of(lambda: model(**inputs).loss.backward()).peak

    assert peak(4096) < 4.4 * peak(1024)


def test_a_hook_that_changes_the_mask_counts(made):
    def hide_the_first_token(module, args, kwargs):
        kwargs["attention_mask"][:, :, 1:, 0] = False

    plain = families.language_model("llama", use_cache=False)
    plain.model.layers[1].register_forward_pre_hook(hide_the_first_token, with_kwargs=True)
    assert_same_step(*twins(plain), padding.batch())


def test_a_mask_that_is_read_after_its_call_is_that_of_its_call():
    both, inputs, masks = twins(families.language_model("llama"), unpad=True), padding.batch(), []
    for model in both:
        model.model.layers[1].register_forward_pre_hook(lambda _, __, given: masks.append(given), with_kwargs=True)
        model(**inputs, use_cache=True)
    inputs["attention_mask"].zero_()
    assert torch.equal(*[given["attention_mask"] for given in masks])


def test_a_replaced_builder_runs(monkeypatch):
    builder = modeling_llama.create_causal_mask
    monkeypatch.setattr(modeling_llama, "create_causal_mask", lambda **given: builder(**given).triu(-2))
    assert_same_step(*twins(families.language_model("llama", use_cache=False)), padding.batch())


def test_where_torchs_attention_takes_a_mask_all_blocks_share_it(monkeypatch):
    monkeypatch.setattr(stack_batch, "_wants_mask", lambda layout, like: layout.mask is None)
    monkeypatch.setattr(attention_step, "goes_by_sequence", lambda *arguments: False)
    kinds = ["sliding_attention", "full_attention"] * 3
    both = twins(families.language_model("gemma3_text", num_hidden_layers=6, layer_types=kinds, use_cache=False))
    with mock.patch.object(Layout, "with_mask", autospec=True, side_effect=Layout.with_mask) as with_mask:
        assert_same_step(*both, padding.batch())
    assert with_mask.call_count == 2
