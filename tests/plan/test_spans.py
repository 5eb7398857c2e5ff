"""Consecutive blocks run together wherever nobody looks between them, and are looked at again only if they change."""

import copy
import threading
from unittest import mock

import pytest
import torch
import transformers
from torch import nn

import fusewire as fw
from fusewire.patching import stack_blocks
from fusewire.patching.match.loop import loop_of
from fusewire.plan import span
from fusewire.quant import weight
from tests.patching.autograd_graph import node_names
from tests.support import models, padding
from tests.support.padding import assert_same_step, did, twins
from tests.support.replaying import replays  # noqa: F401


@pytest.fixture
def spans(monkeypatch):
    """The length of each span that is made."""
    lengths, made = [], span.Span.__init__
    monkeypatch.setattr(
        span.Span, "__init__", lambda self, blocks, *rest: lengths.append(len(blocks)) or made(self, blocks, *rest)
    )
    return lengths


def deep(family="llama", **settings):
    model = models.language_model(
        family, use_cache=False, **{"n_layer" if family == "gpt2" else "num_hidden_layers": 5} | settings
    )
    model.gradient_checkpointing_enable()
    return model


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3_text", "gpt2", "bert", "gpt_neox"])
def test_a_stack_is_packed_and_unpacked_once(family, spans, fastest):
    patched, plain = twins(deep(family), fastest.device)
    assert_same_step(patched, plain, inputs := padding.batch(device=fastest.device))
    assert spans == [5]
    assert node_names(patched(**inputs).loss).count("_MoveBackward") == 2


@pytest.mark.parametrize(
    ("name", "lengths", "whole"),
    [("model.layers.2", [2, 1, 2], 5), ("model.layers.2.mlp", [2, 2], 4), ("model.layers.0.mlp", [4], 4)],
)
def test_a_hook_costs_the_other_blocks_nothing(name, lengths, whole, spans, fastest):
    both = twins(deep(), fastest.device)
    for model in both:
        model.get_submodule(name).register_forward_hook(lambda module, args, output: output + output.mean(1, True))
    assert_same_step(*both, padding.batch(device=fastest.device))
    assert spans == lengths
    assert did(both[0], "recompute").startswith(f"{whole} blocks recompute everything")


def test_a_hook_may_change_a_later_block():
    both = twins(deep())
    for model in both:
        attention = model.model.layers[3].self_attn
        model.model.layers[1].mlp.register_forward_hook(
            lambda *_, attention=attention: setattr(attention, "scaling", 3.0)
        )
    assert_same_step(*both, padding.batch())


def test_the_loop_may_stop_early(spans):
    both = twins(deep())
    for model in both:
        model.config.num_hidden_layers = 3
    assert_same_step(*both, padding.batch())
    assert spans == [3]


def test_a_block_that_other_code_calls_gives_its_result():
    both, inputs = twins(deep("bert")), models.tokens()
    for model in both:
        first, second = model.bert.encoder.layer[:2]
        first.output.register_forward_hook(lambda module, args, output, second=second: second(output))
    assert_same_step(*both, inputs)


def test_a_block_that_stands_twice_in_the_list():
    model = deep()
    model.model.layers[3] = model.model.layers[1]
    assert_same_step(*twins(model), padding.batch())


class Owner(nn.Module):
    def plain(self, x, mask):
        for number, block in enumerate(self.blocks[: self.count]):
            x = block(x, mask[number], scale=self.scale)

    def keeps_each(self, x, kept):
        for block in self.blocks:
            kept.append(x)
            x = block(x)

    def gives_it_twice(self, x):
        for block in self.blocks:
            x = block(x, residual=x)

    def calls_something(self, x):
        for block in self.blocks:
            x = block(x, self.mask())

    def takes_a_part(self, x):
        for block in self.blocks:
            x = block(x)[0]

    def stops_by_an_argument(self, x, count):
        for block in self.blocks[:count]:
            x = block(x)

    def skips_some(self, x):
        for block in self.blocks[::2]:
            x = block(x)


@pytest.mark.parametrize("name", [name for name in vars(Owner) if name[0] != "_"])
def test_only_a_loop_that_passes_the_result_on_is_proved(name):
    owner = type("Looping", (Owner,), {"forward": vars(Owner)[name]})()
    assert (loop_of(owner) is not None) == (name == "plain")


def test_unchanged_blocks_are_neither_planned_nor_fetched_again():
    model, inputs = fw.patch(padding.with_lora(deep())), padding.batch()

    def step():
        model(**inputs).loss.backward()
        with model.disable_adapter(), torch.no_grad():
            model(**inputs)
        model.gradient_checkpointing_enable()  # As TRL does.

    step()
    with (
        mock.patch.object(stack_blocks, "Snapshot") as snapshot,
        mock.patch.object(stack_blocks._Known, "meets_global_guards", return_value=True) as guards,
    ):
        step()
    assert (snapshot.call_count, guards.call_count) == (0, 2)


def halve_activation(model, monkeypatch):
    monkeypatch.setattr(type(model.layers[0].mlp.act_fn), "forward", lambda self, x: nn.functional.silu(x) / 2)


CHANGES = {
    "an attribute": lambda model, _: setattr(model.layers[3].self_attn, "scaling", 2.0),
    "a norm's epsilon": lambda model, _: setattr(model.layers[3].input_layernorm, "variance_epsilon", 1.0),
    "a parameter": lambda model, _: setattr(model.layers[3].input_layernorm, "weight", nn.Parameter(torch.ones(32))),
    "a bias": lambda model, _: setattr(model.layers[3].mlp.up_proj.base_layer, "bias", nn.Parameter(torch.ones(64))),
    "a scale": lambda model, _: model.layers[3].mlp.up_proj.scaling.update(default=0.5),
    "a scale that learns": lambda model, _: model.layers[3].mlp.up_proj.scaling.update(
        default=model.norm.weight[0] * 0 + 3
    ),
    "an active adapter": lambda model, _: model.layers[3].mlp.up_proj._active_adapter.clear(),
    "a table of hooks": lambda model, _: vars(model.layers[3].mlp).update(
        _forward_pre_hooks={0: lambda _, args: 2 * args[0]}
    ),
    "a forward": lambda model, _: setattr(model.layers[3].mlp.act_fn, "forward", torch.tanh),
    "the config": lambda model, _: setattr(model.config, "_attn_implementation", "eager"),
    "a class": halve_activation,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_to_any_block_counts_on_the_next_call(change, monkeypatch):
    both, inputs = twins(padding.with_lora(models.language_model("llama", num_hidden_layers=5))), padding.batch()
    assert_same_step(*both, inputs)
    for model in both:
        CHANGES[change](model.get_base_model().model, monkeypatch)
    with torch.no_grad():
        torch.testing.assert_close(*(model(**inputs).loss for model in both))


def test_a_second_thread_runs_the_usual_plans():
    (patched, plain), inputs, found = twins(deep()), padding.batch(), []

    def interrupt(*_):
        handle.remove()
        thread = threading.Thread(target=lambda: found.extend([patched(**inputs).loss, did(patched, "unpad")]))
        thread.start()
        thread.join()

    handle = patched.model.embed_tokens.register_forward_hook(interrupt)
    assert_same_step(patched, plain, inputs)
    torch.testing.assert_close(found[0], plain(**inputs).loss)
    assert "another thread" in found[1]
    assert did(patched, "unpad").startswith("dropped")


@pytest.mark.usefixtures("replays")
@pytest.mark.parametrize("checkpoints", [False, True])
def test_generating_in_training_mode_quantises_no_weight(checkpoints, fastest):
    plain = (deep() if checkpoints else models.language_model("llama")).to(fastest.device)
    patched = fw.patch(copy.deepcopy(plain), precision="int8", quantize_small=True)
    inputs = models.tokens(fastest.device)
    settings = transformers.GenerationConfig(max_new_tokens=3, do_sample=False, use_cache=True, pad_token_id=0)
    with mock.patch.object(weight, "quantize_matrix", side_effect=weight.quantize_matrix) as quantize:
        assert torch.equal(*(model.generate(inputs["input_ids"], settings) for model in (patched, plain)))
        assert not quantize.called
        patched(**inputs)
        assert quantize.called


def test_a_method_outlives_its_module():
    forward = fw.patch(models.language_model("llama")).forward
    assert "_MoveBackward" in node_names(forward(**padding.batch()).loss)
    model = fw.patch(models.language_model("llama")).train()
    model(**padding.batch())
    assert did(model, "unpad").startswith("dropped")
