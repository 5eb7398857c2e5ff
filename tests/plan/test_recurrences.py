"""Gated delta nets and short convolutions in a patched model."""

from unittest import mock

import pytest
import torch
import transformers

import fusewire as fw
from fusewire.bench.accuracy import relative_error
from fusewire.patching.match import recurrences
from tests.plan.test_mixed_blocks import LEFT, assert_close_step, pair
from tests.support import families, models, padding
from tests.support.padding import did, twins


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_next", "olmo_hybrid", "lfm2"])
@pytest.mark.slow(when=lambda family, interpreted: interpreted and family != "lfm2")
def test_the_models_own_recurrence_never_runs(family, kernels):
    patched, plain = pair(family, kernels.device)
    inputs = padding.batch(LEFT, kernels.device)
    with kernels.proves_kernels_ran():
        assert_close_step(patched, plain, inputs)
    with mock.patch("torch.nn.functional.conv1d", side_effect=AssertionError):
        patched(**inputs).loss.backward()
    assert did(patched, "unpad") == "dropped 6 of 24 positions"


@pytest.mark.parametrize(
    ("rows", "settings", "reason"),
    [
        (("11100111", "11111111"), {}, "in the middle of a row"),
        (LEFT, {"conv_bias": True}, "only padding on the right"),
    ],
)
def test_padding_that_would_leave_a_trace_is_kept(rows, settings, reason):
    model = families.language_model("lfm2", use_cache=False, **settings)
    for name, weight in model.named_parameters():
        weight.data += name.endswith("bias")
    patched, plain = twins(model)
    assert_close_step(patched, plain, padding.batch(rows))
    assert reason in did(patched, "unpad")


@pytest.mark.parametrize("with_bounds", [False, True])
@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_packed_sequences_give_what_separate_ones_do(family, with_bounds, fastest):
    (patched, plain), rows = pair(family, fastest.device), padding.of_lengths(9, 1, 4, device=fastest.device)
    real = rows["attention_mask"].bool()
    rows["labels"][:, 0] = -100
    packed = {name: rows[name][real][None] for name in ("input_ids", "labels")}
    packed["position_ids"] = (real.cumsum(1) - 1)[real][None]
    if with_bounds:
        bounds = torch.tensor([0, 9, 10, 14], dtype=torch.int32, device=fastest.device)
        packed |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 9, "max_length_k": 9}
    found, expected = models.loss_and_gradients(patched, packed), models.loss_and_gradients(plain, rows)
    assert relative_error(padding.flat(found), padding.flat(expected)) < 1e-4
    assert with_bounds or "no recurrent state crosses" in did(patched, "unpad")


def test_the_cache_that_it_makes_unasked_can_be_used():
    (patched, plain), inputs, results = twins(families.language_model("qwen3_5_text")), padding.batch(LEFT), []
    for model in (plain, patched):
        first = model(**inputs)
        assert model is plain or did(patched, "unpad").startswith("dropped")
        cache = first["cache" if "cache" in first else "past_key_values"]
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
        results.append(model(inputs["input_ids"][:, :1], mask, None, cache).logits)
    assert relative_error(*results) < 1e-4


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_a_cache_of_an_unknown_class_is_filled_and_read(family):
    class Wrapper:
        def __init__(self, cache):
            self.cache = cache

        def __getattr__(self, name):
            return getattr(self.cache, name)

    ids, results = torch.arange(2, 18).view(2, 8), []
    for model in twins(families.language_model(family)):
        with torch.no_grad():
            first = model(ids, use_cache=True)
            cache = Wrapper(first["cache" if "cache" in first else "past_key_values"])
            model(ids[:, :1], None, None, cache)
            results.append(model(ids[:, 1:2], None, None, cache).logits)
    assert relative_error(*results) < 1e-4


def test_evaluation_and_generation_use_our_recurrence_too():
    patched, plain = (model.eval() for model in twins(families.language_model("qwen3_5_text")))
    inputs = {name: value for name, value in padding.batch(LEFT).items() if name != "labels"}
    patched(**inputs)
    with mock.patch.object(recurrences, "gated_delta_rule", side_effect=recurrences.gated_delta_rule) as ours:
        found, expected = (m.generate(**inputs, max_new_tokens=3, do_sample=False) for m in (patched, plain))
    assert torch.equal(found, expected)
    assert ours.call_count == 1


def test_a_recurrence_of_the_users_own_runs(monkeypatch):
    patched, plain = pair("qwen3_5_text")
    assert_close_step(patched, plain, padding.batch())
    module = transformers.models.qwen3_5.modeling_qwen3_5
    theirs = module.torch_chunk_gated_delta_rule
    monkeypatch.setattr(module, "torch_chunk_gated_delta_rule", lambda q, k, v, **more: theirs(k, q, v, **more))
    assert_close_step(patched, plain, padding.batch())


@pytest.mark.parametrize("family", ["qwen3_5_text", "lfm2"])
def test_with_a_cache_the_model_draws_no_boundary_in_a_packed_row(family):
    ids, positions = torch.randint(2, 99, (1, 14)), torch.tensor([[*range(6), *range(8)]])
    inputs = {"input_ids": ids, "labels": ids.masked_fill(positions == 0, -100), "position_ids": positions}
    assert_close_step(*twins(families.language_model(family, use_cache=True)), inputs)


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(("family", "recurrent"), [("qwen3_5_text", "linear_attention"), ("lfm2", "conv")])
def test_a_square_mask_hides_no_padding_from_a_recurrence(family, recurrent, order):
    kinds = [recurrent, "full_attention"][::order] * 2
    patched, plain = twins(families.language_model(family, use_cache=False, num_hidden_layers=4, layer_types=kinds))
    inputs = padding.batch(LEFT)
    inputs["attention_mask"] = inputs["attention_mask"].bool()[:, None, None] & torch.ones(8, 8).tril().bool()
    assert_close_step(patched, plain, inputs)
    # In transformers 5.4 a recurrent layer is given the square mask, so that a first one already refuses it.
    is_given_it = order == 1 and transformers.__version__.startswith("5.4.")
    reason = "its mask, window or boundaries are not" if is_given_it else "its recurrent layers are not told"
    assert did(patched, "unpad").startswith(f"kept any padding: {reason}")


def test_the_report_names_the_recurrence_and_does_not_call_its_convolution_unfused():
    model = fw.patch(families.language_model("qwen3_5_text", use_cache=False))
    models.loss_and_gradients(model, padding.batch())
    report = fw.explain(model)
    assert next(line for line in report.verdict if line.startswith("Fused")).endswith("causal_conv1d, gated_delta_rule")
    assert not [name for name in report.left if name.endswith("conv1d")]
