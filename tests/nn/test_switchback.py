import pytest
import torch
from torch import nn

import fusewire as fw
from fusewire.bench.accuracy import relative_error


def results(layer, x):
    y = layer(x)
    grad = torch.linspace(-1, 1, y.numel(), device=y.device).view_as(y).mul(999).sin()
    return y, *torch.autograd.grad(y, (x, *layer.parameters()), grad)


@pytest.mark.parametrize("precision", ["int8", "fp8", "fp8-all"])
@pytest.mark.parametrize("vector_wise", [False, True])
@pytest.mark.parametrize("mem_efficient", [False, True])
def test_every_option_stays_near_nn_linear(precision, vector_wise, mem_efficient, backend):
    plain = nn.Linear(70, 45, device=backend.device)
    layer = fw.nn.SwitchBackLinear(70, 45, True, backend.device, None, vector_wise, mem_efficient, precision=precision)
    layer.load_state_dict(plain.state_dict())
    x = torch.randn(3, 20, 70, device=backend.device, requires_grad=True)
    with backend.proves_kernels_ran(4):
        errors = list(map(relative_error, results(layer, x), results(plain, x)))
    assert 1e-3 < max(errors) < (0.03 if precision == "int8" else 0.06)


def test_vector_wise_scales_keep_small_rows_and_columns(backend):
    layer = fw.nn.SwitchBackLinear(64, 64, False, backend.device, vector_wise_quantization=True)
    layer.weight.data[3] *= 1e-4
    layer.weight.data[:, 5] *= 1e-4
    x = torch.randn(32, 64, device=backend.device, requires_grad=True)
    y, dx, _ = results(layer, x)
    plain = nn.Linear(64, 64, False, backend.device)
    plain.load_state_dict(layer.state_dict())
    plain_y, plain_dx, _ = results(plain, x)
    assert relative_error(y[:, 3], plain_y[:, 3]) < 0.03
    assert relative_error(dx[:, 5], plain_dx[:, 5]) < 0.03


@pytest.mark.parametrize(
    ("mem_efficient", "frozen", "expected"),
    [(False, False, [torch.float32]), (True, False, [torch.int8]), (False, True, [])],
)
def test_what_is_saved_of_the_input(mem_efficient, frozen, expected, backend):
    layer = fw.nn.SwitchBackLinear(32, 16, device=backend.device, mem_efficient=mem_efficient).requires_grad_(
        not frozen
    )
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        layer(torch.randn(7, 32, device=backend.device, requires_grad=True))
    assert [tensor.dtype for tensor in saved if tensor.shape == (7, 32)] == expected


@pytest.mark.parametrize("vector_wise", [False, True])
@pytest.mark.parametrize(
    "forget",
    [lambda m: m.train(), lambda m: m.load_state_dict(m.state_dict()), lambda m: m.float()],
    ids=["train", "load", "move"],
)
def test_prepare_for_eval_keeps_the_weight_until(forget, vector_wise, backend):
    layer = fw.nn.SwitchBackLinear(32, 16, False, backend.device, vector_wise_quantization=vector_wise)
    x = torch.randn(7, 32, device=backend.device)
    expected = layer(x)
    layer.prepare_for_eval()
    layer.weight.data.mul_(2)
    assert torch.equal(layer.eval()(x), expected)
    assert list(layer.state_dict()) == ["weight"]
    forget(layer)
    assert torch.equal(layer(x), 2 * expected)


def test_an_unknown_precision():
    with pytest.raises(ValueError, match="precision must be one of"):
        fw.nn.SwitchBackLinear(4, 4, precision="fp4")
