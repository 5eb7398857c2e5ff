import os
import subprocess
import sys

import pytest
import torch

import fusewire as fw
from fusewire.runtime import backends


def run_python(code, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.run([sys.executable, "-c", code], env=inherited | environment, capture_output=True, text=True)


def test_forcing_nests_and_unwinds():
    with fw.backend("reference"):
        with pytest.raises(KeyError), fw.backend("triton"):
            raise KeyError
        assert backends.forced() == "reference"
    assert backends.forced() is None


def test_an_unknown_name():
    with pytest.raises(ValueError, match=r"name must be one of .*got 'cuda'"), fw.backend("cuda"):
        pass


def test_a_forced_back_end_that_cannot_serve_raises(kernels):
    with pytest.raises(RuntimeError, match="no float64 kernel"):
        fw.layer_norm(torch.zeros(4, dtype=torch.float64, device=kernels.device), 4)


@pytest.mark.parametrize(
    ("name", "message"), [("triton", "back end 'triton' cannot serve"), ("fast", "FUSEWIRE_BACKEND must be one of")]
)
def test_the_environment_forces_a_back_end(name, message):
    done = run_python("import torch, fusewire; fusewire.layer_norm(torch.zeros(4), 4)", FUSEWIRE_BACKEND=name)
    assert message in done.stderr


def test_a_tensor_subclass_takes_the_reference():
    class Tagged(torch.Tensor):
        pass

    x = torch.randn(2, 8, device="cuda" if torch.cuda.is_available() else "cpu")
    y = fw.rms_norm(x.as_subclass(Tagged), 8)
    assert type(y) is Tagged
    torch.testing.assert_close(y.as_subclass(torch.Tensor), fw.rms_norm(x, 8))


@pytest.mark.gpu
def test_a_gpu_trains_without_a_c_compiler():
    code = """
import torch, fusewire as fw
norm = fw.nn.RMSNorm(64).cuda()
norm(torch.ones(4, 64, device="cuda")).sum().backward()
fw.optim.AdamW(norm.parameters(), lr=0.5, weight_decay=0, max_grad_norm=1.0).step()
print(f"{norm.weight.mean():.3f}")
"""
    done = run_python(code, CC="no-such-compiler")
    assert done.stdout == "0.500\n", done.stderr
    assert done.stderr.count("needs a C compiler") == 1


@pytest.mark.gpu
def test_gpu_tensors_choose_triton_unasked():
    assert backends.choose(torch.zeros(1, device="cuda")) == "triton"
