"""A checkpoint's second pass takes the route of its first, whatever hook or mode has come or gone between them.

Another route would save other tensors, and draw other dropout masks.
"""

import sys
import weakref
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd.function import FunctionCtx

from fusewire.runtime.internals import current_backward, forward_gradients_enabled, saved_tensor_hooks

Choice = TypeVar("Choice")


class _Pass(NamedTuple):
    # An object of torch's that lasts from the first pass to the second.
    checkpoint: object
    is_second: bool


@dataclass
class _Log:
    """Who chose what in the first pass, in order. The second pass of one backward has read up to `place`."""

    choices: list[tuple[object, Any]] = field(default_factory=list)
    backward: int = -1
    place: int = 0


_logs: weakref.WeakKeyDictionary[object, _Log] = weakref.WeakKeyDictionary()


def as_before(chooser: object, choice: Choice) -> Choice:
    """The choice itself, unless this is a second pass in whose first one the chooser chose otherwise."""
    if torch.compiler.is_compiling() or (running := _running_pass()) is None:
        return choice
    log = _logs.get(running.checkpoint) or _logs.setdefault(running.checkpoint, _Log())
    if not running.is_second:
        log.choices.append((chooser, choice))
        return choice
    if log.backward != current_backward():
        log.backward, log.place = current_backward(), 0
    for place in range(log.place, len(log.choices)):
        if log.choices[place][0] is chooser:
            log.place = place + 1
            return log.choices[place][1]
    return choice


def is_inside_a_checkpoint() -> bool:
    return _running_pass() is not None


def is_running() -> bool:
    return not torch.compiler.is_compiling() and (running := _running_pass()) is not None and running.is_second


def _running_pass() -> _Pass | None:
    if (hooks := saved_tensor_hooks(True)) is not None:
        pack: Any = getattr(hooks[0], "__wrapped__", hooks[0])
        if isinstance(pack, FunctionType) and pack.__module__ == "torch.utils.checkpoint":
            cells = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True))
            if "frame" in cells:
                return _Pass(cells["frame"].cell_contents, False)
            if "target_frame_ref" in cells:
                return _Pass(cells["target_frame_ref"].cell_contents(), True)
    is_second = current_backward() >= 0 and torch.is_grad_enabled()
    if not is_second and (forward_gradients_enabled() or torch.is_inference_mode_enabled()):
        return None
    # A reentrant checkpoint, torch's or another library's, is an autograd function. Both passes run below its `ctx`.
    frame: Any = sys._getframe(2)
    while frame is not None:
        code = frame.f_code
        if code.co_name == ("backward" if is_second else "forward") and code.co_varnames[:1] == ("ctx",):
            return _Pass(ctx, is_second) if isinstance(ctx := frame.f_locals.get("ctx"), FunctionCtx) else None
        frame = frame.f_back
    return None
