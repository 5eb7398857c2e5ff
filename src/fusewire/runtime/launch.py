"""Cached Triton launches. Everything that leans on Triton's internals is in this file."""

import dataclasses
import inspect
from collections.abc import Callable, Sequence
from math import gcd
from typing import Any

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fusewire.runtime.backends import INTERPRETING

_KNOWN_LAUNCHER = triton.__version__.startswith("3.6.") and not torch.version.hip
_current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
_current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that `Launch` starts.

    Its arguments are pointers, then any tensor descriptors, scalars annotated with a Triton dtype, and constants.
    No scalar
    specialises, so a new row count never compiles anything.
    """
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(function, do_not_specialize=[p.name for p in parameters if isinstance(p.annotation, tl.dtype)])


class _Bundle:
    """A frozen dataclass as one kernel constant, whose fields and properties are constants in turn."""

    def __init__(self, source: Any) -> None:
        self._source = source
        for name in dir(source):
            if not name.startswith("_"):
                setattr(self, name, tl.constexpr(getattr(source, name)))

    def __repr__(self) -> str:  # Triton keys its caches on this.
        return "_".join(map(str, (type(self._source).__name__, *dataclasses.astuple(self._source))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Bundle) and self._source == other._source

    def __hash__(self) -> int:
        return hash(self._source)


class Launch:
    """A kernel with its constants and compiler options fixed, started without Triton's argument binding."""

    def __init__(self, kernel: Any, *constants: object, **options: object) -> None:
        self.kernel = kernel
        self.constants = tuple(_Bundle(c) if dataclasses.is_dataclass(c) else c for c in constants)
        self.options = options
        self._compiled: dict[tuple[object, ...], tuple[Any, tuple[Any, ...]] | None] = {}

    def __call__(self, device: int, programs: int, tensors: Sequence[torch.Tensor | None], *scalars: object) -> None:
        """Start `programs` programs on the current stream of GPU `device`."""
        if INTERPRETING:
            self._through_triton(programs, tensors, scalars)
            return
        if device != _current_device():
            with torch.cuda.device(device):
                self(device, programs, tensors, *scalars)
            return

        # Triton compiles per dtype and per 16-byte alignment of each pointer.
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        key: tuple[object, ...] = (device, *[None if tensor is None else tensor.dtype for tensor in tensors])
        if gcd(16, *pointers) != 16:
            key += tuple(pointer % 16 == 0 for pointer in pointers)

        direct = self._compiled.get(key)
        if direct is not None:
            run, settings = direct
            try:
                run(programs, 1, 1, _current_stream(device), *settings, *pointers, *scalars, *self.constants)
                return
            except TypeError:  # This Triton's launcher takes other arguments, and has launched nothing.
                self._compiled[key] = None
        compiled = self._through_triton(programs, tensors, scalars)
        if key not in self._compiled:
            self._compiled[key] = _launcher_of(compiled)

    def _through_triton(self, programs: int, tensors: Sequence[object], scalars: Sequence[object]) -> Any:
        return self.kernel[(programs,)](*tensors, *scalars, *self.constants, **self.options)


def _launcher_of(compiled: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """A compiled kernel's launcher, and its arguments between the stream and the kernel's own."""
    try:
        run, function, rest = compiled.run, compiled.function, (compiled.packed_metadata, None, None, None)
        if _KNOWN_LAUNCHER and not run.global_scratch_size and not run.profile_scratch_size:
            # The launcher's Python wrapper only allocates scratch memory.
            return run.launch, (function, run.launch_cooperative_grid, run.launch_pdl, None, None, *rest)
        return run, (function, *rest)
    except AttributeError:
        return None


def describe(matrix: torch.Tensor, stride: int, block: list[int]) -> TensorDescriptor:
    """A descriptor of an aligned matrix with adjacent columns."""
    if not _KNOWN_LAUNCHER:
        return TensorDescriptor(matrix, list(matrix.shape), [stride, 1], block)
    # Its constructor's checks would cost more than the launch.
    descriptor = object.__new__(TensorDescriptor)
    vars(descriptor).update(
        base=matrix, shape=list(matrix.shape), strides=[stride, 1], block_shape=block, padding="zero"
    )
    return descriptor
