"""Blocks with more in them than norms, products and attention: the model's own operations, and its own children."""

import copy
import functools
from types import MethodType

import pytest
import torch
import transformers
from torch.utils.checkpoint import checkpoint

import fusewire as fw
from fusewire.bench.accuracy import relative_error
from fusewire.plan import memory_plan, recompute
from tests.support import families, models, padding, replaying
from tests.support.padding import assert_same_step, did, twins
from tests.support.replaying import replays  # noqa: F401
from tools import census

LEFT = ("11111111", "00000111", "01111111")
READ = ("granite", "stablelm", "gemma2", "gemma4_text", "gpt_oss", "qwen3_moe", "qwen3_5_moe_text", "lfm2")


def pair(family, device="cpu", checkpoints=False, **options):
    model = families.language_model(family, use_cache=False)
    if checkpoints:
        model.gradient_checkpointing_enable()
    return twins(model, device, **options)


def assert_close_step(patched, plain, inputs):
    """A recurrence sums in another order than transformers' own, so small gradients are judged beside the others."""
    found, expected = (models.loss_and_gradients(model, inputs) for model in (patched, plain))
    assert [value is None for value in found.values()] == [value is None for value in expected.values()]
    for name, value in expected.items():
        assert value is None or (found[name] - value).norm() <= 2e-4 * value.norm() + 1e-6, name


@pytest.mark.parametrize("family", READ)
def test_padding_on_either_side_is_dropped(family, fastest):
    patched, plain = pair(family, fastest.device, checkpoints=True)
    for rows in (padding.RIGHT, LEFT):
        assert_close_step(patched, plain, inputs := padding.batch(rows, fastest.device))
        mask = inputs["attention_mask"]
        assert did(patched, "unpad") == f"dropped {(mask == 0).sum()} of {mask.numel()} positions"


@pytest.mark.parametrize("level", recompute.Level, ids=lambda level: level.name)
@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_moe_text"])
def test_at_every_level_of_recomputation(family, level, monkeypatch, fastest):
    monkeypatch.setattr(memory_plan, "levels_within", lambda budget, offloads: [level] * len(budget.kept))
    assert_close_step(*pair(family, fastest.device, recompute="auto"), padding.batch(device=fastest.device))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gemma4_text", {}),
        ("qwen3_5_text", {}),
        ("gpt_oss", {"output_router_logits": True, "router_aux_loss_coef": 1.0}),
    ],
)
@pytest.mark.usefixtures("replays")
def test_they_are_replayed(family, settings):
    settings = settings | ({"head_dim": 64} if replaying.DEVICE == "cuda" else {})
    both = replaying.pair(family, checkpoints=True, **settings)
    for _ in range(3):
        replaying.assert_alike(both)
    assert did(both[0], "graphs") == f"replayed {both[0].config.num_hidden_layers} blocks"


@pytest.mark.parametrize("family", ["gemma4_text", "qwen3_5_text", "granitemoehybrid"])
def test_under_autocast_the_error_is_at_most_twice_eager(family, fastest):
    patched, plain = pair(family, fastest.device)
    patched, plain = (
        padding.with_lora(model, target_modules=["q_proj", "out_proj", "up_proj"]) for model in (patched, plain)
    )
    patched.load_state_dict(plain.state_dict())
    inputs = padding.of_lengths(*(200, 1, 37, 131) if fastest.device == "cuda" else (20, 1, 13), device=fastest.device)
    exact = padding.flat(models.loss_and_gradients(plain, inputs))
    with torch.autocast(fastest.device, torch.bfloat16):
        ours, theirs = (
            relative_error(padding.flat(models.loss_and_gradients(m, inputs)), exact) for m in (patched, plain)
        )
    assert 0 < ours <= 2 * theirs
    assert did(patched, "unpad").startswith("dropped")


@pytest.mark.parametrize(("family", "lora"), [("granite", {"use_dora": True}), ("gemma2", None), ("lfm2", None)])
def test_a_second_derivative(family, lora):
    model = families.language_model(family, use_cache=False, attn_implementation="eager")
    patched, plain = twins(model if lora is None else padding.with_lora(model, **lora))
    inputs, results = padding.batch(), []
    for each in (patched, plain):
        weights = [weight for weight in each.parameters() if weight.requires_grad]
        first = torch.autograd.grad(each(**inputs).loss, weights, create_graph=True)
        second = torch.autograd.grad(sum(grad.square().sum() for grad in first), weights, materialize_grads=True)
        results.append(torch.cat([grad.flatten() for grad in second]))
    assert relative_error(*results) < 1e-4
    assert did(patched, "unpad").startswith("dropped")


@pytest.mark.parametrize(("family", "child"), [("granitemoehybrid", "mamba"), ("bloom", "self_attention")])
def test_a_mixer_gets_the_batchs_shape_and_only_padding_on_the_right(family, child, fastest):
    patched, plain = pair(family, fastest.device, checkpoints=True)
    assert_close_step(patched, plain, padding.batch(device=fastest.device))
    assert did(patched, "unpad") == f"dropped 11 of 33 positions, but not in {child}"
    assert_close_step(patched, plain, padding.batch(LEFT, fastest.device))
    assert "only padding on the right" in did(patched, "unpad")


def test_a_mixer_that_reads_the_padding_keeps_it(monkeypatch):
    module = transformers.models.bloom.modeling_bloom
    patched, plain = pair("bloom")
    monkeypatch.setattr(module, "dropout_add", lambda x, residual, *rest: residual + x + x.mean(1, keepdim=True))
    for model in (patched, plain):
        for block in model.transformer.h:
            block.mlp = AddsResidual()
    assert_close_step(patched, plain, padding.batch())
    assert "self_attention reads the padded positions" in did(patched, "unpad")


class AddsResidual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 32)
        torch.nn.init.eye_(self.layer.weight), torch.nn.init.zeros_(self.layer.bias)

    def forward(self, x, residual):
        return self.layer(x) + residual


def test_attention_weights_that_are_asked_for_are_real():
    (patched, plain), inputs = pair("bloom", unpad=True), padding.batch(output_attentions=True)
    torch.testing.assert_close(patched(**inputs).attentions, plain(**inputs).attentions)


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_hook_on_a_childs_parameter_runs_once(checkpoints):
    model = padding.with_lora(families.language_model("llama", use_cache=False), use_dora=True)
    if checkpoints:
        model.gradient_checkpointing_enable()
    patched, plain = twins(model)
    for weight in (*patched.parameters(), *plain.parameters()):
        if weight.requires_grad:
            weight.register_hook(lambda grad: 3 * grad)
    assert_same_step(patched, plain, padding.batch())
    assert did(patched, "unpad").startswith("dropped")


def test_a_childs_dropout_is_drawn_again_for_its_second_pass():
    model = padding.with_lora(families.language_model("llama", use_cache=False), use_dora=True, lora_dropout=0.3)
    keeping, recomputing, inputs, results = fw.patch(copy.deepcopy(model)), fw.patch(model), padding.batch(), []
    recomputing.gradient_checkpointing_enable()
    for each in (keeping, recomputing):
        torch.manual_seed(1)
        results.append(models.loss_and_gradients(each, inputs))
    torch.testing.assert_close(*results)
    assert did(recomputing, "recompute") == "2 blocks recompute everything"


def _casting(self, x):
    return self.forward_origin(x.to(self.weight.dtype))


def _centring(self, x):
    return self.forward_origin(x - x.mean(1, keepdim=True))


@pytest.mark.parametrize(("wrapper", "verdict"), [(_casting, "dropped"), (_centring, "kept")])
def test_an_adapter_behind_a_wrapper(wrapper, verdict):
    patched, plain = twins(padding.with_lora(families.language_model("llama")))
    for name, layer in (*patched.named_modules(), *plain.named_modules()):
        if name.endswith("lora_A.default"):
            layer.forward_origin, layer.forward = layer.forward, MethodType(wrapper, layer)
    assert_same_step(patched, plain, padding.batch())
    assert did(patched, "unpad").startswith(verdict)


def test_an_adapter_is_fused_again_once_its_wrapper_is_gone():
    model = fw.patch(padding.with_lora(families.language_model("llama")))
    layers = [layer for name, layer in model.named_modules() if name.endswith("lora_A.default")]
    for layer in layers:
        layer.forward_origin, layer.forward = layer.forward, MethodType(_casting, layer)
    model(**padding.batch())
    assert "runs its own code" in did(model, "graphs")
    for layer in layers:
        del layer.forward
    model(**padding.batch())
    assert "runs its own code" not in did(model, "graphs")


def test_children_of_other_widths_get_a_plan_of_their_own():
    for heads in (2, 4):
        model = families.language_model("llama", num_attention_heads=heads, head_dim=16)
        patched, plain = twins(padding.with_lora(model, use_dora=True))
        assert_same_step(patched, plain, padding.batch())
        assert did(patched, "unpad").startswith("dropped")


def _never_reentrant(*args, use_reentrant=None, **kwargs):
    return checkpoint(*args, use_reentrant=False, **kwargs)


def _without_random_state(*args, **kwargs):
    return checkpoint(*args, preserve_rng_state=False, **kwargs)


@pytest.mark.parametrize(("wrapper", "verdict"), [(_never_reentrant, "dropped"), (_without_random_state, "kept")])
def test_a_checkpoint_behind_a_wrapper(wrapper, verdict):
    patched, plain = pair("llama")
    patched._set_gradient_checkpointing(True, functools.partial(wrapper, use_reentrant=False))
    assert_same_step(patched, plain, padding.batch())
    assert did(patched, "unpad").startswith(verdict)


@pytest.mark.parametrize("lora", [{"modules_to_save": ["embed_tokens"]}, {"trainable_token_indices": [21]}], ids=str)
def test_embeddings_that_learn_under_a_checkpoint(lora):
    model = families.language_model("llama", use_cache=False)
    model.gradient_checkpointing_enable()
    patched, plain = twins(padding.with_lora(model, **lora))
    assert_same_step(patched, plain, padding.batch())
    assert did(patched, "unpad").startswith("dropped")


def test_labels_that_the_model_does_not_shift():
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 64, "dropout": 0.0}
    patched, plain = twins(transformers.BartForCausalLM(transformers.BartConfig(vocab_size=99, **sizes)))
    inputs = padding.batch(use_cache=False)
    assert_same_step(patched, plain, inputs)
    assert did(patched, "unpad").startswith("dropped")
    inputs["labels"][1, 4] = 7
    assert_same_step(patched, plain, inputs)
    assert did(patched, "unpad") == "kept any padding: a label is predicted from a padded position"


def test_an_encoders_unknown_child_keeps_the_padding():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
    undropped = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    patched, plain = twins(transformers.ConvBertModel(transformers.ConvBertConfig(**sizes, **undropped)), unpad=True)
    inputs = {name: value for name, value in padding.batch().items() if name != "labels"}
    torch.testing.assert_close(patched(**inputs)[0], plain(**inputs)[0], rtol=1e-4, atol=2e-5)
    assert did(patched, "unpad").startswith("kept")


@pytest.mark.parametrize("checkpoints", [False, True])
def test_gemma_4s_shared_keys_with_the_cache_that_the_model_makes_unasked(checkpoints):
    model, inputs = families.language_model("gemma4_text", use_cache=True), padding.batch()
    if checkpoints:
        model.gradient_checkpointing_enable()
    patched, plain = twins(model)
    outputs = patched(**inputs)
    assert did(patched, "unpad").startswith("dropped")
    torch.testing.assert_close(outputs.logits + 0, plain(**inputs).logits, rtol=1e-3, atol=1e-3)


def test_gemma_4s_gradients_with_a_cache():
    """In transformers 5.5.0 its shared keys travel in the cache, so its attention must be given that."""
    assert_close_step(*twins(families.language_model("gemma4_text", use_cache=True)), padding.batch())


def test_late_logits_of_a_child_that_rounds_otherwise_without_gradients():
    inputs = padding.batch(use_cache=False)
    found, expected = (model(**inputs).logits + 0 for model in twins(census.small_model("doge")))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("family", "settings"), [("mixtral", {"output_router_logits": True}), ("gemma4_text", {})])
def test_what_blocks_hand_on_keeps_its_gradient_under_a_reentrant_checkpoint(family, settings):
    """The model's own code loses it there, so the reference is the model without checkpoints."""
    patched, plain = twins(families.language_model(family, use_cache=False, router_aux_loss_coef=1.0, **settings))
    patched.gradient_checkpointing_enable({"use_reentrant": True})
    assert_close_step(patched, plain, padding.batch())


def test_no_padding_is_reported_as_dropped_if_no_block_ran_whole():
    model = padding.with_lora(families.language_model("llama", use_cache=False))
    for layer in model.modules():
        if hasattr(layer, "lora_A"):
            layer.scaling["default"] = torch.tensor(2.0)
    fw.patch(model)(**padding.batch()).loss.backward()
    assert did(model, "unpad").startswith("kept any padding: one of its settings")
