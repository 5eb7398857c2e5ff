import pytest
import torch

import fusewire as fw
from fusewire.bench import accuracy
from tests.support.contract import SPECS, assert_within_tolerance, grads_for

both_forms = pytest.mark.parametrize("spec", [SPECS["poly_norm"], SPECS["poly_norm.gated"]], ids=["plain", "gated"])


def test_a_value_worked_by_hand(backend):
    # For (1, -2) the mean squares of x, x² and x³ are 2.5, 8.5 and 32.5.
    x, weight, bias = (torch.tensor(values, device=backend.device) for values in ([1.0, -2.0], [1.0, 10.0, 100.0], 0.5))
    expected = [v**3 / 32.5**0.5 + 10 * v**2 / 8.5**0.5 + 100 * v / 2.5**0.5 + 0.5 for v in (1, -2)]
    assert fw.poly_norm(x, weight, bias, eps=0).tolist() == pytest.approx(expected)


@both_forms
@pytest.mark.parametrize("magnitude", [1e-2, 300, 1e4])
def test_float16_where_the_sixth_power_is_out_of_range(spec, magnitude, backend):
    inputs = spec.build((6, 512), torch.float16, backend.device)
    inputs["input"].data.mul_(magnitude)
    grads = grads_for(spec, inputs)
    # Plain float16 overflows here, so the bar is plain float32's error.
    plain = accuracy.evaluate(spec.eager, {n: t.detach().float().requires_grad_() for n, t in inputs.items()}, grads)
    judge = accuracy.Judge(accuracy.truth(spec.eager, inputs, grads, spec.parameters), plain)
    with backend.proves_kernels_ran(2):
        assert judge.assess(accuracy.evaluate(spec.fused, inputs, grads))[1] == []


@both_forms
def test_all_zero_rows(spec, backend):
    inputs = spec.build((6, 40), torch.float32, backend.device)
    inputs["input"].data[::2] = 0
    assert_within_tolerance(spec, inputs, backend)


def test_scalar_bias_gets_a_scalar_gradient(backend):
    inputs = SPECS["poly_norm"].build((6, 40), torch.float32, backend.device)
    bias = torch.tensor(0.5, device=backend.device, requires_grad=True)
    fw.poly_norm(inputs["input"], inputs["weight"], bias).sum().backward()
    assert bias.grad.shape == ()
    assert bias.grad.item() == pytest.approx(240)


@pytest.mark.parametrize("create_graph", [False, True])
def test_input_as_its_own_gate(create_graph, backend):
    x, weight, bias = SPECS["poly_norm"].build((6, 40), torch.float32, backend.device).values()
    found = torch.autograd.grad(fw.poly_norm(x, weight, bias, gate=x).sum(), x, create_graph=create_graph)
    torch.testing.assert_close(found, torch.autograd.grad(SPECS["poly_norm"].eager(x, weight, bias, x).sum(), x))


def test_a_scalar_input_is_refused():
    with pytest.raises(ValueError, match="input must have at least one dimension"):
        fw.poly_norm(torch.tensor(1.0), torch.ones(3), None)
