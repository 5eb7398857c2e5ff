"""A GPU that Triton cannot serve runs the reference, and the user is told why."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fusewire as fw
from fusewire.runtime import backends, toolchain

triton = pytest.importorskip("triton")
ON_A_GPU = SimpleNamespace(is_cuda=True, is_cpu=False, get_device=lambda: 0, device=torch.device("cuda", 0))


class WithoutHeaders:
    @property
    def active(self):
        raise RuntimeError("gcc returned 1")


@pytest.fixture
def turing(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: (7, 5))
    monkeypatch.setattr(triton.runtime, "driver", mock.Mock())
    monkeypatch.setenv("CC", "sh")
    for cached in (toolchain._known_problem, toolchain.warn_once):
        monkeypatch.setattr(toolchain, cached.__name__, cached.__wrapped__)


@pytest.mark.parametrize(
    ("hinder", "cause"),
    [
        (lambda patch: patch.setattr(torch.cuda, "get_device_capability", lambda index: (6, 1)), "this one has 6.1"),
        (lambda patch: patch.setenv("CC", "no-such-compiler"), "needs a C compiler"),
        (lambda patch: (patch.delenv("CC"), patch.setenv("PATH", "")), "needs a C compiler"),
        (lambda patch: patch.setattr(triton.runtime, "driver", WithoutHeaders()), "C headers: gcc returned 1"),
    ],
)
def test_the_reference_serves_with_a_warning(hinder, cause, turing, monkeypatch):
    assert backends.choose(ON_A_GPU) == "triton"
    hinder(monkeypatch)
    with pytest.warns(RuntimeWarning, match=cause):
        assert backends.choose(ON_A_GPU) == "reference"
    assert cause in backends.describe("cuda")
    with pytest.raises(backends.BackendError, match=cause), fw.backend("triton"):
        backends.choose(ON_A_GPU)
