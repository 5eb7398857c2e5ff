"""What `make test-gpu` checks and refuses. None of this needs a GPU."""

import fnmatch
import re
from pathlib import Path

import pytest
import torch

import fusewire as fw
from fusewire.quant import recipe
from fusewire.runtime import devices
from tests.support import gpu_choice, gpu_kernels, gpu_run, gpus
from tests.support.gpu_choice import REAL

H100 = devices.Gpu(90, 132, 32, 227 * 1024, has_descriptors=True)
ROPE, ON_HOPPER = "triton.rowwise.rope_kernels.rope", "triton.gemm.grouped._zero_if_unused"


@pytest.fixture
def on_an_h100(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(devices, "gpu", lambda index: H100)
    for name in ("_available", "_known_available"):  # So that they are put back.
        monkeypatch.setattr(recipe, name, getattr(recipe, name))


def faults(folder, gpu=H100, **launched):
    for name, kernels in launched.items():
        (folder / name).mkdir()
        (folder / name / "launched").write_text("\n".join(kernels))
    return gpu_run.faults_in(folder, {REAL: gpu} | gpus.OLDER)


@pytest.mark.parametrize("kernel", [ROPE, "hopper.gradient", "hopper.quick_gelu", "hopper.has_tail"])
def test_a_kernel_that_no_run_launched_is_named(kernel, tmp_path):
    assert faults(tmp_path, real=gpu_kernels.in_source() - {kernel}) == [f"never launched: {kernel}"]


def test_an_older_gpu_need_not_launch_hoppers_kernels(tmp_path):
    launched = {name for name in gpu_kernels.in_source() if not name.startswith("hopper")} - {ON_HOPPER}
    assert faults(tmp_path, gpus.OLDER["sm_86"], real=launched) == []


def test_a_run_that_leaves_its_gpus_paths_is_named(tmp_path):
    found = faults(tmp_path, real=gpu_kernels.in_source(), sm_86=[ROPE, ON_HOPPER])
    assert found == [f"launched as sm_86, which it does not serve: {ON_HOPPER}"]


def test_a_launch_is_reported_by_its_name_in_the_source(triton_backend, monkeypatch):
    launched = []
    gpu_kernels.watch(launched.append, monkeypatch)
    fw.rms_norm(torch.randn(8, 72, device=triton_backend.device), 72)
    assert set(launched) == {"triton.rowwise.norm_kernels.forward"} < gpu_kernels.in_source()


def test_the_choice_names_tests_that_exist():
    for line in {line for run in (REAL, *gpus.OLDER) for line in gpu_choice.lines(run) if line.pattern != "*"}:
        names = re.findall(r"def test_(\w+)", Path(gpu_choice.TESTS, line.file).read_text(encoding="utf-8"))
        assert fnmatch.filter(names, line.pattern.partition("[")[0]), f"no test matches {line}"


@pytest.mark.parametrize(
    ("name", "lacks", "precisions"), [("sm_86", {"fp8"}, (None, "int8")), ("sm_75", {"fp8", "int8", "graphs"}, (None,))]
)
def test_a_pretended_gpu_skips_and_refuses_what_it_lacks(name, lacks, precisions, on_an_h100):
    def skips(ability):
        try:
            gpus.require(ability)
        except pytest.skip.Exception:
            return True
        return False

    gpus.pretend_to_be(name)
    assert set(filter(skips, ("graphs", "int8", "fp8"))) == lacks
    assert recipe._known_available(0) == precisions


def test_a_gpu_never_pretends_to_be_a_newer_one(on_an_h100):
    gpus.pretend_to_be("sm_75")
    with pytest.raises(pytest.UsageError, match="no GPU newer than sm_86"):
        gpus.pretend_to_be("sm_86")


def test_without_a_gpu_it_refuses(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="sees no GPU"):
        gpu_run.main()
