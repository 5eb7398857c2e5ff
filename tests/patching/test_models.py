"""Patched transformers models compute what they did before."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

import fusewire as fw
from fusewire.bench import text
from fusewire.bench.accuracy import relative_error
from fusewire.bench.models import EagerPolyNorm
from tests.support import architectures, models
from tests.support.backends import Backend
from tests.support.models import labels

LOSS = {"linear_cross_entropy": 1, "head of a fused loss": 1}
DECODER = LOSS | {"add + norm": 2, "projections, rope": 2}
LLAMA = DECODER | {"rms_norm": 5, "swiglu_mlp": 2}
BERT = LOSS | {"layer_norm": 6, "gelu_mlp": 2, "projections": 2, "add + norm": 5}
VIT = {"layer_norm": 5, "add + norm": 2, "projections": 2, "gelu_mlp": 2}
FUSED = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA | {"rms_norm": 9},
    "gemma2": DECODER | {"rms_norm (1 + weight)": 9, "geglu_mlp": 2},
    "gpt2": LOSS | {"layer_norm": 5, "add + norm": 2, "gelu_mlp": 2},
    "bert": BERT,
    "roberta": BERT,
    "vit": VIT,
    "clip": {name: 2 * count for name, count in VIT.items()} | {"layer_norm": 11},
}
OTHERS = {
    "olmo2": LOSS | {"projections, rope": 2, "rms_norm": 9, "swiglu_mlp": 2},
    "phi3": LOSS | {"add + norm": 2, "rope": 2, "swiglu_mlp": 2, "rms_norm": 5},
    "cohere": LOSS | {"projections, rope": 2, "swiglu_mlp": 2, "layer_norm": 3},
    "granite": LLAMA,
    "gpt_neox": LOSS | {"layer_norm": 5, "rope": 2, "gelu_mlp": 2},
    "glm": LLAMA,
    "mixtral": DECODER | {"rms_norm": 5, "moe_mlp": 2},
    "stablelm": DECODER | {"swiglu_mlp": 2, "layer_norm": 5},
    "opt": LOSS | {"layer_norm": 5, "projections": 2},
}
PLAIN = LOSS | {"layer_norm": 4, "add + norm": 2, "gelu_mlp": 2}
ENCODER = functools.partial(nn.TransformerEncoderLayer, 32, 2, 64, 0.0, "gelu", batch_first=True)
STYLES = {
    "timm": (architectures.ScaledBlock, PLAIN),
    "open_clip": (architectures.SequentialBlock, PLAIN),
    "nanoGPT": (architectures.PlainBlock, PLAIN),
    "post-norm": (ENCODER, LOSS | {"layer_norm": 4, "add + norm, gelu_mlp": 2}),
    "pre-norm": (functools.partial(ENCODER, norm_first=True), LOSS | {"layer_norm": 4, "add + norm, gelu_mlp": 2}),
}


def assert_same_step(model, batch, backend, fused):
    expected = models.loss_and_gradients(model.to(backend.device), batch)
    found = labels(fw.patch(model))
    assert found == fused
    with backend.proves_kernels_ran(2 * sum(count for label, count in found.items() if label.endswith("_norm"))):
        torch.testing.assert_close(models.loss_and_gradients(model, batch), expected, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("family", FUSED)
def test_loss_and_gradients(family, backend):
    model = models.language_model(family)
    assert_same_step(model, models.batch_for(family, backend.device), backend, FUSED[family])
    assert not fw.explain(model).stepped_aside


@pytest.mark.parametrize("style", STYLES)
def test_blocks_in_other_styles(style, backend):
    block, fused = STYLES[style]
    model = models.disturbed(architectures.LanguageModel(block))
    assert_same_step(model, models.tokens(backend.device), backend, fused)
    assert not fw.explain(model).stepped_aside


@pytest.mark.parametrize("family", OTHERS)
def test_a_family_without_a_test_of_its_own_gains_what_it_safely_can(family):
    with Backend("reference") as backend:
        assert_same_step(models.language_model(family), models.tokens(), backend, OTHERS[family])


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "vit"])
def test_under_autocast_the_error_is_at_most_twice_eager(family, backend):
    model, batch = models.language_model(family).to(backend.device), models.batch_for(family, backend.device)
    exact = models.loss_and_gradients(model, batch)

    def error():
        with torch.autocast(backend.device, torch.float16):
            found = models.loss_and_gradients(model, batch)
        assert all(found[name].dtype == exact[name].dtype for name in exact)
        return relative_error(*(torch.cat([value.flatten() for value in part.values()][1:]) for part in (found, exact)))

    plain = error()
    fw.patch(model)
    assert 0 < error() <= 2 * plain
    assert not fw.explain(model).stepped_aside


def test_poly_norm_decoder(backend):
    model = models.language_model("llama")
    for layer in model.model.layers:
        layer.mlp.act_fn = models.disturbed(EagerPolyNorm())
    fused = DECODER | {"rms_norm": 5, "poly_norm": 2, "projections, gated activation": 2}
    assert_same_step(model, models.tokens(backend.device), backend, fused)


def pretrained(auto, name):
    try:
        return auto.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")


@pytest.mark.hub
@pytest.mark.parametrize(
    ("auto", "name"),
    [("MaskedLM", "google-bert/bert-base-uncased"), ("ImageClassification", "google/vit-base-patch16-224")],
)
@pytest.mark.slow
def test_pretrained_encoders_predict_the_same(auto, name):
    model = pretrained(getattr(transformers, f"AutoModelFor{auto}"), name)
    if auto == "MaskedLM":
        batch = pretrained(transformers.AutoTokenizer, name)("Paris is the [MASK] of France.", return_tensors="pt")
    else:
        batch = {"pixel_values": F.interpolate(torch.randn(1, 3, 14, 14), 224, mode="bicubic")}
    with torch.no_grad():
        expected, found = model(**batch).logits, fw.patch(model)(**batch).logits
    assert labels(model)["projections"] == 12
    assert torch.equal(found.argmax(-1), expected.argmax(-1))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.hub
@pytest.mark.parametrize("blocks", [4, 12])
@pytest.mark.slow(when=lambda: not torch.cuda.is_available())
def test_pretrained_gpt2_keeps_the_tolerance_rule(blocks, fastest):
    name = "openai-community/gpt2"
    model = pretrained(transformers.AutoModelForCausalLM, name).to(fastest.device)
    del model.transformer.h[blocks:]
    tokenizer = pretrained(transformers.AutoTokenizer, name)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    ids = torch.tensor(tokenizer(text.standard_library()[:3000])["input_ids"][:128], device=fastest.device).view(4, 32)
    batch = {"input_ids": ids, "labels": ids}
    judge = models.judge(model, batch)
    assert labels(fw.patch(model)) == LOSS | {"layer_norm": 2 * blocks + 1, "add + norm": blocks, "gelu_mlp": blocks}
    with fastest.proves_kernels_ran(4 * blocks + 2):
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


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.slow(when=lambda family: family == "bert")
def test_a_patched_model_compiles_whole(family, fastest):
    model, batch = models.language_model(family, use_cache=False).to(fastest.device), models.tokens(fastest.device)
    expected = models.loss_and_gradients(model, batch)
    torch.compiler.reset()
    fw.patch(model).compile(fullgraph=True, backend="aot_eager")
    with fastest.proves_kernels_ran(10):
        torch.testing.assert_close(models.loss_and_gradients(model, batch), expected, rtol=1e-4, atol=2e-6)
