"""Replaying pure functions of tensors from CUDA graphs."""

import functools
import operator
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.runtime.internals import borrow_storage, current_stream

_MOST_GRAPHS = 4096
Function = Callable[..., tuple[Sequence[Tensor], Any]]


class _Graph(NamedTuple):
    graph: Any
    inputs: list[Tensor]
    outputs: list[Tensor]
    note: Any


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without a claim on it."""
    storage = tensor.untyped_storage()
    memory = borrow_storage(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


class Graphs:
    """The graphs of one model. They own neither inputs nor outputs, so one small pool serves them all."""

    def __init__(self) -> None:
        # How many calls were "replayed", "captured" and "launched" one by one, and why capturing has stopped.
        self.counts: Counter[str] = Counter()
        self.refusal: str | None = None
        self.release()

    def release(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}
        self._seen: set[Hashable] = set()
        self._pools: dict[Any, Any] = {}
        # By their shapes: copies of tensors that many graphs read, and the tensors that they were last filled from.
        self._shared: dict[Hashable, tuple[list[Tensor], Sequence[Tensor]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Graphs, ()

    def run(
        self,
        key: Hashable,
        function: Function,
        first: Callable[..., Tensor],
        others: list[Tensor],
        shared: Sequence[Tensor],
    ) -> tuple[Sequence[Tensor], Any]:
        """`function(first(), *others, *shared)` gives tensors, which last only until the next call, and a note on them.

        `first(out)` writes into a graph's own memory. `shared` are small tensors that many calls in a row read.
        `key` stands for all else that the function depends on. Its first call is launched, which compiles its kernels.
        """
        stream = _current_stream(shared[0].device)
        graph = self._graphs.get(key := (key, stream))
        if graph is not None:
            self.counts["replayed"] += 1
            self._share(shared, stream)
        elif (
            key in self._seen
            and self.refusal is None
            and (graph := self._captured(function, [first(), *others], shared, stream))
        ):
            self._graphs[key] = graph
            self.counts["captured"] += 1
            if len(self._graphs) == _MOST_GRAPHS:
                self.refusal = f"{_MOST_GRAPHS} graphs have been captured, which is the limit"
        else:
            if len(self._seen) == _MOST_GRAPHS:
                self._seen.clear()
            self._seen.add(key)
            self.counts["launched"] += 1
            return function(first(), *others, *shared)
        first(graph.inputs[0])
        for own, tensor in zip(graph.inputs[1:], others, strict=True):
            own.copy_(tensor)
        graph.graph.replay()
        return graph.outputs, graph.note

    def _share(self, tensors: Sequence[Tensor], stream: Any) -> list[Tensor]:
        key = stream, *[(tensor.shape, tensor.dtype) for tensor in tensors]
        copies, sources = self._shared.get(key) or (list(map(torch.empty_like, tensors)), ())
        if not sources or any(map(operator.is_not, sources, tensors)):
            torch._foreach_copy_(copies, list(tensors))
            self._shared[key] = copies, tensors
        return copies

    def _captured(
        self, function: Function, inputs: Sequence[Tensor], shared: Sequence[Tensor], stream: Any
    ) -> _Graph | None:
        _all_graphs().add(self)
        if stream not in self._pools:
            self._pools[stream] = torch.cuda.graph_pool_handle()
        try:
            copies = self._share(shared, stream)
            return _capture(lambda *own: function(*own, *copies), inputs, self._pools[stream])
        except RuntimeError as error:  # Running out of memory is one.
            self.refusal = f"a capture failed: {str(error).partition(chr(10))[0]}"
        self.release()
        warnings.warn(f"fusewire goes on without CUDA graphs, since {self.refusal}", stacklevel=2)
        return None


def _current_stream(device: torch.device) -> Any:
    return device, current_stream(device.index)


def _capture(function: Function, inputs: Sequence[Tensor], pool: Any) -> _Graph:
    device, graph = inputs[0].device, torch.cuda.CUDAGraph()
    outer, stream = torch.cuda.current_stream(device), _capture_stream(device, threading.get_ident())
    stream.wait_stream(outer)  # Beginning a capture resets the generator's offset, which a running graph may yet read.
    try:
        with torch.cuda.device(device), torch.cuda.stream(stream):
            # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
            graph.capture_begin(pool, capture_error_mode="relaxed")
            try:
                own = [torch.empty_like(tensor) for tensor in inputs]
                outputs, note = function(*own)
            finally:
                graph.capture_end()
    finally:
        outer.wait_stream(stream)
    return _Graph(graph, list(map(_borrowed, own)), list(map(_borrowed, outputs)), note)


@functools.cache
def _capture_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    """cuBLAS allocates a workspace for each thread and stream, which must not come from a pool that is released."""
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        x = torch.zeros(16, 16, dtype=torch.float16, device=device)
        torch.addmm(x[0], x @ x, x)
    return stream


@functools.cache
def _all_graphs() -> weakref.WeakSet[Graphs]:
    """Any allocation that fails releases them all, so that the caller's next try has their memory."""
    every: weakref.WeakSet[Graphs] = weakref.WeakSet()

    def release(*failure: int) -> None:
        for graphs in every:
            graphs.release()

    torch._C._cuda_attach_out_of_memory_observer(release)  # type: ignore[attr-defined]
    return every
