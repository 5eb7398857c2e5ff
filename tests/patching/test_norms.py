"""The norm rule fuses what computes our formulas, and nothing that only looks like them."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.convnext.modeling_convnext import ConvNextLayerNorm
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaRMSNorm
from transformers.models.t5.modeling_t5 import T5LayerNorm

import fusewire as fw
from fusewire.bench.models import EagerPolyNorm
from tests.support.models import disturbed

WIDTH = 16


def custom_norm(formula, width=WIDTH):
    class CustomNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(width))
            self.eps = 1e-6

        forward = formula

    return CustomNorm()


def rms(x, eps):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def beside_a_norm(module):
    return fw.patch(nn.Sequential(module, nn.LayerNorm(WIDTH)))


FUSED = {
    "torch LayerNorm": (lambda: nn.LayerNorm(WIDTH), "layer_norm"),
    "two dimensions": (lambda: nn.LayerNorm((WIDTH, WIDTH), bias=False), "layer_norm"),
    "no parameters": (lambda: nn.LayerNorm(WIDTH, elementwise_affine=False), "layer_norm"),
    "torch RMSNorm": (lambda: nn.RMSNorm(WIDTH), "rms_norm"),
    "Llama": (lambda: LlamaRMSNorm(WIDTH), "rms_norm"),
    "Gemma": (lambda: GemmaRMSNorm(WIDTH), "rms_norm (1 + weight)"),
    "T5": (lambda: T5LayerNorm(WIDTH), "rms_norm"),
    "ConvNeXt": (lambda: ConvNextLayerNorm(WIDTH, data_format="channels_first"), "layer_norm (axis 1)"),
    "PolyNorm": (EagerPolyNorm, "poly_norm"),
    "eps in the code": (lambda: custom_norm(lambda m, x: F.layer_norm(x, (WIDTH,), m.scale, None, 1e-5)), "layer_norm"),
}

LOOK_ALIKES = {
    "eps outside the root": lambda m, x: m.scale * x / (x.square().mean(-1, keepdim=True).sqrt() + m.eps),
    "unbiased variance": lambda m, x: m.scale * centred(x) / (x.var(-1, keepdim=True) + m.eps).sqrt(),
    "squared weight": lambda m, x: m.scale**2 * rms(x, m.eps),
    "clamped input": lambda m, x: m.scale * rms(x.clamp(-100, 100), m.eps),
    "detached norm": lambda m, x: m.scale * x * torch.rsqrt(x.detach().square().mean(-1, keepdim=True) + m.eps),
    "detached weight": lambda m, x: m.scale.detach() * rms(x, m.eps),
    "dropout in training": lambda m, x: F.dropout(m.scale * rms(x, m.eps), 0.1, m.training),
    "two results": lambda m, x: (m.scale * rms(x, m.eps), x),
    "needs a second argument": lambda m, x, gate: m.scale * rms(x, m.eps) * gate,
}


@pytest.mark.parametrize("name", FUSED)
def test_fused(name, backend):
    build, label = FUSED[name]
    original = disturbed(build()).to(backend.device)
    patched = fw.patch(copy.deepcopy(original))
    assert fw.explain(patched).fused == {"": label}
    x = torch.randn(1, WIDTH, WIDTH, WIDTH, device=backend.device)
    with backend.proves_kernels_ran():
        torch.testing.assert_close(patched(x), original(x))


@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("autocast", [False, True])
def test_the_result_keeps_the_modules_own_dtype(name, autocast):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for parameters, input in [(torch.float32, torch.bfloat16), (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)]:
        original = FUSED[name][0]().to(device, parameters)
        x = torch.randn(1, WIDTH, WIDTH, WIDTH, device=device, dtype=input)
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            try:
                expected = original(x).dtype
            except RuntimeError:
                continue
            assert fw.patch(original)(x).dtype == expected


@pytest.mark.parametrize("name", LOOK_ALIKES)
@pytest.mark.parametrize("width", [WIDTH, 16384])
# Only these three come closer to a true norm as rows widen.
@pytest.mark.slow(
    when=lambda name, width: (
        width == 16384 and name not in ("eps outside the root", "unbiased variance", "detached norm")
    )
)
def test_look_alikes_are_left_and_reported(name, width):
    report = fw.explain(beside_a_norm(custom_norm(LOOK_ALIKES[name], width)))
    assert list(report.fused) == ["1"]
    assert report.left["0"].startswith("CustomNorm: its forward ")


def test_a_subclass_with_another_formula_is_left():
    class Doubled(nn.LayerNorm):
        def forward(self, x):
            return 2 * super().forward(x)

    assert list(fw.explain(beside_a_norm(Doubled(WIDTH))).left) == ["0"]


@pytest.mark.parametrize(
    "module", [nn.BatchNorm1d(WIDTH), nn.GroupNorm(2, WIDTH), nn.GroupNorm(1, WIDTH), fw.nn.PolyNorm()]
)
def test_other_norms_are_left(module):
    assert list(fw.explain(beside_a_norm(module)).left) == ["0"]


def test_a_forward_that_branches_on_rank_steps_aside_there():
    norm = fw.patch(custom_norm(lambda m, x: m.scale * rms(x, m.eps) * (2 if x.ndim == 4 else 1)))
    x = torch.randn(2, 2, 2, WIDTH)
    torch.testing.assert_close(norm(x), 2 * rms(x, 1e-6))
    assert "4 dimensions" in fw.explain(norm).stepped_aside[""]
    norm(x[0])
    assert not fw.explain(norm).stepped_aside


def test_further_arguments_run_the_modules_own_forward():
    norm = fw.patch(custom_norm(lambda m, x, gate=1: m.scale * rms(x, m.eps) * gate))
    x = torch.randn(2, WIDTH)
    torch.testing.assert_close(norm(x, gate=3), 3 * norm(x))


def test_later_changes_to_eps_and_weight_are_followed():
    norm = fw.patch(LlamaRMSNorm(WIDTH))
    norm.variance_epsilon = 0.5
    norm.weight = nn.Parameter(torch.randn(WIDTH))
    x = torch.randn(2, WIDTH)
    torch.testing.assert_close(norm(x), norm.weight * rms(x, 0.5))


def test_equal_classes_with_different_settings_are_probed_apart():
    first = custom_norm(lambda m, x: m.factor * m.scale * rms(x, m.eps))
    second = copy.deepcopy(first)
    first.factor, second.factor = 1, 2
    assert list(fw.explain(fw.patch(nn.Sequential(first, second))).fused) == ["0"]
