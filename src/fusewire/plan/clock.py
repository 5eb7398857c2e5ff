"""Counts training steps, so that a report can tell which fusions ran in the last one."""

from fusewire.runtime.internals import current_backward

_step = 1
_has_ended = False


def note_backward() -> None:
    global _has_ended
    _has_ended = True


def step() -> int:
    """A step begins with the first forward after a backward. A checkpoint's second forward is part of backward."""
    global _step, _has_ended
    if _has_ended and current_backward() < 0:
        _step, _has_ended = _step + 1, False
    return _step
