"""A block runs as two autograd nodes around its attention, whichever way it is laid out."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, apply_rotary_pos_emb

import fusewire as fw
from fusewire.bench.accuracy import relative_error
from tests.patching.autograd_graph import SEGMENT, node_names, segments_behind
from tests.support import architectures, models


class Attention(nn.Module):
    def __init__(self, qk_norms):
        super().__init__()
        self.q, self.k, self.v, self.o = (nn.Linear(32, 32) for _ in range(4))
        self.q_norm, self.k_norm = (LlamaRMSNorm(16) if qk_norms else nn.Identity() for _ in range(2))

    def forward(self, x, cos, sin):
        heads = (*x.shape[:2], 2, 16)
        q = self.q_norm(self.q(x).view(heads)).transpose(1, 2)
        k = self.k_norm(self.k(x).view(heads)).transpose(1, 2)
        v = self.v(x).view(heads).transpose(1, 2)
        q, k = apply_rotary_pos_emb(q, k, cos, sin)
        return self.o(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, layout, qk_norms):
        super().__init__()
        self.layout, self.attention, self.mlp = layout, Attention(qk_norms), architectures.Mlp()
        self.norms = nn.ModuleList(LlamaRMSNorm(32) for _ in range(4 if layout == "sandwich" else 2))

    def forward(self, x, cos, sin):
        if self.layout == "pre-norm":
            x = x + self.attention(self.norms[0](x), cos, sin)
            return x + self.mlp(self.norms[1](x))
        if self.layout == "post-norm":
            x = self.norms[0](x + self.attention(x, cos, sin))
            return self.norms[1](x + self.mlp(x))
        x = x + self.norms[1](self.attention(self.norms[0](x), cos, sin))
        return x + self.norms[3](self.mlp(self.norms[2](x)))


def twins(module, device):
    plain = models.disturbed(module).to(device)
    return fw.patch(copy.deepcopy(plain)), plain


def step(module, *inputs, create_graph=False):
    y, leaves = module(*inputs), [tensor for tensor in (*inputs, *module.parameters()) if tensor.requires_grad]
    return y, torch.autograd.grad(y.sin().sum(), leaves, create_graph=create_graph), leaves


def inputs_on(device):
    return torch.randn(2, 5, 32, device=device, requires_grad=True), *torch.randn(2, 1, 5, 16, device=device)


@pytest.mark.parametrize("qk_norms", [False, True])
@pytest.mark.parametrize("layout", ["pre-norm", "post-norm", "sandwich"])
@pytest.mark.slow(when=lambda interpreted, layout, qk_norms: interpreted and (layout, qk_norms) != ("sandwich", True))
def test_a_block_is_two_nodes_around_its_attention(layout, qk_norms, kernels):
    inputs = inputs_on(kernels.device)
    found, expected = (step(block, *inputs)[:2] for block in twins(Block(layout, qk_norms), kernels.device))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    names = [name for name in node_names(found[0]) if not name.startswith(("View", "Transpose", "Unsafe", "Clone"))]
    assert [name for name in names if "ScaledDotProduct" not in name] == [SEGMENT] * 2


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "olmo2", "bert"])
def test_each_layer_of_a_model_adds_two_nodes(family, fastest):
    def count(layers):
        model = fw.patch(models.language_model(family, num_hidden_layers=layers).to(fastest.device))
        return segments_behind(model(**models.tokens(fastest.device)).loss)

    assert count(3) - count(2) == 2


@pytest.mark.parametrize("layout", ["pre-norm", "post-norm", "sandwich"])
def test_a_second_derivative_passes_through_segments(layout, fastest):
    inputs, results = inputs_on(fastest.device), []
    for block in twins(Block(layout, qk_norms=True), fastest.device):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            y, gradients, leaves = step(block, *inputs, create_graph=True)
        second = torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)
        results.append((segments_behind(y), second))
    assert results[0][0] == 2
    assert max(map(relative_error, results[0][1], results[1][1])) < 1e-5


class AddsATable(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mlp = nn.LayerNorm(32), architectures.Mlp()

    def forward(self, x, table):
        total = x + table
        return total + self.mlp(self.norm(total))


@pytest.mark.parametrize("shapes", [[(2, 5), (5,)], [(), (2, 5)], [(2, 1), (1, 5)]], ids=str)
def test_a_broadcast_add_stays_inside_the_segment(shapes, fastest):
    inputs = [torch.randn(*shape, 32, device=fastest.device, requires_grad=True) for shape in shapes]
    found, expected = (step(module, *inputs)[:2] for module in twins(AddsATable(), fastest.device))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
    assert node_names(found[0]) == [SEGMENT]


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize("gated", [False, True])
def test_an_mlp_with_lora_is_one_node(gated, precision, fastest):
    mlp = LlamaMLP(models.language_model("llama").config) if gated else architectures.Mlp()
    targets = [name for name, child in mlp.named_children() if isinstance(child, nn.Linear)]
    config = peft.LoraConfig(target_modules=targets, init_lora_weights=False, lora_alpha=24)
    plain, x = peft.inject_adapter_in_model(config, mlp).to(fastest.device), inputs_on(fastest.device)[0]
    patched = fw.patch(copy.deepcopy(plain), precision=precision, quantize_small=True)
    (y, found, _), (expected_y, expected, _) = step(patched, x), step(plain, x)
    assert node_names(y) == [SEGMENT]
    assert fw.explain(patched).fused[""] == f"{'swiglu' if gated else 'gelu'}_mlp{' (int8)' * bool(precision)}, LoRA"
    assert len(found) == 1 + 2 * len(targets)
    error = max(map(relative_error, (y, *found), (expected_y, *expected)))
    assert error < 1e-5 if precision is None else 1e-3 < error < 0.05
