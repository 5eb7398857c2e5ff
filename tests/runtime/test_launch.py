"""The direct launch, which leans on Triton's internals."""

import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

import fusewire as fw
from fusewire.runtime import warmup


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
    with mock.patch.dict(launch._compiled, dict.fromkeys(launch._compiled, (lambda: None, (), None, False))):
        assert torch.equal(fw.rms_norm(x, 88), expected)
        assert set(launch._compiled.values()) == {None}


def test_the_direct_launch_hands_the_c_launcher_what_tritons_wrapper_does():
    """It needs no GPU, so it runs on whichever Triton is installed."""
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.support.launcher"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.gpu
def test_a_segment_starts_compiling_its_backward_before_its_forward_waits(triton_backend):
    block = fw.patch(
        torch.nn.Sequential(
            torch.nn.LayerNorm(104), torch.nn.Linear(104, 104), torch.nn.GELU(), torch.nn.Linear(104, 104)
        ).cuda()
    )
    x, generator = torch.randn(300, 104, device="cuda", requires_grad=True), torch.cuda.get_rng_state()
    y = block(x)
    assert torch.equal(torch.cuda.get_rng_state(), generator)
    with mock.patch.object(warmup, "start", side_effect=AssertionError):
        y.backward(torch.ones_like(y))


def test_a_long_wait_shows_its_progress(monkeypatch, capsys):
    monkeypatch.setattr(warmup, "_QUIET_SECONDS", 0.0)
    monkeypatch.setattr(warmup, "_started", [])
    monkeypatch.setattr(warmup, "_waited", 0.0)
    job = mock.Mock(done=mock.Mock(side_effect=[False, False, True]))
    warmup._started.append(job)
    with mock.patch.object(warmup.futures, "wait"):
        warmup.wait_for(job)
    assert capsys.readouterr().err == "fusewire: 0 of 1 kernels compiled; later runs reuse them\n"


def test_launchers_of_one_name_stay_apart(triton_backend, tmp_path, monkeypatch):
    from triton.runtime import build

    from fusewire.runtime import launch  # noqa: F401

    def load(number):
        source = f"""#include <Python.h>
            static struct PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "numbered", NULL, -1, NULL}};
            PyMODINIT_FUNC PyInit_numbered(void) {{
                PyObject *module = PyModule_Create(&definition);
                PyModule_AddIntConstant(module, "number", {number});
                return module;
            }}"""
        return build.compile_module_from_src(source, "numbered")

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    modules = [load(number) for number in (1, 2, 1, 2)]
    assert [module.number for module in modules] == [1, 2, 1, 2]
