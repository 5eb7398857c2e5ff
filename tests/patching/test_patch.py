"""What `patch` and `unpatch` do to a model, and what they leave as it is."""

import copy
import inspect
import io
import pickle

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from torch import nn
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import fusewire as fw
from tests.support.models import disturbed


@pytest.fixture
def model():
    return disturbed(nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.LayerNorm(8), LlamaRMSNorm(8)), nn.LayerNorm(8)))


def attributes(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


def test_parameters_keys_classes_and_random_state_stay(model):
    def snapshot():
        return list(map(id, model.parameters())), list(model.state_dict()), repr(model), torch.get_rng_state().tolist()

    before = snapshot()
    assert fw.patch(model) is model
    assert snapshot() == before
    assert all(parameter.grad is None for parameter in model.parameters())


def test_patching_twice_and_unpatching_restore_exactly(model):
    before = attributes(model)
    assert len(fw.explain(fw.patch(fw.patch(model))).fused) == 3
    assert attributes(fw.unpatch(model)) == before
    assert "Nothing is fused" in str(fw.explain(model))


def test_another_instance_is_untouched(model):
    other = copy.deepcopy(model)
    before = attributes(other)
    fw.patch(model)
    assert attributes(other) == before


def saved_and_loaded(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_a_copy_is_fused_and_uses_its_own_weights(model, clone):
    x = torch.randn(3, 8)
    expected = fw.patch(model)(x)
    twin = clone(model)
    twin[2].bias.data.add_(1)
    torch.testing.assert_close((twin(x), model(x)), (expected + 1, expected))
    assert len(fw.explain(twin).fused) == 3


def test_a_data_parallel_replica_uses_its_own_weights():
    norm = fw.patch(nn.LayerNorm(8))
    replica = norm._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.zeros(8), torch.ones(8)
    assert torch.equal(replica(torch.randn(8)), torch.ones(8))


def test_the_signature_stays(model):
    before = [inspect.signature(module.forward) for module in model.modules()]
    assert [inspect.signature(module.forward) for module in fw.patch(model).modules()] == before


def test_a_fused_method_takes_its_argument_by_name_too():
    layer, x = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation="gelu"), torch.randn(3, 2, 8)
    expected = layer._ff_block(x)
    twin = pickle.loads(pickle.dumps(fw.patch(layer)))
    assert "gelu_mlp" in fw.explain(twin).fused[""]
    assert list(inspect.signature(twin._ff_block).parameters) == ["x"]
    found = twin._ff_block(x=x)
    torch.testing.assert_close(found, expected)
    assert found.grad_fn.name() == fw.patch(layer)._ff_block(x).grad_fn.name()


def test_changing_dtype_after_patching(model):
    x = torch.randn(3, 8, dtype=torch.float64)
    expected = copy.deepcopy(model).double()(x)
    assert torch.equal(fw.patch(model).double()(x), expected)
    assert "float64" in fw.explain(model).stepped_aside["2"]


def test_hooks_still_run(model):
    model[2].register_forward_hook(lambda module, args, output: output * 0)
    assert not fw.patch(model)(torch.randn(3, 8)).any()


class Counting(ModelHook):
    calls = 0

    def post_forward(self, module, output):
        self.calls += 1
        return output


@pytest.mark.parametrize("hook_first", [True, False])
def test_accelerate_hooks_survive_patch_and_unpatch(model, hook_first):
    x, hook = torch.randn(3, 8), Counting()
    expected = model(x)
    if not hook_first:
        fw.patch(model)
    add_hook_to_module(model[2], hook)
    torch.testing.assert_close(fw.patch(model)(x), expected)
    assert ("2" in fw.explain(model).left) == hook_first
    assert torch.equal(fw.unpatch(model)(x), expected)
    assert hook.calls == 2


@pytest.mark.parametrize(("skip", "fused"), [(["1"], ["2"]), ("1.*", ["2"]), (("*.1", "2"), ["1.0"])])
def test_skip(model, skip, fused):
    report = fw.explain(fw.patch(model, skip=skip))
    assert list(report.fused) == fused
    assert {name for name, reason in report.left.items() if "skipped by" in reason} == {"1.0", "1.1", "2"} - set(fused)


def test_warnings_for_no_match(model):
    with pytest.warns(UserWarning, match="fused nothing in this Sequential"):
        fw.patch(nn.Sequential(nn.ReLU()))
    with pytest.warns(UserWarning, match="'typo' matches no module"):
        fw.patch(model, skip=["typo"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_patching_inside_a_mode(model, mode):
    with mode():
        fw.patch(model)
    assert len(fw.explain(model).fused) == 3


@pytest.mark.parametrize("arguments", [{"precision": "int3"}, {"skip": [3]}, {"skip": 3}, {"fuse_loss": "no"}], ids=str)
def test_a_bad_argument_changes_nothing(model, arguments):
    before = attributes(model)
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(arguments))} must"):
        fw.patch(model, **arguments)
    assert attributes(model) == before


@pytest.mark.parametrize("function", [fw.patch, fw.unpatch, fw.explain])
def test_not_a_model(function):
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        function("gpt2")


def test_the_report_groups_layers(model):
    text = str(fw.explain(fw.patch(nn.ModuleList([model, copy.deepcopy(model)]), skip="*.2")))
    assert "Fused (4):\n  *.*.* ×2  layer_norm\n  *.*.* ×2  rms_norm" in text
    assert "*.* ×2  skipped by the pattern '*.2'" in text


def test_lazy_and_scripted_modules_are_passed_over():
    lazy = nn.Sequential(nn.LazyLinear(8), nn.GELU(), nn.LazyLinear(8))
    script = getattr(torch.jit, "script", nn.Identity)  # torch 2.16 no longer has it.
    model = nn.Sequential(lazy, script(nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8))), nn.LayerNorm(8))
    assert list(fw.explain(fw.patch(model)).fused) == ["2"]
    assert model(torch.randn(2, 3)).shape == (2, 8)
