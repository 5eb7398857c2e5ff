"""Copies, interrupts, notebooks, threads and Python's own rules."""

import ast
import copy
import itertools
import linecache
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import fusewire as fw
from tests.patching.autograd_graph import segments_behind
from tests.support import models, padding
from tests.support.padding import did
from tests.support.replaying import REPLAYED, assert_alike, batch, replays, warmed  # noqa: F401
from tests.support.surroundings import assert_unchanged, decoder, one_step


def test_a_shallow_copy_runs_its_own_children():
    def script(model, inputs):
        twin = copy.copy(model)
        twin._modules = model._modules | {"lm_head": nn.Linear(32, 99)}
        return one_step(twin, inputs), one_step(model, inputs)

    assert_unchanged(decoder(), script)


@pytest.mark.usefixtures("replays")
@pytest.mark.parametrize("every", [211, 7])
@pytest.mark.slow(when=lambda every: every == 7)
def test_ctrl_c_at_any_line_leaves_nothing_behind(every):
    both, inputs = warmed(checkpoints=True, num_hidden_layers=2), batch()
    for line in itertools.count(1, every):
        lines = itertools.count()

        def trace(frame, event, argument, lines=lines, line=line):
            if not frame.f_globals.get("__name__", "").startswith(("fusewire.patching", "fusewire.runtime.scopes")):
                return None
            if event == "line" and next(lines) == line:
                raise KeyboardInterrupt
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        try:
            both[0](**inputs)
            break
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        assert type(both[0].lm_head(both[0].lm_head.weight)) is torch.Tensor
        assert all(layer.gradient_checkpointing for layer in both[0].model.layers)
        assert_alike(both)
        assert did(both[0], "graphs") == REPLAYED
    assert line > 500


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.up, self.down, self.is_on = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8), True

    def forward(self, x):
        x = self.first(x)
        return self.down(F.gelu(self.up(x))) if self.is_on else x


@pytest.mark.parametrize(
    "change",
    [
        lambda block: setattr(block, "is_on", False),
        lambda block: block.up.register_forward_hook(lambda *given: -given[2]),
    ],
)
def test_a_hook_may_change_what_its_parent_does_next(change):
    def script(block, inputs):
        block.first.register_forward_hook(lambda *_: change(block) and None)
        return block(torch.ones(2, 8))

    assert_unchanged(Block(), script)


class Forgetful(Block):
    def forward(self, x, count):
        if count > 1:
            late = x + 1
        for _ in range(count):
            last = x
        y = self.down(F.gelu(self.up(x)))
        with torch.no_grad():
            offset = late if count > 2 else 0
        return y + offset + (late if count else last)


@pytest.mark.parametrize("count", range(4))
def test_a_variable_without_a_value_raises_only_if_it_is_read(count):
    (patched, plain), x = padding.twins(Forgetful()), torch.randn(2, 8)
    if count < 2:
        with pytest.raises(UnboundLocalError, match="late" if count else "last"):
            patched(x, count)
    else:
        torch.testing.assert_close(y := patched(x, count), plain(x, count))
        assert segments_behind(y) == 1


@pytest.mark.parametrize("norm", [lambda: decoder().model.norm, lambda: nn.LayerNorm(32), lambda: nn.RMSNorm(32)])
def test_a_norms_result_has_the_strides_of_its_own_code(norm):
    for x in (torch.randn(2, 32, 5).mT, torch.randn(5, 2, 32).transpose(0, 1), torch.randn(2, 5, 64)[..., :32]):
        assert len({module(x).stride() for module in padding.twins(norm())}) == 1


def test_a_notebooks_cell_may_have_a_late_future_import():
    text = """import torch
from __future__ import annotations
class Cell(torch.nn.Sequential):
    def forward(self, x):
        return self[1](torch.nn.functional.gelu(self[0](x)))
"""
    linecache.cache["<a cell>"], scope = (len(text), None, text.splitlines(True), "<a cell>"), {}
    for statement in ast.parse(text).body:
        exec(compile(ast.Module([statement], []), "<a cell>", "exec"), scope)
    assert models.labels(fw.patch(scope["Cell"](nn.Linear(8, 8), nn.Linear(8, 8)))) == {"gelu_mlp": 1}


@pytest.mark.parametrize("dora", [False, True])
def test_adapters_of_a_peft_without_variants(dora):
    layer = decoder(lora={"use_dora": dora}).get_decoder().layers[0].mlp
    for adapted in (layer.gate_proj, layer.up_proj, layer.down_proj):
        del adapted.lora_variant
    report = repr(fw.explain(fw.patch(nn.ModuleList([layer]))))
    assert ("swiglu_mlp, LoRA" in report, "DoRA" in report) == (not dora, dora)


def test_kernels_compile_in_a_thread_that_outlives_the_main_one():
    script = """
import threading
from fusewire.runtime import warmup
def train():
    threading.main_thread().join()
    warmup.wait_for(warmup.start(int))
    print("went on")
threading.Thread(target=train).start()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert done.stdout == "went on\n", done.stderr


def test_int8_looks_at_weights_that_arrive_after_the_patch():
    model = decoder()
    model.model.layers[0].mlp.up_proj.weight.data[0, 0] = 50
    empty = fw.patch(copy.deepcopy(model).to("meta"), precision="int8", quantize_small=True).to_empty(device="cpu")
    empty.load_state_dict(model.state_dict())
    empty(**padding.batch())
    assert "too large for int8" in fw.explain(empty).left["model.layers.0.mlp.up_proj"]


def test_a_plan_made_while_a_class_was_replaced_does_not_outlast_that(monkeypatch):
    with monkeypatch.context() as replaced:
        own = nn.Linear.forward
        replaced.setattr(nn.Linear, "forward", lambda self, x: own(self, x))
        fw.patch(decoder("olmo2"))(**padding.batch())
    assert "projections" in fw.explain(fw.patch(decoder("olmo2"))).fused["model.layers.0.self_attn"]
