"""Running Hopper's GEMM on a model of the GPU, which takes CPU tensors."""

import ctypes
import functools
import struct
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

from fusewire.kernels.cuda import availability, launch, source

_ENTRY = """
static Arguments arguments;
extern "C" bool launch(int blocks, const char* bytes, int size) {
  memcpy(&arguments, bytes, sizeof arguments);
  return size == sizeof arguments && model::run(blocks, [] { hopper_gemm(arguments), model::self->has_ended = true; });
}
"""


@functools.cache
def _library(text):
    files = source.headers() | {"ptx.cuh": Path(__file__).with_name("hopper_model.cuh").read_text()}
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files | {"kernel.cpp": text + _ENTRY}).items():
            Path(folder, name).write_text(content)
        # Without unique symbols, which would make all the libraries share one model.
        flags = ["-std=c++17", "-O1", "-fno-strict-aliasing", "-fno-gnu-unique", "-shared", "-fPIC", "-Wno-psabi"]
        subprocess.run(["g++", *flags, "kernel.cpp", "-o", "kernel.so"], cwd=folder, check=True)
        library = ctypes.CDLL(f"{folder}/kernel.so")
    library.launch.restype = ctypes.c_bool
    return library


def _launch(text, device, blocks, threads, shared_bytes, arguments):
    assert _library(text).launch(blocks, arguments, len(arguments)), "the kernel did not end cleanly"


def _tensor_map(address, sizes, strides, width, height):
    """With the driver's rules."""
    assert all(value % 16 == 0 for value in (address, *strides))
    assert all(0 < size <= 2**32 for size in sizes)
    assert all(0 < stride < 2**40 for stride in strides)
    assert 0 < height <= 256
    return struct.pack("10Q48x", address, *sizes, *strides, width, height)


def use_the_model(monkeypatch):
    """A kernel's source then stands for its machine code."""
    monkeypatch.setattr(availability, "problem", lambda device: None)
    monkeypatch.setattr(launch, "_plan", launch._plan.__wrapped__)
    monkeypatch.setattr(launch, "_kernel", launch.Kernel)
    monkeypatch.setattr(launch, "nvrtc", SimpleNamespace(build=lambda text, headers: text))
    model = SimpleNamespace(load=lambda text, *rest: text, launch=_launch, tensor_map=_tensor_map)
    monkeypatch.setattr(launch, "driver", model)
