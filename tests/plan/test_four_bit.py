"""QLoRA: a base in bitsandbytes' 4 bits gives bitsandbytes' results, with every option of `patch`."""

import itertools
import weakref

import peft
import pytest
import torch
import transformers

import fusewire as fw
from fusewire import kernels
from fusewire.bench import accuracy
from fusewire.patching.match.four_bit import matrix_of
from fusewire.quant.recipe import RECIPES
from tests.support import graphs, models, padding

bitsandbytes = pytest.importorskip("bitsandbytes")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# bitsandbytes' kernels for a CPU need rows of whole blocks.
SIZES = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}


@pytest.fixture
def load(tmp_path):
    def load(family="llama", dtype=torch.float32, lora=None, prepared=False, **options):
        torch.manual_seed(0)
        sizes = {"n_embd": 64} if family == "gpt2" else SIZES
        models.language_model(family, **sizes).save_pretrained(tmp_path)
        options = {"quant_type": "nf4", "use_double_quant": True, "compute_dtype": dtype} | options
        config = transformers.BitsAndBytesConfig(load_in_4bit=True, **{f"bnb_4bit_{k}": v for k, v in options.items()})
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=config, dtype=dtype, device_map=DEVICE
        )
        model = peft.prepare_model_for_kbit_training(model) if prepared else model
        adapters = {"target_modules": "all-linear", "init_lora_weights": False} | (lora or {})
        return peft.get_peft_model(model, peft.LoraConfig(r=4, **adapters)).train()

    return load


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("kind", "nested"), list(itertools.product(["nf4", "fp4"], [False, True])))
def test_the_weights_are_bitsandbytes_own(kind, nested, storage, fastest):
    backend = kernels.load(fastest.name)
    for dtype in (torch.float32, torch.bfloat16):
        layer = bitsandbytes.nn.Linear4bit(128, 48, False, None, nested, kind, storage).to(dtype).to(DEVICE)
        expected = bitsandbytes.functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
        for wanted in (torch.bfloat16, dtype):
            torch.testing.assert_close(backend.expand(matrix_of(layer), wanted), expected.to(wanted), rtol=0, atol=0)


@pytest.mark.parametrize(("kind", "nested", "half"), [("nf4", True, None), ("fp4", False, 1), ("nf4", True, 1)])
@pytest.mark.parametrize("precision", [None, "int8", "fp8"])
def test_one_pass_gives_what_two_would(kind, nested, half, precision, triton_backend):
    layer = bitsandbytes.nn.Linear4bit(576, 160, False, None, nested, kind).half().to(triton_backend.device)
    matrix, ours, theirs = matrix_of(layer)._replace(half=half), kernels.load("triton"), kernels.load("reference")
    with triton_backend.proves_kernels_ran(2):
        for dtype, transposes in ((torch.float16, False), (torch.float32, True)):
            options = (dtype, RECIPES[precision].fprop, transposes) if precision else (dtype,)
            found, expected = ((b.requantize if precision else b.expand)(matrix, *options) for b in (ours, theirs))
            torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", {"lora": {"target_modules": ["q_proj", "v_proj"]}, "quant_type": "fp4", "use_double_quant": False}),
        ("qwen2", {"quant_storage": torch.float32}),
        ("phi3", {}),
        ("gpt2", {"lora": {"target_modules": ["c_attn"]}}),
    ],
)
@pytest.mark.parametrize("is_padded", [False, True])
def test_the_adapters_gradients(family, options, is_padded, load, fastest):
    plain, patched = load(family, **options), fw.patch(load(family, **options))
    with fastest.proves_kernels_ran(8):
        padding.assert_same_step(
            patched, plain, padding.batch(padding.RIGHT, DEVICE) if is_padded else models.tokens(DEVICE)
        )
    report = fw.explain(patched)
    assert any("_mlp" in label and "4-bit" in label for label in report.fused.values()), report
    assert not report.stepped_aside, report
    assert report.last_step["unpad"].startswith("dropped") == is_padded


@pytest.mark.parametrize("prepared", [False, True])
def test_in_16_bits_the_error_is_at_most_twice_eager(prepared, load):
    """A prepared model has float32 norms and head, checkpoints, and runs under autocast."""
    batch = padding.batch(padding.RIGHT, DEVICE)

    def gradients(model, autocast):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            return padding.flat(models.loss_and_gradients(model, batch))

    exact = gradients(load(dtype=torch.bfloat16, prepared=True, compute_dtype=torch.float32), False)
    plain, patched = (load(dtype=torch.bfloat16, prepared=prepared) for _ in range(2))
    found, expected = (accuracy.relative_error(gradients(m, prepared), exact) for m in (fw.patch(patched), plain))
    assert found < min(2 * expected, 0.1)
    assert not fw.explain(patched).stepped_aside
    assert padding.did(patched, "unpad").startswith("dropped")


@pytest.mark.parametrize("options", [{"recompute": "auto"}, {}], ids=str)
def test_graphs_and_recomputation(options, load, monkeypatch):
    if DEVICE == "cpu":
        graphs.emulate(monkeypatch)
    plain, patched = load(), fw.patch(load(), **options)
    patched.gradient_checkpointing_enable()
    for _ in range(3):
        padding.assert_same_step(patched, plain, padding.batch(padding.RIGHT, DEVICE))
    assert DEVICE != "cpu" or "replayed 2 blocks" in padding.did(patched, "graphs")


@pytest.mark.needs("int8")
def test_in_8_bits(load):
    plain, patched, batch = load(), fw.patch(load(), precision="int8", quantize_small=True), models.tokens(DEVICE)
    error = accuracy.relative_error(*(padding.flat(models.loss_and_gradients(m, batch)) for m in (patched, plain)))
    assert 1e-3 < error < 0.1
    assert "swiglu_mlp (int8), LoRA, 4-bit" in fw.explain(patched).fused.values()


def test_only_one_product_has_expanded_weights_at_a_time(load, monkeypatch, fastest):
    backend, alive, counts = kernels.load(fastest.name), weakref.WeakValueDictionary(), []

    def watched(matrix, dtype, expand=backend.expand):
        counts.append(len(alive))
        alive[len(counts)] = expanded = expand(matrix, dtype)
        return expanded

    monkeypatch.setattr(backend, "expand", watched)
    model = fw.patch(load(lora={"lora_dropout": 0.1}))
    models.loss_and_gradients(model, models.tokens(DEVICE))
    counts.clear()  # A GPU's first step also rehearses.
    models.loss_and_gradients(model, models.tokens(DEVICE))
    # Forward for seven layers in each of two blocks, and backward for all but the first three.
    assert counts == [0] * 25


def test_a_checkpointed_block_holds_a_norms_output_only_while_it_is_read(load, monkeypatch, fastest):
    backend, alive, counts = kernels.load(fastest.name), weakref.WeakSet(), []

    def norm(*arguments, norm_fwd=backend.norm_fwd):
        outputs = norm_fwd(*arguments)
        alive.add(outputs[0].untyped_storage())
        return outputs

    def gradient(kind, *arguments, activate_backward=backend.activate_backward, **options):
        counts.append(len(alive))
        return activate_backward(kind, *arguments, **options)

    model = fw.patch(load(prepared=True))
    loss = model(**models.tokens(DEVICE)).loss
    monkeypatch.setattr(backend, "norm_fwd", norm)
    monkeypatch.setattr(backend, "activate_backward", gradient)
    loss.backward()
    assert counts == [0, 0]


def test_merging_generation_and_other_dtypes_stay_bitsandbytes(load):
    plain, patched, batch = load(), fw.patch(load()), models.tokens(DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(*(model(batch["input_ids"][:, :1]).logits for model in (patched, plain)))
    assert "generates tokens" in str(fw.explain(patched).stepped_aside)
    found, expected = (model.merge_and_unload().train() for model in (patched, plain))
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(found(**batch).loss, expected(**batch).loss)

    plain, patched = load(compute_dtype=torch.bfloat16), fw.patch(load(compute_dtype=torch.bfloat16))
    torch.testing.assert_close(patched(**batch).loss, plain(**batch).loss, rtol=1e-3, atol=0)
    assert "compute in torch.bfloat16" in str(fw.explain(patched).stepped_aside)


def test_other_quantised_layers_are_named():
    model = models.language_model("llama")
    model.model.layers[0].mlp.up_proj = bitsandbytes.nn.Linear8bitLt(32, 64, bias=False)
    assert "Linear8bitLt" in fw.explain(fw.patch(model)).left["model.layers.0.mlp.up_proj"]


def test_under_autocast_a_layer_returns_its_inputs_dtype(load):
    plain, patched = (load(dtype=torch.bfloat16, prepared=True) for _ in range(2))
    x = torch.randn(5, 64, device=DEVICE)
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = (model.base_model.model.model.layers[0].mlp(x) for model in (fw.patch(patched), plain))
    assert found.grad_fn.name() == "FusedProgramBackward"
    assert found.dtype == expected.dtype == torch.float32
    assert accuracy.relative_error(found, expected) < 0.02


@pytest.mark.parametrize("storage", [torch.uint8, torch.bfloat16], ids=str)
@pytest.mark.needs("int8")
def test_an_outlying_weight_keeps_its_layers_out_of_int8(storage, load):
    model = load(quant_storage=storage)
    layer, weight = (
        model.get_submodule("base_model.model.model.layers.1.mlp.down_proj.base_layer"),
        torch.randn(64, 128),
    )
    weight[3, 5] = 25
    layer.weight = bitsandbytes.nn.Params4bit(weight, False, quant_type="nf4", quant_storage=storage, module=layer)
    report = fw.explain(fw.patch(model.to(DEVICE), precision="int8", quantize_small=True))
    assert ["int8" in report.fused[f"base_model.model.model.layers.{index}.mlp"] for index in (0, 1)] == [True, False]
    assert "times the typical size is too large for int8" in str(report)


def test_generation_from_graphs(load, monkeypatch):
    if DEVICE == "cpu":
        graphs.emulate(monkeypatch)
    model, prompts = load().eval(), padding.batch(("1111", "0011"), DEVICE)
    del prompts["labels"]
    for layer in model.modules():  # On some CPUs bitsandbytes would rearrange its weights for a kernel of its own.
        vars(layer).update({"support_avx512bf16_for_cpu": False} if hasattr(layer, "quant_state") else {})
    expected = model.generate(**prompts, max_new_tokens=5, do_sample=False, eos_token_id=None)
    assert torch.equal(
        fw.patch(model).generate(**prompts, max_new_tokens=5, do_sample=False, eos_token_id=None), expected
    )
    assert fw.explain(model).last_generation == "replayed 4 steps"
