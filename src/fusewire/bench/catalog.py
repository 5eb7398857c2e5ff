"""Every operator's specs. A file in `specs` joins the tests and the benchmarks by being there."""

import functools
import importlib
import pkgutil

from fusewire.bench import specs
from fusewire.bench.spec import Spec


@functools.cache
def all_specs() -> dict[str, Spec]:
    files = pkgutil.iter_modules(specs.__path__, f"{specs.__name__}.")
    return {spec.name: spec for file in files for spec in importlib.import_module(file.name).SPECS}
