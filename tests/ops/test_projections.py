"""Layers that share an input, in 16 bits. The contract suite covers their 8-bit forms."""

import pytest
import torch
import torch.nn.functional as F

from fusewire.bench import accuracy
from fusewire.ops.projections import project
from fusewire.quant.weight import Weight

SHAPES = {"x": (3, 5, 24), "q": (32, 24), "bias": (32,), "k": (8, 24), "v": (8, 24), "down": (4, 24), "up": (32, 4)}


def fused(x, q, bias, k, v, down, up):
    return project(x, [Weight(q, bias, down, up, 2.0), Weight(k), Weight(v)])


def eager(x, q, bias, k, v, down, up):
    return F.linear(x, q, bias) + F.linear(F.linear(x, down), up) * 2.0, F.linear(x, k), F.linear(x, v)


def problem(device, dtype=torch.float32):
    inputs = {name: torch.randn(shape, device=device).to(dtype).requires_grad_() for name, shape in SHAPES.items()}
    return inputs, [torch.randn_like(y) for y in eager(**inputs)]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("frozen", [(), ("q", "bias", "k", "v"), ("x", "q", "down")], ids=str)
def test_tolerance(frozen, compiled, backend):
    inputs, grads = problem(backend.device, torch.float16)
    for name in frozen:
        inputs[name].requires_grad_(False)
    judge = accuracy.Judge(
        accuracy.truth(eager, inputs, grads, set(SHAPES) - {"x"}), accuracy.evaluate(eager, inputs, grads)
    )
    torch.compiler.reset()
    function = torch.compile(fused, fullgraph=True, backend="aot_eager") if compiled else fused
    assert judge.assess(accuracy.evaluate(function, inputs, grads))[1] == []


@pytest.mark.parametrize("create_graph", [False, True])
def test_a_layer_whose_result_is_unused_gets_no_gradient(create_graph, backend):
    inputs, _ = problem(backend.device)

    def gradients(function):
        q, _, v = function(**inputs)
        loss = q.square().sum() + v.square().sum()
        found = torch.autograd.grad(loss, list(inputs.values()), allow_unused=True, create_graph=create_graph)
        return torch.autograd.grad(found[0].sum(), list(inputs.values()), allow_unused=True) if create_graph else found

    for found, expected in zip(gradients(fused), gradients(eager), strict=True):
        assert found is expected is None or accuracy.relative_error(found, expected) < 1e-5


@pytest.mark.parametrize("precision", ["fp8-all"])
def test_an_attention_sink_flushes_no_other_token_from_a_weight_gradient(precision, backend):
    x = torch.randn(256, 48, device=backend.device)
    x[0, 0] = 3e6
    weights = [torch.randn(n, 48, device=backend.device, requires_grad=True) for n in (32, 24, 40)]
    results = project(x, [Weight(weight) for weight in weights], precision)
    grads = [torch.randn_like(y) for y in results]
    grads[0][0] = 0  # The first token's query has no gradient.
    with backend.proves_kernels_ran(3):
        found = torch.autograd.grad(results, weights, grads)
    for gradient, grad in zip(found, grads, strict=True):
        # The sink's own small values are lost beside its massive one.
        assert accuracy.relative_error(gradient[:, 1:], grad[1:].double().T @ x[1:, 1:].double()) < 0.06
