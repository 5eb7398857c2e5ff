"""Which calls of a model are captured, which may use a capture's memory now, and when that memory is given back."""

import functools
import threading
import warnings
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.runtime import capture, memory
from fusewire.runtime.capture import Capture, Passes, Results

# An arena keeps graphs for this many states of the weights, such as with and without adapters, and this many for each.
_MOST_STATES, _MOST_CAPTURES = 3, 64
_MOST_FAILURES = 3
# Shares of a GPU's memory: what graphs may always hold, what they keep while idle, and what all may fill together.
_ALWAYS, _IDLE, _FULL = 1 / 64, 1 / 16, 0.95
# The one thread that may capture now. A lock would stay taken if Ctrl-C came just after it was.
_capturing: dict[str, int] = {}


class Request(NamedTuple):
    """One call of `passes`, which must be a pure function of its inputs and weights."""

    passes: Passes
    count: int  # type: ignore[assignment]
    # If there is more than one pass, the last inputs are the first one's gradients. Only their shapes count here.
    inputs: Sequence[Tensor]
    weights: Sequence[Tensor]
    # Calls whose memory may be in use at the same time must name different arenas.
    arena: Hashable
    # All else that the passes depend on: what lasts as long as the weights, and what changes with the batch.
    settings: object
    size: Hashable
    # Whether sizes are rounded to a few, so that this one will come again.
    is_bucket: bool
    expected_bytes: int
    # The number of the training step.
    step: int


@dataclass
class _State:
    """The graphs for one set of weights' addresses and settings."""

    signature: tuple[Any, ...]
    captures: dict[Hashable, Capture] = field(default_factory=dict)
    sizes_seen: set[Hashable] = field(default_factory=set)
    launches: int = 0
    replays: int = 0


class _Arena:
    """A pool, and the captures that take turns in it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.holder: weakref.ref[Lease] | None = None
        # Whether a lease that is left over from an earlier step is ended.
        self.ends_old_leases = True
        # The launches that a state needs before it is captured. It grows whenever graphs have not paid.
        self.patience = 1
        self.states: list[_State] = []
        self.empty()

    def empty(self) -> None:
        """A running lease keeps its own capture, and with it the old pool."""
        self.pool: capture.Pool | None = None
        for state in self.states:
            state.captures = {}

    def state_of(self, request: Request) -> _State:
        weights = request.weights
        signature = request.settings, list(map(Tensor.data_ptr, weights)), list(map(Tensor.stride, weights))
        found = next((state for state in self.states if state.signature == signature), None) or _State(signature)
        self.states = [found, *[state for state in self.states if state is not found]]
        if len(self.states) > _MOST_STATES:
            dropped = self.states.pop()
            if dropped.replays < 2 * len(dropped.captures):
                self.patience = max(self.patience, dropped.launches + len(dropped.captures) + dropped.replays)
            if not any(state.captures for state in self.states):
                self.empty()  # torch takes no new capture in a pool whose last graph has gone.
        return found

    def is_taken(self, step: int) -> bool:
        holder = None if self.holder is None else self.holder()
        return holder is not None and not (self.ends_old_leases and holder.step < step)


class Lease:
    """The right to replay one capture's graphs, once each and in order. It ends with the last, or with its holder."""

    def __init__(self, arena: _Arena, captured: Capture, step: int, is_new: bool) -> None:
        self._arena, self._capture, self._next = arena, captured, 0
        self.step, self.is_new = step, is_new
        arena.holder = weakref.ref(self)

    def replay(self, number: int, inputs: Sequence[Tensor] = ()) -> Results | None:
        """Copies of one graph's results, or None if its turn or the lease is over.

        The first graph takes all inputs but the gradients, and the second takes those.
        """
        arena, own = self._arena, self._capture.inputs
        with arena.lock:
            if number != self._next:
                return None
            if arena.holder is None or arena.holder() is not self:
                arena.ends_old_leases = False  # This caller's backward passes come late, as in a pipeline.
                return None
            self._next = -1  # If what follows is interrupted, the pool's contents are unknown.
            for target, source in zip(own[len(own) - len(inputs) :] if number else own, inputs, strict=False):
                target.copy_(source)
            graph = self._capture.graphs[number]
            graph.replay()
            results, self._next = _copies(graph.results), number + 1
            if self._next == len(self._capture.graphs):
                self.end()
            return results

    def end(self) -> None:
        with self._arena.lock:
            if self._arena.holder is not None and self._arena.holder() is self:
                self._arena.holder = None
            self._capture, self._next = Capture((), []), -1


def _copies(results: Results) -> Results:
    """The first is the hidden states or their gradient. One launch copies the others, if they share a dtype."""
    first, *others = results
    given = [result for result in others if result is not None]
    copies = iter(torch._foreach_mul(given, 1) if given else ())
    return [first if first is None else first.clone(), *[y if y is None else next(copies) for y in others]]


class Graphs:
    """The graphs of one stack of blocks. One thread at a time may ask for a lease."""

    def __init__(self) -> None:
        self._arenas: dict[Hashable, _Arena] = {}
        self._failures = 0
        # Why the last call that could have been captured was not.
        self.refusal: str | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy starts empty."""
        return Graphs, ()

    def lease(self, request: Request, may_capture: bool) -> Lease | None:
        """None if the call must be launched. The first always is, which compiles its kernels."""
        key = request.arena, capture.stream_of(request.inputs[0].device)
        arena = self._arenas.get(key) or self._arenas.setdefault(key, _Arena())
        with arena.lock:
            if arena.is_taken(request.step):
                return None
            state = arena.state_of(request)
            if (found := state.captures.get(request.size)) is not None:
                state.replays += 1
                return Lease(arena, found, request.step, is_new=False)
            if not may_capture:
                return None
            is_due = state.launches >= arena.patience and (request.is_bucket or request.size in state.sizes_seen)
            if is_due and (found := self._captured(arena, state, request)) is not None:
                return Lease(arena, found, request.step, is_new=True)
            state.launches += 1
            if len(state.sizes_seen) == _MOST_CAPTURES:
                state.sizes_seen.clear()
            state.sizes_seen.add(request.size)
            return None

    def _captured(self, arena: _Arena, state: _State, request: Request) -> Capture | None:
        if self._failures < _MOST_FAILURES:
            self.refusal = capture.why_impossible() or self._why_no_room(arena, state, request)
        if self.refusal is not None:
            return None
        try:
            if _capturing.setdefault("thread", threading.get_ident()) != threading.get_ident():
                return None
            _all_graphs().add(self)
            pool = arena.pool or capture.Pool(request.inputs[0].device)
            found = pool.capture(*request[:4], request.expected_bytes, request.is_bucket)
            arena.pool, state.captures[request.size] = pool, found
            return found
        except BaseException as error:
            arena.empty()
            if not isinstance(error, RuntimeError):  # Running out of memory is one, and Ctrl-C is not.
                raise
            self._failures, state.launches = self._failures + 1, -self._failures
            self.refusal = f"a capture failed: {str(error).partition(chr(10))[0]}"
        finally:
            if _capturing.get("thread") == threading.get_ident():
                _capturing.clear()
        warnings.warn(f"fusewire goes on without CUDA graphs for now, since {self.refusal}", stacklevel=2)
        return None

    def _why_no_room(self, arena: _Arena, state: _State, request: Request) -> str | None:
        """The largest step so far must fit beside the pools, since no other work can use their memory."""
        if len(state.captures) == _MOST_CAPTURES:
            return f"{_MOST_CAPTURES} sizes have been captured, which is the limit"
        device, held = request.inputs[0].device, 0 if arena.pool is None else arena.pool.nbytes
        pooled, capacity = self.nbytes + max(request.expected_bytes - held, 0), memory.capacity(device)
        if pooled > _ALWAYS * capacity and memory.peak_bytes(device) + pooled > _FULL * capacity:
            return "the GPU has no memory to spare for graphs"
        return None

    @property
    def nbytes(self) -> int:
        return sum(pool.nbytes for pool in self._pools())

    def _pools(self) -> list[capture.Pool]:
        return [pool for arena in list(self._arenas.values()) if (pool := arena.pool) is not None]

    def make_room(self, nbytes: int) -> None:
        """Before launched work that needs this much memory."""
        if (pools := self._pools()) and nbytes + self.nbytes > _FULL * memory.free_bytes(pools[0].device):
            self.release()

    def idle(self) -> None:
        """Before work of unknown size that they do not serve."""
        if (pools := self._pools()) and self.nbytes > _IDLE * memory.capacity(pools[0].device):
            self.release()

    def release(self) -> None:
        for arena in list(self._arenas.values()):
            arena.empty()


def leased_bytes(device: torch.device, step: int) -> int:
    """What replayed passes hold until their backward. torch counts it as cached, and not as allocated."""
    arenas = [arena for graphs in list(_every) for arena in list(graphs._arenas.values()) if arena.is_taken(step)]
    return sum(pool.nbytes for arena in arenas if (pool := arena.pool) is not None and pool.device == device)


_every: weakref.WeakSet[Graphs] = weakref.WeakSet()


@functools.cache
def _all_graphs() -> weakref.WeakSet[Graphs]:
    """Any allocation that fails releases them all, so that the caller's next try has their memory."""

    def release(*failure: int) -> None:
        for graphs in () if _capturing else _every:
            graphs.release()

    torch._C._cuda_attach_out_of_memory_observer(release)  # type: ignore[attr-defined]
    return _every
