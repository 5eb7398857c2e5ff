"""Attention as a step, against its formula over a dense mask."""

from unittest import mock

import pytest
import torch

from fusewire import kernels
from fusewire.bench.accuracy import relative_error
from fusewire.plan import attention_step
from fusewire.plan import layout as layouts
from fusewire.plan.attention_step import AttentionStep
from fusewire.plan.program import Program, Stage
from fusewire.plan.recompute import Level
from fusewire.plan.step import Call
from tests.support import graphs
from tests.support.attention import by_formula

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# A row's tokens are marked with the number of their sequence, and its padding with a dot.
PADDED, PACKED = ("000000000", "...000000", "0........"), ("000011112", "0111111..")


def mask_of(rows, left=None, right=0):
    marks = torch.tensor([[ord(mark) for mark in row] for row in rows])
    ahead = torch.arange(marks.shape[1]) - torch.arange(marks.shape[1])[:, None]
    is_near = (ahead >= -(left or len(ahead))) & (ahead <= (len(ahead) if right is None else right))
    return ((marks[:, :, None] == marks[:, None]) & (marks != ord("."))[:, None] & is_near)[:, None].to(DEVICE)


def without_padding(mask):
    return layouts.of_mask(mask, None, lambda real: real + 3)[0], mask


def with_padding(mask, given):
    return layouts.unchanged(len(mask), mask.shape[-1], given(mask), True), mask


def with_a_hole(mask):
    mask[0, 0, 5, 2] = False
    return mask


LAYOUTS = {
    "padded": lambda: without_padding(mask_of(PADDED)),
    "packed": lambda: without_padding(mask_of(PACKED)),
    "window": lambda: without_padding(mask_of(PACKED, 2)),
    "both ways": lambda: without_padding(mask_of(PADDED, None, None)),
    "window both ways": lambda: without_padding(mask_of(PADDED, 2, 2)),
    "any pattern": lambda: without_padding(with_a_hole(mask_of(PADDED))),
    "padding kept": lambda: with_padding(mask_of(PADDED), lambda mask: mask),
    "additive mask": lambda: with_padding(mask_of(PACKED[:1]), lambda mask: torch.where(mask, 0.0, -1e30)),
    "no mask": lambda: with_padding(mask_of(PADDED[:1]), lambda mask: None),
}


def bound_step(tensors, backend="reference", p=0.0, cap=None):
    step = AttentionStep((1, 2, 3, 4), (5,), 0, 1, 6, (7, 8, 9, 10), soft_cap=2)
    # A block's program computes q, k and v, but here they are given, so it holds them as it does its weights.
    program = Program([step], 11, (1, 2, 3, 4), (1, 2, 3, 4), (5,), 1)
    call = Call((p, 0.3, cap), (), backend, None, tensors[0], False, False)
    return program.bind(program.metas_of(program.inputs, tensors, tensors[0]), call)


def inputs_for(layout, has_sinks, widths=(8, 8), dtype=torch.float32):
    """The result's gradient, and the step's inputs."""
    sizes = (4, widths[1]), (4, widths[0]), (2, widths[0]), (2, widths[1])
    dy, *qkv = [layout.packed(torch.randn(layout.batch, layout.length, *size).to(DEVICE, dtype)) for size in sizes]
    sinks = torch.randn(4, device=DEVICE, requires_grad=True) if has_sinks else None
    return dy, [*[x.transpose(1, 2).requires_grad_() for x in qkv], sinks]


def both_passes(stage, dy, tensors):
    with torch.no_grad():
        (y,), kept = stage.forward(tensors)
        found = stage.backward(kernels.load(stage.bound.backend), kept, [dy], True)
    return [y, *[dx for dx in found if dx is not None]]


def through_autograd(y, dy, tensors):
    return [y, *torch.autograd.grad(y, [x for x in tensors if x is not None and x.requires_grad], dy.to(y.dtype))]


def expected_of(layout, mask, dy, tensors, cap):
    q, k, v = [layout.unpacked(x.transpose(1, 2)).double() for x in tensors[:3]]
    return through_autograd(layout.packed(by_formula(q, k, v, mask, 0.3, cap, tensors[3])), dy, tensors)


def assert_near(found, expected, tolerance):
    assert [x.shape for x in found] == [x.shape for x in expected]
    assert [x.dtype for x in found[1:]] == [x.dtype for x in expected[1:]]
    assert max(relative_error(ours, truth) for ours, truth in zip(found, expected, strict=True)) < tolerance


def assert_every_route(bound, layout, mask, dy, tensors, cap):
    originals, expected = [x.clone() for x in tensors[:3]], expected_of(layout, mask, dy, tensors, cap)
    tolerance = 1e-5 if dy.dtype is torch.float32 else 4 * torch.finfo(dy.dtype).eps
    for level in (Level.NOTHING, Level.ATTENTION):
        assert_near(both_passes(Stage(bound, level, layout), dy, tensors), expected, tolerance)
    assert_near(through_autograd(*Stage(bound, None, layout).differentiable(tensors), dy, tensors), expected, tolerance)
    assert all(map(torch.equal, tensors, originals))


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize(
    ("cap", "has_sinks", "widths"),
    [(None, False, (16, 8)), (0.7, False, (8, 8)), (None, True, (16, 8)), (2, True, (8, 16))],
    ids=["narrow values", "cap", "sinks", "all"],
)
def test_any_layout(name, cap, has_sinks, widths):
    layout, mask = LAYOUTS[name]()
    dy, tensors = inputs_for(layout, has_sinks, widths)
    assert_every_route(bound_step(tensors, cap=cap), layout, mask, dy, tensors, cap)


@pytest.mark.needs("graphs")
@pytest.mark.parametrize("name", ["packed", "window", "window both ways"])
@pytest.mark.parametrize(("has_sinks", "widths"), [(True, (16, 16)), (False, (192, 128)), (True, (24, 16))], ids=str)
def test_flash_attention_takes_sinks_and_narrow_values(name, has_sinks, widths, monkeypatch):
    if DEVICE == "cpu":
        graphs.emulate(monkeypatch)
    monkeypatch.setattr(attention_step, "_flash_backward", spy := mock.Mock(wraps=attention_step._flash_backward))
    layout, mask = LAYOUTS[name]()
    dy, tensors = inputs_for(layout, has_sinks, widths, torch.float16 if DEVICE == "cuda" else torch.float32)
    assert_every_route(bound_step(tensors), layout, mask, dy, tensors, None)
    assert spy.call_count == 2


@pytest.mark.parametrize(("name", "cap", "has_sinks", "width"), [("window", 2, True, 64), ("packed", None, False, 512)])
@pytest.mark.slow(when=lambda width: width == 512)
def test_the_back_ends_own_kernels(name, cap, has_sinks, width, triton_backend):
    if not kernels.load("triton").has_attention(0, torch.float16, width):
        pytest.skip("the attention kernels need the tensor cores of Ampere or later")
    layout, mask = LAYOUTS[name]()
    dy, tensors = inputs_for(layout, has_sinks, (width, width), torch.float16)
    assert_every_route(bound_step(tensors, "triton", cap=cap), layout, mask, dy, tensors, cap)
    assert {"attention", "query_gradient", "key_gradients"} <= set(triton_backend.triton_kernels)


@pytest.mark.parametrize("learner", range(4), ids=["q", "k", "v", "sinks"])
def test_only_one_input_learns(learner):
    layout, mask = LAYOUTS["window"]()
    dy, tensors = inputs_for(layout, True)
    tensors = [x.detach().requires_grad_(place == learner) for place, x in enumerate(tensors)]
    found = both_passes(Stage(bound_step(tensors), Level.NOTHING, layout), dy, tensors)
    assert_near(found, expected_of(layout, mask, dy, tensors, None), 1e-5)


@pytest.mark.parametrize("name", ["window", "padding kept"])
def test_dropout_draws_one_mask_on_every_route(name):
    layout, mask = LAYOUTS[name]()
    dy, tensors = inputs_for(layout, True)
    bound = bound_step(tensors, p=0.5, cap=2.0)
    torch.manual_seed(1)
    expected = through_autograd(*Stage(bound, None, layout).differentiable(tensors), dy, tensors)
    assert relative_error(expected[0], expected_of(layout, mask, dy, tensors, 2.0)[0]) > 0.1
    for level in (Level.NOTHING, Level.ATTENTION):
        torch.manual_seed(1)
        assert_near(both_passes(Stage(bound, level, layout), dy, tensors), expected, 1e-5)


def test_what_it_cannot_serve_is_refused_with_a_reason():
    _, tensors = inputs_for(LAYOUTS["padded"]()[0], True)
    assert bound_step(tensors, cap=0.0) == "its attention's soft cap is not a positive number"
    assert bound_step([*tensors[:3], tensors[3][:2]]) == "its attention does not have one sink for each head"
