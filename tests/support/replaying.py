"""A model with graphs beside one without, on a GPU or with the stand-ins."""

import copy

import pytest
import torch

import fusewire as fw
from fusewire.patching import state
from tests.support import families, gpus, models, padding
from tests.support import graphs as emulation

DEVICE, DTYPE = ("cuda", torch.bfloat16) if torch.cuda.is_available() else ("cpu", torch.float32)
REPLAYED = "replayed 2 blocks"


@pytest.fixture
def replays(monkeypatch, fastest):
    if DEVICE == "cpu":
        emulation.emulate(monkeypatch)
    else:
        gpus.require("graphs")


def pair(family="llama", lora=None, checkpoints=False, precision=None, **settings):
    """A model with graphs, and one without."""
    model = models.language_model(family, use_cache=False, **families.SETTINGS.get(family, {}) | settings).to(
        DEVICE, DTYPE
    )
    if checkpoints:
        model.gradient_checkpointing_enable()
    model = model if lora is None else padding.with_lora(model, **lora)
    return [fw.patch(copy.deepcopy(model), graphs=on, precision=precision, quantize_small=True) for on in (True, False)]


def batch(*lengths):
    return padding.of_lengths(*lengths or (9, 4), device=DEVICE)


def assert_alike(both, step=None):
    inputs, results = batch(), []
    for model in both:
        torch.manual_seed(int(inputs["input_ids"].sum()))
        results.append(step(model) if step else models.loss_and_gradients(model, inputs))
    torch.testing.assert_close(*results)
    return results[0]


def warmed(**options):
    both = pair(**options)
    for _ in range(3):
        assert_alike(both)
    assert [padding.did(model, "graphs") for model in both] == [REPLAYED, "none: graphs=False"]
    return both


def graphs_of(model):
    """The fusion on its stack of blocks."""
    return state.of(next(module for module in model.modules() if "layers" in module._modules)).fusions["forward"]
