"""What a patch leaves on one module instance: its state, and the methods that replace those of its class."""

import functools
import inspect
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import nn

from fusewire.plan import clock
from fusewire.runtime import scopes

STATE = "_fusewire"


class Options(NamedTuple):
    """The arguments of `patch`."""

    precision: str | None
    fuse_loss: bool
    skip: tuple[str, ...]
    quantize_small: bool
    unpad: bool | None = None
    graphs: bool = True
    recompute: str | None = None
    offload: bool | None = None


class _Reporting(threading.local):
    is_on = True


_reporting = _Reporting()


def unreported(call: Callable[[], Any]) -> Any:
    """For a pass that fusewire itself repeats."""
    return scopes.with_attribute(_reporting, "is_on", False, call)


def is_reported() -> bool:
    return _reporting.is_on


class Fusion:
    """What runs in place of one method of a module."""

    # What a report calls it. Without a label it is not reported.
    label = ""
    # What it means if it was not called in a step.
    unused = "it was not called in the last step"
    # The last step in which it was called, and by segment why that call ran the module's own code.
    last_step = 0
    refusals: dict[int | None, str] = {}  # noqa: RUF012
    # Whether that call had gradients, and whether it was the latest call.
    _has_trained = is_shown = False
    # Whether that call had too few tokens to gain from 8 bits.
    avoided_8_bits = False

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def note_call(self, refusal: str | None = None) -> bool:
        """`refusal` is why the whole of this call runs the module's own code. Returns whether a report shows this call.

        A pass without gradients, such as an evaluation or a reference model's, does not hide its step's own pass.
        """
        if torch.compiler.is_compiling():
            return False
        if not _reporting.is_on:
            self.is_shown = False
            return False
        step, trains = clock.step(), torch.is_grad_enabled()
        self.is_shown = trains or not self._has_trained or step != self.last_step
        if self.is_shown:
            self.last_step, self._has_trained, self.refusals = step, trains, {} if refusal is None else {None: refusal}
        return self.is_shown


@dataclass
class State:
    """A module's place in the patched model, and what was decided for it."""

    name: str
    options: Options
    # Whether it is, or lies inside, a repeated block. None if the model has none, and is perhaps a single one.
    in_block: bool | None
    # The pattern that skips it.
    skipped: str | None = None
    # Why a parent never does its work without calling it.
    apart: str | None = None
    # For a linear layer, the precision that it trains in.
    precision: str | None = None
    # Under int8, the crest factor of its weights, once a decision has needed it.
    crest: float | None = None
    # If they could not be seen then, being sharded or not yet loaded: what looks at them when the layer runs.
    inspect: Callable[[nn.Module], None] | None = None
    # What in it stays unfused, and why.
    left: str | None = None
    # By the name of the method that each replaces.
    fusions: dict[str, Fusion] = field(default_factory=dict)


def of(module: nn.Module) -> Any:
    """The module's `State`, or None if no patch has looked at it."""
    return module.__dict__.get(STATE)


def note_refusal(module: nn.Module, segment: int, reason: str) -> None:
    if torch.compiler.is_compiling():
        return
    if (fusion := getattr(of(module), "fusions", {}).get("forward")) and fusion.is_shown:
        fusion.refusals = fusion.refusals | {segment: reason}


class _Owner:
    """What a module's fused method is bound to. It has that method as an attribute, which is how pickle finds it.

    Bound to the module itself, a method would be unpickled as its class's, and the cycle would keep the weights until
    the next collection. As a partial, it would make `torch.compile` compile every block anew.
    """

    def __init__(self, module: nn.Module, name: str) -> None:
        self._kind, self._attributes, self._name = type(module), vars(module), name
        # When the module dies, its attributes let go of this method, which holds them in turn.
        self._module = weakref.ref(module, functools.partial(self._attributes.pop, name))

    @property
    def module(self) -> nn.Module:
        """A method may outlive its module, as in `patch(build()).train()`. A twin then takes the module's place."""
        if (module := self._module()) is None:
            module = object.__new__(self._kind)
            module.__dict__ = self._attributes
            install(module, of(module))
            self._module = weakref.ref(module)
        return module

    def __getattr__(self, name: str) -> MethodType:
        if name != vars(self).get("_name"):
            raise AttributeError(name)
        return MethodType(_function(self._kind, name), self)  # type: ignore[arg-type]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Owner, (self.module, self._name)


@functools.cache
def _function(module_type: type, name: str) -> Any:
    """With the signature of the class's method, by which trainers pick their data columns."""

    def fused(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        module = owner.module if isinstance(owner, _Owner) else owner  # accelerate binds this function to the module.
        if name in _COPYING:
            return _COPYING[name](module, *args)
        state = of(module)
        if state is None or name not in state.fusions:  # Another library's wrapper may still call this after `unpatch`.
            return getattr(type(module), name)(module, *args, **kwargs)
        return state.fusions[name].run(module, *args, **kwargs)

    vars(fused)["__signature__"] = inspect.signature(getattr(module_type, name))
    fused.__name__ = name
    return fused


def _is_fused(name: str, value: object) -> bool:
    """Whether this is our method under its own name. A wrapper may keep it under another."""
    return isinstance(value, MethodType) and isinstance(value.__self__, _Owner) and value.__func__.__name__ == name


def _replicate(module: nn.Module) -> nn.Module:
    """`DataParallel` copies a module's attributes, which would leave each replica calling the original."""
    replica = type(module)._replicate_for_data_parallel(module)
    for name, value in vars(module).items():
        if _is_fused(name, value):
            vars(replica)[name] = _method(replica, name)
    return replica


def _reduce(module: nn.Module, protocol: int) -> Any:
    """A copy or a pickle gets methods of its own. `copy.copy` would leave it calling the original."""
    reduced: Any = type(module).__reduce_ex__(module, protocol)
    if len(reduced) < 3 or type(reduced[2]) is not dict:
        return reduced
    make, arguments, attributes, *rest = reduced
    names = [name for name, value in attributes.items() if _is_fused(name, value)]
    return _with_methods, (make, arguments, names), {k: v for k, v in attributes.items() if k not in names}, *rest


def _with_methods(make: Callable[..., nn.Module], arguments: tuple[Any, ...], names: list[str]) -> nn.Module:
    module = make(*arguments)
    vars(module).update({name: _method(module, name) for name in names})
    return module


def _method(module: nn.Module, name: str) -> MethodType:
    return MethodType(_function(type(module), name), _Owner(module, name))  # type: ignore[arg-type]


_COPYING: dict[str, Callable[..., Any]] = {"_replicate_for_data_parallel": _replicate, "__reduce_ex__": _reduce}


def is_added(name: str, value: object) -> bool:
    """Whether a patch has put this attribute on a module."""
    return name == STATE or _is_fused(name, value)


def has_fused_forward(module: nn.Module) -> bool:
    return _is_fused("forward", module.__dict__.get("forward"))


def has_foreign_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    if forward is None or (type(forward) is MethodType and type(forward.__self__) is _Owner):
        return False
    # Removing a hook often leaves the class's own method behind as an attribute.
    return forward != type(module).forward.__get__(module)


def is_wrapped(module: nn.Module) -> bool:
    """Whether another library's forward has kept ours under another name, to call it."""
    return any(name != "forward" and _is_fused("forward", value) for name, value in vars(module).items())


def install(module: nn.Module, state: State | None) -> None:
    """Make this the module's state, whatever it was before."""
    attributes = vars(module)
    for name in [name for name, value in attributes.items() if is_added(name, value)]:
        del attributes[name]
    if state is None:
        return
    attributes[STATE] = state
    for method in (*state.fusions, *_COPYING) if state.fusions else ():
        if method not in attributes or (method == "forward" and not has_foreign_forward(module)):
            attributes[method] = _method(module, method)
