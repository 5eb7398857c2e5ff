"""The kernels of a step of generation, against their formulas in float64."""

import pytest
import torch

from fusewire import kernels
from fusewire.bench.accuracy import relative_error
from fusewire.kernels import torch as reference
from fusewire.kernels.attention import ScoreRule
from fusewire.kernels.decoding import Movable, ThinLayer

dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)


def cast(value, dtype):
    if isinstance(value, Movable):
        return holding(value.tensor.to(dtype or value.tensor.dtype, copy=True))
    if isinstance(value, (list, ThinLayer)):
        items = [cast(item, dtype) for item in value]
        return items if type(value) is list else ThinLayer(*items)
    return value.to(dtype) if dtype and isinstance(value, torch.Tensor) and value.is_floating_point() else value


def holding(tensor):
    (movable := Movable(tensor.device)).hold(tensor)
    return movable


def check(backend, name, *arguments):
    """Its results, and the state that it leaves, have at most twice the reference's error."""

    def results(module, dtype):
        own = cast(list(arguments), dtype)
        found = getattr(module, name)(*own)
        states = [each.tensor.nan_to_num() for each in own if isinstance(each, Movable)]
        return [*(found if isinstance(found, list) else [found]), *states]

    with backend.proves_kernels_ran():
        ours = results(kernels.load("triton"), None)
    for found, plain, exact in zip(ours, results(reference, None), results(reference, torch.float64), strict=True):
        assert (found.shape, found.dtype) == (plain.shape, plain.dtype)
        assert relative_error(found, exact) <= 2 * relative_error(plain, exact) + 1e-6


@pytest.fixture
def random(triton_backend, dtype):
    triton_backend.require(dtype)
    return lambda *shape, dtype=dtype: torch.randn(shape, device=triton_backend.device).to(dtype)


@dtypes
@pytest.mark.parametrize(("rows", "activation"), [(1, None), (70, None), (5, "silu"), (33, "gelu_tanh")])
def test_thin_products(rows, activation, random, triton_backend, monkeypatch):
    monkeypatch.setattr("fusewire.kernels.triton.decoding.products._PROGRAMS_PER_PROCESSOR", 8)  # For several parts.

    def layer(outputs, rank, has_bias):
        adapter = [
            random(*shape, dtype=torch.float32) / 13 if rank else None for shape in ((rank, 1100), (outputs, rank))
        ]
        return ThinLayer(random(outputs, 1100) / 33, random(outputs) if has_bias else None, *adapter, 1.5)

    x = random(rows, 1100)
    if activation is not None:
        layers = [layer(100, 4, False), layer(100, 0, True)][: 1 + (activation == "silu")]
        check(triton_backend, "thin_products", x, layers, activation, None)
    else:
        check(
            triton_backend,
            "thin_products",
            x,
            [layer(70, 16, True), layer(7, 0, False), layer(16, 24, False)],
            None,
            None,
        )
        check(triton_backend, "thin_products", x, [layer(24, 8, False)], None, random(rows, 24, dtype=torch.float32))


@dtypes
@pytest.mark.parametrize(
    ("heads", "width", "rule", "has_sinks", "rows"),
    [
        ((4, 2), 128, ScoreRule(0.1), False, 4),
        ((6, 1), 40, ScoreRule(0.4, 3.0, 70), True, 4),
        ((2, 2), 256, ScoreRule(0.1), False, 1),
    ],
)
def test_attention_reads_only_each_rows_own_keys(heads, width, rule, has_sinks, rows, random, triton_backend):
    counts = torch.tensor([200, 0, 64, 9][:rows], device=triton_backend.device)
    slots = torch.stack([(counts + 3).cumsum(0) - counts - 3, counts, counts != 9]).int()
    cache = random(int(counts.sum()) + 3 * rows, 2, heads[1], width)
    for first, count, _ in slots.T.tolist():
        cache[first + count : first + count + 3] = torch.nan
    q, k, v = (random(rows, count, width) for count in (*heads, heads[1]))
    sinks = random(heads[0]) if has_sinks else None
    check(triton_backend, "decode_attention", q, k, v, sinks, holding(cache), slots, rule)


@dtypes
def test_a_convolution_shifts_its_state(random, triton_backend):
    check(triton_backend, "decode_conv", random(3, 600), random(600, 4), None, holding(random(3, 3, 600)), "silu")
    check(triton_backend, "decode_conv", random(1, 7), random(7, 3), random(7), holding(random(1, 2, 7)), None)


@dtypes
@pytest.mark.parametrize(("key_width", "width"), [(128, 128), (12, 20)])
def test_the_delta_rule_updates_its_state(key_width, width, random, triton_backend):
    q, k = random(3, 2, 2, key_width).unbind(1)
    g, state = -random(3, 4, dtype=torch.float32).exp(), random(3, 4, key_width, width, dtype=torch.float32)
    check(triton_backend, "decode_delta_rule", q, k, random(3, 4, width), g, random(3, 4).sigmoid(), holding(state))
