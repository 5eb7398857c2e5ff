"""Running a command so that whoever started this process cannot tell the two apart."""

import ctypes
import functools
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

_FORWARDED = ("SIGHUP", "SIGINT", "SIGQUIT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGALRM")
_FROM_THE_KEYBOARD = ("SIGINT", "SIGQUIT")
_PR_SET_PDEATHSIG = 1


def run(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Returns its exit status, or the negative number of the signal that ended it."""
    child = subprocess.Popen(command, env=environment, close_fds=False, preexec_fn=_ending_with_its_parent())

    def forward(number: int, _: object) -> None:
        # A terminal sends these to the command too, and a second Ctrl-C would cut its clean-up short.
        if signal.Signals(number).name not in _FROM_THE_KEYBOARD or not _has_the_terminal():
            child.send_signal(number)

    numbers = [getattr(signal, name) for name in _FORWARDED if hasattr(signal, name)]
    handlers = {number: signal.signal(number, forward) for number in numbers}
    try:
        return child.wait()
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def end_as(status: int) -> NoReturn:
    """Shells and schedulers tell a process that a signal has ended from one that has exited."""
    if status < 0:
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    # The first process of a container outlives its own signals.
    sys.exit(status if status >= 0 else 128 - status)


def _ending_with_its_parent() -> Callable[[], object] | None:
    """SIGKILL cannot be forwarded, but Linux can send it for us."""
    if sys.platform != "linux":
        return None
    return functools.partial(ctypes.CDLL(None).prctl, _PR_SET_PDEATHSIG, int(signal.SIGKILL))


def _has_the_terminal() -> bool:
    if sys.platform == "win32":  # A console sends Ctrl-C to all its processes.
        return True
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False
