"""The norms' tiles: every kind, at its edges, on several threads."""

import pytest
import torch

from fusewire.bench import accuracy
from tests.support.contract import SPECS, assert_within_tolerance, every_dtype, grads_for
from tests.support.threads import threads

# Each narrow width, and both sides of one to four vectors of 4, 8 and 16 lanes.
WIDTHS = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 13, 15, 16, 17, 24, 25, 31, 32, 33, 48, 49, 63, 64, 65, 100, 513, 1025, 2100]


@pytest.mark.parametrize("name", ["layer_norm", "add_rms_norm", "poly_norm.gated"])
def test_every_kind_of_tile_on_three_threads(name, cpu_backend):
    with threads(3):
        for width in WIDTHS:
            spec = SPECS[name]
            assert_within_tolerance(spec, spec.build((50_000 // width + 1, width), torch.float32, "cpu"), cpu_backend)


@pytest.mark.parametrize("name", ["add_layer_norm", "poly_norm"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_kind_of_tile_in_16_bits(name, dtype, cpu_backend):
    for width in (3, 4, 7, 20, 50, 100):
        assert_within_tolerance(SPECS[name], SPECS[name].build((301, width), dtype, "cpu"), cpu_backend)


@every_dtype
@pytest.mark.parametrize("shape", [(700, 5, 2), (40, 70, 19), (3, 6, 5000), (2, 300, 200), (1, 40000, 3)], ids=str)
def test_inner_axes(dtype, shape, cpu_backend):
    spec = SPECS["layer_norm.channels"]
    with threads(3):
        assert_within_tolerance(spec, spec.build(shape, dtype, "cpu"), cpu_backend)


@pytest.mark.parametrize("name", ["layer_norm", "poly_norm"])
@pytest.mark.parametrize("width", [3, 5, 10, 20, 45, 100])
def test_a_row_does_not_depend_on_its_neighbours(name, width, cpu_backend):
    spec = SPECS[name]
    inputs = spec.build((600, width), torch.float32, "cpu")
    grads = grads_for(spec, inputs)
    clean = accuracy.evaluate(spec.fused, inputs, grads)
    inputs["input"].data[::4] = grads[0][::4] = torch.nan
    inputs["input"].data[2::4] += 1e4
    spoiled = accuracy.evaluate(spec.fused, inputs, grads)
    for key in ("output 0", "d input"):
        assert torch.equal(spoiled[key][1::2], clean[key][1::2])


@pytest.mark.parametrize("mean", [1.0, 1.7, 3.0, 1e3])
@pytest.mark.parametrize("width", [3, 8, 10, 45, 4096])
def test_means_on_both_sides_of_the_choice_of_pivot(mean, width, cpu_backend):
    inputs = SPECS["layer_norm"].build((20_000 // width, width), torch.float32, "cpu")
    inputs["input"].data.add_(mean - 0.25)
    assert_within_tolerance(SPECS["layer_norm"], inputs, cpu_backend)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("layer_norm", (3_000_000, 3)),
        ("layer_norm", (2_000_000, 5)),
        ("layer_norm", (100_000, 70)),
        ("layer_norm.channels", (1, 3, 2_000_000)),
        ("poly_norm", (2_000_000, 3)),
    ],
    ids=str,
)
def test_sums_over_millions_of_rows(name, shape, cpu_backend):
    """Terms of one sign, which a plain float32 sum would stop adding, held to float64 alone."""
    spec = SPECS[name]
    inputs = spec.build(shape, torch.float32, "cpu")
    inputs["input"].requires_grad_(False)[:, 0] += 3
    grads = [torch.rand(shape)]
    with cpu_backend.proves_kernels_ran(2):
        found = accuracy.evaluate(spec.fused, inputs, grads)
    exact = accuracy.truth(spec.eager, inputs, grads, spec.parameters)
    for key in ("d weight", "d bias"):
        assert accuracy.relative_error(found[key], exact[key]) < 2 * torch.finfo(torch.float32).eps
