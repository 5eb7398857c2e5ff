"""Rotary functions of users' own: those that only look like a rotation are left, and results take any view."""

import copy

import pytest
import torch
from torch import nn

import fusewire as fw


def halves_rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    cos, sin = cos.unsqueeze(1), sin.unsqueeze(1)
    return torch.cat((first * cos - second * sin, second * cos + first * sin), -1)


def neighbours_rope(x, cos, sin):
    cos, sin = (table.repeat_interleave(2, -1).unsqueeze(1) for table in (cos, sin))
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def first_heads_rope(x, cos, sin):
    return torch.cat((halves_rope(x[:, :10], cos, sin), x[:, 10:]), 1)


def last_positions_rope(x, cos, sin):
    return halves_rope(x, cos, sin)[..., -10:, :]


def first_rows_rope(x, cos, sin):
    return halves_rope(x, cos, sin).split(10)[0]


class Rotating(nn.Module):
    def __init__(self, rope, merges_heads):
        super().__init__()
        self.q, self.rope, self.merges_heads = nn.Linear(8, 12 * 16), rope, merges_heads

    def forward(self, x, cos, sin):
        q = self.rope(self.q(x).view(11, 13, 12, 16).transpose(1, 2), cos, sin)
        if self.merges_heads:
            return q.transpose(1, 2).view(11, 13, -1)
        return q.view(-1, q.shape[2], 16)


@pytest.mark.filterwarnings("ignore:fusewire.patch fused nothing")
@pytest.mark.parametrize(
    ("rope", "is_fused"),
    [
        (halves_rope, True),
        (neighbours_rope, True),
        (first_heads_rope, False),
        (last_positions_rope, False),
        (first_rows_rope, False),
    ],
)
def test_results_and_gradients(rope, is_fused):
    plain, inputs = Rotating(rope, rope is neighbours_rope), (torch.randn(11, 13, 8), *torch.randn(2, 11, 13, 8))
    patched = fw.patch(copy.deepcopy(plain))
    found, expected = ((y := m(*inputs), torch.autograd.grad(y.sin().sum(), m.q.weight)) for m in (patched, plain))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    report = fw.explain(patched)
    assert (report.fused == {"": "rope"} and not report.stepped_aside) == is_fused, report
