import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import fusewire as fw
from fusewire.bench import accuracy
from fusewire.kernels import load
from fusewire.kernels.torch import linear as reference
from fusewire.quant import recipe
from tests.support.backends import Backend
from tests.support.contract import SPECS, assert_within_tolerance, every_dtype, every_quantized_spec, grads_for

every_precision = pytest.mark.parametrize("precision", ["int8", "fp8", "fp8-all"])
both_formats = pytest.mark.parametrize("precision", ["int8", "fp8"])


def assert_same_quantized(found, expected):
    assert torch.equal(found.amax, expected.amax)
    assert torch.equal(found.values.float(), expected.values.float())


@both_formats
@every_dtype
@pytest.mark.parametrize("shape", [(70, 5), (33, 200), (9, 4096), (2, 40001)], ids=str)
def test_quantisers_give_the_references_very_values(precision, dtype, shape, kernels):
    kernels.require(dtype)
    format, kit = recipe.RECIPES[precision].fprop, load(kernels.name)
    x = (torch.randn(shape) * torch.rand(shape[0], 1) * 50).to(kernels.device, dtype)
    x[1] = 0
    with kernels.proves_kernels_ran(5):
        by_row = [k.activate("identity", x, None, format).quantized for k in (kit, reference)]
        assert_same_quantized(*by_row)
        for matrix in (x[:, :300].contiguous(), x[:, :300].contiguous().T):
            assert_same_quantized(kit.quantize_tensor(matrix, format), reference.quantize_tensor(matrix, format))


def test_int8_rounds_ties_to_even(backend):
    x = torch.tensor([[127.0, 0.5, 1.5, 2.5, -0.5, -1.5, -126.5, -127.0]], device=backend.device)
    values, limits = load(backend.name).activate("identity", x, None, torch.int8).quantized
    assert values[0].tolist() == [127, 0, 2, 2, 0, -2, -126, -127] + [0] * 8
    assert limits.tolist() == [127.0]


@pytest.mark.parametrize("sizes", [(150, 272, 512), (37, 45, 1000)], ids=str)
def test_int8_products_are_the_exact_integers(sizes, backend):
    m, n, k = sizes
    x, weight = (torch.randint(-127, 128, (rows, k), device=backend.device).float() for rows in (m, n))
    x[:, 0] = weight[0, 0] = 127
    with backend.proves_kernels_ran(4):
        found = fw.linear(x, weight, precision="int8")
    assert torch.equal(found.round().double(), x.double() @ weight.double().T)


@both_formats
def test_long_sums_of_one_sign_neither_wrap_nor_stall(precision, backend):
    x = torch.ones(2, 140000, device=backend.device)
    found = fw.linear(x, x, torch.full((2,), 5000.0, device=backend.device), precision=precision)
    torch.testing.assert_close(
        found, torch.full_like(found, 145000), rtol=1e-6 if precision == "int8" else 0.02, atol=0
    )


@every_precision
@pytest.mark.slow(when=lambda backend: backend == "reference")
def test_error_against_float64(precision, backend):
    spec = SPECS[f"linear.{precision}"]
    size = 256 if backend.interpreted else 1024
    inputs = spec.build((size, size), torch.float16, backend.device, size)
    grads = grads_for(spec, inputs)
    found, exact = (
        accuracy.evaluate(spec.fused, inputs, grads),
        accuracy.truth(spec.eager, inputs, grads, spec.parameters),
    )
    errors = {key: accuracy.relative_error(found[key], exact[key]) for key in exact}
    assert max(errors.values()) < (0.03 if precision == "int8" else 0.06)
    # What should be in 8 bits is, and nothing else.
    assert {key for key, error in errors.items() if error > 0.003} == {"output 0", "d input"} | (
        {"d weight"} if precision == "fp8-all" else set()
    )


@every_quantized_spec
def test_all_zero_rows_give_zeros(spec, backend):
    inputs = {name: t for name, t in spec.build((6, 40), torch.float16, backend.device).items() if t.ndim >= 2}
    grads = grads_for(spec, inputs)
    inputs["input"].data[1] = 0
    for grad in grads:
        grad[2] = 0
    found = assert_within_tolerance(spec, inputs, backend, grads)
    assert not found["output 0"][1].any()
    assert not found["d input"][2].any()
    found = accuracy.evaluate(spec.fused, inputs, [grad * 0 for grad in grads])
    assert not any(value.any() for key, value in found.items() if key[0] == "d")


@every_quantized_spec
@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
def test_an_overflow_reaches_every_weights_gradient(spec, value, backend):
    inputs = spec.build((6, 40), torch.float16, backend.device)
    grads = grads_for(spec, inputs)
    for grad in grads:
        grad[5, -1] = value
    found = accuracy.evaluate(spec.fused, inputs, grads)
    assert not any(found[f"d {name}"].isfinite().all() for name in inputs)


@pytest.mark.parametrize("precision", ["fp8-all"])
def test_the_weight_gradient_survives_rows_of_very_different_sizes(precision, backend):
    spec = SPECS[f"linear.{precision}"]
    inputs = spec.build((256, 64), torch.float32, backend.device)
    grads = [grad * 1e-9 for grad in grads_for(spec, inputs)]
    # One token with massive activations and next to no gradient, as attention sinks have.
    inputs["input"].data[0] *= 1e5
    grads[0][0] *= 1e-5
    assert_within_tolerance(spec, inputs, backend, grads)


@pytest.mark.parametrize("name", ["gemm_fast_gelu", "linear_gelu"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("sizes", [(200, 96), (37, 45)], ids=str)
# In the interpreter, each operator takes one of the two sizes.
@pytest.mark.slow(when=lambda name, sizes, interpreted: interpreted and (name == "linear_gelu") == (sizes == (200, 96)))
def test_short_inputs_without_gradients(name, dtype, sizes, kernels):
    for rows in (1, 2, 3, 64, 130, 300):
        inputs = {
            n: t.detach() for n, t in SPECS[name].build((rows, sizes[0]), dtype, kernels.device, sizes[1]).items()
        }
        if rows == 300 and dtype is torch.float16:  # With a bias, cuBLASLt takes this one.
            assert_within_tolerance(SPECS[name], inputs, Backend("reference"))
            del inputs["bias"]
        assert_within_tolerance(SPECS[name], inputs, kernels)


def test_linear_gelu_with_tanh(backend):
    spec = dataclasses.replace(
        SPECS["linear_gelu"],
        fused=lambda **inputs: fw.linear_gelu(**inputs, approximate="tanh"),
        eager=lambda input, weight, bias: F.gelu(F.linear(input, weight, bias), approximate="tanh"),
    )
    assert_within_tolerance(spec, spec.build((9, 40), torch.float32, backend.device), backend)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("activation", ["none", "tanh", "silu"])
def test_activations_far_out_reach_their_limits(activation, dtype, backend):
    x = torch.tensor([[-1e4], [1e4], [-60000.0], [60000.0]], dtype=dtype, device=backend.device, requires_grad=True)
    one = x.new_ones(1, 1)
    y = fw.swiglu(x, one.expand_as(x)) if activation == "silu" else fw.linear_gelu(x, one, approximate=activation)
    assert torch.equal(y, x.relu())
    assert torch.autograd.grad(y.sum(), x)[0].flatten().tolist() == [0, 1, 0, 1]


@pytest.mark.gpu
def test_float32_follows_torchs_matmul_precision():
    spec = SPECS["gemm_fast_gelu"]
    inputs = spec.build((512, 768), torch.float32, "cuda", 512)
    exact = spec.eager(**{name: tensor.double() for name, tensor in inputs.items()})
    assert accuracy.relative_error(spec.fused(**inputs), exact) < 1e-6
    torch.set_float32_matmul_precision("high")
    try:
        assert 1e-5 < accuracy.relative_error(spec.fused(**inputs), exact) < 3e-3
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(("capability", "advice"), [((8, 0), "use 'int8'"), ((7, 5), "use None")])
def test_a_precision_that_the_gpu_lacks(capability, advice):
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=capability),
        mock.patch("torch.cuda.get_device_name", return_value="An old GPU"),
        pytest.raises(ValueError, match=f"'fp8' needs tensor cores that An old GPU lacks: {advice}"),
    ):
        recipe.check("fp8", mock.Mock(is_cuda=True))


def test_no_precision_is_torchs_linear():
    x, weight, bias = torch.randn(3, 4), torch.randn(5, 4), torch.randn(5)
    assert torch.equal(fw.linear(x, weight, bias), F.linear(x, weight, bias))


X = torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fw.linear(X, X, precision="int4"), ValueError, "precision must be one of .*got 'int4'"),
        (lambda: fw.linear(X, X.T), ValueError, r"weight must have shape \(any, 4\), got \(4, 2\)"),
        (lambda: fw.linear(X, X.half()), TypeError, "weight must be torch.float32 like input"),
        (lambda: fw.linear(X, None), TypeError, "weight must be a tensor"),
        (lambda: fw.linear(X[0, 0], X), ValueError, "at least one dimension"),
        (lambda: fw.gemm_fast_gelu(X, X), ValueError, r"w must have shape \(4, any\)"),
        (lambda: fw.linear_gelu(X, X, approximate="fast"), ValueError, "approximate must be 'none' or 'tanh'"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("precision", ["int8", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("width", [7, 20, 769, 4103])
def test_padding_is_zero_and_values_are_the_references(width, dtype, precision, triton_backend):
    matrix, format = torch.randn(9, width, device=triton_backend.device).to(dtype), recipe.RECIPES[precision].fprop
    for quantize in (
        lambda kit: kit.activate("identity", matrix, None, format).quantized,
        lambda kit: kit.quantize_tensor(matrix, format),
        lambda kit: kit.quantize_tensor(matrix.T.contiguous().T, format),
    ):
        found, expected = (quantize(kit).values.float() for kit in (load("triton"), reference))
        assert torch.equal(found, expected)
