"""Tables of pointers and sizes on the device.

A table is found by its contents, so it cannot be stale. Each upload has a pinned buffer of its own, which
torch recycles only after the copy: the host may run any number of steps ahead.
"""

import functools
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# The elements that one program works on.
CHUNK = 8192
_MOST_TABLES = 64

_lock = threading.Lock()
_recent: OrderedDict[tuple[object, ...], Tensor] = OrderedDict()
# A CUDA graph replays with the addresses that it captured, and never says when it is done with them.
_captured: list[Tensor] = []


class Layout(NamedTuple):
    """`table` holds each tensor's size, each tensor's first chunk, and each chunk's tensor."""

    table: Tensor
    tensors: int
    chunks: int


def pack(numbers: Iterable[int]) -> bytes:
    return array("q", list(numbers)).tobytes()


class Packed(list[Tensor]):
    """Tensors whose sizes are known, for one step's use, so that several launches read each address once."""

    def __init__(self, tensors: Sequence[Tensor], sizes: bytes) -> None:
        super().__init__(tensors)
        self.sizes = sizes

    @functools.cached_property
    def table(self) -> Tensor:
        return _pointers(self)


def _from_bytes(packed: bytes) -> Tensor:
    return torch.frombuffer(bytearray(packed), dtype=torch.int64)


def _cached(device: torch.device, packed: bytes, build: Callable[[bytes], Tensor]) -> Tensor:
    on_gpu = device.type == "cuda"
    capturing = on_gpu and torch.cuda.is_current_stream_capturing()
    # Per stream, since an upload is ordered on one only.
    key = (device, on_gpu and torch.cuda.current_stream(device).stream_id, build, packed)
    with _lock:
        table = _recent.pop(key, None)
        if table is None:
            table = build(packed)
            if on_gpu:
                pinned = table.pin_memory()
                table = pinned.to(device, non_blocking=True)
                if capturing:  # The copy runs on replay only, so no other call may count on it.
                    _captured.extend((pinned, table))
                    return table
        _recent[key] = table
        if capturing:
            _captured.append(table)
        if len(_recent) > _MOST_TABLES:
            _recent.popitem(last=False)
    return table


def upload(device: torch.device, packed: bytes) -> Tensor:
    return _cached(device, packed, _from_bytes)


def _pointers(tensors: Sequence[Tensor]) -> Tensor:
    return upload(tensors[0].device, pack(map(Tensor.data_ptr, tensors)))


def pointers(tensors: Sequence[Tensor]) -> Tensor:
    return tensors.table if isinstance(tensors, Packed) else _pointers(tensors)


def _layout_table(packed: bytes) -> Tensor:
    sizes = _from_bytes(packed)
    chunks = (sizes + CHUNK - 1) // CHUNK
    return torch.cat([sizes, chunks.cumsum(0) - chunks, torch.repeat_interleave(chunks)])


def layout(device: torch.device, packed_sizes: bytes) -> Layout:
    table, count = _cached(device, packed_sizes, _layout_table), len(packed_sizes) // 8
    return Layout(table, count, len(table) - 2 * count)


def layout_of(tensors: Sequence[Tensor]) -> Layout:
    return layout(tensors[0].device, tensors.sizes if isinstance(tensors, Packed) else pack(map(Tensor.numel, tensors)))
