"""Making Triton's interpreter quick enough for kernels built from many small functions."""

import dataclasses
import importlib.util

from fusewire.runtime.backends import INTERPRETING


def speed_up():
    if not INTERPRETING or importlib.util.find_spec("triton") is None:
        return
    import triton.language as tl
    from triton.runtime import interpreter

    _patch_once_per_launch(interpreter)
    _remember_types(interpreter, tl)
    # It checks integer overflow with `device_assert`, which it then ignores.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _patch_once_per_launch(interpreter):
    """The interpreter patches `triton.language` again on every nested call. Once per module and launch is enough."""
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

    interpreter._patch_lang = patch_once
    interpreter.GridExecutor.__call__ = launch_afresh


def _remember_types(interpreter, tl):
    """Each operation works out the same few shapes and dtypes anew, which takes longer than its arithmetic."""
    new_type, new_tensor, numpy_dtype = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    types, tensors, dtypes = {}, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in types:
            new_type(self, element_ty, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key], element_ty=element_ty)

    def tensor(self, handle, type):
        key = type.name if type.is_block() else None
        if key not in tensors:
            new_tensor(self, handle, type)
            tensors[key] = dict(vars(self))
        vars(self).update(tensors[key], handle=handle, type=type, dtype=type.scalar)

    def dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype = block_type, tensor, dtype
