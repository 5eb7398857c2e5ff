"""The error that the command line shows as one message."""

import contextlib
import importlib.util
from collections.abc import Iterator


class UsageError(Exception):
    """Bad usage or input. The message names what was given and the cause."""


def require(module: str, extra: str | None, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        package = f"'fusewire[{extra}]'" if extra else module
        raise UsageError(f"{purpose} needs {module}, which is not installed: pip install {package}")


def first_line(error: BaseException) -> str:
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


@contextlib.contextmanager
def at(place: str) -> Iterator[None]:
    """Put `place`, such as a file and a line, before the message of a `UsageError`."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{place}: {error}") from None
