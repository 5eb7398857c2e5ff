"""Putting a fused forward on one module instance, and taking it off again."""

import functools
import inspect
from types import FunctionType, MethodType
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


class _Owner:
    """What a module's fused methods are bound to. Each attribute of it is that method, which is how pickle finds one.

    Bound to the module itself, a method would be unpickled as its class's. As a partial, it would make
    `torch.compile` compile every block anew.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __getattr__(self, name: str) -> MethodType:
        if name.startswith("__"):
            raise AttributeError(name)
        return MethodType(_function(type(self.module), name), self)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owner, (self.module,)


@functools.cache
def _function(module_type: type, name: str) -> Any:
    """With the signature of the class's method, by which trainers pick their data columns."""

    def fused(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        # accelerate binds this function to the module.
        return _method(owner.module if isinstance(owner, _Owner) else owner, name, *args, **kwargs)

    def fused_on_one(owner: _Owner, x: Any) -> Any:
        return _method(owner.module, name, x)

    signature = inspect.signature(getattr(module_type, name))
    parameters = signature.parameters.values()
    are_plain = all(p.kind is p.POSITIONAL_OR_KEYWORD and p.default is p.empty for p in parameters)
    if name != "forward" and len(parameters) == 2 and are_plain:
        # BERT reads its MLP's signature on every call. torch 2.11 can compile that only for a function without
        # a `__signature__`, and whose globals are all functions or constants.
        code = fused_on_one.__code__.replace(co_varnames=tuple(signature.parameters))
        scope = {"__name__": __name__, "__builtins__": {}, "_method": _method}
        function = FunctionType(code, scope, closure=fused_on_one.__closure__)
    else:
        function = fused  # type: ignore[assignment]
        vars(function)["__signature__"] = signature
    function.__name__ = name
    return function


def _is_fused(name: str, value: object) -> bool:
    """Whether this is our method under its own name. A wrapper may keep it under another."""
    return isinstance(value, MethodType) and isinstance(value.__self__, _Owner) and value.__func__.__name__ == name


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
        if _is_fused(name, value):
            vars(replica)[name] = getattr(_Owner(replica), name)
    return replica


def is_added(name: str, value: object) -> bool:
    """Whether a patch has put this attribute on a module."""
    return name in (_STATE, _REPLICATE) or _is_fused(name, value)


def forward_name(module: nn.Module) -> str:
    """Tells a class's forward from one that replaces it, and can be pickled."""
    forward = type(module).forward
    return f"{getattr(forward, '__module__', '')}.{getattr(forward, '__name__', '')}"


def state(module: nn.Module) -> Fusion | str | None:
    """The module's fusion, or the reason it was left alone, or None if no patch has looked at it."""
    return module.__dict__.get(_STATE)


def has_foreign_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    if forward is None or _is_fused("forward", forward):
        return False
    # Removing a hook often leaves the class's own method behind as an attribute.
    return forward != type(module).forward.__get__(module)


def apply(module: nn.Module, outcome: Fusion | str | None) -> None:
    """Make `outcome` the module's state, whatever it was before."""
    attributes = vars(module)
    if _STATE in attributes:
        for name in [name for name, value in attributes.items() if is_added(name, value)]:
            del attributes[name]
    elif _is_fused("forward", attributes.get("forward")):  # A removed wrapper has put it back.
        del attributes["forward"]
    if outcome is not None:
        attributes[_STATE] = outcome
    if isinstance(outcome, Fusion):
        attributes[_REPLICATE] = functools.partial(_replicate, module)
        for method in {fusion.method for fusion in outcome.chain()}:
            if method not in attributes or (method == "forward" and not has_foreign_forward(module)):
                attributes[method] = getattr(_Owner(module), method)
