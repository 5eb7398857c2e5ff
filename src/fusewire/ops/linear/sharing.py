"""Letting sibling layers, such as query, key and value, cast and quantise their common input once."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class _Scope(threading.local):
    # By purpose, the last tensor seen, what identifies its contents, and the result.
    memory: dict[str, tuple[Tensor, tuple[Any, ...], Any]] | None = None


_scope = _Scope()


@contextlib.contextmanager
def sharing_inputs() -> Iterator[None]:
    """Nothing is remembered past this block, so a later step or a CUDA graph capture never meets a stale copy."""
    previous, _scope.memory = _scope.memory, {}
    try:
        yield
    finally:
        _scope.memory = previous


def once(purpose: str, tensor: Tensor, setting: object, make: Callable[[], Result]) -> Result:
    """`make()`, or its result from the last call for this purpose, if that had this tensor and setting."""
    if torch.compiler.is_compiling() or _scope.memory is None or tensor.is_inference():
        return make()
    state = tensor._version, setting
    last = _scope.memory.get(purpose)
    if last is None or last[0] is not tensor or last[1] != state:
        last = _scope.memory[purpose] = tensor, state, make()
    return last[2]
