"""Keeping what autograd nodes have saved in pinned host memory, between their forward and their backward.

Copies run on a side stream. The main stream waits for a copy before it lets go of either end, so the allocator can hand
that memory out again at once.
"""

import functools
import os
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from fusewire.runtime import memory

# torch rounds pinned memory up to powers of two. Pieces of one size waste little, and serve batches of any length.
_PIECE_BYTES = 2**25
# Seeds and the like are not worth a copy.
_LEAST_BYTES = 2**10


def can_offload(device: torch.device) -> bool:
    return device.type == "cuda"


class _Pinned:
    """torch keeps the pinned memory that is freed, so only a new peak takes more from the host."""

    now = peak = 0

    @classmethod
    def count(cls, nbytes: int) -> None:
        cls.now += nbytes
        cls.peak = max(cls.peak, cls.now)


def room_on_host() -> float:
    """The ranks of one machine share it."""
    return (
        memory.free_bytes(torch.device("cpu")) / int(os.environ.get("LOCAL_WORLD_SIZE", 1)) + _Pinned.peak - _Pinned.now
    )


def shortage(needed: float) -> torch.OutOfMemoryError:
    return torch.OutOfMemoryError(
        f"offloading needs {_size(needed)} of pinned host memory, and the host has {_size(room_on_host())} free beside"
        f" the {_size(_Pinned.now)} that are offloaded already: use fewer tokens in a batch, or pass offload=False"
    )


def _size(nbytes: float) -> str:
    power = 3 if nbytes >= 2**30 else 2 if nbytes >= 2**20 else 1
    return f"{nbytes / 1024**power:.1f} {'KMG'[power - 1]}iB"


@functools.cache
def _side_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else torch.cpu.Stream()


def _pieces(tensor: Tensor) -> tuple[Tensor, ...]:
    return tensor.view(-1).view(torch.uint8).split(_PIECE_BYTES)


class _Parked:
    """One saved tensor. It is on the device until `leave`, and again from `fetch` until autograd has unpacked it."""

    def __init__(self, tensor: Tensor) -> None:
        self._copied: Any = None
        self._tensor: Tensor | None = tensor.detach()
        self._shape, self._dtype, self._device = tensor.shape, tensor.dtype, tensor.device
        self._streams = torch.get_device_module(tensor.device)
        self._version, self._has_left = tensor._version, False
        # How often its node has saved it, and how many of those have yet to be unpacked.
        self.slots = self._unread = 0
        is_pinned = tensor.is_cuda
        try:
            self._host = [torch.empty_like(each, device="cpu", pin_memory=is_pinned) for each in _pieces(self._tensor)]
        except RuntimeError as error:
            raise shortage(tensor.nbytes) from error
        _Pinned.count(tensor.nbytes)
        weakref.finalize(self, _Pinned.count, -tensor.nbytes)
        self._copy(self._host, _pieces(self._tensor))

    def _copy(self, targets: Collection[Tensor], sources: Collection[Tensor]) -> None:
        self._main, side = self._streams.current_stream(self._device), _side_stream(self._device)
        side.wait_stream(self._main)
        try:
            with self._streams.stream(side):
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=True)
        finally:
            self._copied = side.record_event()

    def _wait(self) -> None:
        if self._copied is not None:
            self._main.wait_event(self._copied)
            self._copied = None

    def __del__(self) -> None:
        self._wait()

    @property
    def _is_spoilt(self) -> bool:
        return not self._has_left and self._tensor is not None and self._tensor._version != self._version

    def leave(self) -> None:
        self._wait()
        if not self._is_spoilt:
            self._tensor, self._has_left = None, True

    def fetch(self) -> None:
        if self._tensor is None:
            self._tensor, self._unread = torch.empty(self._shape, dtype=self._dtype, device=self._device), self.slots
            self._copy(_pieces(self._tensor), self._host)

    def unpack(self) -> Tensor:
        if self._is_spoilt:
            raise RuntimeError("a block's input is needed for backward, and has been modified by an inplace operation")
        self.fetch()
        self._wait()
        tensor, self._unread = self._tensor, self._unread - 1
        if self._has_left and self._unread <= 0:
            self._tensor = None
        assert tensor is not None
        return tensor


class Offloader:
    """Serves the nodes of one forward pass, in their order. The last one's tensors stay on the device too."""

    def __init__(self) -> None:
        self._last: list[_Parked] = []

    def add(self, node: Any, staying: Collection[Tensor | None]) -> None:
        """After a custom function's forward. Its copies run beside the next node's, and come back beside that too."""
        for each in self._last:
            each.leave()
        parked: dict[int, _Parked] = {}
        others = set(map(id, staying))
        for slot, tensor in zip(node._raw_saved_tensors, node.saved_tensors, strict=True):
            if tensor is not None and id(tensor) not in others and _is_worth_parking(tensor):
                own = parked[id(tensor)] = parked.get(id(tensor)) or _Parked(tensor)
                own.slots += 1
                slot.register_hooks(_handing_over(own), _Parked.unpack)
        # Only the saved tensors own them, so backward frees each as usual.
        wanted = [weakref.ref(each) for each in (*parked.values(), *self._last)]
        node.register_prehook(functools.partial(_fetch, wanted))
        self._last = list(parked.values())


def _handing_over(parked: _Parked) -> Any:
    """A pack hook that does not keep what it returns."""
    held = [parked]
    return lambda tensor: held.pop()


def _is_worth_parking(tensor: Tensor) -> bool:
    return can_offload(tensor.device) and tensor.nbytes >= _LEAST_BYTES and tensor.is_contiguous()


def _fetch(wanted: list[weakref.ref[_Parked]], gradients: object) -> None:
    for reference in wanted:
        if (parked := reference()) is not None:
            parked.fetch()
