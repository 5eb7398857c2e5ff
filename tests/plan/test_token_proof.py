"""Code of the user's inside a block runs on the packed rows only if it is proved to keep its tokens apart."""

import peft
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


def scaled_by_a_share_of_the_length(self, x):
    return x * (x.shape[1] * 0.01)


def scaled_by_a_share_of_the_batch_size(self, x):
    return x * (x.shape[0] * self.factor)


def squeezed_along_any_axis(self, x):
    return x * x.mean(-1, keepdim=True).sigmoid().squeeze().unsqueeze(2)


def squeezed_along_the_batch(self, x):
    return x.view(x.shape[0], x.shape[1], 4, 8).squeeze(0).softmax(2).reshape(x.shape)


def with_epsilon_outside_the_root(self, x):
    return x / (x.pow(2).mean(-1, keepdim=True).sqrt() + 1e-6) * self.weight


def without_epsilon(self, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True)) * self.weight


def of_unit_length(self, x):
    return x / x.norm(dim=-1, keepdim=True)


def shrunk_by_its_length(self, x):
    return x * x.norm(dim=-1, keepdim=True).squeeze(-1).sigmoid().unsqueeze(-1)


APART = (scaled_by_a_weight, in_groups, flattened_and_routed, overlapping_pieces, shrunk_by_its_length)
NOT_FINITE_AT_ZERO = (with_epsilon_outside_the_root, without_epsilon, of_unit_length)
MIXING = (
    *(centred_over_the_row, softmax_over_the_row, softmax_over_the_flattened_batch, shifted, first_token_for_all),
    *(scaled_by_the_length, scaled_by_half_the_length, chosen_by_the_length, compared_with_each_other),
    *(scrambled_by_a_view, batch_and_length_swapped, changed_behind_an_alias),
    *(scaled_by_a_share_of_the_length, scaled_by_a_share_of_the_batch_size),
    *(squeezed_along_any_axis, squeezed_along_the_batch),
)


def pair_with(forward):
    model = models.language_model("llama", use_cache=False)
    for block in model.model.layers:
        extra = type("Extra", (nn.Module,), {"forward": forward})()
        extra.weight, extra.factor = nn.Parameter(torch.randn(32)), 0.5
        block.post_attention_layernorm = nn.Sequential(block.post_attention_layernorm, extra)
    return twins(model)


@pytest.mark.parametrize("forward", [*APART, *MIXING, *NOT_FINITE_AT_ZERO], ids=lambda forward: forward.__name__)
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


@pytest.mark.parametrize(
    "make",
    [lambda: nn.TransformerEncoderLayer(32, 2, 16, 0.0, batch_first=True), lambda: nn.AvgPool2d((3, 1), 1, (1, 0))],
    ids=["attention", "pooling"],
)
def test_one_of_torchs_modules_that_mixes_tokens_inside_a_child(make):
    model = models.language_model("llama", use_cache=False)
    for block in model.model.layers:
        block.mlp.down_proj = nn.Sequential(block.mlp.down_proj, make())
    assert_same_step(*twins(model), padding.batch())


@pytest.mark.skipif(not hasattr(peft, "LilyConfig"), reason="needs PEFT's Lily")
def test_an_adapter_that_averages_its_router_over_the_batch():
    settings = peft.LilyConfig(r=4, target_modules=["q_proj", "v_proj", "up_proj"])
    model = peft.get_peft_model(models.language_model("llama", use_cache=False), settings)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    assert_same_step(*twins(model), padding.batch())
