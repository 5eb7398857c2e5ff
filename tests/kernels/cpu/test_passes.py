"""Number formats, activations and 8-bit products, against the reference."""

import itertools
from unittest import mock

import pytest
import torch

import fusewire as fw
from fusewire.bench import accuracy
from fusewire.kernels import cpu
from fusewire.kernels import torch as reference
from fusewire.kernels.cpu import formats, matmul
from fusewire.kernels.operands import FP8
from tests.support.contract import SPECS, assert_within_tolerance, every_dtype
from tests.support.threads import threads

KINDS = ["gelu", "gelu_tanh", "quick_gelu", "silu"]


def every_value(dtype):
    bits = torch.arange(256**dtype.itemsize).to(torch.int8 if dtype.itemsize == 1 else torch.int16)
    return bits.view(dtype)[None]


def with_ties_and_their_neighbours(values):
    finite = values.float()[values.float().isfinite()].unique().double()
    ties = ((finite[1:] + finite[:-1]) / 2).float()
    return torch.cat([finite.float(), ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])[None]


def assert_equal(found, expected):
    torch.testing.assert_close(found.float(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, FP8, torch.int8], ids=str)
def test_every_value_widens_as_in_torch(dtype, cpu_backend):
    assert_equal(formats.scaled(every_value(dtype), None, torch.float32), every_value(dtype))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_tie_rounds_as_in_torch(dtype, cpu_backend):
    specials = torch.tensor([[0x7F800000, 0x7F800001, 0x7FFFFFFF, -1, 0x7F7FFFFF]], dtype=torch.int32)
    values = torch.cat([with_ties_and_their_neighbours(every_value(dtype)), specials.view(torch.float32)], 1)
    assert_equal(formats.scaled(values, None, dtype), values.to(dtype))


def test_every_fp8_tie_rounds_as_in_torch(cpu_backend):
    values = with_ties_and_their_neighbours(every_value(FP8))
    found = cpu.quantize_tensor(values, FP8, torch.tensor([256.0]))
    assert_equal(found.values[:, : values.shape[1]], values.to(FP8))


@pytest.mark.parametrize("format", [torch.int8, FP8], ids=str)
def test_a_transposed_weight_of_several_squares(format, cpu_backend):
    weight = torch.randn(301, 203).T
    with threads(3):
        found, expected = (kit.quantize_tensor(weight, format) for kit in (cpu, reference))
    assert_equal(found.values, expected.values)


@pytest.mark.parametrize(("kind", "gated"), list(itertools.product(KINDS, [False, True])))
def test_activations_over_their_whole_range(kind, gated, cpu_backend):
    a = torch.cat([torch.linspace(-12, 12, 50_000), torch.linspace(-200, 200, 1000)]).view(-1, 51)
    b, grad, bias = torch.rand_like(a) if gated else None, torch.rand_like(a), torch.empty(51)

    def results(kit, *tensors):
        grad, a, b, bias = tensors
        found = kit.activate_backward(kind, grad, a, b, None, wide=True, bias=bias, activation=True)
        value = kit.activate(kind, a, b, None).wide
        return value, found.activation, found.first.wide, found.second.wide, found.dbias / len(a)

    with threads(3), cpu_backend.proves_kernels_ran(2):
        found = results(cpu, grad, a, b, bias)
    exact = results(reference, *(None if t is None else t.double() for t in (grad, a, b, bias)))
    torch.testing.assert_close(found, exact, rtol=4e-7, atol=2e-6, check_dtype=False)


@pytest.mark.parametrize("name", ["gelu_mlp", "gelu_mlp.int8", "swiglu_mlp.fp8", "linear_cross_entropy", "rope"])
def test_on_three_threads(name, cpu_backend):
    with threads(3):
        assert_within_tolerance(SPECS[name], SPECS[name].build((3, 170, 104), torch.float32, "cpu", 131), cpu_backend)


@every_dtype
@pytest.mark.parametrize("name", ["linear_gelu", "gemm_fast_gelu"])
@pytest.mark.parametrize("sizes", [(7, 3), (1031, 211), (70_001, 6)], ids=str)
def test_one_row_times_a_weight_in_either_layout(name, dtype, sizes, cpu_backend):
    with threads(3):
        assert_within_tolerance(SPECS[name], SPECS[name].build((1, sizes[0]), dtype, "cpu", sizes[1]), cpu_backend)
    assert "multiply_one_row" in cpu_backend.launches


@pytest.mark.parametrize("terms", [48, 4112, 2**17 + 16])
@pytest.mark.parametrize("by_torch", [False, True])
def test_int8_sums_are_exact_by_either_route(terms, by_torch, cpu_backend):
    a, b = (torch.randint(100, 128, (rows, terms), dtype=torch.int8) for rows in (5, 19))
    b[::2] *= -1
    with mock.patch.object(matmul, "has_int8_products", return_value=by_torch):
        found = matmul.sums_of_products(a, b, torch.empty(5, 19))
    assert_equal(found, a.long() @ b.long().T)


def test_int8_products_that_saturate_are_not_used(cpu_backend):
    def saturating(a, b):
        pairs = (a.long()[:, :, None] + 128) * b.long()
        sums = pairs.unflatten(1, (-1, 2)).sum(2).clamp(-(2**15), 2**15 - 1).sum(1)
        return (sums - 128 * b.long().sum(0)).int()

    assert matmul._int8_products_are_exact.__wrapped__()
    with mock.patch("torch._int_mm", saturating):
        assert not matmul._int8_products_are_exact.__wrapped__()


def test_a_bias_gradient_over_millions_of_rows(cpu_backend):
    x, weight, bias = torch.ones(3_000_000, 1), torch.ones(3, 1), torch.zeros(3, requires_grad=True)
    grad = torch.rand(len(x), 3)
    (found,) = torch.autograd.grad(fw.linear_gelu(x, weight * 20, bias), bias, grad)
    assert accuracy.relative_error(found, grad.double().sum(0)) < 2 * torch.finfo(torch.float32).eps
