"""Which kernels load, and what happens without any."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from fusewire.runtime import backends, native

ROOT = Path(__file__).parents[3]


def test_the_kernels_are_built_and_chosen_unasked():
    if not native.allowed():
        pytest.skip("this processor has no instruction set that there are kernels for")
    assert native.problem is None
    assert backends.choose(torch.zeros(1)) == "cpu"
    assert backends.describe("cpu") == f"the cpu back end ({native.allowed()[0]})"


@pytest.mark.parametrize(
    ("capability", "cap", "expected"),
    [
        ("AVX512", "avx512", ["avx512", "avx2"]),
        ("AVX512", "avx2", ["avx2"]),
        ("AVX2", "avx512", ["avx2"]),
        ("AVX2", "neon", []),
        ("DEFAULT", "avx512", []),
    ],
)
def test_the_environment_caps_the_instruction_set(capability, cap, expected):
    with (
        mock.patch("platform.machine", return_value="x86_64"),
        mock.patch("torch.backends.cpu.get_cpu_capability", return_value=capability),
        mock.patch.object(native, "_CAP", cap),
    ):
        assert native.allowed() == expected


def test_an_unknown_cap():
    code = "import torch, fusewire; fusewire.layer_norm(torch.zeros(4), 4)"
    environment = os.environ | {"FUSEWIRE_CPU_ISA": "sse"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert "FUSEWIRE_CPU_ISA must be one of ('avx512', 'avx2', 'neon'), got 'sse'" in done.stderr


_WITHOUT_KERNELS = """
import sys, warnings, torch, fusewire as fw, fusewire.cli
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print(fw.layer_norm(torch.tensor([1.0, 3.0]), 2, eps=0).tolist(), fw.swiglu(torch.zeros(1), torch.ones(1)).item())
print(len(caught), caught[0].message)
sys.argv = ["fusewire", "info"]
fusewire.cli.main()
"""


@pytest.mark.skipif(not shutil.which("cmake") or not native.allowed(), reason="needs CMake, and AVX2 or NEON")
def test_without_a_compiler_it_installs_warns_once_and_says_why(tmp_path):
    pytest.importorskip("scikit_build_core")
    # By way of an sdist, which must hold all that the build reads.
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    done = subprocess.run(build, env=os.environ | {"CXX": "no-such-compiler"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")

    # -S keeps an editable install from taking over the import.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), *sys.path])}
    done = subprocess.run(
        [sys.executable, "-S", "-c", _WITHOUT_KERNELS], env=environment, capture_output=True, text=True
    )
    cause = "the C++ kernels were not built: no C++ compiler was found"
    assert done.stdout.startswith(f"[-1.0, 1.0] 0.0\n1 fusewire runs plain PyTorch on the CPU, because {cause}")
    assert f"uses the reference, in plain PyTorch: {cause}" in done.stdout
