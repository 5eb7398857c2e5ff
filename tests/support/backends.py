"""The back ends that this machine can test, and proof that their kernels ran."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch

from fusewire.kernels.cuda.launch import Kernel
from fusewire.runtime import native, warmup
from fusewire.runtime.backends import INTERPRETING

# The cpu back end goes by the name of each instruction set that it can use here.
NATIVE = [] if native.problem else native.allowed()
AVAILABLE = ["reference", *(["triton"] if importlib.util.find_spec("triton") else []), *NATIVE]
_QUESTIONS = ("has_vnni", "is_plain_norm", "prefer_huge_pages")


class _CountedKernels:
    def __init__(self, module, launches):
        self._module, self._launches = module, launches

    def __getattr__(self, name):
        if name not in _QUESTIONS:
            self._launches.append(name)
        return getattr(self._module, name)


class Backend(contextlib.ExitStack):
    def __init__(self, name):
        super().__init__()
        self.name = "cpu" if name in NATIVE else name
        self.instruction_set = name if name in NATIVE else None
        self.interpreted = name == "triton" and INTERPRETING
        self.device = "cuda" if name == "triton" and not INTERPRETING else "cpu"
        self.launches = []
        self.has_kernels = name != "reference"

    def __enter__(self):
        if self.name == "triton":
            from fusewire.runtime.launch import Launch

            start = Launch.__call__

            def counted(launch, *arguments):
                self.launches += [launch] * (not warmup.rehearsal.is_on)
                start(launch, *arguments)

            def counted_on_hopper(kernel, *arguments, start=Kernel.__call__):
                self.launches.append(kernel)
                start(kernel, *arguments)

            self.enter_context(mock.patch.object(Launch, "__call__", counted))
            self.enter_context(mock.patch.object(Kernel, "__call__", counted_on_hopper))
        elif self.name == "cpu":
            kernels = _CountedKernels(native.load(self.instruction_set), self.launches)
            self.enter_context(mock.patch.object(native, "kernels", kernels))
        return self

    @property
    def hopper_launches(self):
        return [launch for launch in self.launches if isinstance(launch, Kernel)]

    @property
    def triton_kernels(self):
        """The name of each Triton kernel that was launched."""
        return [launch.kernel.__name__ for launch in self.launches if hasattr(launch, "kernel")]

    def require(self, dtype):
        if self.interpreted and dtype is torch.bfloat16:
            pytest.skip("Triton's interpreter rounds bfloat16 wrongly")

    @contextlib.contextmanager
    def proves_kernels_ran(self, at_least=1, on_cpu=None):
        """`on_cpu` is the count for the cpu back end, where one call can do the work of several launches."""
        at_least = on_cpu if on_cpu is not None and self.name == "cpu" else at_least
        before = len(self.launches)
        yield
        if self.has_kernels:
            assert len(self.launches) - before >= at_least
