"""Makes trainers hand their models to fusewire. `fusewire run` has every Python of its command start with this file.

Most of those never train, and some have no fusewire. So it imports nothing until a trainer is given a model.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterable
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def _hand_over(candidates: Iterable[object]) -> None:
    try:
        from fusewire.frameworks.taking import take_for_run
    except ModuleNotFoundError as error:
        print(f"fusewire: {sys.executable} trains unpatched, because it cannot import {error.name}", file=sys.stderr)
    else:
        take_for_run(candidates)


def _with_its_arguments(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that is about to wrap or to train the models that it is given."""

    def taking(*args: Any, **kwargs: Any) -> Any:
        _hand_over([*args, *kwargs.values()])
        return function(*args, **kwargs)

    return taking


def _with_its_model(initialize: Callable[..., None]) -> Callable[..., None]:
    """transformers' `Trainer` may make its model itself, and has moved it to its device once it is built."""

    def taking(trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        initialize(trainer, *args, **kwargs)
        _hand_over([trainer.model])

    return taking


# By module, the functions through which a trainer takes a model.
_ENTRANCES: dict[str, dict[str, Callable[..., Any]]] = {
    "transformers.trainer": {"Trainer.__init__": _with_its_model},
    "accelerate.accelerator": {"Accelerator.prepare": _with_its_arguments},
    "lightning.pytorch.trainer.trainer": {"Trainer.fit": _with_its_arguments},
    "pytorch_lightning.trainer.trainer": {"Trainer.fit": _with_its_arguments},
    "lightning.fabric.fabric": {"Fabric.setup": _with_its_arguments, "Fabric.setup_module": _with_its_arguments},
    "deepspeed": {"initialize": _with_its_arguments},
}


def _wrap_entrances(module: ModuleType) -> None:
    import functools

    for path, wrap in _ENTRANCES.get(module.__name__, {}).items():
        *classes, name = path.split(".")
        owner = functools.reduce(getattr, classes, module)
        function = getattr(owner, name)
        setattr(owner, name, functools.wraps(function)(wrap(function)))


class _TrainerFinder:
    """Leaves the finding to the other finders, and wraps a module's entrances once it has been loaded."""

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in _ENTRANCES:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (finder.find_spec(name, path, target) for finder in later if hasattr(finder, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_wrap(module: ModuleType) -> None:
                load(module)
                _wrap_entrances(module)

            spec.loader.exec_module = load_and_wrap
        return spec


def _run_the_hidden_sitecustomize() -> None:
    """Python imports only the first module of this name, and the environment may have one of its own."""
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    ours = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ModuleNotFoundError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, ours)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _TrainerFinder())
    _run_the_hidden_sitecustomize()
