"""State dicts in the forms that Motif, Liger and bitsandbytes save."""

import pytest
import torch
from torch import nn

import fusewire as fw


@pytest.mark.parametrize("bias", [torch.tensor([0.5]), torch.tensor(0.5)], ids=["Motif", "Liger"])
def test_poly_norm(bias):
    model, state = nn.Sequential(fw.nn.PolyNorm()), {"0.weight": torch.tensor([0.0, 0.0, 2.0]), "0.bias": bias}
    model.load_state_dict(state)
    torch.testing.assert_close(model(torch.tensor([3.0, -3.0])), torch.tensor([2.5, -1.5]))
    assert state["0.bias"] is bias


@pytest.mark.parametrize("limits", [[254.0], [127.0, 508.0]], ids=["global", "vector-wise"])
def test_switchback_saved_after_preparing_for_evaluation(limits):
    model, values = nn.Sequential(fw.nn.SwitchBackLinear(3, 2)), torch.tensor([[127, -1, 0], [5, 6, -127]])
    model.load_state_dict(
        {"0.W_int8": values.to(torch.int8), "0.state_W": torch.tensor(limits), "0.bias": torch.ones(2)}
    )
    steps = torch.tensor([[2.0], [2.0]] if len(limits) == 1 else [[1.0], [4.0]])
    torch.testing.assert_close(model[0].weight.detach(), values * steps)
