"""Capturing CUDA graphs without disturbing the rest of the process: its generator, its allocator and its cuBLAS."""

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fusewire.runtime import memory
from fusewire.runtime.internals import borrow_storage, current_stream, stop_allocating_to_pool

Results = Sequence[Tensor | None]
# Takes inputs and weights, and yields the results of one graph after another: forward's, and then each of backward's.
Passes = Callable[[Sequence[Tensor], Sequence[Tensor]], Iterator[Results]]
# Before a capture of this size the allocator's cache is emptied, since it holds a launched step's activations.
_LARGE_BYTES = 2**30
# The expected bytes are rounded up. This share of them is all but sure to be used.
_SURE_SHARE = 0.75
# A pool grows by at least one of this many parts.
_GROWTH_PARTS = 4


class Graph(NamedTuple):
    replay: Callable[[], None]
    # They last only until the next replay in the same pool.
    results: Results


class Capture(NamedTuple):
    """Graphs that must be replayed in this order, with no other graph of their pool between them."""

    inputs: Sequence[Tensor]
    graphs: list[Graph]


class _Current(threading.local):
    pool: "Pool | None" = None


_current = _Current()
# The allocator keeps a pointer to a graph whose capture has failed.
_failed: list[torch.cuda.CUDAGraph] = []


def stream_of(device: torch.device) -> tuple[torch.device, int]:
    return device, current_stream(device.index)


def library_settings() -> tuple[object, ...]:
    """A graph keeps the library kernels that these settings of torch's chose."""
    cuda = torch.backends.cuda
    attention = cuda.cudnn_sdp_enabled(), cuda.mem_efficient_sdp_enabled()
    sums = cuda.matmul.allow_bf16_reduced_precision_reduction, cuda.matmul.allow_fp16_reduced_precision_reduction
    return cuda.matmul.fp32_precision, torch.are_deterministic_algorithms_enabled(), *attention, *sums


def why_impossible() -> str | None:
    is_caching = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") == "0"
    if is_caching and torch.cuda.get_allocator_backend() == "native":
        return None
    return "graphs need torch's own caching allocator"


def generator() -> torch.Generator | None:
    """Within a capture, the generator that random draws must use."""
    if _current.pool is None or not torch.cuda.is_current_stream_capturing():
        return None
    _current.pool.has_drawn = True
    return _current.pool.generator


def drawing(draws: bool) -> contextlib.AbstractContextManager[None]:
    """Around a function of torch's that `draws` from the default generator, and takes no other."""
    own = generator() if draws else None
    return contextlib.nullcontext() if own is None else _as_default(own)


class Pool:
    """Memory that several captures share, for replays on one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._handle = device, torch.cuda.graph_pool_handle()
        # A generator is of no use to other threads while it is captured, so the graphs have one of their own.
        self.generator, self.has_drawn = torch.Generator(device), False
        self.nbytes = self._reserved = 0

    def capture(
        self,
        passes: Passes,
        count: int,
        inputs: Sequence[Tensor],
        weights: Sequence[Tensor],
        expected_bytes: int,
        has_other_sizes: bool,
    ) -> Capture:
        """The first `count` passes, on inputs like these. After a failure this pool must not be used again."""
        device, growth = self.device, expected_bytes - self.nbytes
        unreserved = memory.capacity(device) - torch.cuda.memory_reserved(device)
        if growth > _LARGE_BYTES or unreserved < 2 * expected_bytes + _LARGE_BYTES:
            torch.cuda.empty_cache()  # Within a capture, the allocator cannot do so when it runs out.
        own: list[Tensor] = []

        def all_passes() -> Iterator[Results]:
            self._reserve(int(_SURE_SHARE * expected_bytes) if has_other_sizes else 0)
            own.extend(like.new_empty(like.shape) for like in inputs)
            yield from passes(own, weights)

        with _capture_stream(*stream_of(device)).entered(), _without_collections():
            before, remaining = torch.cuda.memory_reserved(device), all_passes()
            graphs = [self._graph(remaining) for _ in range(count)]
        self.nbytes += max(torch.cuda.memory_reserved(device) - before, 0)
        return Capture(list(map(_borrowed, own)), graphs)

    def _reserve(self, nbytes: int) -> None:
        """In a few large pieces. Pieces that were cut to one batch's tensors would be of no use to a larger one."""
        if nbytes > self._reserved:
            piece = max(nbytes - self._reserved, nbytes // _GROWTH_PARTS)
            self._reserved += torch.empty(piece, dtype=torch.uint8, device=self.device).nbytes

    def _graph(self, passes: Iterator[Results]) -> Graph:
        graph, self.has_drawn = torch.cuda.CUDAGraph(), False
        try:
            _current.pool = self
            # Not `torch.cuda.graph`, which waits for the device and empties the allocator's cache.
            with _as_default(self.generator):
                graph.capture_begin(self._handle, capture_error_mode="relaxed")
            results = next(passes)
        finally:
            _current.pool = None
            self._end(graph)
        replay = functools.partial(_replay_drawing, graph, self.generator) if self.has_drawn else graph.replay
        return Graph(replay, [result if result is None else _borrowed(result) for result in results])

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
        except RuntimeError:  # Another thread's synchronisation has spoilt the capture.
            _failed.append(graph)
            with contextlib.suppress(RuntimeError):
                stop_allocating_to_pool(self.device.index, self._handle)
            raise


def _borrowed(tensor: Tensor) -> Tensor:
    """The same memory, without a claim on it, so that the pool's other captures can use it too."""
    storage = tensor.untyped_storage()
    borrowed = borrow_storage(storage.data_ptr(), tensor.device, storage.nbytes())
    return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


@contextlib.contextmanager
def _as_default(own: torch.Generator) -> Iterator[None]:
    default = torch.cuda.default_generators[own.device.index]
    state = default.graphsafe_get_state()
    try:
        default.graphsafe_set_state(own)
        yield
    finally:
        default.graphsafe_set_state(state)


def _replay_drawing(graph: torch.cuda.CUDAGraph, own: torch.Generator) -> None:
    """The graph draws the numbers that launching it would have drawn."""
    default = torch.cuda.default_generators[own.device.index]
    own.manual_seed(default.initial_seed()).set_offset(default.get_offset())
    graph.replay()
    default.set_offset(own.get_offset())


@contextlib.contextmanager
def _without_collections() -> Iterator[None]:
    """A collection could destroy another graph, which a capture does not survive."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()


class _CaptureStream:
    """cuBLAS has a workspace for each thread and stream, and other libraries free them all from time to time.

    Those of this stream lie in a pool that holds nothing else and is never released. So a graph may go on using one.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._x = torch.zeros(2, 16, 16, dtype=torch.float16, device=device)
        self._workspaces = torch.cuda.MemPool()

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        outer, (x, y) = torch.cuda.current_stream(self._device), self._x
        self._stream.wait_stream(outer)  # Beginning a capture resets the generator, which a replay may yet read.
        try:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                with torch.cuda.use_mem_pool(self._workspaces, self._device):
                    torch.mm(x, x, out=y)
                    torch.addmm(x[0], x, x, out=y)  # With a bias, it is cuBLASLt's.
                yield
        finally:
            outer.wait_stream(self._stream)


@functools.cache
def _capture_stream(device: torch.device, replaying_stream: int) -> _CaptureStream:
    """Graphs that may run side by side must not share a workspace."""
    with torch.cuda.device(device):
        return _CaptureStream(device)
