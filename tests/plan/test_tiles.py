"""On a long batch an MLP works through its rows a tile at a time, with the results of the whole."""

from unittest import mock

import pytest
import torch

import fusewire as fw
from fusewire.bench import accuracy
from fusewire.ops import mlp_tiles
from tests.support import allocations, families, models, padding

MODELS = {
    "llama": lambda: families.language_model("llama", mlp_bias=True),
    "lora": lambda: padding.with_lora(families.language_model("llama"), lora_dropout=0.3),
    "phi3": lambda: padding.with_lora(families.language_model("phi3", resid_pdrop=0.2), lora_dropout=0.3),
    "gpt2": lambda: families.language_model("gpt2", resid_pdrop=0.2),
    "gemma2": lambda: padding.with_lora(families.language_model("gemma2"), lora_dropout=0.3),
}


def checkpointed(model, device, **options):
    model.gradient_checkpointing_enable()
    return fw.patch(model.to(device), graphs=False, **options)


def step_in_tiles(rows, model, inputs):
    """The results, and how many MLPs had tiles in backward."""
    torch.manual_seed(1)
    spy = mock.patch.object(mlp_tiles, "tiled_mlp_bwd", side_effect=mlp_tiles.tiled_mlp_bwd)
    with mock.patch.object(mlp_tiles, "_rows_in_a_tile", return_value=rows), spy as backward:
        return models.loss_and_gradients(model, inputs), backward.call_count


@pytest.mark.parametrize("name", MODELS)
def test_they_give_the_gradients_and_the_dropout_masks_of_the_whole(name, fastest):
    model, inputs = checkpointed(MODELS[name](), fastest.device), padding.of_lengths(30, 9, 17, device=fastest.device)
    (expected, untiled), (found, tiled) = (step_in_tiles(rows, model, inputs) for rows in (1024, 16))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-6)
    # A norm follows Gemma's MLP, so its second pass has tiles only where memory is short.
    assert (untiled, tiled) == (0, 0 if name == "gemma2" else 2)


@pytest.mark.parametrize("precision", [None, "int8", "fp8-all"])
@pytest.mark.parametrize("name", ["llama", "lora", "gpt2"])
@pytest.mark.slow(when=lambda name, precision: precision is not None and name != "llama")
def test_in_16_and_8_bits_the_error_is_that_of_the_whole(name, precision, fastest):
    model, inputs = MODELS[name](), padding.of_lengths(150, 90, 170, device=fastest.device)
    exact = padding.flat(step_in_tiles(1024, checkpointed(model, fastest.device), inputs)[0])
    fw.patch(model, precision=precision, quantize_small=True, graphs=False)
    with torch.autocast(fastest.device, torch.bfloat16):
        (whole, _), (found, tiled) = (step_in_tiles(rows, model, inputs) for rows in (1024, 32))
    assert tiled == 2
    assert accuracy.relative_error(padding.flat(found), exact) < 1.3 * accuracy.relative_error(
        padding.flat(whole), exact
    )


@pytest.mark.parametrize("learns", [True, False])
def test_no_tensor_of_tokens_by_hidden_width_exists(learns):
    tokens, width = 1024, 2048
    model = checkpointed(padding.with_lora(families.language_model("llama", intermediate_size=width)), "cpu")
    inputs = padding.of_lengths(*[64] * 16) | {"use_cache": False}

    def largest(rows):
        with torch.set_grad_enabled(learns), mock.patch.object(mlp_tiles, "TILE_ROWS", rows):
            return allocations.of(lambda: model(**inputs).loss.backward() if learns else model(**inputs)).largest

    assert largest(1024) >= 4 * tokens * width > 4 * largest(128)


def test_on_a_gpu_a_narrow_mlp_takes_more_rows():
    cases = ((16384, 6144), (16385, 6144), (16385, 3072), (32768, 2048), (131072, 384), (131073, 384))
    assert [mlp_tiles.pay_for(*case, on_gpu=True) for case in cases] == [False, True, True, False, False, True]


def test_backward_twice_and_a_second_derivative(monkeypatch):
    monkeypatch.setattr(mlp_tiles, "TILE_ROWS", 8)
    model, inputs = checkpointed(MODELS["lora"](), "cpu"), padding.of_lengths(30, 9)
    loss, weights = model(**inputs).loss, [weight for weight in model.parameters() if weight.requires_grad]
    first = torch.autograd.grad(loss, weights, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, weights, retain_graph=True), first, rtol=0, atol=0)
    torch.testing.assert_close(torch.autograd.grad(loss, weights, create_graph=True), first, rtol=1e-4, atol=1e-5)
