"""Norms that are gated, or scaled and shifted for each sample."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewire as fw
from fusewire.bench import accuracy


class Modulated(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x, scale, shift):
        return self.norm(x) * (1 + scale) + shift


class GatedNorm(nn.Module):
    def __init__(self, gate_first=False, activation=F.silu):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.randn(48)), 1e-6
        self.gate_first, self.activation = gate_first, activation

    def forward(self, x, gate):
        if self.gate_first:
            x = x * self.activation(gate)
        y = self.weight * x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)
        return y if self.gate_first else y * self.activation(gate)


def results(model, inputs, second_order=False):
    leaves = [*(x.detach().requires_grad_() for x in inputs), *model.parameters()]
    y = model(*leaves[: len(inputs)])
    gradients = torch.autograd.grad(y, leaves, inputs[0].expand_as(y).cos().to(y.dtype), create_graph=second_order)
    if second_order:
        return torch.autograd.grad(sum(g.square().sum() for g in gradients), leaves, materialize_grads=True)
    return y, *gradients


def assert_as_exact_as_eager(patched, plain, inputs, **options):
    exact = results(copy.deepcopy(plain).double(), [x.double() for x in inputs], **options)
    for found, eager, truth in zip(*(results(m, inputs, **options) for m in (patched, plain)), exact, strict=True):
        assert found.dtype == eager.dtype
        floor = 4 * torch.finfo(found.dtype).eps
        assert (
            not truth.any()
            or accuracy.relative_error(found, truth) <= 2 * accuracy.relative_error(eager, truth) + floor
        )


@pytest.mark.parametrize(
    ("kind", "shape", "samples", "dtype"),
    [
        (nn.LayerNorm, (3, 70, 45), 3, torch.float32),
        (nn.RMSNorm, (2, 3, 5, 1152), 2, torch.float16),
        (nn.LayerNorm, (60, 1, 8), 60, torch.float32),
        (nn.LayerNorm, (2, 9, 64), 1, torch.float16),
        (nn.LayerNorm, (2, 2, 40000), 2, torch.float32),
    ],
)
@pytest.mark.slow(when=lambda interpreted, shape: interpreted and shape[0] == 60)
def test_a_scale_and_a_shift_for_each_sample(kind, shape, samples, dtype, backend):
    plain = Modulated(kind(shape[-1], eps=1e-6, elementwise_affine=False))
    rows = torch.randn(samples, *[1] * (len(shape) - 2), 2 * shape[-1]).to(backend.device, dtype).chunk(2, -1)
    patched = fw.patch(copy.deepcopy(plain))
    with backend.proves_kernels_ran(2):
        assert_as_exact_as_eager(patched, plain, [torch.randn(shape).to(backend.device, dtype), *rows])
    report = fw.explain(patched)
    assert report.fused[""] == "modulated norm"
    assert not report.stepped_aside


@pytest.mark.parametrize(("scale", "shift"), [((3, 7, 16), (3, 7, 16)), ((3, 1, 16), (1, 1, 16)), ((16,), (16,))])
def test_other_shapes_run_the_models_own_code(scale, shift):
    plain = Modulated(nn.LayerNorm(16, elementwise_affine=False))
    patched = fw.patch(copy.deepcopy(plain))
    assert_as_exact_as_eager(patched, plain, [torch.randn(shape) for shape in ((3, 7, 16), scale, shift)])
    assert "one row for each sample" in fw.explain(patched).stepped_aside[""]


def test_many_short_samples_run_the_models_own_code():
    plain = Modulated(nn.LayerNorm(16, elementwise_affine=False))
    patched = fw.patch(copy.deepcopy(plain))
    assert_as_exact_as_eager(patched, plain, torch.randn(3, 200, 16))
    assert "too many short samples" in fw.explain(patched).stepped_aside[""]


def test_a_norm_that_gains_a_weight_uses_it():
    plain = Modulated(nn.LayerNorm(16, elementwise_affine=False))
    patched, weight = fw.patch(copy.deepcopy(plain)), torch.randn(16)
    patched.norm.weight, plain.norm.weight = nn.Parameter(weight), nn.Parameter(weight)
    assert_as_exact_as_eager(patched, plain, [torch.randn(3, 7, 16), *torch.randn(2, 3, 1, 16)])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_gate_after_the_norm(dtype, backend):
    plain = GatedNorm().to(backend.device, dtype)
    patched = fw.patch(copy.deepcopy(plain))
    with backend.proves_kernels_ran(4):
        assert_as_exact_as_eager(patched, plain, torch.randn(2, 37, 48).to(backend.device, dtype))
    assert fw.explain(patched).fused == {"": "rms_norm (gated)"}
    assert not fw.explain(patched).stepped_aside


@pytest.mark.filterwarnings("ignore:fusewire.patch fused nothing")
@pytest.mark.parametrize("options", [{"gate_first": True}, {"activation": torch.sigmoid}])
def test_other_gates_are_left(options):
    assert ("sigmoid gate" if torch.sigmoid in options.values() else "matched neither") in fw.explain(
        fw.patch(GatedNorm(**options))
    ).left[""]


@pytest.mark.parametrize("is_gated", [False, True])
def test_double_backward_and_compiling(is_gated):
    plain = GatedNorm() if is_gated else Modulated(nn.LayerNorm(48, elementwise_affine=False))
    inputs = torch.randn(2, 3, 7, 48) if is_gated else [torch.randn(3, 7, 48), *torch.randn(2, 3, 1, 48)]
    patched = fw.patch(copy.deepcopy(plain))
    assert_as_exact_as_eager(patched, plain, inputs, second_order=True)
    assert_as_exact_as_eager(torch.compile(patched, backend="aot_eager", fullgraph=True), plain, inputs)
