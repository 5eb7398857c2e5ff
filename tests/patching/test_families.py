"""Each family that the manual lists trains as it does unpatched, with the fusions that it is meant to have."""

import copy

import peft
import pytest
import torch
import transformers

import fusewire as fw
from fusewire.bench import accuracy
from tests.support import models, padding
from tests.support.families import FAMILIES

# By family: modules, and a fusion that each must have.
EXPECTED = {
    "Gemma 4": {"model.layers.0.self_attn": "rope", "model.layers.0.mlp": "geglu_mlp"},
    "Phi-3": {"model.layers.0.mlp": "swiglu_mlp"},
    "GLM-4": {"model.layers.0.self_attn": "rope", "model.layers.0.mlp": "swiglu_mlp"},
    "Cohere": {"model.layers.0.self_attn": "rope"},
    "Qwen3-Next": {
        "model.layers.0.linear_attn.norm": "rms_norm (gated)",
        "model.layers.1.self_attn": "rope",
        "model.layers.0.mlp.shared_expert": "swiglu_mlp",
    },
    "DeepSeek-V3": {"model.layers.0.self_attn": "rope", "model.layers.0.mlp.shared_experts": "swiglu_mlp"},
    "Llama 4": {"model.layers.0.self_attn": "rope", "model.layers.0.feed_forward.experts": "moe_mlp"},
    "GPT-OSS": {"model.layers.0.self_attn": "rope", "model.layers.0.mlp.experts": "moe_mlp"},
    "ModernBERT": {"model.layers.1.attn": "rope", "model.layers.1.mlp": "geglu_mlp"},
    "T5": {"encoder.block.0.layer.1.DenseReluDense": "geglu_mlp"},
    "Whisper": {"model.encoder.layers.0": "gelu_mlp", "model.decoder.layers.0": "gelu_mlp"},
    "Qwen2.5-VL": {"model.visual.blocks.0.attn": "rope", "model.visual.blocks.0.mlp": "swiglu_mlp"},
    "DiT": {
        "transformer_blocks.0.ff": "gelu_mlp",
        "transformer_blocks.0": "modulated norm",
        "transformer_blocks.0.norm1": "modulated norm",
    },
    "Flux": {
        "transformer_blocks.0.ff": "gelu_mlp",
        "transformer_blocks.0.attn.norm_q": "rms_norm",
        "transformer_blocks.0.attn": "rope",
        "single_transformer_blocks.0.attn": "rope",
        "transformer_blocks.0": "modulated norm",
        "single_transformer_blocks.0.norm": "modulated norm",
    },
}


def pair(family, **options):
    plain, batch = FAMILIES[family]()
    return fw.patch(copy.deepcopy(models.disturbed(plain)), **options), plain, batch


def assert_ran(model, family):
    report = fw.explain(model)
    for name, label in EXPECTED[family].items():
        assert label in report.fused[name], report
    assert not report.stepped_aside, report


@pytest.mark.parametrize("family", EXPECTED)
@pytest.mark.slow(when=lambda interpreted, family: interpreted and family not in ("GLM-4", "Gemma 4"))
@pytest.mark.slow(when=lambda backend, family: backend == "reference" and family not in ("GLM-4", "Llama 4"))
def test_loss_and_gradients(family, backend):
    patched, plain, batch = pair(family)
    batch = {name: tensor.to(backend.device) for name, tensor in batch.items()}
    with backend.proves_kernels_ran(8):
        padding.assert_same_step(patched.to(backend.device), plain.to(backend.device), batch)
    assert_ran(patched, family)


def _error(model, batch, exact):
    return accuracy.relative_error(padding.flat(models.loss_and_gradients(model, batch)), exact)


@pytest.mark.parametrize("family", ["GLM-4", "ModernBERT", "Qwen2.5-VL"])
def test_in_16_bits_the_error_is_at_most_twice_eager(family):
    patched, plain, batch = pair(family)
    exact = padding.flat(models.loss_and_gradients(plain.bfloat16().float(), batch))
    assert _error(patched.bfloat16(), batch, exact) < 2 * _error(plain.bfloat16(), batch, exact)
    assert_ran(patched, family)


def test_cpm_ants_large_16_bit_error_is_its_own():
    """Its default weights saturate the attention, so its gradients are far off in 16 bits without the patch too."""
    sizes = {"hidden_size": 32, "num_attention_heads": 2, "dim_head": 16, "dim_ff": 64, "num_hidden_layers": 2}
    plain = transformers.CpmAntForCausalLM(transformers.CpmAntConfig(vocab_size=99, prompt_length=4, **sizes))
    patched, batch = fw.patch(copy.deepcopy(plain.bfloat16().float())), models.tokens()
    exact = padding.flat(models.loss_and_gradients(plain, batch))
    assert _error(patched, batch, exact) < 1e-3
    found, expected = (_error(model.bfloat16(), batch, exact) for model in (patched, plain))
    assert max(found / 2, 0.05) < expected
    assert models.labels(patched)["geglu_mlp"] == 2


@pytest.mark.parametrize("precision", ["int8", "fp8-all"])
@pytest.mark.parametrize("family", ["Phi-3", "Qwen2.5-VL"])
def test_packed_and_biased_mlps_in_8_bits(family, precision):
    patched, plain, _ = pair(family, precision=precision, quantize_small=True)
    name = next(name for name in EXPECTED[family] if name.endswith("mlp"))
    x, results = torch.randn(200, 32, requires_grad=True), []
    for model in (patched, plain):
        mlp = model.get_submodule(name)
        results.append(torch.autograd.grad((mlp(x) * x.detach()).sum(), [x, *mlp.parameters()]))
    assert fw.explain(patched).fused[name] == f"swiglu_mlp ({precision})"
    errors = list(map(accuracy.relative_error, *results))
    assert 1e-3 < max(errors) < 0.06 * 3**0.5


@pytest.mark.parametrize("family", ["GLM-4", "ModernBERT", "Gemma 4"])
@pytest.mark.slow(when=lambda family: family == "Gemma 4")
def test_double_backward_and_compiling(family):
    patched, plain, batch = pair(family, fuse_loss=False)

    def penalty_gradients(model):
        model.set_attn_implementation("eager")
        weights = list(model.parameters())
        first = torch.autograd.grad(model(**batch).loss, weights, create_graph=True, materialize_grads=True)
        return torch.autograd.grad(sum(g.square().sum() for g in first), weights, materialize_grads=True)

    found, expected = (torch.cat([g.flatten() for g in penalty_gradients(model)]) for model in (patched, plain))
    assert accuracy.relative_error(found, expected) < 1e-4
    patched.model.layers[1].compile(backend="aot_eager", fullgraph=True)
    padding.assert_same_step(patched, plain, batch)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_packed_layers_adapter_has_one_mask(checkpointing):
    """With dropout, the two halves agree only if they drop the same inputs."""
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    plain = peft.get_peft_model(FAMILIES["Phi-3"]()[0], config)
    patched = fw.patch(copy.deepcopy(plain))
    if checkpointing:
        patched.gradient_checkpointing_enable()
    padding.assert_same_step(patched, plain, padding.batch(padding.RIGHT, "cpu"))

    mlp = patched.base_model.model.model.layers[0].mlp
    layer, x = mlp.gate_up_proj, torch.randn(64, 32, requires_grad=True)
    layer.lora_dropout["default"] = torch.nn.Dropout(0.5)
    layer.base_layer.weight.data.zero_()
    layer.lora_B["default"].weight.data[64:] = layer.lora_B["default"].weight.data[:64]
    mlp(x).sum().backward()
    assert "swiglu_mlp, LoRA" in fw.explain(patched).fused.values()
    assert 0.4 < (x.grad == 0).float().mean() < 0.6
