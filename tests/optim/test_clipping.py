import pytest
import torch
from torch._subclasses import FakeTensorMode

import fusewire as fw
from tests.support.training import give_gradients, parameters


def clipped(function, device, *arguments, spoil=None):
    params = parameters(device)
    give_gradients(params[1:], 0)
    if spoil is not None:
        params[-1].grad[-1, -1] = spoil
    return function(iter(params), *arguments), [param.grad for param in params]


@pytest.mark.parametrize("max_norm", [0.0, torch.tensor(1.0), 1e6, torch.inf])
@pytest.mark.parametrize("spoil", [None, torch.nan, torch.inf, 3e38])
def test_as_torch(max_norm, spoil, backend):
    with backend.proves_kernels_ran(3, on_cpu=1):
        found = clipped(fw.optim.clip_grad_norm_, backend.device, max_norm, spoil=spoil)
    expected = clipped(torch.nn.utils.clip_grad_norm_, backend.device, max_norm, spoil=spoil)
    torch.testing.assert_close(found, expected, equal_nan=True)


@pytest.mark.parametrize("norm_type", [1, 3.0])
def test_other_norms(norm_type):
    torch.testing.assert_close(
        *(clipped(f, "cpu", 1.0, norm_type) for f in (fw.optim.clip_grad_norm_, torch.nn.utils.clip_grad_norm_))
    )


def test_tied_parameters_count_once(backend):
    param = torch.zeros(4, device=backend.device, requires_grad=True)
    param.grad = torch.ones_like(param)
    assert fw.optim.clip_grad_norm_([param, param], 1.0) == 2
    torch.testing.assert_close(param.grad, torch.full_like(param, 0.5))


def test_a_gradient_that_is_a_negated_view():
    param = torch.zeros(4, requires_grad=True)
    param.grad = torch._neg_view(torch.ones(4))
    assert fw.optim.clip_grad_norm_(param, 1.0) == 2
    torch.testing.assert_close(param.grad, torch.full_like(param, -0.5))


def test_error_if_nonfinite(backend):
    with pytest.raises(RuntimeError, match="non-finite"):
        clipped(fw.optim.clip_grad_norm_, backend.device, 1.0, 2, True, spoil=torch.nan)


def test_no_gradients():
    assert fw.optim.clip_grad_norm_(parameters("cpu"), 1.0) == 0


def test_fake_tensors_take_the_reference():
    with FakeTensorMode():
        param = torch.ones(5, requires_grad=True)
        param.grad = torch.ones(5)
        assert fw.optim.clip_grad_norm_(param, 1.0).shape == ()
