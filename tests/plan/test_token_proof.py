"""Code of the user's inside a block runs on the packed rows only if it is proved to keep its tokens apart."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import models, padding
from tests.support.padding import assert_same_step, did, twins


def scaled_by_a_weight(self, x):
    return x * (1 + self.weight.float().tanh()).to(x.dtype) * self.factor


def in_groups(self, x):
    batch, length, _ = x.shape
    return x.view(batch, length, 4, -1).softmax(-1).transpose(2, 3).reshape(batch, length, -1)


def flattened_and_routed(self, x):
    rows = x.reshape(-1, x.shape[-1])
    scores, index = rows.sigmoid().topk(3, dim=-1)
    scores /= scores.sum(-1, keepdim=True)
    return (rows * (scores * self.weight[index]).sum(1, keepdim=True)).view(x.shape)


def overlapping_pieces(self, x):
    return torch.cat([x[..., :20], x[..., 10:22]], dim=-1)


def centred_over_the_row(self, x):
    return x - x.mean(1, keepdim=True)


def softmax_over_the_row(self, x):
    return x.softmax(1)


def softmax_over_the_flattened_batch(self, x):
    return F.softmax(x.flatten(0, 1), dim=0).view_as(x)


def scaled_by_the_length(self, x):
    return x * x.shape[1]


def scaled_by_half_the_length(self, x):
    return x / (x.size(1) // 2)


def chosen_by_the_length(self, x):
    return 2 * x if x.shape[1] > 16 else x


def shifted(self, x):
    return torch.cat([x[:, -1:], x[:, :-1]], 1)


def first_token_for_all(self, x):
    return x + x[:, :1]


def scrambled_by_a_view(self, x):
    return x.transpose(1, 2).reshape(x.shape)


def batch_and_length_swapped(self, x):
    return x.transpose(0, 1).reshape(x.shape)


def compared_with_each_other(self, x):
    return torch.matmul(torch.matmul(x, x.transpose(1, 2)).tanh(), x) / 9


def changed_behind_an_alias(self, x):
    y = x * 2
    alias = y.view(y.shape)
    y += x
    return alias


APART = (scaled_by_a_weight, in_groups, flattened_and_routed, overlapping_pieces)
MIXING = (
    *(centred_over_the_row, softmax_over_the_row, softmax_over_the_flattened_batch, shifted, first_token_for_all),
    *(scaled_by_the_length, scaled_by_half_the_length, chosen_by_the_length, compared_with_each_other),
    *(scrambled_by_a_view, batch_and_length_swapped, changed_behind_an_alias),
)


def pair_with(forward):
    model = models.language_model("llama", use_cache=False)
    for block in model.model.layers:
        extra = type("Extra", (nn.Module,), {"forward": forward})()
        extra.weight, extra.factor = nn.Parameter(torch.randn(32)), 0.5
        block.post_attention_layernorm = nn.Sequential(block.post_attention_layernorm, extra)
    return twins(model)


@pytest.mark.parametrize("forward", [*APART, *MIXING], ids=lambda forward: forward.__name__)
def test_the_result_is_the_models_own(forward):
    patched, plain = pair_with(forward)
    assert_same_step(patched, plain, padding.batch())
    assert did(patched, "unpad").startswith("dropped" if forward in APART else "kept")


def test_a_setting_that_its_code_reads_may_change():
    patched, plain = pair_with(scaled_by_a_weight)
    for factor in (0.5, 2.0):
        for model in (patched, plain):
            model.model.layers[1].post_attention_layernorm[1].factor = factor
        assert_same_step(patched, plain, padding.batch())
        assert did(patched, "unpad").startswith("dropped")
