"""The operators on Hopper's GEMM. Without a GPU each kernel is built for a model of one, which takes seconds."""

import pytest
import torch

from fusewire.bench import accuracy
from fusewire.bench.catalog import all_specs
from fusewire.kernels.cuda import availability
from fusewire.ops.mlp import MLP
from fusewire.quant.weight import Weight
from tests.support.contract import assert_same_bits, assert_within_tolerance, grads_for, laid_out

PRODUCTS = {name: spec for name, spec in all_specs().items() if spec.products and "cross_entropy" not in name}
every_product = pytest.mark.parametrize("spec", PRODUCTS.values(), ids=PRODUCTS)


@every_product
@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
@pytest.mark.slow(when=lambda spec, layout: spec.name != "swiglu_mlp" or layout != "contiguous")
def test_values_over_ragged_tiles(spec, layout, hopper):
    inputs = spec.build((270, 72), torch.float16, hopper.device, 208)
    inputs |= {name: laid_out(inputs[name], layout) for name in spec.parameters}
    assert_within_tolerance(spec, inputs, hopper)
    assert len(hopper.hopper_launches) >= 2


@pytest.mark.gpu
@every_product
def test_many_tiles_for_each_block_give_the_same_bits_every_time(spec, hopper):
    inputs = spec.build((9001, 1040), torch.bfloat16, "cuda", 2064)
    grads = grads_for(spec, inputs)
    first = assert_within_tolerance(spec, inputs, hopper, grads)
    assert hopper.hopper_launches
    for _ in range(10):
        assert_same_bits(accuracy.evaluate(spec.fused, inputs, grads), first)


@pytest.mark.gpu
@every_product
@pytest.mark.filterwarnings("ignore:fusewire uses its slower")
def test_without_nvrtc_triton_multiplies(spec, triton_backend, monkeypatch):
    monkeypatch.setattr(availability, "problem", availability.problem.__wrapped__)
    monkeypatch.setattr("fusewire.runtime.nvrtc._call", lambda *arguments: __import__("no_such_bindings"))
    assert_within_tolerance(spec, spec.build((1001, 256), torch.bfloat16, "cuda", 512), triton_backend)
    assert not triton_backend.hopper_launches


@pytest.mark.slow
@pytest.mark.parametrize("adapted", [(0, 1, 2), (1,), (2,)], ids=str)
@pytest.mark.parametrize("precision", [None, "int8"])
def test_adapters_and_one_bias_add_before_the_gate(adapted, precision, hopper, monkeypatch):
    def random(*shape):
        return (torch.randn(shape, device=hopper.device) * shape[-1] ** -0.5).half().requires_grad_()

    weights = [Weight(random(104, 64), random(104)), Weight(random(104, 64)), Weight(random(64, 104))]
    for index in adapted:
        outputs, inputs = weights[index].matrix.shape
        weights[index] = weights[index]._replace(lora_a=random(8, inputs), lora_b=random(outputs, 8), scale=2.0)
    x, grad = (random(150, 64) * 8).detach().requires_grad_(), random(150, 64)
    leaves = [x, *(tensor for weight in weights for tensor in weight[:4] if tensor is not None)]

    def results():
        (y,) = MLP("silu", x, weights, precision)
        return y, *torch.autograd.grad(y, leaves, grad)

    found = results()
    assert len(hopper.hopper_launches) >= 2
    monkeypatch.setattr(availability, "problem", lambda device: "it is turned off")
    for ours, separate in zip(found, results(), strict=True):
        assert accuracy.relative_error(ours, separate) < (2e-3 if precision is None else 1e-2)
