"""The direct launch, which leans on Triton's internals."""

from unittest import mock

import pytest
import torch

import fusewire as fw


@pytest.mark.gpu
def test_our_descriptors_give_what_tritons_give(triton_backend):
    weight = torch.randn(272, 208, device="cuda", dtype=torch.float16, requires_grad=True)
    for rows in (300, 1, 131):
        x = torch.randn(rows, 208, device="cuda", dtype=torch.float16)
        fw.linear_gelu(x, weight)
        launch = triton_backend.launches[-1]
        with mock.patch.object(launch, "_through_triton", side_effect=AssertionError):
            direct = fw.linear_gelu(x, weight)
        with mock.patch.dict(launch._compiled, dict.fromkeys(launch._compiled)):
            assert torch.equal(fw.linear_gelu(x, weight), direct)


@pytest.mark.gpu
def test_later_calls_skip_tritons_binding(triton_backend):
    x = torch.randn(8, 72, device="cuda")
    expected = fw.rms_norm(x, 72)
    with mock.patch.object(triton_backend.launches[0], "_through_triton", side_effect=AssertionError):
        assert torch.equal(fw.rms_norm(x, 72), expected)


@pytest.mark.gpu
def test_a_launcher_with_other_arguments_falls_back(triton_backend):
    x = torch.randn(8, 88, device="cuda")
    expected = fw.rms_norm(x, 88)
    launch = triton_backend.launches[0]
    with mock.patch.dict(launch._compiled, dict.fromkeys(launch._compiled, (lambda: None, (), None))):
        assert torch.equal(fw.rms_norm(x, 88), expected)
        assert set(launch._compiled.values()) == {None}
