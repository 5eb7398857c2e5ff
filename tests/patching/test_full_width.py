"""The presets at their real widths. Tile shapes, fused epilogues and graphs all depend on size."""

import copy
from dataclasses import replace

import pytest
import torch

import fusewire as fw
from fusewire.bench import data, models
from fusewire.bench.accuracy import relative_error
from tests.support.models import disturbed, loss_and_gradients

CASES = [
    ("llama-1b", None),
    ("llama-1b", "fp8-all"),
    ("llama-1b", "int8"),
    ("llama-1b", "fp8"),
    ("vit-h", None),
    ("vit-h", "fp8-all"),
    ("vit-h", "int8"),
    ("bert-large", None),
    ("bert-large", "fp8-all"),
    ("gpt2", None),
    ("chat-lora", None),
    ("chat-lora", "fp8-all"),
]


def two_layers(preset, device):
    """The model without dropout, a batch of a quarter of its size, and the recipe."""
    recipe = models.PRESETS[preset]
    config = recipe.config | {"num_hidden_layers": 2} | ({} if recipe.images else {"vocab_size": 50_264})
    recipe = replace(recipe, config=config, batch_size=recipe.batch_size // 4, dropout=False, lora_dropout=0.0)
    model = disturbed(models.with_adapters(models.build(recipe, device), recipe))
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.normal_(std=0.02)
    return model, data.batches_for(recipe, models.load_config(recipe), None, None)(0, device), recipe


@pytest.mark.gpu
@pytest.mark.parametrize(("preset", "precision"), CASES)
def test_every_gradient(preset, precision, triton_backend):
    model, batch, recipe = two_layers(preset, torch.device(triton_backend.device))
    exact = loss_and_gradients(copy.deepcopy(model).float(), batch)

    def errors(model):
        with torch.autocast(triton_backend.device, recipe.autocast, enabled=recipe.autocast is not None):
            loss = model(**batch).loss
        (loss * 1024).backward()  # Scaled, as float16 needs.
        found = {name: p.grad / 1024 for name, p in model.named_parameters() if p.requires_grad}
        model.zero_grad()
        # Softmax ignores the key's bias, so its gradient is nothing but rounding.
        names = [name for name in found if not name.endswith(("key.bias", "k_proj.bias"))]
        return {name: relative_error(found[name], exact[name]) for name in names}

    # The rule is twice plain PyTorch's error. In 8 bits that is the error of the recipe's emulation.
    options = {"precision": precision, "quantize_small": True}
    with fw.backend("reference"):
        plain = errors(fw.patch(copy.deepcopy(model), **options) if precision else model)
    fw.patch(model, **options)
    with triton_backend.proves_kernels_ran(8):
        for _ in range(3):  # A small batch is captured on the second step, and replayed on the third.
            assert not {name: (e, plain[name]) for name, e in errors(model).items() if not e <= 2 * plain[name]}
    assert not fw.explain(model).stepped_aside
