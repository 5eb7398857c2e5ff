"""Generated modules with branches, effects and later changes compute the same with and without the patch."""

import copy
import importlib.util
import itertools
import textwrap

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch import nn

import fusewire as fw
from tests.patching.autograd_graph import segments_behind
from tests.support import models

HEAD = """
import torch
import torch.nn.functional as F
from torch import nn

class Rms(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.ones(8)), 1e-2

    def forward(self, x):
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

class Generated(nn.Module):
    scale, flag = 1.0, True

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(8, 8, bias=False) for _ in range(3))
        self.d, self.norm, self.rms = nn.Linear(8, 8), nn.LayerNorm(8, 1e-2), Rms()
        self.act, self.drop, self.extras = nn.GELU(), nn.Dropout(0.0), nn.ModuleList()
        self.log, self.calls, self.kept = [], 0, None
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, extra=None):
        y, z = x.cos(), x.sin()
"""
# `{0}` is assigned, and `{1}` and `{2}` are read.
COMPUTATIONS = (
    "{0} = self.norm({1} + {2})",
    "{0} = {1} + self.drop(self.a({2}))\nz = self.rms({0})",
    "{0} = self.rms({1})",
    "{0} = {1} + self.d(self.act(self.a(self.norm({1}))))",
    "{0} = self.c(F.silu(self.a({1})) * self.b({1}))",
    "{0} = self.d(F.silu(self.a({1})) * self.b({2}))",
    "{0} = self.a({1})\nz = self.act({0})\ny = self.d(z)",
    "y, z = self.a({1}), self.b({1})",
    "{0} = self.rms(self.a({1}).transpose(0, 1)).transpose(0, 1)",
    "{0} = self.norm({1} + {2}[:1])",
    "{0} = {1} * self.scale",
    "{0} = {1} + {2}",
    "{0}, z = z, {0}",
    "for layer in self.extras:\n    {0} = layer({0})",
    "{0} = {1} if extra is None else self.b({1} + extra)",
)
EFFECTS = (
    "self.kept = {1}",
    "self.log.append({1}.detach().clone())",
    "self.calls += 1",
    "self.flag = not self.flag",
    "self.total.add_({1}.detach().mean())",
    "{0} = self.b({1})\n{0} += {2}",
    "{0} = {1} + {2}\n{0}.mul_(0.5)",
    "if {1}.requires_grad:\n    {1}.register_hook(halved)",
    # By shape, since the numbers of `randn_like` depend on strides, which a fused norm does not keep.
    "{0} = {1} + 0.1 * torch.randn({1}.shape)",
)
TAIL = """        return x + y * z

def halved(grad):
    return None if grad is None else grad / 2
"""
TESTS = ("self.flag", "self.training", "self.calls % 2", "extra is None", "x.shape[1] > 3", "torch.rand(()) < 0.5")
CHANGES = (
    lambda m: None,
    lambda m: m.train(not m.training),
    lambda m: setattr(m, "scale", 0.5),
    lambda m: setattr(m, "flag", False),
    lambda m: setattr(m, "act", nn.SiLU()),
    lambda m: setattr(m.rms, "eps", 0.5),
    lambda m: setattr(m.drop, "p", 1.0),
    lambda m: setattr(m.b, "bias", nn.Parameter(torch.ones_like(m.d.bias))),
    lambda m: m.extras.append(nn.Tanh()),
    lambda m: m.a.requires_grad_(False),
    lambda m: m.a.register_forward_hook(lambda module, args, y: y + 1),
)


def indented(text, levels=1):
    return textwrap.indent(text, "    " * levels)


def compound(body):
    return st.one_of(
        st.builds(lambda t, a, b: f"if {t}:\n{indented(a)}\nelse:\n{indented(b)}", st.sampled_from(TESTS), body, body),
        st.builds(lambda t, a: f"if {t}:\n{indented(a)}\n    return y + z", st.sampled_from(TESTS), body),
        body.map(lambda a: f"for _ in (0, 1):\n{indented(a)}"),
        body.map(lambda a: f"with torch.set_grad_enabled(self.flag):\n{indented(a)}"),
    )


templates = st.sampled_from(COMPUTATIONS + EFFECTS)
simple = st.builds(str.format, templates, *[st.sampled_from("xyz")] * 3)
branch = st.lists(simple, min_size=1, max_size=3).map("\n".join)
bodies = st.lists(st.one_of(simple, simple, compound(branch)), min_size=3, max_size=7).map("\n".join)


def loaded(body, path):
    path.write_text(f"{HEAD}{indented(body, 2)}\n{TAIL}")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.Generated()


def step(module, x, extra, seed):
    """The output, and all else that a caller can see afterwards."""
    torch.manual_seed(seed)
    module.zero_grad()
    y = module(x := x.clone().requires_grad_(), extra)
    loss = y.tanh().mean() + x.mean() + (0 if module.kept is None else module.kept.tanh().mean())
    loss.backward()
    module.kept, gradients = None, [tensor.grad for tensor in (x, *module.parameters())]
    return y, (loss, gradients, module.log, module.calls, module.flag, module.total, torch.rand(()))


@pytest.mark.parametrize("examples", [50, 1000])
@pytest.mark.slow(when=lambda examples: examples > 50)
def test_generated_modules(examples, tmp_path, fastest):
    numbers, joined = itertools.count(), []

    @hypothesis.settings(max_examples=examples)
    @hypothesis.given(bodies, st.lists(st.sampled_from(CHANGES), min_size=2, max_size=2))
    def check(body, changes):
        torch.manual_seed(0)
        plain = models.disturbed(loaded(body, tmp_path / f"generated_{next(numbers)}.py"))
        patched = fw.patch(copy.deepcopy(plain))
        is_joined = "" in fw.explain(patched).fused
        for seed, change in enumerate([CHANGES[0], *changes]):
            x = torch.randn(2, 3 + seed, 8)
            extra = x.flip(0) if seed == 1 else None
            change(patched), change(plain)
            found, expected = (step(module, x, extra, seed) for module in (patched, plain))
            torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-5)
            joined.append(is_joined and segments_behind(found[0]) > 0)

    with torch.device(fastest.device):
        check()
    # A patch that left everything alone would pass all of the above.
    assert sum(joined) > len(joined) / 2
