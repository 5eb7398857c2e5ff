"""The error that the command line shows as one message."""

import importlib.util


class UsageError(Exception):
    """Bad usage or input. The message names what was given and the cause."""


def require(module: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{purpose} needs {module}, which is not installed: pip install 'fusewire[{extra}]'")


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__
