"""Putting a fused forward on one module instance, and taking it off again."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

_STATE = "_fusewire"
# All that a patch adds to a module.
ATTRIBUTES = (_STATE, "forward", "_replicate_for_data_parallel")


class Fusion:
    """How one module runs fused. It holds no tensor and no module, so copies of the module can share it."""

    label: str
    precision: str | None = None
    # Why the last call ran the module's own forward, if it did.
    stepped_aside: str | None = None

    def obstacle(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
        """Why this call cannot be fused, or None."""
        raise NotImplementedError

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


def one_tensor_obstacle(
    args: tuple[Any, ...], kwargs: dict[str, Any], ranks: tuple[int, ...] | None = None
) -> str | None:
    """For fusions of a call with one tensor, of one of the `ranks` that a probe has confirmed."""
    if len(args) != 1 or kwargs or not isinstance(args[0], torch.Tensor):
        return "it was not called with one positional tensor"
    if ranks is not None and args[0].ndim not in ranks:
        return f"its formula is not confirmed for inputs of {args[0].ndim} dimensions"
    return None


class LeaveAlone(Exception):
    """Raised by a rule for a module of its kind that it cannot fuse exactly. The message says why."""


class _Forward(functools.partial):  # type: ignore[type-arg]
    """A partial survives `deepcopy` and pickling. Trainers pick their data columns by its signature."""

    @property
    def __signature__(self) -> inspect.Signature:
        module = self.args[0]
        return inspect.signature(type(module).forward.__get__(module))


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    fusion = getattr(module, _STATE, None)
    if isinstance(fusion, Fusion):  # Another library's wrapper may still call this after `unpatch`.
        obstacle = fusion.obstacle(module, args, kwargs)
        if not torch.compiler.is_compiling():
            fusion.stepped_aside = obstacle
        if obstacle is None:
            return fusion.run(module, *args, **kwargs)
    return type(module).forward(module, *args, **kwargs)


def _replicate(module: nn.Module) -> nn.Module:
    """`DataParallel` copies a module's attributes, which would leave each replica calling the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    if isinstance(vars(replica).get("forward"), _Forward):
        vars(replica)["forward"] = _Forward(_forward, replica)
    return replica


def state(module: nn.Module) -> Fusion | str | None:
    """The module's fusion, or the reason it was left alone, or None if no patch has looked at it."""
    return vars(module).get(_STATE)


def has_foreign_forward(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if forward is None or isinstance(forward, _Forward):
        return False
    # Removing a hook often leaves the class's own method behind as an attribute.
    return forward != type(module).forward.__get__(module)


def apply(module: nn.Module, outcome: Fusion | str | None) -> None:
    """Make `outcome` the module's state, whatever it was before."""
    attributes = vars(module)
    if attributes.pop(_STATE, None) is not None:
        attributes.pop("_replicate_for_data_parallel", None)
    if isinstance(attributes.get("forward"), _Forward):
        del attributes["forward"]
    if outcome is not None:
        attributes[_STATE] = outcome
    if isinstance(outcome, Fusion):
        attributes["_replicate_for_data_parallel"] = functools.partial(_replicate, module)
        if not has_foreign_forward(module):
            attributes["forward"] = _Forward(_forward, module)
