"""Loading and starting a compiled kernel through the CUDA driver. ctypes costs the host less than its bindings do."""

import ctypes
import functools
import struct
import threading
from typing import Any

import torch

from fusewire.runtime.internals import current_device, current_stream

TENSOR_MAP_BYTES = 128
# From cuda.h.
_MOST_DYNAMIC_SHARED_MEMORY, _PROGRAMMATIC_STREAM_SERIALIZATION, _PROMOTE_256_BYTES = 8, 6, 3
_SWIZZLES = {64: 2, 128: 3}
_LAUNCH_CONFIG = struct.Struct("7IPPI4x")
# The kernel may start while the one before it ends, and waits for that one before it touches memory.
_OVERLAP = (ctypes.c_uint64 * 9)(_PROGRAMMATIC_STREAM_SERIALIZATION, 1)


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


@functools.cache
def _library() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    if not _thread.has_context:
        _thread.has_context = True
        _bind_context()
    if status := getattr(_library(), name)(*arguments):
        _library().cuGetErrorName(status, ctypes.byref(text := ctypes.c_char_p()))
        raise RuntimeError(f"{name} failed with {(text.value or b'an unknown error').decode()}")


def _bind_context() -> None:
    """A thread has no context before its first call of CUDA's runtime."""
    _call("cuCtxGetCurrent", ctypes.byref(context := ctypes.c_void_p()))
    if not context:
        _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), current_device())
        _call("cuCtxSetCurrent", context)


def load(code: bytes, name: str, device: int, shared_bytes: int) -> Any:
    module, function = ctypes.c_void_p(), ctypes.c_void_p()
    with torch.cuda.device(device):
        _call("cuModuleLoadData", ctypes.byref(module), code)
        _call("cuModuleGetFunction", ctypes.byref(function), module, name.encode())
        _call("cuFuncSetAttribute", function, _MOST_DYNAMIC_SHARED_MEMORY, shared_bytes)
    return function


def launch(function: Any, device: int, blocks: int, threads: int, shared_bytes: int, argument: bytes) -> None:
    """Start a kernel of one argument on the current stream of GPU `device`."""
    if device != current_device():
        with torch.cuda.device(device):
            return launch(function, device, blocks, threads, shared_bytes, argument)
    sizes = blocks, 1, 1, threads, 1, 1, shared_bytes
    config = _LAUNCH_CONFIG.pack(*sizes, current_stream(device), ctypes.addressof(_OVERLAP), 1)
    _call("cuLaunchKernelEx", config, function, ctypes.byref(ctypes.c_char_p(argument)), None)


@functools.lru_cache(4096)
def tensor_map(address: int, sizes: tuple[int, ...], strides: tuple[int, ...], width: int, height: int) -> bytes:
    """For the copy engine: four dimensions of bytes, innermost first, and its swizzled box. torch reuses addresses."""
    memory = ctypes.create_string_buffer(2 * TENSOR_MAP_BYTES)
    aligned = ctypes.addressof(memory) + -ctypes.addressof(memory) % TENSOR_MAP_BYTES
    shape = struct.pack("4Q", *sizes), struct.pack("3Q", *strides)
    box = struct.pack("4I", width, height, 1, 1), struct.pack("4I", 1, 1, 1, 1)
    options = 0, _SWIZZLES[width], _PROMOTE_256_BYTES, 0
    _call("cuTensorMapEncodeTiled", ctypes.c_void_p(aligned), 0, 4, ctypes.c_void_p(address), *shape, *box, *options)
    return ctypes.string_at(aligned, TENSOR_MAP_BYTES)
