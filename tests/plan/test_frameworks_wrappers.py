"""The wrappers of LLaMA-Factory and ms-swift keep the fast path, and others of the same name do not.

These are stand-ins. `make test-frameworks` runs the real ones.
"""

import copy
import functools
from types import FunctionType, MethodType

import pytest
from torch.utils.checkpoint import checkpoint

import fusewire as fw
from tests.support import padding
from tests.support.surroundings import assert_unchanged, decoder

pytestmark = pytest.mark.filterwarnings("ignore:fusewire")


def written_in(library, function):
    return FunctionType(function.__code__, {"__name__": library}, closure=function.__closure__)


def checkpointing_as(library, gradient_checkpointing_func):
    def custom_gradient_checkpointing_func(forward, *arguments):
        block = forward.args[0] if forward.args else forward.func.__self__
        if not any(weight.requires_grad for weight in block.parameters()):
            return forward(*arguments)
        return gradient_checkpointing_func(forward, *arguments)

    model = decoder(checkpoints=False)
    for block in model.model.layers:
        block._gradient_checkpointing_func = written_in(library, custom_gradient_checkpointing_func)
    return model


USUAL = functools.partial(checkpoint, use_reentrant=False)


@pytest.mark.parametrize(
    ("library", "inner", "outcome"),
    [
        ("llamafactory.model", USUAL, "dropped"),
        ("llamafactory.model", functools.partial(USUAL, preserve_rng_state=False), "kept"),
        ("another", USUAL, "kept"),
    ],
)
def test_llama_factorys_checkpoint(library, inner, outcome):
    assert padding.did(assert_unchanged(checkpointing_as(library, inner)), "unpad").startswith(outcome)


def test_it_finds_a_block_that_runs_as_usual():
    model = checkpointing_as("llamafactory.model", USUAL)
    model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *_: None)
    assert "checkpoint as the model asks" in padding.did(assert_unchanged(model), "recompute")


def moving():
    def keep_device_forward(self, x):
        moved = x if x.device == self.weight.device else x.to(self.weight.device)
        return self.forward_origin(moved)

    return keep_device_forward


def mixing():
    def keep_device_forward(self, x):
        return self.forward_origin(x.cumsum(1))

    return keep_device_forward


@pytest.mark.parametrize(
    ("library", "forward", "outcome"),
    [("swift.tuners", moving, "dropped"), ("swift.tuners", mixing, "kept"), ("another", moving, "kept")],
)
def test_ms_swifts_adapters(library, forward, outcome):
    plain = decoder(lora={})
    patched = copy.deepcopy(plain)
    for name, layer in (*plain.named_modules(), *patched.named_modules()):
        if name.endswith(("lora_A.default", "lora_B.default")):
            layer.forward_origin, layer.forward = layer.forward, MethodType(written_in(library, forward()), layer)
    padding.assert_same_step(fw.patch(patched), plain, padding.batch())
    assert padding.did(patched, "unpad").startswith(outcome)
