"""Mixtures of experts: what is fused, and that the loss and every gradient stay the unpatched model's."""

import copy
import pickle
from unittest import mock

import peft
import pytest
import torch

import fusewire as fw
from fusewire.bench import accuracy
from fusewire.ops import moe
from tests.patching.autograd_graph import node_names
from tests.support import models, padding
from tests.support.backends import NATIVE
from tests.support.families import EXPERTS

NODE = "FusedMoeMlpBackward"
on_the_cpu = pytest.mark.skipif(not NATIVE, reason="the reference back end leaves experts to the model")


def pair(family="qwen3_moe", device="cpu", **config):
    plain = models.language_model(family, initializer_range=0.2, **EXPERTS[family] | config).to(device)
    return fw.patch(copy.deepcopy(plain)), plain


def layers_of(model):
    return [module for name, module in model.named_modules() if name.endswith(".experts")]


def fused_layers(model, batch):
    with mock.patch.object(moe, "route", side_effect=moe.route) as route:
        model(**batch)
    return route.call_count


@pytest.mark.parametrize("family", EXPERTS)
@pytest.mark.slow(when=lambda family, interpreted: interpreted and family != "gpt_oss")
def test_loss_and_gradients(family, kernels):
    (patched, plain), batch = pair(family, kernels.device), models.tokens(kernels.device)
    with kernels.proves_kernels_ran():
        padding.assert_same_step(patched, plain, batch)
    assert not fw.explain(patched).stepped_aside
    assert fused_layers(patched, batch) == models.labels(patched)["moe_mlp"] == len(layers_of(plain)) > 0


@on_the_cpu
def test_gates_that_are_clamped():
    (patched, plain), batch = pair("gpt_oss"), models.tokens()
    before = patched(**batch).loss
    for layer in (*layers_of(patched), *layers_of(plain)):
        layer.limit = 0.5
    padding.assert_same_step(patched, plain, batch)
    assert patched(**batch).loss != before
    assert fused_layers(patched, batch) == 2


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
@pytest.mark.slow(when=lambda interpreted: interpreted)
def test_padded_rows_checkpointing_and_the_routers_loss(family, kernels):
    patched, plain = pair(family, kernels.device, output_router_logits=True, router_aux_loss_coef=1.0)
    patched.gradient_checkpointing_enable()
    padding.assert_same_step(patched, plain, batch := padding.batch(padding.RIGHT, kernels.device))
    assert fused_layers(patched, batch) == 2


@pytest.mark.parametrize("is_patched_first", [False, True])
@on_the_cpu
def test_lora_on_the_experts_weights(is_patched_first):
    def adapted(model):
        torch.manual_seed(0)
        targets = ["experts.gate_up_proj", "experts.down_proj"]
        config = peft.LoraConfig(r=2, target_modules=[], target_parameters=targets, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    patched, plain = pair()
    patched = adapted(patched) if is_patched_first else fw.patch(adapted(fw.unpatch(patched)))
    plain, batch = adapted(plain), models.tokens()
    for _ in range(2):
        padding.assert_same_step(patched, plain, batch)
    assert fused_layers(patched, batch) == 2


@pytest.mark.parametrize("family", EXPERTS)
@on_the_cpu
def test_in_16_bits_with_the_routing_held_fixed(family):
    """A router may break a near tie otherwise after any change in rounding. Apart from that, the usual rule holds."""
    (patched, plain), batch, choices = pair(family), models.tokens(), []
    topk, _ = torch.topk, fw.patch(patched, unpad=False)

    def recorded(*arguments, **options):
        choices.append((found := topk(*arguments, **options))[1])
        return found

    def results(model, choose):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch, "topk", choose)
            patch.setattr(torch.Tensor, "topk", choose)
            return {"gradients": padding.flat(models.loss_and_gradients(model, batch))}

    def in_16_bits(model):
        recalled = iter(choices)

        def choose(x, *arguments, **options):
            if len(x) != len(choices[0]):  # A block's trial of its code.
                return topk(x, *arguments, **options)
            return x.gather(-1, index := next(recalled)), index

        return results(model.bfloat16(), choose)

    exact = results(plain.bfloat16().float(), recorded)
    assert choices
    found, expected = (
        accuracy.relative_error(in_16_bits(m)["gradients"], exact["gradients"]) for m in (patched, plain)
    )
    assert found < min(2 * expected, 0.1)
    assert not fw.explain(patched).stepped_aside


def _hook_the_activation(layer):
    layer.act_fn.register_forward_hook(lambda module, args, output: 2 * output)


def _gate_with(function):
    class Changed:
        _apply_gate = function

    return lambda layer: setattr(layer, "__class__", type("Experts", (Changed, type(layer)), {}))


def _swapped(self, packed):
    up, gate = packed.chunk(2, -1)
    return self.act_fn(gate) * up


def _clamped_far_out(self, packed):
    gate, up = packed.chunk(2, -1)
    return (self.act_fn(gate) * up).clamp(max=1e9)


def _two_limits(self, packed):
    gate, up = packed.chunk(2, -1)
    return self.act_fn(gate.clamp(max=1.0)) * up.clamp(-1.0, 1e9)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_hook_the_activation, "calls or assigns something unknown"),
        (_gate_with(_swapped), "matched no gated MLP"),
        (_gate_with(_clamped_far_out), "clamps something other than"),
        (_gate_with(_two_limits), "more than one limit"),
        (lambda layer: setattr(layer, "act_fn", torch.nn.ReLU()), "uses relu"),
        (lambda layer: setattr(layer.config, "_experts_implementation", "eager"), "the implementation 'eager'"),
    ],
)
@on_the_cpu
def test_any_other_layer_runs_its_own_code(change, reason):
    (patched, plain), batch = pair(), models.tokens()
    for layer in (*layers_of(patched), *layers_of(plain)):
        change(layer)
    padding.assert_same_step(patched, plain, batch)
    report = fw.explain(patched)
    assert reason in (report.left | report.stepped_aside)["model.layers.0.mlp.experts"]
    assert fused_layers(patched, batch) == 0


@on_the_cpu
def test_copies_and_compilation():
    (patched, plain), batch = pair(), models.tokens()
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        padding.assert_same_step(twin, plain, batch)
        assert fused_layers(twin, batch) == 2
    patched.model.layers[0].mlp.compile(backend="aot_eager", fullgraph=True)
    padding.assert_same_step(patched, plain, batch)


class Dense(torch.nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.gate_up_proj = torch.nn.Parameter(torch.randn(4, 16, 24))
        self.down_proj = torch.nn.Parameter(torch.randn(4, 12, outputs))

    def forward(self, x):
        gate, up = torch.bmm(x.view(4, -1, 16), self.gate_up_proj).chunk(2, -1)
        return torch.bmm(torch.nn.functional.silu(gate) * up, self.down_proj).view(*x.shape[:-1], -1)


@pytest.mark.parametrize(("shape", "outputs", "is_fused"), [((20,), 16, True), ((4, 5), 16, False), ((20,), 8, False)])
@on_the_cpu
def test_dense_experts_keep_their_results_shape(shape, outputs, is_fused):
    plain, x = Dense(outputs), torch.randn(*shape, 16)
    found = fw.patch(copy.deepcopy(plain))(x)
    torch.testing.assert_close(found, plain(x), rtol=1e-4, atol=1e-4)
    assert (NODE in node_names(found)) == is_fused


@pytest.fixture
def routed_rows(monkeypatch):
    """For each time that tokens are routed, how many go to an expert."""
    counts, route = [], moe.route

    def counted(index, *rest):
        counts.append(int((index >= 0).any(1).sum()))
        return route(index, *rest)

    monkeypatch.setattr(moe, "route", counted)
    return counts


@pytest.mark.parametrize(
    ("family", "config", "reentrant"),
    [
        ("qwen3_moe", {"mlp_only_layers": []}, None),
        ("mixtral", {"sliding_window": 3}, False),
        ("olmoe", {}, True),
    ],
)
@pytest.mark.slow(when=lambda interpreted: interpreted)
def test_padded_positions_go_to_no_expert(family, config, reentrant, routed_rows, kernels):
    patched, plain = pair(family, kernels.device, **config)
    if reentrant is not None:
        patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    padding.assert_same_step(
        patched, plain, padding.batch(("11111111111", "00000001111", "11101110000"), kernels.device)
    )
    assert routed_rows == [128 if kernels.device == "cuda" else 24] * (2 if reentrant is None else 4)
    assert padding.did(patched, "unpad") == "dropped 12 of 33 positions"


@on_the_cpu
def test_two_forward_passes_each_keep_their_own_padding():
    patched, plain = pair(mlp_only_layers=[0])
    patched.gradient_checkpointing_enable()
    batches = padding.batch(padding.RIGHT), padding.batch(padding.RIGHT[::-1])
    found, expected = (
        torch.autograd.grad(sum(model(**batch).loss for batch in batches), list(model.parameters()))
        for model in (patched, plain)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    assert padding.did(patched, "unpad").startswith("dropped")


@on_the_cpu
@pytest.mark.parametrize(("family", "unpad"), [("qwen3_moe", None), ("mixtral", True), ("gpt_oss", None)])
def test_the_routers_loss_does_not_keep_the_padding(family, unpad, routed_rows):
    patched, plain = pair(family, output_router_logits=True, router_aux_loss_coef=1.0)
    fw.patch(patched, unpad=unpad).gradient_checkpointing_enable()
    padding.assert_same_step(patched, plain, padding.batch())
    assert routed_rows == [24] * 4


@on_the_cpu
def test_router_logits_that_are_read_show_every_position():
    (patched, plain), batch, results = pair(), padding.batch(output_router_logits=True), []
    for model in (plain, patched):
        outputs = model(**batch)
        assert model is plain or padding.did(patched, "unpad").startswith("dropped")
        penalty = sum(logits.logsumexp(1).square().mean() for logits in outputs.router_logits)
        results.append((penalty, torch.autograd.grad(outputs.loss + penalty, list(model.parameters()))))
    torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


def _label_the_padding(model, batch):
    batch["labels"] = batch["input_ids"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (_label_the_padding, "a label is predicted from a padded position"),
        (lambda model, batch: batch.update(output_router_logits=True, return_dict=False), "kept any padding"),
        (lambda model, batch: fw.patch(model, unpad=False), "unpad=False"),
        (lambda model, batch: model.model.layers[1].mlp.gate.register_forward_hook(lambda *_: None), "layers.1"),
    ],
)
@on_the_cpu
def test_padding_that_someone_could_see_goes_to_its_experts(change, reason, routed_rows):
    (patched, plain), batch = pair(), padding.batch()
    change(patched, batch)
    padding.assert_same_step(patched, plain, batch)
    assert routed_rows == [33, 33]
    assert reason in padding.did(patched, "unpad")


def test_with_unpad_the_hidden_states_are_zero_at_the_padding():
    (patched, plain), batch = pair(), padding.batch()
    del batch["labels"]
    found, expected = (model.model(**batch).last_hidden_state for model in (fw.patch(patched, unpad=True), plain))
    torch.testing.assert_close(found, expected * batch["attention_mask"][..., None], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "llama4_text"])
def test_experts_in_8_bits(family):
    (patched, plain), x = pair(family), torch.randn(2, 50, 32, requires_grad=True)
    fw.patch(patched, precision="int8", quantize_small=True)
    name = next(name for name, _ in plain.named_modules() if name.endswith(".experts"))

    def gradients(model):
        y = model.get_submodule(name.removesuffix(".experts"))(x)
        y = y[0] if isinstance(y, tuple) else y
        return torch.autograd.grad((y.view_as(x) * x.detach()).sum(), [x, *model.get_submodule(name).parameters()])

    assert 1e-3 < max(map(accuracy.relative_error, gradients(patched), gradients(plain))) < 0.06
    assert fw.explain(patched).fused[name] == "moe_mlp (int8)"


def test_experts_with_few_rows_stay_in_16_bits(monkeypatch):
    monkeypatch.setattr("fusewire.patching.quantizing._LEAST_RATIO", 1)
    patched, plain = pair()
    fw.patch(patched, precision="int8", skip=["*.self_attn"])
    padding.assert_same_step(patched, plain, models.tokens())
    assert "too few tokens" in fw.explain(patched).stepped_aside["model.layers.0.mlp.experts"]


def test_experts_with_an_outlying_weight_stay_out_of_int8():
    model, _ = pair()
    layers_of(model)[1].down_proj.data[0, 0, 0] = 50
    report = fw.explain(fw.patch(model, precision="int8", quantize_small=True))
    assert [report.fused[f"model.layers.{index}.mlp.experts"] for index in (0, 1)] == ["moe_mlp (int8)", "moe_mlp"]
    assert "too large for int8" in report.left["model.layers.1.mlp.experts"]
