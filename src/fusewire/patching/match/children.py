"""Children whose code is not read, but which are known well enough to run inside a block's program."""

import ast
import functools
import inspect
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from fusewire.patching import state
from fusewire.patching.match import attentions, layers, libraries, sharding
from fusewire.patching.match.graph import CASTS
from fusewire.patching.match.source import forwarded_call
from fusewire.runtime.guards import is_plain

# These of torch's modules keep tokens apart, as do its containers. A convolution needs its parent to lay them out.
_BY_TOKEN: set[Any] = {nn.Linear, nn.Embedding, nn.LayerNorm, nn.RMSNorm, nn.Dropout, nn.Identity, nn.Conv1d}
_BY_TOKEN |= {nn.ReLU, nn.LeakyReLU, nn.GELU, nn.SiLU, nn.Mish, nn.Sigmoid, nn.Tanh, nn.Softplus, nn.Sequential}
# PEFT's methods that only change a layer's weights. Others route by the batch's mean, for instance.
_TUNERS = {"lora", "adalora", "ia3", "loha", "lokr", "oft", "boft", "vera", "vblora", "randlora", "fourierft", "hra"}
_TUNERS |= {"bone", "miss", "c3a", "shira", "road", "waveft", "delora", "gralora", "ln_tuning", "trainable_tokens"}


def why_unknown(child: nn.Module) -> str | None:
    """Unless it is the libraries' own code throughout, someone may be watching its rows, or mixing them."""
    for name, module in child.named_modules():
        own = state.of(module)
        if sharding.has_users_hooks(module, libraries.is_idle) or sharding.gathers_for_itself(module):
            reason = layers.hindrance(module)
        elif own is not None and own.skipped:
            reason = "is skipped"
        elif module._compiled_call_impl is not None or (state.has_foreign_forward(module) and not _only_casts(module)):
            reason = layers.hindrance(module)
        elif not _is_genuine(module.__class__, type(module).forward):
            reason = "runs code that is in no fused step, and might mix tokens"
        elif not attentions.is_known(getattr(vars(module).get("config"), "_attn_implementation", None)):
            reason = "has an attention that is not known to follow its mask"
        elif not all(weight is None or isinstance(weight, nn.Parameter) for weight in module._parameters.values()):
            reason = "has weights that are not its own parameters"
        else:
            continue
        return f"{name and '.'}{name} {reason}"
    return None


@functools.lru_cache(maxsize=1024)
def _is_genuine(kind: Any, forward: object) -> bool:
    if forward is nn.Module.forward:  # A container.
        return True
    match getattr(forward, "__module__", "").split("."):
        case ["torch", "nn", *_] if not any(forward is known.forward for known in _BY_TOKEN):
            return False
        case ["peft", "tuners", method, _, *_] if method not in _TUNERS:
            return False
    return libraries.has_genuine_forward(kind) and kind.__call__ is nn.Module.__call__


def works_by_token(child: nn.Module) -> bool:
    """By its kind, wherever it stands: one of PEFT's layers around a linear one, an activation, or experts."""
    if type(child).__module__.startswith("peft."):
        base: Any = child.get_base_layer() if hasattr(child, "get_base_layer") else None  # type: ignore[operator]
        return base is not None and (layers.is_fusable(base) or libraries.routes_each_token(base))
    is_activation = type(child).__module__ == "transformers.activations"
    return is_activation or ("experts" in child._modules and libraries.routes_each_token(child)) or _is_experts(child)


def _is_experts(child: nn.Module) -> bool:
    return libraries.experts_interface_of(child) is not None


def obstacles(child: nn.Module) -> list[str | None]:
    """What may have kept it from being fused. A block with other ones may have a faster plan."""
    adapters = [layers.why_pefts(module) for module in child.modules() if layers.is_lora(module)]
    return [*(layers.hindrance(module, passes_idle_hooks=True) for module in child.modules()), *adapters]


def widths(child: nn.Module) -> list[int | None]:
    """The shape of its result is taken from these."""
    return [getattr(module, "out_features", None) for module in child.modules()]


def learning_paths(child: nn.Module) -> list[str]:
    """The names of the parameters that may come to need a gradient."""
    return [
        name
        for name, weight in child.named_parameters()
        if weight.requires_grad or (is_plain(weight) and weight.is_floating_point())
    ]


def _only_casts(module: nn.Module) -> bool:
    """Whether the forward that it has been given only casts its input, and calls the one that it had."""
    function: Any = vars(module)["forward"]
    bound: tuple[Any, ...] = ()
    if type(function) is functools.partial and not function.keywords:
        function, bound = function.func, function.args
    elif type(function) is MethodType:
        function, bound = function.__func__, (function.__self__,)
    if libraries.only_moves_its_input(function):
        return bound == (module,) and _is_own_forward(vars(module).get("forward_origin"), module)
    if not isinstance(function, FunctionType) or (found := forwarded_call(function, bound)) is None:
        return False
    (callee, call), parameters = found, list(inspect.signature(function, follow_wrapped=False).parameters)
    match call:
        case ast.Call(args=[ast.Call(ast.Attribute(ast.Name(name), method)) as cast], keywords=[]) if method in CASTS:
            is_cast = [node for node in ast.walk(cast) if isinstance(node, ast.Call)] == [cast]
            return is_cast and _is_own_forward(callee, module) and parameters[len(bound) :] == [name]
    return False


def _is_own_forward(callee: object, module: nn.Module) -> bool:
    return callee == type(module).forward.__get__(module) or state.is_added("forward", callee)
