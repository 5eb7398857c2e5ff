"""The direct launch, which leans on Triton's internals."""

from unittest import mock

import pytest
import torch

import fusewire as fw


def test_our_descriptors_are_those_that_triton_would_build(triton_backend):
    from fusewire.runtime.launch import TensorDescriptor, describe

    matrix = torch.zeros(8, 64)[:, :32]
    ours, theirs = vars(describe(matrix, 64, [8, 16])), vars(TensorDescriptor.from_tensor(matrix, [8, 16]))
    assert ours.pop("base") is theirs.pop("base")
    assert {name: list(value) if isinstance(value, tuple) else value for name, value in theirs.items()} == ours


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
    with mock.patch.dict(launch._compiled, dict.fromkeys(launch._compiled, (lambda: None, ()))):
        assert torch.equal(fw.rms_norm(x, 88), expected)
        assert set(launch._compiled.values()) == {None}
