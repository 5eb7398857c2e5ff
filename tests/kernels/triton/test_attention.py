"""Causal attention over sequences of different lengths."""

import copy
import functools
import itertools
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import fusewire as fw
from fusewire import kernels
from fusewire.bench.accuracy import relative_error
from fusewire.kernels.attention import TILE, ScoreRule, tiles_of
from fusewire.runtime import devices
from tests.support import gpus, models, padding
from tests.support.attention import by_formula

KERNELS = {"attention", "query_gradient", "key_gradients"}


@pytest.fixture
def served(triton_backend):
    if not kernels.load("triton").has_attention(0, torch.float16, 64):
        pytest.skip("the attention kernels need the tensor cores of Ampere or later")
    return triton_backend


@pytest.fixture(params=["this GPU", "sm_86"])
def tiled(request, served, monkeypatch):
    """With the GPU's own tilings, and with the smaller ones that do without the copy engine."""
    from fusewire.kernels.triton.attention import launch

    if request.param == "sm_86":
        monkeypatch.setattr(launch, "_plans", functools.cache(launch._plans.__wrapped__))
        monkeypatch.setattr(launch, "devices", SimpleNamespace(gpu=lambda device: gpus.OLDER["sm_86"]))
    return served


def by_torch(lengths, dy, *inputs, scale):
    leaves = [x.detach().requires_grad_() for x in inputs]
    sequences = zip(*[x.transpose(0, 1)[None].split(lengths, 2) for x in leaves], strict=True)
    results = [
        F.scaled_dot_product_attention(*each, is_causal=True, scale=scale, enable_gqa=True) for each in sequences
    ]
    y = torch.cat(results, 2)[0].transpose(0, 1)
    return y, *torch.autograd.grad(y, leaves, dy)


def by_eager_code(lengths, dy, *inputs, scale, soft_cap=None, window=None):
    leaves, results = [x.detach().requires_grad_() for x in inputs], []
    for length, *each in zip(lengths, *[x[None].split(lengths, 1) for x in leaves[:3]], strict=True):
        mask = dy.new_ones(length, length, dtype=torch.bool).tril().triu(-length if window is None else -window)
        results.append(by_formula(*each, mask, scale, soft_cap, *leaves[3:]))
    y = torch.cat(results, 1)[0]
    return y, *torch.autograd.grad(y, leaves, dy)


def table_of(lengths, device):
    return torch.tensor(tiles_of([0, *itertools.accumulate(lengths)]), dtype=torch.int32, device=device)


def in_tiles(tiles, dy, q, k, v, sinks=None, **rule):
    backend = kernels.load("triton")
    y, log_sums = backend.attention_fwd(q, k, v, sinks, tiles, ScoreRule(**rule))
    found = backend.attention_bwd(dy, q, k, v, sinks, y, log_sums, tiles, ScoreRule(**rule))
    return y, *[dx for dx in found if dx is not None]


def by_triton(lengths, *tensors, **rule):
    return in_tiles(table_of(lengths, tensors[0].device), *tensors, **rule)


def random_inputs(lengths, heads, key_heads, width, has_sinks, dtype, device):
    """The result's gradient, q, k, v and any sinks."""
    shapes = [(sum(lengths), count, width) for count in (heads, heads, key_heads, key_heads)] + [(heads,)] * has_sinks
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def assert_tolerance_rule(lengths, tensors, scale, unfused=by_torch, **rule):
    found, plain = (attend(lengths, *tensors, scale=scale, **rule) for attend in (by_triton, unfused))
    exact = unfused(lengths, *[x.double() for x in tensors], scale=scale, **rule)
    for ours, theirs, truth in zip(found, plain, exact, strict=True):
        assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth) + torch.finfo(ours.dtype).eps
    return found


@pytest.mark.parametrize("lengths", [[2], [1, 70, 0, 133, 64], [63, 65, 3, 128]], ids=str)
@pytest.mark.parametrize(("heads", "key_heads", "width"), [(4, 2, 64), (1, 1, 128), (3, 1, 128)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.slow(when=lambda lengths, heads: 70 not in lengths or heads == 3)
def test_ragged_sequences(lengths, heads, key_heads, width, dtype, served):
    served.require(dtype)
    counts = heads, heads, key_heads, key_heads
    tensors = [torch.randn(sum(lengths), count, width, device=served.device).to(dtype) for count in counts]
    assert_tolerance_rule(lengths, tensors, 0.2)
    assert set(served.triton_kernels) == KERNELS


# The query heads, the key heads, their width, whether there are sinks, and the rest of the rule for the scores.
VARIANTS = {
    "window and sinks": (2, 1, 64, True, {"window": 69}),
    "wide with a cap": (2, 1, 256, False, {"soft_cap": 1.5}),
    "widest": (1, 1, 512, False, {}),
    "sinks": (4, 2, 64, True, {}),
    "own key alone": (1, 1, 64, True, {"window": 0}),
    "short window and cap": (3, 1, 128, False, {"window": 5, "soft_cap": 2.0}),
    "window of a tile": (4, 4, 256, False, {"window": 63}),
    "teams of two": (8, 2, 256, False, {"window": 64}),
    "everything": (2, 1, 512, True, {"window": 40, "soft_cap": 3.0}),
}


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.slow(when=lambda variant, tiled: variant not in list(VARIANTS)[: 1 if tiled == "sm_86" else 3])
def test_wide_heads_windows_caps_and_sinks(variant, dtype, tiled):
    tiled.require(dtype)
    *sizes, rule = VARIANTS[variant]
    lengths = [1, 150, 3] if "window" in rule else [1, 70]
    tensors = random_inputs(lengths, *sizes, dtype, tiled.device)
    assert_tolerance_rule(lengths, tensors, 2 * sizes[2] ** -0.5, by_eager_code, **rule)
    assert set(tiled.triton_kernels) == KERNELS


@pytest.mark.parametrize("variant", ["window and sinks", "wide with a cap", "everything"])
@pytest.mark.slow
def test_a_nan_stays_in_its_sequence_in_every_variant(variant, tiled):
    *sizes, rule = VARIANTS[variant]
    tensors = random_inputs([70], *sizes, torch.float16, tiled.device)
    spoilt = [F.pad(x, (0, 0, 0, 0, 9, 9), value=torch.nan) for x in tensors[:4]]
    found = by_triton([9, 70, 9], *spoilt, *tensors[4:], scale=0.1, **rule)[:4]
    torch.testing.assert_close([x[9:79] for x in found], by_triton([70], *tensors, scale=0.1, **rule)[:4])
    assert not any(x[79:].isfinite().any() for x in found)


def test_sinks_that_take_all_the_weight_or_none(served):
    tensors = random_inputs([9], 2, 1, 64, False, torch.float16, served.device)
    y, dq, _, _, dsinks = by_triton([9], *tensors, torch.tensor([-torch.inf, 1e4], device=served.device), scale=0.2)
    expected = by_triton([9], *tensors, scale=0.2)
    torch.testing.assert_close([y[:, 0], dq[:, 0]], [x[:, 0] for x in expected[:2]])
    assert not any(x.any() for x in (y[:, 1], dq[:, 1], dsinks))


MODELS = {
    "Gemma 4, sliding": (8, 4, 256, False, {"window": 511}),
    "Gemma 4, global": (8, 1, 512, False, {}),
    "Gemma 2": (8, 4, 256, False, {"window": 1023, "soft_cap": 50.0}),
    "GPT-OSS": (16, 2, 64, True, {"window": 127}),
}


@pytest.mark.gpu
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("scale", [0.05, 1.0], ids=["flat weights", "peaked weights"])
def test_a_graph_gives_the_same_bits_for_other_lengths(model, scale, served):
    *sizes, rule = MODELS[model]
    batches = [528, 2099, 979, 1, 489], [1, 1, 4091, 1, 2], [1024, 0, 1024, 2047, 1]
    tensors, tiles = random_inputs(batches[0], *sizes, torch.bfloat16, "cuda"), table_of(batches[0], "cuda")
    in_tiles(tiles, *tensors, scale=scale, **rule)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = in_tiles(tiles, *tensors, scale=scale, **rule)
    for lengths in batches:
        launched = assert_tolerance_rule(lengths, tensors, scale, by_eager_code, **rule)
        tiles.copy_(table_of(lengths, "cuda"))
        for _ in range(3):
            graph.replay()
            torch.testing.assert_close(replayed, launched, rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["slices of one projection", "heads first", "off by one element"])
@pytest.mark.slow(when=lambda tiled: tiled == "sm_86")
def test_any_layout(layout, tiled):
    whole = torch.randn(4 * 75 * 2 * 64 + 1, device=tiled.device).half()
    tensors = {
        "slices of one projection": whole[:-1].view(75, 4, 2, 64).unbind(1),
        "heads first": whole[:-1].view(4, 2, 75, 64).transpose(1, 2).unbind(0),
        "off by one element": whole[1:].view(4, 75, 2, 64).unbind(0),
    }[layout]
    expected = by_triton([5, 70], *[x.contiguous().clone() for x in tensors], scale=0.125)
    torch.testing.assert_close(by_triton([5, 70], *tensors, scale=0.125), expected, rtol=0, atol=0)


def test_a_sequence_is_not_moved_by_its_neighbours(served):
    """Not even by ones whose scores with its keys would overflow."""
    alone = torch.randn(4, 70, 1, 64, device=served.device).half()
    neighbour = torch.full_like(alone, 100.0)
    found = by_triton([70] * 3, *torch.cat([neighbour, alone, neighbour], 1), scale=1.0)
    torch.testing.assert_close([x[70:140] for x in found], by_triton([70], *alone, scale=1.0), rtol=0, atol=0)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.slow(when=lambda value, width: (value == torch.inf) == (width == 64))
def test_a_value_that_is_not_finite_stays_in_its_sequence(value, width, served):
    alone = torch.randn(4, 70, 1, width, device=served.device).half()
    spoilt = torch.full_like(alone[:, :9], value)
    found = by_triton([9, 70, 9], *torch.cat([spoilt, alone, spoilt], 1), scale=0.2)
    torch.testing.assert_close([x[9:79] for x in found], by_triton([70], *alone, scale=0.2))
    assert not any(x[79:].isfinite().any() for x in found)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("size", [1, 6], ids=["flat weights", "peaked weights"])
def test_long_sequences_give_the_same_bits_every_time(width, size, served):
    lengths = [528, 4099, 979, 1, 1614, 205]
    tensors = [(size * torch.randn(sum(lengths), count, width, device="cuda")).bfloat16() for count in (14, 14, 2, 2)]
    first = assert_tolerance_rule(lengths, tensors, width**-0.5)
    for _ in range(10):
        torch.testing.assert_close(by_triton(lengths, *tensors, scale=width**-0.5), first, rtol=0, atol=0)


@pytest.mark.parametrize("bounds", [[0, 0, 0, 256], [0, 1, 2, 256], [0, 64, 128, 256], [0, 65, 130, 256]], ids=str)
def test_tiles_cover_every_row_once_in_a_table_of_one_size(bounds):
    for tiles in tiles_of(bounds):
        rows = [row for first, _, end, _ in tiles for row in range(first, min(first + TILE, end))]
        assert (sorted(rows), len(tiles)) == (list(range(256)), 8)


@pytest.mark.parametrize(
    ("family", "settings", "is_served"),
    [
        ("llama", {"head_dim": 64}, True),
        ("gpt2", {"n_embd": 128, "n_head": 2}, True),
        ("mistral", {"head_dim": 64, "sliding_window": 4}, True),
        ("llama", {"head_dim": 32}, False),
    ],
    ids=str,
)
@pytest.mark.parametrize("checkpoints", [False, True])
@pytest.mark.slow(when=lambda family, is_served, checkpoints: (family, is_served, checkpoints) != ("llama", True, True))
def test_a_padded_batch_in_a_patched_model(family, settings, is_served, checkpoints, served):
    plain = models.language_model(family, **settings).to(served.device).half()
    if checkpoints:
        plain.gradient_checkpointing_enable()
    patched, exact = fw.patch(copy.deepcopy(plain)), copy.deepcopy(plain).float()
    # On a GPU the later batches are replayed from the graphs of the earlier ones.
    for lengths in [(9, 4, 12), (12, 11, 2), (3, 12, 12), (12, 1, 7)][: 1 if served.interpreted else 4]:
        batch = padding.of_lengths(*lengths, device=served.device)
        ours, theirs, truth = (padding.flat(models.loss_and_gradients(m, batch)) for m in (patched, plain, exact))
        assert relative_error(ours, truth) <= 2 * relative_error(theirs, truth)
    is_served &= served.interpreted or devices.gpu(0).capability == 90  # Elsewhere FlashAttention comes first.
    assert KERNELS & set(served.triton_kernels) == (KERNELS if is_served else set())
