"""Putting a fused forward on one module instance, and taking it off again."""

import functools
import inspect
from typing import Any

import torch
from torch import nn

_STATE = "_fusewire"
_REPLICATE = "_replicate_for_data_parallel"


class Fusion:
    """How one method of a module runs fused. It holds no tensor and no module, so copies of the module can share it."""

    label: str
    method = "forward"
    precision: str | None = None
    # The module's next fusion: of another method, or of the same one for the calls that this one refuses.
    also: "Fusion | None" = None
    # What in this module stays unfused, and why.
    left: str | None = None
    # Why the last call ran the module's own code, if it did.
    stepped_aside: str | None = None

    def chain(self) -> list["Fusion"]:
        return [self] if self.also is None else [self, *self.also.chain()]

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


class _Method:
    """Any other method. `torch.compile` would read a partial's signature past its `__signature__`."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self.module = module
        self.name = name

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _method(self.module, self.name, *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        function = getattr(type(self.module), self.name)
        return _bound_signature(function) if torch.compiler.is_compiling() else _known_signature(function)


def _bound_signature(function: Any) -> inspect.Signature:
    return inspect.Signature(list(inspect.signature(function).parameters.values())[1:])


# BERT asks for its MLP's on every call.
_known_signature = functools.cache(_bound_signature)


def _forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return _method(module, "forward", *args, **kwargs)


def _method(module: nn.Module, method: str, /, *args: Any, **kwargs: Any) -> Any:
    fusion = getattr(module, _STATE, None)
    while isinstance(fusion, Fusion):  # Another library's wrapper may still call this after `unpatch`.
        if fusion.method == method:
            obstacle = fusion.obstacle(module, args, kwargs)
            if not torch.compiler.is_compiling():
                fusion.stepped_aside = obstacle
            if obstacle is None:
                return fusion.run(module, *args, **kwargs)
        fusion = fusion.also
    return getattr(type(module), method)(module, *args, **kwargs)


def _replicate(module: nn.Module) -> nn.Module:
    """`DataParallel` copies a module's attributes, which would leave each replica calling the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name, value in vars(module).items():
        if isinstance(value, _Forward if name == "forward" else _Method):
            vars(replica)[name] = _Forward(_forward, replica) if name == "forward" else _Method(replica, name)
    return replica


def is_added(name: str, value: object) -> bool:
    """Whether a patch has put this attribute on a module."""
    return name in (_STATE, _REPLICATE) or isinstance(value, _Forward if name == "forward" else _Method)


def forward_name(module: nn.Module) -> str:
    """Tells a class's forward from one that replaces it, and can be pickled."""
    forward = type(module).forward
    return f"{getattr(forward, '__module__', '')}.{getattr(forward, '__name__', '')}"


def state(module: nn.Module) -> Fusion | str | None:
    """The module's fusion, or the reason it was left alone, or None if no patch has looked at it."""
    return module.__dict__.get(_STATE)


def has_foreign_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    if forward is None or getattr(forward, "func", None) is _forward:  # Tracing sees no subclass of a partial.
        return False
    # Removing a hook often leaves the class's own method behind as an attribute.
    return forward != type(module).forward.__get__(module)


def apply(module: nn.Module, outcome: Fusion | str | None) -> None:
    """Make `outcome` the module's state, whatever it was before."""
    attributes = vars(module)
    if _STATE in attributes:
        for name in [name for name, value in attributes.items() if is_added(name, value)]:
            del attributes[name]
    elif isinstance(attributes.get("forward"), _Forward):  # A removed wrapper has put it back.
        del attributes["forward"]
    if outcome is not None:
        attributes[_STATE] = outcome
    if isinstance(outcome, Fusion):
        attributes[_REPLICATE] = functools.partial(_replicate, module)
        for method in {fusion.method for fusion in outcome.chain()}:
            if method != "forward":
                attributes.setdefault(method, _Method(module, method))
            elif not has_foreign_forward(module):
                attributes[method] = _Forward(_forward, module)
