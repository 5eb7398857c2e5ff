"""Patched transformers models compute what they did before."""

import copy

import pytest
import torch
import transformers

import fusewire as fw
from fusewire.bench import text
from fusewire.bench.models import EagerPolyNorm
from tests.support import models

FUSED = {
    "llama": {"rms_norm": 5, "swiglu_mlp": 2},
    "qwen3": {"rms_norm": 9, "swiglu_mlp": 2},
    "gemma2": {"rms_norm (1 + weight)": 9},
    "olmo2": {"rms_norm": 9, "swiglu_mlp": 2},
    "gpt2": {"layer_norm": 5, "gelu_mlp": 2},
    "bert": {"layer_norm": 6},
}


def labels(model):
    found = list(fw.explain(model).fused.values())
    return {label: found.count(label) for label in found}


@pytest.mark.parametrize("family", FUSED)
def test_logits_and_gradients(family, backend):
    model, batch = models.language_model(family).to(backend.device), models.tokens(backend.device)
    expected = models.logits_and_gradients(model, batch)
    assert labels(fw.patch(model)) == FUSED[family]
    with backend.proves_kernels_ran(2 * sum(FUSED[family].values())):
        found = models.logits_and_gradients(model, batch)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-6)
    assert not fw.explain(model).stepped_aside


def test_poly_norm_decoder(backend):
    model, batch = models.language_model("llama"), models.tokens(backend.device)
    for layer in model.model.layers:
        layer.mlp.act_fn = models.disturbed(EagerPolyNorm())
    expected = models.logits_and_gradients(model.to(backend.device), batch)
    assert labels(fw.patch(model)) == {"rms_norm": 5, "poly_norm": 2}
    with backend.proves_kernels_ran(14):
        torch.testing.assert_close(models.logits_and_gradients(model, batch), expected, rtol=1e-4, atol=2e-6)


@pytest.mark.hub
def test_pretrained_gpt2_keeps_the_tolerance_rule(backend):
    name = "openai-community/gpt2"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name).to(backend.device)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    ids = torch.tensor(tokenizer(text.standard_library()[:3000])["input_ids"][:128], device=backend.device).view(4, 32)
    batch = {"input_ids": ids, "labels": ids}
    judge = models.judge(model, batch)
    if backend.interpreted:  # Its products have too many tiles for the interpreter.
        fw.patch(model, skip="*.mlp")
    else:
        assert labels(fw.patch(model)) == {"layer_norm": 25, "gelu_mlp": 12}
    with backend.proves_kernels_ran(50):
        assert judge(model) == []


def test_generation_and_hidden_states():
    model = models.language_model("llama").eval()
    patched, ids = fw.patch(copy.deepcopy(model)), models.tokens()["input_ids"]
    assert torch.equal(*(m.generate(ids, max_new_tokens=6, do_sample=False) for m in (model, patched)))
    torch.testing.assert_close(*(m(ids, output_hidden_states=True).hidden_states for m in (model, patched)))


def test_saved_checkpoint_loads_without_the_patch(tmp_path):
    model, batch = fw.patch(models.language_model("llama")).eval(), models.tokens()
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not fw.explain(loaded).fused
    torch.testing.assert_close(loaded(**batch).logits, model(**batch).logits)


def test_patching_on_the_meta_device():
    with torch.device("meta"):
        model = fw.patch(models.language_model("gemma2"))
    assert labels(model) == FUSED["gemma2"]


def test_a_patched_model_compiles_whole(backend):
    model, batch = models.language_model("llama", use_cache=False).to(backend.device), models.tokens(backend.device)
    expected = models.logits_and_gradients(model, batch)
    torch.compiler.reset()
    fw.patch(model).compile(fullgraph=True, backend="aot_eager")
    with backend.proves_kernels_ran(10):
        torch.testing.assert_close(models.logits_and_gradients(model, batch), expected, rtol=1e-4, atol=2e-6)
