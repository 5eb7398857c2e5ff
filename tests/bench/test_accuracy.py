import pytest
import torch

from fusewire.bench import accuracy
from tests.support.contract import SPECS, grads_for

EXACT = {"y": torch.linspace(-1, 1, 1000, dtype=torch.float64)}


@pytest.mark.parametrize(("error", "passes"), [(1.9e-4, True), (2.2e-4, False), (torch.nan, False)])
def test_twice_the_plain_error_is_the_limit(error, passes):
    found = EXACT["y"].float()
    found[7] += error
    judge = accuracy.Judge(EXACT, {"y": EXACT["y"] + 1e-4})
    assert (judge.assess({"y": found})[1] == []) == passes


def test_an_overflow_of_plain_pytorch_excuses_nothing():
    assert accuracy.Judge(EXACT, {"y": EXACT["y"] * torch.inf}).assess({"y": EXACT["y"].float() + 1e-3})[1]


def test_the_truth_in_pieces_is_the_whole_truth(monkeypatch):
    spec = SPECS["add_layer_norm"]
    inputs = spec.build((7, 16), torch.float64, "cpu")
    grads = grads_for(spec, inputs)
    monkeypatch.setattr(accuracy, "_TRUTH_ELEMENTS", 32)
    found = accuracy.truth(spec.eager, inputs, grads, {"weight", "bias"})
    torch.testing.assert_close(found, accuracy.evaluate(spec.eager, inputs, grads))
