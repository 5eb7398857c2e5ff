"""Cached Triton launches. Everything that leans on Triton's internals is in this file."""

import dataclasses
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from math import gcd
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.runtime import build
from triton.tools.tensor_descriptor import TensorDescriptor

from fusewire.runtime import warmup
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.internals import current_device, current_stream

# For these releases the arguments of the launcher in C are known. Others are started through its Python wrapper.
_RELEASE = tuple(map(int, triton.__version__.split(".")[:2]))
_KNOWN_LAUNCHER = (3, 6) <= _RELEASE <= (3, 9) and not torch.version.hip


class _Thread(threading.local):
    has_context = False


_thread = _Thread()
_loading, _load_module = threading.Lock(), getattr(build, "_load_module_from_path", None)


def _load_module_apart(name: str, path: str) -> Any:
    """Triton 3.6 gives all its launchers one name, and Python reloads such a module into the last one of that name.

    Kernels that compile side by side would now and then end up with each other's launchers.
    """
    with _loading:
        module = _load_module(name, path)  # type: ignore[misc]
        sys.modules.pop(name, None)
    return module


if _load_module is not None:
    build._load_module_from_path = _load_module_apart


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` for a kernel that `Launch` starts.

    Its arguments are pointers, then any tensor descriptors, scalars annotated with a Triton dtype, and constants.
    No scalar specialises, so a new row count never compiles anything.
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


class Described(NamedTuple):
    """A descriptor argument, for the aligned matrix with adjacent columns at this place among a launch's tensors."""

    place: int
    stride: int
    block: list[int]


class _Direct(NamedTuple):
    run: Callable[..., None]
    # The launcher's arguments between the stream and the kernel's own.
    settings: tuple[Any, ...]
    # From the tensors, the descriptors as `run` takes them.
    describe: Callable[[Sequence[Any]], list[Any]]
    # Whether `run` takes the kernel's arguments as one tuple, as from Triton 3.7 on.
    packs: bool = False


class Launch:
    """A kernel with its constants and compiler options fixed, started without Triton's argument binding."""

    def __init__(
        self, kernel: Any, *constants: object, described: Sequence[Described | None] = (), **options: Any
    ) -> None:
        self.kernel = kernel
        self.constants = tuple(_Bundle(c) if dataclasses.is_dataclass(c) else c for c in constants)
        # Triton 3.9 warns that it will stop fusing multiplies with adds unless asked.
        self.options = {"enable_fp_fusion": True, **options}
        # Another plan for the same arguments. It is compiled with this one, so that no later call has to wait.
        self.alternative: Launch | None = None
        self._described = described
        self._compiled: dict[tuple[object, ...], _Direct | None] = {}
        self._compiling: dict[tuple[object, ...], Any] = {}

    def __call__(self, device: int, programs: int, tensors: Sequence[torch.Tensor | None], *scalars: object) -> None:
        """Start `programs` programs on the current stream of GPU `device`."""
        if INTERPRETING:
            self._through_triton(programs, tensors, scalars)
            return
        if device != current_device():
            with torch.cuda.device(device):
                self(device, programs, tensors, *scalars)
            return

        # Triton compiles per dtype and per 16-byte alignment of each pointer.
        pointers = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        key: tuple[object, ...] = (device, *[None if tensor is None else tensor.dtype for tensor in tensors])
        if gcd(16, *pointers) != 16:
            key += tuple(pointer % 16 == 0 for pointer in pointers)

        if key not in self._compiled:
            self._start_compiling(key, device, tensors, scalars)
        if warmup.rehearsal.is_on:
            return
        if self._described and not _thread.has_context:
            # Encoding a descriptor needs the thread to have a CUDA context, which its first launch gives it.
            torch.ones(1, device=device)
            _thread.has_context = True
        direct = self._compiled.get(key)
        if direct is not None:
            run, settings, describe, packs = direct
            try:
                if self._described:
                    pointers += describe(tensors)
                if packs:
                    run(programs, 1, 1, current_stream(device), *settings, (*pointers, *scalars, *self.constants))
                else:
                    run(programs, 1, 1, current_stream(device), *settings, *pointers, *scalars, *self.constants)
                return
            except TypeError:  # This Triton's launcher takes other arguments, and has launched nothing.
                self._compiled[key] = None
        warmup.wait_for(self._compiling[key])
        compiled = self._through_triton(programs, tensors, scalars)
        if key not in self._compiled:
            self._compiled[key] = self._direct(compiled, tensors)
            if self.alternative is not None:
                self.alternative(device, 0, tensors, *scalars)

    def _start_compiling(self, key: Any, device: int, tensors: Sequence[Any], scalars: Sequence[object]) -> None:
        if key in self._compiling:
            return
        # Stand-ins of the same dtype and alignment, so that the job holds no memory of the GPU.
        stand_ins = [
            None if t is None else torch.empty((1, 17), dtype=t.dtype, device="cpu")[:, int(t.data_ptr() % 16 > 0) :]
            for t in tensors
        ]
        arguments = self.arguments(stand_ins, scalars)
        self.kernel.device_caches[device]  # Made on first use, which two threads must not do at once.

        def compile_kernel() -> object:
            with torch.cuda.device(device):
                return self.kernel.warmup(*arguments, grid=(1,), **self.options).run  # Asking for `run` loads it.

        self._compiling[key] = warmup.start(compile_kernel)
        if self.alternative is not None:
            self.alternative._start_compiling(key, device, tensors, scalars)

    def arguments(self, tensors: Sequence[Any], scalars: Sequence[object]) -> tuple[object, ...]:
        """The kernel's arguments, as Triton takes them."""
        return *tensors, *self._descriptors(tensors), *scalars, *self.constants

    def _through_triton(self, programs: int, tensors: Sequence[object], scalars: Sequence[object]) -> Any:
        return self.kernel[(programs,)](*self.arguments(tensors, scalars), **self.options)

    def _descriptors(self, tensors: Sequence[Any]) -> list[Any]:
        return [
            None
            if d is None or (matrix := tensors[d.place]) is None
            else TensorDescriptor(matrix, list(matrix.shape), [d.stride, 1], d.block)
            for d in self._described
        ]

    def _direct(self, compiled: Any, tensors: Sequence[Any]) -> _Direct | None:
        try:
            run, function, rest = compiled.run, compiled.function, (compiled.packed_metadata, None, None, None)
            needs_more = run.global_scratch_size or run.profile_scratch_size if _KNOWN_LAUNCHER else True
            if needs_more or getattr(run, "gsan_enabled", False):
                return _Direct(run, (function, *rest), self._descriptors)
            # The launcher's Python wrappers only allocate scratch memory and encode descriptors.
            packs, flags = _RELEASE >= (3, 7), (function, run.launch_cooperative_grid, run.launch_pdl)
            settings = (
                (*flags, *rest, None, None, run.arg_annotations, run.kernel_signature)
                if packs
                else (*flags, None, None, *rest)
            )
            formats = compiled.metadata.tensordesc_meta
            if not formats:
                return _Direct(run.launch, settings, self._descriptors, packs)
            given = [d if d is not None and tensors[d.place] is not None else None for d in self._described]
            launcher = inspect.getclosurevars(run.launch).nonlocals["launcher"]
            return _Direct(launcher, settings, _encoder(given, formats), packs)
        except (AttributeError, KeyError):
            return None


def _encoder(described: Sequence[Described | None], formats: Sequence[Any]) -> Callable[[Sequence[Any]], list[Any]]:
    """Each descriptor becomes the copy engine's map, the shape and the strides."""
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST as host_types

    utils = triton.runtime.driver.active.utils
    fill = utils.fill_tma_descriptor_tiled if _RELEASE >= (3, 7) else utils.fill_tma_descriptor
    layouts = ((f["swizzle"], f["elem_size"], host_types[f["elem_type"]], f["block_size"]) for f in formats)
    steps = [None if d is None else (d.place, (d.stride, 1), next(layouts)) for d in described]

    def encode(tensors: Sequence[Any]) -> list[Any]:
        arguments: list[Any] = []
        for step in steps:
            if step is None:
                arguments.append(None)
            else:
                place, strides, layout = step
                matrix = tensors[place]
                shape = matrix.shape
                arguments += (fill(matrix.data_ptr(), *layout, shape, strides, 0), *shape, *strides)
        return arguments

    return encode
