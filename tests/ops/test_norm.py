import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import fusewire as fw
from fusewire.bench import accuracy
from tests.support.contract import SPECS, assert_within_tolerance, every_dtype, grads_for, laid_out


def randn(backend, *shape, dtype=torch.float32):
    return torch.randn(shape, device=backend.device).to(dtype).requires_grad_()


@pytest.mark.parametrize("name", ["layer_norm", "layer_norm.channels", "add_layer_norm"])
@pytest.mark.parametrize("width", [45, 1024, 16384, 40000])
@pytest.mark.slow(when=lambda name, width, interpreted: interpreted and width > 1024 and name != "layer_norm")
def test_rows_far_from_zero_do_not_cancel(name, width, kernels):
    inputs = SPECS[name].build((6, width), torch.float32, kernels.device)
    inputs["input"].data.add_(1e4)
    found = assert_within_tolerance(SPECS[name], inputs, kernels)
    # Far tighter than torch's own error here, which the rounding of the mean sets.
    rows = found.get("output 1", inputs["input"]).double()
    exact = F.layer_norm(rows, (width,), inputs["weight"].double(), inputs["bias"].double())
    assert (found["output 0"] - exact).abs().max() < 1e-5


@pytest.mark.parametrize("value", [0.0, 0.1, 12345.678])
def test_constant_rows_give_the_bias(value, kernels):
    x = torch.full((4, 777), value, device=kernels.device, requires_grad=True)
    weight, bias = randn(kernels, 777), randn(kernels, 777)
    y = fw.layer_norm(x, 777, weight, bias)
    torch.testing.assert_close(y, bias.expand_as(y))
    assert torch.autograd.grad(y, x, torch.randn_like(y))[0].isfinite().all()


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
@pytest.mark.parametrize("width", [45, 16384])
def test_one_huge_element(name, width, kernels):
    inputs = SPECS[name].build((6, width), torch.float32, kernels.device)
    inputs["input"].data[:, 0] = 3e4
    # With one sign, the huge terms of the weight's gradient do not cancel to rounding noise.
    assert_within_tolerance(SPECS[name], inputs, kernels, [torch.rand(6, width, device=kernels.device)])


@pytest.mark.parametrize("lengths", [(2, 133), (133, 2)], ids=str)
def test_few_rows_have_a_backward_plan_that_the_first_call_compiles(lengths, triton_backend):
    # A width of its own for each order, since plans are cached.
    spec, width, known = SPECS["layer_norm"], 800 + 16 * (lengths[0] == 2), []
    for rows in lengths:
        assert_within_tolerance(spec, spec.build((rows, width), torch.float16, triton_backend.device), triton_backend)
        known.append({(launch, variant) for launch in triton_backend.launches for variant in launch._compiled})
    assert sum(launch.kernel.fn.__name__ == "backward" for launch in set(triton_backend.launches)) == 2
    assert known[0] == known[1]


def test_zero_eps_with_a_partly_filled_tile(backend):
    spec = dataclasses.replace(
        SPECS["layer_norm"],
        fused=lambda input, **others: fw.layer_norm(input, 24, **others, eps=0.0),
        eager=lambda input, **others: F.layer_norm(input, (24,), **others, eps=0.0),
    )
    assert_within_tolerance(spec, spec.build((5, 24), torch.float32, backend.device), backend)


@pytest.mark.parametrize(
    ("axis", "normalized"),
    [(None, (6, 8)), (None, (4, 5, 6, 8)), (0, (4,)), (1, (5,)), (1, (5, 6)), (-2, (6,)), (3, (8,))],
)
@pytest.mark.parametrize("layout", ["contiguous", "transposed", "channels_last"])
def test_any_axis_with_statistics(axis, normalized, layout, backend):
    x = randn(backend, 4, 5, 6, 8)
    x = x.contiguous(memory_format=torch.channels_last) if layout == "channels_last" else laid_out(x, layout)
    weight, bias = randn(backend, *normalized), randn(backend, *normalized)
    with backend.proves_kernels_ran():
        y, mean, std = fw.layer_norm(x, normalized, weight, bias, 1e-3, axis=axis, return_stats=True)

    start = 4 - len(normalized) if axis is None else axis % 4
    variance, expected_mean = torch.var_mean(
        x.double(), list(range(start, start + len(normalized))), correction=0, keepdim=True
    )
    expected_std = (variance + 1e-3).sqrt()
    spread = (*normalized, *[1] * (4 - start - len(normalized)))
    expected = ((x - expected_mean) / expected_std * weight.view(spread) + bias.view(spread)).float()
    torch.testing.assert_close((y, mean, std), (expected, expected_mean.float(), expected_std.float()))
    assert not mean.requires_grad
    assert not std.requires_grad
    grad = torch.randn_like(y)
    found, wanted = (torch.autograd.grad(out, (x, weight, bias), grad) for out in (y, expected))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("width", [32, 96, 200, 512])
@pytest.mark.slow(when=lambda width: width != 96)
def test_channels_that_backward_holds_in_registers(width, triton_backend):
    spec, pixels = SPECS["layer_norm.channels"], 24 if triton_backend.interpreted else 3000
    inputs = spec.build((25, width, pixels), torch.float16, triton_backend.device)
    inputs["input"].data.add_(3)
    grads = grads_for(spec, inputs)
    assert_within_tolerance(spec, inputs, triton_backend, grads)
    assert "held_backward" in triton_backend.triton_kernels
    # Each gradient alone is held to all three together, since torch's own GPU kernel fails on a bias alone.
    together = torch.autograd.grad(spec.fused(**inputs), list(inputs.values()), grads)
    for learning, expected in zip(inputs, together, strict=True):
        given = {name: tensor.detach().requires_grad_(name == learning) for name, tensor in inputs.items()}
        torch.testing.assert_close(torch.autograd.grad(spec.fused(**given), given[learning], grads)[0], expected)


def test_statistics_of_long_half_rows_are_float32(backend):
    x = randn(backend, 3, 40000, dtype=torch.float16)
    _, mean, std = fw.layer_norm(x, 40000, return_stats=True)
    variance, expected = torch.var_mean(x.detach().float(), 1, correction=0, keepdim=True)
    torch.testing.assert_close((mean, std), (expected, (variance + 1e-5).sqrt()))


def test_channels_last_stays_channels_last(kernels):
    x = randn(kernels, 2, 8, 3, 5).contiguous(memory_format=torch.channels_last)
    assert fw.layer_norm(x, 8, axis=1).is_contiguous(memory_format=torch.channels_last)


@every_dtype
def test_rms_norm_has_torchs_default_eps(dtype, backend):
    backend.require(dtype)
    x = (randn(backend, 8, 64) * 1e-3).to(dtype)
    torch.testing.assert_close(fw.rms_norm(x, (64,)), F.rms_norm(x, (64,)))


def test_weight_offset(backend):
    spec = dataclasses.replace(
        SPECS["rms_norm"],
        fused=lambda input, weight: fw.rms_norm(input, 40, weight, weight_offset=1),
        eager=lambda input, weight: F.rms_norm(input, (40,), 1 + weight, torch.finfo(torch.float32).eps),
    )
    assert_within_tolerance(spec, spec.build((9, 40), torch.float32, backend.device), backend)


@pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])
def test_float32_residual_beside_half_input(name, backend):
    inputs = SPECS[name].build((9, 40), torch.float32, backend.device)
    inputs["input"] = inputs["input"].detach().half().requires_grad_()
    found = assert_within_tolerance(SPECS[name], inputs, backend)
    dtypes = [found[key].dtype for key in ("output 0", "output 1", "d input", "d residual")]
    assert dtypes == [torch.float32, torch.float32, torch.float16, torch.float32]


@pytest.mark.parametrize("name", ["add_layer_norm", "add_rms_norm"])
@pytest.mark.parametrize("used", [0, 1])
def test_only_one_output_is_used(name, used, backend):
    inputs = SPECS[name].build((9, 40), torch.float32, backend.device)
    found, expected = (
        torch.autograd.grad(function(**inputs)[used].sin().sum(), list(inputs.values()), materialize_grads=True)
        for function in (SPECS[name].fused, SPECS[name].eager)
    )
    torch.testing.assert_close(found, expected)


class TestDropout:
    @staticmethod
    def mask(backend, shape, p, seed=0):
        torch.manual_seed(seed)
        ones = torch.ones(shape, device=backend.device)
        return fw.add_layer_norm(ones, torch.zeros_like(ones), shape[-1], dropout_p=p)[1]

    @pytest.mark.parametrize("shape", [(20, 96), (2, 40000)], ids=str)
    def test_gradients_use_the_mask_of_forward(self, shape, backend):
        mask = self.mask(backend, shape, 0.25)

        def fused(input, residual, **parameters):
            torch.manual_seed(0)
            return fw.add_layer_norm(input, residual, shape[-1], **parameters, dropout_p=0.25)

        def eager(input, **others):
            return SPECS["add_layer_norm"].eager(input * mask, **others)

        spec = dataclasses.replace(SPECS["add_layer_norm"], fused=fused, eager=eager)
        assert_within_tolerance(spec, spec.build(shape, torch.float32, backend.device), backend)

    def test_every_back_end_draws_the_same_mask(self, kernels):
        with fw.backend("reference"):
            expected = self.mask(kernels, (33, 70), 0.5)
        assert torch.equal(self.mask(kernels, (33, 70), 0.5), expected)

    def test_masks_are_unbiased_and_independent(self, backend):
        first, second = (self.mask(backend, (256, 512), 0.3, seed) for seed in (1, 2))
        assert first.unique().tolist() == pytest.approx([0, 1 / 0.7])
        kept, other = (first > 0).float() - 0.7, (second > 0).float() - 0.7
        five_sigma = 5 / kept.numel() ** 0.5
        assert kept.mean().abs() < five_sigma * 0.21**0.5
        for neighbour in (other, kept.roll(1, 0), kept.roll(1, 1), kept.roll(2, 1), kept.roll((1, 1), (0, 1))):
            assert (kept * neighbour).mean().abs() < five_sigma * 0.21
        assert kept.sum(1).var().item() == pytest.approx(512 * 0.21, rel=0.4)

    def test_all_dropped(self, backend):
        assert not self.mask(backend, (4, 8), 1.0).any()

    @pytest.mark.parametrize("reentrant", [False, True])
    def test_checkpointing_draws_the_same_mask(self, reentrant, backend):
        def gradient(run):
            torch.manual_seed(0)
            x = randn(backend, 8, 32)
            run(lambda x: fw.add_layer_norm(x, x.cos(), 32, dropout_p=0.5)[0], x).sin().sum().backward()
            return x.grad

        assert torch.equal(
            gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant)), gradient(lambda f, x: f(x))
        )

    @pytest.mark.gpu
    def test_a_graph_replay_draws_a_new_mask(self):
        ones = torch.ones(8, 256, device="cuda")
        fw.add_layer_norm(ones, ones, 256, dropout_p=0.5)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            total = fw.add_layer_norm(ones, ones, 256, dropout_p=0.5)[1]
        graph.replay()
        first = total.clone()
        graph.replay()
        assert not torch.equal(first, total)


X = torch.zeros(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: fw.layer_norm(X, 3), ValueError, r"normalized_shape must match the last .*\(2, 3, 4\), got \(3,\)"),
        (lambda: fw.layer_norm(X, (1, 2, 3, 4)), ValueError, "normalized_shape must match"),
        (lambda: fw.layer_norm(X, ()), ValueError, "normalized_shape must have at least one"),
        (lambda: fw.layer_norm(X, 4.0), TypeError, "normalized_shape must be an integer"),
        (lambda: fw.layer_norm(X, 4, axis=1), ValueError, "from axis 1"),
        (lambda: fw.layer_norm(X, 4, axis=3), ValueError, "axis must be from -3 to 2"),
        (lambda: fw.layer_norm(X, 4, axis="1"), TypeError, "axis must be an integer"),
        (lambda: fw.layer_norm(X, 4, eps=-1.0), ValueError, "eps must be a finite number of at least 0"),
        (lambda: fw.layer_norm(X, 4, eps=float("nan")), ValueError, "eps must be a finite"),
        (lambda: fw.layer_norm(X, 4, eps=None), TypeError, "eps must be a number"),
        (lambda: fw.layer_norm([1.0], 1), TypeError, "input must be a tensor, got list"),
        (lambda: fw.rms_norm(X, 4, weight_offset=1.0), ValueError, "weight_offset must be 0 when weight is None"),
        (lambda: fw.add_rms_norm(X, None, 4), TypeError, "residual must be a tensor"),
        (lambda: fw.add_layer_norm(X, X, 4, dropout_p=1.5), ValueError, "dropout_p must be .* from 0 to 1, got 1.5"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_inductor_compiles_around_the_kernels(kernels):
    spec = SPECS["add_rms_norm"]
    inputs = spec.build((9, 40), torch.float32, kernels.device)
    torch.compiler.reset()
    compiled = torch.compile(lambda **inputs: spec.fused(**inputs)[0], fullgraph=True)
    grads = [torch.randn(9, 40, device=kernels.device)]
    with kernels.proves_kernels_ran(2):
        found = accuracy.evaluate(compiled, inputs, grads)
    torch.testing.assert_close(found, accuracy.evaluate(lambda **inputs: spec.eager(**inputs)[0], inputs, grads))
