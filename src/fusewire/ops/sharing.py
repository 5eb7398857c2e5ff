"""Letting the steps of one block, such as query, key and value, share what they make of a common input."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class _Scope(threading.local):
    # By purpose, the last tensor seen, what identifies its contents, and the result.
    memory: dict[str, tuple[Tensor, tuple[Any, ...], Any]] | None = None


_scope = _Scope()


class sharing_inputs:
    """Nothing outlives the outermost scope, so a later step or a CUDA graph capture never meets a stale copy."""

    def __enter__(self) -> None:
        self._is_outermost = not torch.compiler.is_compiling() and _scope.memory is None
        if self._is_outermost:
            _scope.memory = {}

    def __exit__(self, *exception: object) -> None:
        if self._is_outermost:
            _scope.memory = None


def call_sharing(method: Any, module: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # A graph break inside a context manager would leave the whole method uncompiled.
    if torch.compiler.is_compiling():
        return method(module, *args, **kwargs)
    with sharing_inputs():
        return method(module, *args, **kwargs)


def recall(purpose: str, tensor: Any, setting: object) -> Any:
    """The last result for this purpose, if it was made of this tensor, as it is now, with this setting."""
    if torch.compiler.is_compiling() or _scope.memory is None:
        return None
    last = _scope.memory.get(purpose)
    return last[2] if last is not None and last[0] is tensor and last[1] == (tensor._version, setting) else None


def once(purpose: str, tensor: Tensor, setting: object, make: Callable[[], Result]) -> Result:
    """`make()`, unless its result can be recalled."""
    if torch.compiler.is_compiling() or _scope.memory is None or tensor.is_inference():
        return make()
    result = recall(purpose, tensor, setting)
    if result is None:
        result = make()
        _scope.memory[purpose] = tensor, (tensor._version, setting), result
    return result
