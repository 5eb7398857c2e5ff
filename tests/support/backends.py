"""The back ends that this machine can test, and proof that their kernels ran."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch

from fusewire.runtime.backends import INTERPRETING

AVAILABLE = ["reference", *(["triton"] if importlib.util.find_spec("triton") else [])]


class Backend(contextlib.ExitStack):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.interpreted = name == "triton" and INTERPRETING
        self.device = "cuda" if name == "triton" and not INTERPRETING else "cpu"
        self.launches = []

    def __enter__(self):
        if self.name == "triton":
            from fusewire.runtime.launch import Launch

            start = Launch.__call__

            def counted(launch, *arguments):
                self.launches.append(launch)
                start(launch, *arguments)

            self.enter_context(mock.patch.object(Launch, "__call__", counted))
        return self

    def require(self, dtype):
        if self.interpreted and dtype is torch.bfloat16:
            pytest.skip("Triton's interpreter rounds bfloat16 wrongly")

    @contextlib.contextmanager
    def proves_kernels_ran(self, at_least=1):
        before = len(self.launches)
        yield
        if self.name != "reference":
            assert len(self.launches) - before >= at_least
