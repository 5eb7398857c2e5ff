"""Compiling Hopper's GEMM, which needs no GPU, and the cache of its machine code."""

import concurrent.futures
import re
from unittest import mock

import pytest
import torch

from fusewire.kernels.cuda import availability, configs, source
from fusewire.kernels.cuda.configs import Problem
from fusewire.kernels.operands import FP8
from fusewire.runtime import devices, nvrtc

pytest.importorskip("cuda.bindings.nvrtc")
SMALL, BF16, F16 = 'extern "C" __global__ void fill(int* out) { *out = 1; }', torch.bfloat16, torch.float16
GATED = {"halves": 2, "formula": "activation", "activation": "silu"}
GRADIENT = {"formula": "gradient", "activation": "silu"}
PROBLEMS = {
    "bare": Problem(F16, F16, b_is_k_major=False),
    "residual": Problem(torch.int8, BF16, bias_item=4, input_items=(4, 0, 0, 0), output_items=(4, 0, 0)),
    "gated": Problem(BF16, BF16, **GATED, output_items=(2, 2, 2)),
    "gated, with adapters": Problem(BF16, BF16, **GATED, output_items=(0, 0, 2), has_tail=True),
    "gradient in fp8": Problem(
        FP8, BF16, formula="gradient", activation="gelu", input_items=(0, 0, 2, 0), output_items=(1, 0, 0)
    ),
    "gated gradient": Problem(BF16, BF16, **GRADIENT, input_items=(0, 0, 2, 2), output_items=(2, 2, 2)),
    "experts' sums in fp8": Problem(FP8, BF16, is_grouped=True, is_outer=True, b_amax_strides=(1, 0)),
    "fp8 blocks": Problem(FP8, BF16, has_amax_blocks=True),
    "experts' sums": Problem(BF16, BF16, b_is_k_major=False, is_grouped=True, is_outer=True),
}


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEWIRE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "compile_anew", counted := mock.Mock(side_effect=nvrtc.compile_anew))
    return counted


def undefined_registers(ptx):
    """The model of the GPU has another compiler, so it cannot show what this one leaves undefined."""
    register = r"%(?:r|rd|rs|f|p)\d+"
    results = re.findall(
        r"(?:^|[;{])\s*(?:@\S+\s+)?(?!bar\.|\.)[a-z][\w.:]+\s+(\{.*?\}|[%\w|]+)\s*,", ptx, re.MULTILINE
    )
    return set(re.findall(register, ptx)) - set(re.findall(register, " ".join(results)))


@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_it_compiles_with_its_sums_in_registers_and_its_products_in_flight(problem):
    text = source.source(problem, configs.plan(problem, 8192, 2048))
    code, log = nvrtc.compile_anew(text, source.headers(), b"--ptxas-options=-v", form="PTX")
    assert not undefined_registers(code.decode())
    assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 64
    assert "serialized" not in log


def test_the_disk_spares_a_second_compilation_of_the_same_source(compilations):
    assert nvrtc.build(SMALL, {}) == nvrtc.build(SMALL, {}) != nvrtc.build(SMALL.replace("1", "2"), {})
    assert compilations.call_count == 2
    nvrtc.build(SMALL, {"other.cuh": ""})
    assert compilations.call_count == 3


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"", lambda data: data[:-1] + b"?"])
def test_a_damaged_file_is_replaced(damage, compilations):
    code, (path,) = nvrtc.build(SMALL, {}), nvrtc.cache_folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert nvrtc.build(SMALL, {}) == nvrtc.build(SMALL, {}) == code
    assert compilations.call_count == 2


def test_a_folder_that_cannot_be_written_costs_only_time(compilations):
    nvrtc.cache_folder().write_text("A file is in the way.")
    assert nvrtc.build(SMALL, {}) == nvrtc.build(SMALL, {})
    assert compilations.call_count == 2


def test_eight_ranks_share_the_folder(compilations):
    with concurrent.futures.ThreadPoolExecutor(8) as ranks:
        (code,) = set(ranks.map(lambda rank: nvrtc.build(SMALL, {}), range(8)))
    compilations.reset_mock()
    assert nvrtc.build(SMALL, {}) == code
    assert not compilations.called
    assert len(list(nvrtc.cache_folder().iterdir())) == 1


def test_without_nvrtc_a_warning_says_why(monkeypatch):
    monkeypatch.setattr(availability, "INTERPRETING", False)
    monkeypatch.setattr(devices, "gpu", lambda device: devices.Gpu(90, 132, 32, 227 * 1024))
    monkeypatch.setattr(nvrtc, "_call", mock.Mock(side_effect=ImportError("no bindings")))
    with pytest.warns(RuntimeWarning, match="slower Triton GEMM.*no bindings"):
        assert "NVRTC" in availability.problem.__wrapped__(0)
