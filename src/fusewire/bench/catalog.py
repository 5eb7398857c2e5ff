"""Every operator's specs. A folder in `ops` or `blocks` joins the tests and the benchmarks by being there."""

import functools
import importlib
import pkgutil

from fusewire import blocks, ops
from fusewire.ops.spec import Spec


@functools.cache
def all_specs() -> dict[str, Spec]:
    folders = [
        found.name
        for package in (ops, blocks)
        for found in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
        if found.ispkg
    ]
    return {spec.name: spec for folder in folders for spec in importlib.import_module(f"{folder}.cases").SPECS}
