"""The rules for MLPs and for 8-bit layers."""

import copy
from collections import Counter

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewire as fw
from fusewire.bench.accuracy import relative_error
from fusewire.kernels import torch as reference
from tests.support import models


class Mlp(nn.Module):
    """In the style of timm."""

    def __init__(self, act=None, inner_dropout=0.0, width=16, hidden=48):
        super().__init__()
        self.fc1, self.act, self.drop1 = nn.Linear(width, hidden), act or nn.GELU(), nn.Dropout(inner_dropout)
        self.norm, self.fc2, self.drop2 = nn.Identity(), nn.Linear(hidden, width), nn.Dropout(0.5)

    def forward(self, x):
        return self.drop2(self.fc2(self.norm(self.drop1(self.act(self.fc1(x))))))


class Residual(Mlp):
    def forward(self, x):
        return x + super().forward(x)


class Clamped(Mlp):
    def forward(self, x):
        return self.fc2(self.act(self.fc1(x).clamp(max=100)))


class NearlyQuickGelu(nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(1.7 * x)


def seeded(module, x):
    torch.manual_seed(1)
    return module(x)


@pytest.mark.parametrize(
    "build",
    [
        Mlp,
        Residual,
        lambda: Mlp(nn.GELU("tanh")),
        lambda: nn.Sequential(nn.Linear(16, 16), nn.GELU(), nn.Linear(16, 16)),
    ],
)
def test_mlps_are_fused_with_their_final_dropout(build, backend):
    original, x = build().to(backend.device), torch.randn(2, 5, 16, device=backend.device)
    patched = fw.patch(copy.deepcopy(original))
    assert fw.explain(patched).fused == {"": "gelu_mlp"}
    with backend.proves_kernels_ran():
        torch.testing.assert_close(seeded(patched, x), seeded(original, x))


@pytest.mark.parametrize("build", [Clamped, lambda: Mlp(NearlyQuickGelu()), lambda: Mlp(nn.ReLU())])
def test_look_alikes_are_left(build):
    assert "matched neither" in fw.explain(fw.patch(nn.Sequential(build(), nn.LayerNorm(16)))).left["0"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda m: m.fc1.register_forward_hook(lambda module, args, y: y + 1), "fc1 has a hook"),
        (lambda m: m.act.register_forward_pre_hook(lambda module, args: (args[0] * 2,)), "act has a hook"),
        (lambda m: nn.utils.parametrizations.weight_norm(m.fc2), "no fused kernel for a Parametriz"),
        (lambda m: setattr(m, "act", nn.ReLU()), "matched neither"),
        (lambda m: setattr(m.drop1, "p", 0.5), "dropout between its layers"),
        (lambda m: setattr(m.fc1, "forward", lambda x: x.repeat(1, 3)), "fc1 has had its forward replaced"),
    ],
)
def test_an_mlp_steps_aside_when_a_child_is_not_plain(change, reason):
    original, x = Mlp(), torch.randn(5, 16)
    patched = fw.patch(copy.deepcopy(original))
    for module in (original, patched):
        change(module)
    assert torch.equal(seeded(patched, x), seeded(original, x))
    report = fw.explain(patched)
    assert ("" in report.fused) == ("" in report.stepped_aside)
    assert reason in " ".join([*report.stepped_aside.values(), *report.left.values()])


def test_probing_triggers_no_hook():
    mlp, calls = Mlp(), []
    for child in mlp.children():
        child.register_forward_hook(lambda *_: calls.append(1))
    fw.patch(mlp)
    assert not calls


@pytest.mark.parametrize("precision", ["int8", "fp8", "fp8-all"])
@pytest.mark.parametrize(("family", "layers"), [("llama", 14), ("gpt2", 8), ("bert", 12)])
def test_8_bits_reach_the_blocks_and_not_the_head(family, layers, precision, backend):
    model, batch = models.language_model(family).to(backend.device), models.tokens(backend.device)
    expected = models.loss_and_gradients(model, batch)
    report = fw.explain(fw.patch(model, precision=precision, quantize_small=True))
    assert Counter(report.fused.values())[f"linear ({precision})"] == layers
    assert any("outside the repeated blocks" in reason for reason in report.left.values())
    found = models.loss_and_gradients(model, batch)
    errors = [relative_error(found[key], expected[key]) for key in expected if "key.bias" not in key]
    assert 1e-3 < max(errors) < (0.05 if precision == "int8" else 0.2)
    assert not fw.explain(model).stepped_aside


def test_evaluation_is_not_quantised():
    model, batch = models.language_model("llama").eval(), models.tokens()
    expected = model(**batch).logits
    torch.testing.assert_close(fw.patch(model, precision="int8", quantize_small=True)(**batch).logits, expected)


def test_small_layers_stay_in_16_bits_and_say_so():
    with torch.device("meta"):
        blocks = nn.ModuleList([Mlp(width=1024, hidden=4096), Mlp(width=256, hidden=1024)])
    report = fw.explain(fw.patch(blocks, precision="int8"))
    assert (report.fused["0"], report.fused["1"]) == ("gelu_mlp (int8)", "gelu_mlp")
    assert "256 to 1024 features is too small" in report.left["1.fc1"]
    with pytest.warns(UserWarning, match="no layer of this model runs in int8"):
        fw.patch(blocks[1], precision="int8")


@pytest.mark.parametrize("autocast", [False, True])
def test_query_key_and_value_share_one_quantised_input(autocast, monkeypatch):
    model, quantised = fw.patch(models.language_model("llama"), precision="int8", quantize_small=True), []
    activate = reference.activate
    monkeypatch.setattr(reference, "activate", lambda *args: quantised.append(1) or activate(*args))
    with fw.backend("reference"), torch.autocast("cpu", enabled=autocast):
        model(**models.tokens())
    # Per block: attention's input and output, the MLP's input and hidden layer.
    assert len(quantised) == 2 * 4


def test_an_input_changed_between_siblings_is_quantised_again():
    class Siblings(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(8, 8, bias=False) for _ in range(3))

        def forward(self, x):
            return self.a(x) + self.b(x.mul_(2)) + self.c(x)

    block, x = Siblings().requires_grad_(False), torch.randn(4, 8)
    expected = block(x.clone())
    fw.patch(nn.ModuleList([block]), precision="int8", quantize_small=True)
    assert relative_error(block(x), expected) < 0.03


@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize("precision", [None, "int8"])
def test_lora_adapters_run_and_get_gradients(patch_first, precision):
    def adapted(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        )

    def patched(model):
        return fw.patch(model, precision=precision, quantize_small=True)

    model, batch = models.language_model("llama"), models.tokens()
    expected = models.loss_and_gradients(adapted(copy.deepcopy(model)), batch)
    found = models.loss_and_gradients(adapted(patched(model)) if patch_first else patched(adapted(model)), batch)
    errors = [relative_error(found[key], value) for key, value in expected.items() if value is not None]
    assert len(errors) == 9
    assert max(errors) < 1e-5 if precision is None else 1e-3 < max(errors) < 0.05


def test_a_linear_subclass_with_its_own_forward_is_not_fused():
    class Scaled(nn.Linear):
        def forward(self, x):
            return 2 * F.linear(x, self.weight)

    blocks = nn.ModuleList([nn.Sequential(Scaled(8, 8), nn.GELU(), nn.Linear(8, 8))])
    assert list(fw.explain(fw.patch(blocks, precision="int8", quantize_small=True)).fused) == ["0.2"]


class Scheduled(Mlp):
    scale = None

    def forward(self, x):
        return self.scale * self.fc2(self.act(self.fc1(x)))


class ScheduledNorm(nn.Module):
    def forward(self, x):
        return self.scale * F.rms_norm(x, x.shape[-1:], eps=1e-6)


@pytest.mark.parametrize(
    ("build", "part", "name", "value"),
    [(Scheduled, "", "scale", 0.5), (Scheduled, "act", "approximate", "tanh"), (ScheduledNorm, "", "scale", 0.5)],
)
def test_a_setting_that_changes_after_the_patch_counts(build, part, name, value):
    original, x = build().eval(), torch.randn(5, 16)
    original.scale = 1.0
    patched = fw.patch(copy.deepcopy(original))
    for module in (original, patched):
        setattr(module.get_submodule(part), name, value)
    torch.testing.assert_close(patched(x), original(x), rtol=0, atol=1e-6)
    # The MLP is planned anew, and the norm is no longer one of ours.
    assert bool(fw.explain(patched).stepped_aside) == (build is ScheduledNorm)


def test_a_layer_with_an_outlying_weight_stays_out_of_int8():
    model = models.language_model("llama")
    model.model.layers[1].mlp.down_proj.weight.data[3, 5] = 0.5
    report = fw.explain(fw.patch(copy.deepcopy(model), precision="int8", quantize_small=True))
    assert [report.fused[f"model.layers.{index}.mlp"] for index in (0, 1)] == ["swiglu_mlp (int8)", "swiglu_mlp"]
    assert "22 times the typical size is too large for int8" in str(report)
    assert models.labels(fw.patch(model, precision="fp8", quantize_small=True))["swiglu_mlp (fp8)"] == 2


def test_an_outlying_weight_is_remembered_once_it_cannot_be_seen():
    model = models.language_model("llama")
    model.model.layers[1].mlp.down_proj.weight.data[3, 5] = 0.5
    options = {"precision": "int8", "quantize_small": True}
    fw.patch(fw.patch(model, **options).to("meta"), **options)
    assert fw.explain(model).fused["model.layers.1.mlp"] == "swiglu_mlp"
