"""Whatever code stands around or inside a model, the results are those without the patch."""

import contextlib
import functools
from unittest import mock

import hypothesis
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import strategies as st
from torch import nn
from transformers.loss import loss_utils

import fusewire as fw
from tests.support import padding
from tests.support.padding import did
from tests.support.surroundings import assert_unchanged, decoder, gradients_of, one_step


def core(model):
    return model.get_base_model() if isinstance(model, peft.PeftModel) else model


class Mixing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x + x.flip(1))


class ByPosition(Mixing):
    def forward(self, x):
        return 2 * torch.tanh(self.inner(x))


# Each surrounding is a context manager of the model and of a list, to which it may add further losses.


@contextlib.contextmanager
def replaced_norm(kind, model, losses):
    stack = core(model).model
    stack.norm = kind(stack.norm)
    yield
    stack.norm = stack.norm.inner


@contextlib.contextmanager
def wrapped(name, model, losses):
    module = core(model).get_submodule(name)
    inner = module.forward

    def forward(*args, **kwargs):
        result = inner(*args, **kwargs)
        losses.append((result if isinstance(result, torch.Tensor) else result[0]).mean(1).square().mean())
        return result

    module.forward = forward
    yield
    module.forward = inner


def hooked(name, model, losses):
    return core(model).get_submodule(name).register_forward_hook(lambda *given: losses.append(given[2][1].mean()))


def overridden(kind, model, losses):
    inner = kind.forward
    return mock.patch.object(kind, "forward", functools.wraps(inner)(lambda self, x: 0.9 * inner(self, x)))


def overridden_model(model, losses):
    def forward(self, input_ids, attention_mask, labels, **others):
        hidden = self.model(input_ids, attention_mask).last_hidden_state
        loss = self.loss_function(self.lm_head(hidden), labels, 99) + hidden.mean(1).square().mean()
        return transformers.modeling_outputs.CausalLMOutput(loss, self.lm_head(hidden))

    return mock.patch.object(transformers.LlamaForCausalLM, "forward", forward)


def replaced_function(name, model, losses):
    inner = getattr(F, name)
    return mock.patch.object(F, name, lambda *args, **kwargs: 0.9 * inner(*args, **kwargs))


def function_mode(model, losses):
    class Shrinking(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            return 0.9 * result if function is F.linear else result

    return Shrinking()


def with_loss(function, model, losses):
    return mock.patch.dict(loss_utils.LOSS_MAPPING, ForCausalLM=function)


def z_loss(logits, labels, vocab_size, **options):
    return loss_utils.ForCausalLMLoss(logits, labels, vocab_size, **options) + logits.logsumexp(-1).mean()


def loss_from_the_next_position(logits, labels, vocab_size, **options):
    return F.cross_entropy(logits[:, 1:].reshape(-1, vocab_size), labels[:, :-1].reshape(-1))


SURROUNDINGS = {
    "a norm that mixes tokens": functools.partial(replaced_norm, Mixing),
    "a norm inside a module of the user's": functools.partial(replaced_norm, ByPosition),
    **{f"a wrapper on {name}": functools.partial(wrapped, name) for name in ("model", "model.norm", "model.layers.1")},
    **{f"a hook on {name}": functools.partial(hooked, name) for name in ("model.layers.0", "model.layers.1.mlp")},
    "a forward on nn.Linear": functools.partial(overridden, nn.Linear),
    "a forward on PEFT's layer": functools.partial(overridden, peft.tuners.lora.Linear),
    "a forward on the model's class": overridden_model,
    "a replaced F.linear": functools.partial(replaced_function, "linear"),
    "a replaced attention": functools.partial(replaced_function, "scaled_dot_product_attention"),
    "a function mode": function_mode,
    "a loss that reads the logits": functools.partial(with_loss, z_loss),
    "a loss that shifts otherwise": functools.partial(with_loss, loss_from_the_next_position),
}
READERS = {
    "nothing": lambda outputs: 0,
    "the logits": lambda outputs: outputs.logits.logsumexp(-1).square().mean(),
    "the cache": lambda outputs: sum(
        c.layers[1].values.square().mean() for c in outputs.values() if hasattr(c, "layers")
    ),
}


def script_of(steps):
    """Each step has surroundings that come before it and go after it, and reads something late."""

    def script(model, inputs):
        found = []
        for names, reader in steps:
            losses = []
            with contextlib.ExitStack() as stack:
                for name in names:
                    stack.enter_context(SURROUNDINGS[name](model, losses))
                outputs = model(**inputs)
                found.append(list(gradients_of(model, outputs.loss + READERS[reader](outputs) + sum(losses)).values()))
        return found

    return script


@pytest.mark.parametrize("is_there_first", [False, True])
@pytest.mark.parametrize("name", SURROUNDINGS)
def test_each_counts_from_its_first_step(name, is_there_first):
    steps = [([], "nothing")] * (not is_there_first) + [([name], "nothing")]
    assert_unchanged(decoder(lora={}), script_of(steps))


@pytest.mark.parametrize("examples", [12, 300])
@pytest.mark.slow(when=lambda examples: examples > 12)
def test_drawn_surroundings(examples):
    step = st.tuples(
        st.lists(st.sampled_from(list(SURROUNDINGS)), max_size=2, unique=True), st.sampled_from(list(READERS))
    )

    @hypothesis.settings(max_examples=examples, phases=[hypothesis.Phase.generate])
    @hypothesis.given(st.lists(step, min_size=2, max_size=3), st.sampled_from([None, {}]), st.booleans(), st.booleans())
    def check(steps, lora, checkpoints, pads_left):
        rows = [row[::-1] for row in padding.RIGHT] if pads_left else padding.RIGHT
        # An unpatched model cannot recompute what a function mode has changed, or add to a list a second time.
        checkpoints &= not any("mode" in name or "layers" in name for names, _ in steps for name in names)
        assert_unchanged(decoder(lora=lora, checkpoints=False if checkpoints else None), script_of(steps), rows)

    check()


@pytest.mark.parametrize(
    ("name", "said"),
    [
        ("a norm inside a module of the user's", "dropped"),
        ("a norm that mixes tokens", "model.norm is a Mixing that is not known to treat each position on its own"),
        ("a wrapper on model.norm", "model.norm has had its forward replaced"),
        ("a forward on the model's class", "the forward of the model is not transformers' own"),
        ("a replaced attention", "scaled_dot_product_attention has been replaced"),
        ("a loss that reads the logits", "does more with the logits"),
        ("a loss that shifts otherwise", "does not take each position's label"),
    ],
)
def test_the_report_gives_the_true_reason(name, said):
    model = fw.patch(decoder())
    with SURROUNDINGS[name](model, []):
        model(**padding.batch())
        assert said in did(model, "unpad")


def test_a_default_device_is_no_function_mode():
    with torch.device("cpu"):
        assert did(assert_unchanged(decoder()), "unpad").startswith("dropped")


def test_a_decoder_whose_labels_are_not_shifted():
    def script(model, inputs):
        inputs["labels"][1, 4] = 7
        return one_step(model, inputs)

    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 48, "vocab_size": 99}
    assert_unchanged(transformers.MBartForCausalLM(transformers.MBartConfig(**sizes, dropout=0.0)).train(), script)


def test_positions_that_the_caller_picks():
    def script(model, inputs):
        order = torch.arange(11).flip(0)
        return one_step(model, inputs | {"logits_to_keep": order})

    assert "logits_to_keep" in did(assert_unchanged(decoder(), script), "unpad")


def test_a_call_with_pefts_copy_of_the_head_switched_off_ends_nothing():
    def script(model, inputs):
        with model.disable_adapter(), torch.no_grad():
            reference = model(**inputs).logits
        return reference, one_step(model, inputs)

    patched = assert_unchanged(decoder(lora={"modules_to_save": ["lm_head"]}), script)
    assert did(patched, "unpad").startswith("dropped")


@pytest.mark.parametrize("width", [1, 64])
def test_an_adapters_scale_that_becomes_a_tensor_spoils_no_plan(width):
    def script(model, inputs):
        layer, found = core(model).model.layers[0].mlp.up_proj, [one_step(model, inputs)]
        for _ in range(2):
            layer.scaling["default"] = scale = torch.full((width,), 3.0, requires_grad=True)
            found += one_step(model, inputs), scale.grad
        return found

    assert_unchanged(decoder(lora={}), script)
    assert not fw.explain(assert_unchanged(decoder(lora={}))).stepped_aside
