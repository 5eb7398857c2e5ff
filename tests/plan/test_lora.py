"""LoRA as PEFT's users configure it."""

import copy

import peft
import pytest
import torch
from torch import nn

import fusewire as fw
from fusewire import kernels as back_ends
from fusewire.bench.accuracy import relative_error
from fusewire.kernels import torch as reference
from fusewire.plan import product_step
from tests.patching.autograd_graph import SEGMENT, node_names
from tests.support import models, padding
from tests.support.padding import assert_same_step, did, twins

MLP = "base_model.model.model.layers.0.mlp"


@pytest.mark.parametrize("shape", [(3, 1), (70, 37), (2, 3, 2500), (0, 8)], ids=str)
@pytest.mark.parametrize("adds", [False, True])
def test_the_dropout_kernel_draws_the_references_mask(shape, adds, kernels):
    x, addend = torch.randn(2, *shape, device=kernels.device)
    seed, addend = torch.tensor([2**40 + 5], device=kernels.device), addend if adds else None
    expected = reference.dropout_add(x, seed, 0.3, addend)
    with kernels.proves_kernels_ran(bool(x.numel())):
        torch.testing.assert_close(back_ends.load(kernels.name).dropout_add(x, seed, 0.3, addend), expected)


@pytest.mark.parametrize(("rows", "width", "rank"), [(1, 3, 1), (300, 600, 16), (70, 130, 24), (5, 8, 80)])
def test_the_products_through_a_dropout_keep_the_tolerance_rule(rows, width, rank, kernels):
    def products(backend, x, dlow, addend, a):
        return (
            backend.dropped_fprop(x, a, seed, 0.3, 1.5),
            backend.dropped_dgrad(dlow, a, seed, 0.3, None),
            backend.dropped_dgrad(dlow, a, seed, 0.3, addend.clone()),
            backend.dropped_wgrad(dlow, x, seed, 0.3),
        )

    inputs = [torch.randn(rows, size, device=kernels.device).half() for size in (width, rank, width)]
    inputs.append(torch.randn(rank, width, device=kernels.device))
    seed = torch.tensor([2**40 + 5], device=kernels.device)
    with kernels.proves_kernels_ran(4):
        found = products(back_ends.load(kernels.name), *inputs)
    for ours, plain, exact in zip(
        found, products(reference, *inputs), products(reference, *(x.double() for x in inputs)), strict=True
    ):
        assert relative_error(ours, exact) <= 2 * relative_error(plain, exact) + torch.finfo(torch.float16).eps


@pytest.mark.parametrize(("rows", "width", "rank"), [(1, 3, 1), (300, 600, 16), (2500, 130, 12), (70, 4700, 8)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_one_pass_gives_both_gradients_through_the_second_matrix(rows, width, rank, dtype, triton_backend):
    dy, low_rank = (torch.randn(rows, size, device=triton_backend.device).half() for size in (width, rank))
    lora_b = torch.randn(rank, width, device=triton_backend.device).half().to(dtype).T
    with triton_backend.proves_kernels_ran(3):
        dlow_rank, dlora_b = back_ends.load("triton").lora_b_backward(dy, low_rank, lora_b, 1.5)
    assert (dlow_rank.dtype, dlora_b.dtype) == (dy.dtype, dtype)
    assert relative_error(dlow_rank, 1.5 * dy.double() @ lora_b.double()) < 5e-4
    assert relative_error(dlora_b, dy.double().T @ low_rank.double()) < (5e-4 if dtype is torch.float16 else 2e-6)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_adapter_whose_output_is_smaller_than_the_layers_rounding_keeps_its_effect(dtype):
    model = padding.with_lora(models.language_model("llama").to(dtype), target_modules=["down_proj"])
    # The inputs are large, so that the adapter's output stays within float16's range.
    plain, x = model.get_submodule(MLP), 30 * torch.randn(1, 2048, 32).to(dtype)
    plain.down_proj.scaling["default"] = torch.finfo(dtype).eps / 50
    plain.down_proj.lora_B["default"].weight.data.normal_(0, plain.down_proj.weight.std().item())
    plain.down_proj.lora_A["default"].weight.data.normal_(0, 0.5)

    def effect(mlp):
        adapted = mlp(x.to(mlp.up_proj.weight.dtype))
        nn.init.zeros_(mlp.down_proj.lora_B["default"].weight)
        return (adapted.double() - mlp(x.to(adapted.dtype))).flatten()

    ours, exact = effect(fw.patch(copy.deepcopy(plain))), effect(copy.deepcopy(plain).double())
    kept_by_us, kept_by_peft = (found.dot(exact).item() / exact.dot(exact).item() for found in (ours, effect(plain)))
    assert kept_by_us == pytest.approx(1, abs=0.1)
    assert kept_by_peft < 0.5


class SeededDropout(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def forward(self, x):
        return reference.dropout_add(x, self.seed, 0.4)


@pytest.mark.parametrize("twice", [False, True])
def test_each_adapter_has_a_mask_of_its_own_in_both_directions(twice, kernels, monkeypatch):
    model = padding.with_lora(models.language_model("llama"), lora_dropout=0.4).to(kernels.device)
    plain, seeds = model.get_submodule(MLP), torch.randint(2**62, (6,), device=kernels.device)
    patched, x, results = (
        fw.patch(copy.deepcopy(plain)),
        torch.randn(2, 5, 32, device=kernels.device).requires_grad_(),
        [],
    )
    monkeypatch.setattr(product_step, "draw_seed", lambda device, count: seeds)
    for layer, seed in zip((plain.gate_proj, plain.up_proj, plain.down_proj), seeds[::2], strict=True):
        layer.lora_dropout["default"] = SeededDropout(seed)
    for mlp in (patched, plain):
        y, leaves = mlp(x), [x, *(weight for weight in mlp.parameters() if weight.requires_grad)]
        gradients = torch.autograd.grad(y.sin().sum(), leaves, create_graph=twice)
        results.append((y, *(torch.autograd.grad(gradients[0].square().sum(), leaves) if twice else gradients)))
    assert max(map(relative_error, *results)) < 1e-5
    assert node_names(results[0][0]) == [SEGMENT]


@pytest.mark.parametrize(
    "settings",
    [
        {"use_rslora": True},
        {"rank_pattern": {"k_proj": 2, "up_proj": 9}, "alpha_pattern": {"k_proj": 1}},
        {"target_modules": ["v_proj", "down_proj"]},
    ],
    ids=str,
)
@pytest.mark.parametrize("checkpoints", [False, True])
def test_scales_and_ranks(settings, checkpoints, fastest):
    model = models.language_model("llama")
    if checkpoints:
        model.gradient_checkpointing_enable()
    patched, plain = twins(padding.with_lora(model, **settings), fastest.device)
    assert_same_step(patched, plain, padding.batch(device=fastest.device))
    assert did(patched, "unpad").startswith("dropped")
    assert fw.explain(patched).fused[MLP] == "swiglu_mlp, LoRA"


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_on_a_16_bit_base(autocast, fastest):
    patched, plain = twins(padding.with_lora(models.language_model("llama").bfloat16()), fastest.device)
    inputs = padding.batch(device=fastest.device)
    exact = padding.flat(models.loss_and_gradients(copy.deepcopy(plain).float(), inputs))
    with torch.autocast(fastest.device, torch.bfloat16, enabled=autocast):
        ours, theirs = (models.loss_and_gradients(model, inputs) for model in (patched, plain))
    assert {gradient.dtype for gradient in ours.values() if gradient is not None} == {torch.float32}
    assert relative_error(padding.flat(ours), exact) <= 2 * relative_error(padding.flat(theirs), exact)
    assert did(patched, "unpad").startswith("dropped")


def test_a_reference_pass_with_the_adapters_off_stays_fused(fastest):
    (patched, plain), inputs = (
        twins(padding.with_lora(models.language_model("llama")), fastest.device),
        padding.batch(device=fastest.device),
    )
    with torch.no_grad(), patched.disable_adapter(), plain.disable_adapter():
        torch.testing.assert_close(patched(**inputs).loss, plain(**inputs).loss)
        assert did(patched, "unpad").startswith("dropped")
    assert_same_step(patched, plain, inputs)


@pytest.mark.parametrize("variant", ["DoRA", "two adapters"])
def test_other_variants_run_pefts_code_and_are_reported(variant, fastest):
    model = padding.with_lora(models.language_model("llama"), use_dora=variant == "DoRA")
    if variant == "two adapters":
        model.add_adapter("second", peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))
        model.base_model.set_adapter(["default", "second"])
    patched, plain = twins(model, fastest.device)
    assert_same_step(patched, plain, padding.batch(device=fastest.device))
    assert "runs PEFT's code" in fw.explain(patched).left[MLP]
    assert did(patched, "unpad").startswith("dropped")
