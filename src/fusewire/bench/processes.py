"""Fresh processes for work that must not share state."""

import multiprocessing
from collections.abc import Sequence
from typing import Any


def context(preload: Sequence[str]) -> Any:
    """A multiprocessing context whose children, where the system allows, start with `preload` imported."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    forking = multiprocessing.get_context("forkserver")
    forking.set_forkserver_preload(list(preload))
    return forking
