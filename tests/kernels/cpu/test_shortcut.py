"""The short way to a plain norm gives what the general route gives, and declines all else."""

import pytest
import torch

import fusewire as fw
from fusewire.bench import accuracy
from fusewire.ops.norm import normalize
from fusewire.ops.norm_shortcut import try_norm
from tests.support.contract import SHAPE, SPECS, assert_same_bits, every_dtype, grads_for


@every_dtype
@pytest.mark.parametrize("center", [False, True])
def test_the_same_bits_as_the_general_route(dtype, center, cpu_backend):
    spec = SPECS["layer_norm" if center else "rms_norm"]
    inputs = spec.build(SHAPE, dtype, "cpu")
    grads = grads_for(spec, inputs)

    def short(input, weight, bias=None):
        return try_norm(input, SHAPE[-1], weight, bias, 1e-3, center)

    def general(input, weight, bias=None):
        return normalize(input, None, SHAPE[-1], weight, bias, 1e-3, center)[0]

    with cpu_backend.proves_kernels_ran(4):
        assert_same_bits(accuracy.evaluate(short, inputs, grads), accuracy.evaluate(general, inputs, grads))


_PLAIN = {"x": torch.ones(2, 4), "shape": (4,), "weight": torch.ones(4), "bias": None, "eps": 1e-5, "center": True}
_UNUSUAL = {
    "x": [[1.0], torch.ones(()), torch.ones(0, 4), torch.ones(4, 4).T, torch.ones(2, 5), torch.ones(2, 4).to_sparse()],
    "shape": [(4.0,), 2**70, (2, 4), (), "4", None],
    "weight": [None, torch.ones(1, 4), torch.ones(8)[::2], torch.ones(4).half(), torch.ones(4, device="meta")],
    "bias": [torch.ones(3), 0.0, torch._neg_view(torch.ones(4))],
    "eps": [None, -1.0, float("nan"), float("inf")],
}


@pytest.mark.parametrize("name", _UNUSUAL)
def test_it_declines_an_unusual_argument(name, cpu_backend):
    assert try_norm(**_PLAIN) is not None
    for value in _UNUSUAL[name]:
        assert try_norm(**_PLAIN | {name: value}) is None


def test_a_negated_view_as_the_incoming_gradient(cpu_backend):
    x, dy = torch.randn(2, 4, requires_grad=True), torch.randn(2, 4)
    found, expected = (torch.autograd.grad(try_norm(**_PLAIN | {"x": x}), x, g) for g in (torch._neg_view(dy), -dy))
    torch.testing.assert_close(found, expected)


def test_it_declines_under_autocast_and_another_back_end(cpu_backend):
    for context in (torch.autocast("cpu"), fw.backend("reference")):
        with context:
            assert try_norm(**_PLAIN) is None
