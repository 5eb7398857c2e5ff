"""Checks the direct launch against Triton's own Python wrapper, with a recorder in place of the launcher in C."""

from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.nvidia import driver as nvidia

import fusewire as fw
from fusewire.runtime import launch as launching
from tests.support import offline


def as_pointers(value):
    if isinstance(value, (tuple, list)):
        return [as_pointers(item) for item in value]
    return value.data_ptr() if isinstance(value, torch.Tensor) else value


def check(launch, tensors, scalars):
    kernel, calls = launch.kernel.warmup(*launch.arguments(tensors, scalars), grid=(1,), **launch.options), []

    def record(*arguments):
        calls.append(as_pointers(arguments))

    utils = triton.runtime.driver.active.utils
    utils.launch = record
    utils.fill_tma_descriptor = utils.fill_tma_descriptor_tiled = lambda *arguments: arguments
    with (
        mock.patch.object(nvidia, "compile_module_from_src", return_value=SimpleNamespace(launch=record), create=True),
        mock.patch.object(nvidia, "library_dirs", list),
        mock.patch.object(nvidia, "PyKernelArg", dict, create=True),
    ):
        run = nvidia.CudaLauncher(kernel.src, kernel.metadata)
    # The launcher in C reads nothing from an absent tensor's place, for which we pass 0.
    given = [0 if tensor is None else tensor for tensor in tensors] + list(
        launch.arguments(tensors, scalars)[len(tensors) :]
    )
    run(3, 1, 1, "stream", "function", kernel.packed_metadata, None, None, None, *given)

    compiled = SimpleNamespace(
        run=run, function="function", packed_metadata=kernel.packed_metadata, metadata=kernel.metadata
    )
    direct = launch._direct(compiled, tensors)
    assert direct.run is record, "the launch goes through Triton's wrapper"
    with (
        mock.patch.object(launch, "_compiled", mock.MagicMock(get=lambda key: direct, __contains__=lambda *_: True)),
        mock.patch.object(launching, "_thread", SimpleNamespace(has_context=True)),
        mock.patch.object(launching, "current_device", return_value=0),
        mock.patch.object(launching, "current_stream", return_value="stream"),
    ):
        REAL_CALL(launch, 0, 3, tensors, *scalars)
    assert calls[0] == calls[1], calls
    return bool(kernel.metadata.tensordesc_meta)


REAL_CALL = launching.Launch.__call__

if __name__ == "__main__":
    has_descriptors = []
    with offline.compiling_for("sm_90"):
        launching.Launch.__call__ = lambda launch, _, __, tensors, *scalars: has_descriptors.append(
            check(launch, tensors, scalars)
        )
        x = torch.zeros(32, 64, dtype=torch.float16, requires_grad=True)
        fw.rms_norm(x, 64)
        fw.linear_gelu(x, x)
    assert has_descriptors == [False, True]
