"""Making Triton's interpreter quick enough for kernels built from many small functions."""

import dataclasses
import importlib.util

from fusewire.runtime.backends import INTERPRETING


def speed_up():
    """The interpreter patches `triton.language` again on every nested call. Once per module and launch is enough."""
    if not INTERPRETING or importlib.util.find_spec("triton") is None:
        return
    from triton.runtime import interpreter

    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    scopes = {}

    def patch_once(function):
        key = "tl" in function.__globals__, "core" in function.__globals__
        if key not in scopes:
            scopes[key] = patch_language(function)
        return scopes[key]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    # It checks integer overflow with `device_assert`, which it then ignores.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh
