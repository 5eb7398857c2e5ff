"""Linear layers, with or without a LoRA adapter, and when a parent may do a child's work without calling it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.lazy import LazyModuleMixin

from fusewire.patching import state
from fusewire.patching.match import four_bit, libraries, sharding
from fusewire.runtime.internals import has_function_mode

_LORA_LAYERS = (("peft.tuners.lora.layer", "Linear"), ("peft.tuners.lora.bnb", "Linear4bit"))
_LINEAR = torch._C._nn.linear
# None stands for one that was replaced before this module was imported.
_FUNCTIONS = tuple(
    f if getattr(f, "__globals__", None) is vars(F) else None for f in (F.layer_norm, F.rms_norm, F.dropout)
)
_GATHERED_ALONE = "is gathered on its own by ZeRO-3; deepspeed.utils.set_z3_leaf_modules gathers whole blocks"


def is_linear(module: nn.Module) -> bool:
    """A layer that computes `F.linear`. Subclasses with a forward of their own, quantised ones too, do not."""
    if module._modules or isinstance(module, (torch.jit.ScriptModule, LazyModuleMixin)):
        return False
    # GPT-2's linear layer, whose weight is [inputs, outputs].
    is_conv1d = type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")
    return (type(module).forward is nn.Linear.forward or is_conv1d) and libraries.has_genuine_forward(type(module))


def is_fusable(module: nn.Module) -> bool:
    """A layer that a `Weight` can stand for."""
    return is_linear(module) or four_bit.is_one(module)


def is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) in _LORA_LAYERS


def base_of(module: Any) -> nn.Module:
    return module.base_layer if is_lora(module) else module


def tensor_of(module: nn.Module, name: str) -> Any:
    """`getattr`, past `nn.Module`'s slow search where the tensor is a parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def is_transposed(layer: nn.Module) -> bool:
    """Whether its weight is [inputs, outputs]."""
    return not isinstance(layer, nn.Linear)


def features_of(layer: Any) -> tuple[int, int]:
    """Its outputs and its inputs, without a look at the weight, which may be sharded."""
    return (layer.out_features, layer.in_features) if isinstance(layer, nn.Linear) else (layer.nf, layer.nx)


def precision_of(layer: nn.Module) -> str | None:
    """8 bits apply in training mode only."""
    own = layer.__dict__
    if not own["training"] or (decided := own.get(state.STATE)) is None:
        return None
    if decided.inspect is not None and not torch.compiler.is_compiling():
        decided.inspect(layer)
    return decided.precision


def hindrance(child: nn.Module, passes_idle_hooks: bool = False) -> str | None:
    """Why a parent must call this child as usual, or None. One that passes idle hooks also serves a router's."""
    own = child.__dict__  # A module's attributes are slow to look up, and every guard comes here.
    after = own["_forward_hooks"]
    if after and passes_idle_hooks:
        after = not all(libraries.is_idle(hook, unseen=(libraries.ROUTER_LOGITS,)) for hook in after.values())
    if after or own["_forward_pre_hooks"] or own["_backward_hooks"] or own["_backward_pre_hooks"]:
        return _GATHERED_ALONE if sharding.is_zero3(child) else "has a hook"
    if own.get("_compiled_call_impl") is not None:
        return "is compiled on its own"
    if "forward" in own and state.has_foreign_forward(child):
        return "has had its forward replaced"
    return own[state.STATE].apart if state.STATE in own else None


def is_unhindered(child: nn.Module, kind: type, forward: object, passes_idle_hooks: bool) -> bool:
    """Adapters, parametrisations and sharding all change a module's class."""
    return type(child) is kind and kind.forward is forward and hindrance(child, passes_idle_hooks) is None  # type: ignore[attr-defined]


def adapter_of(layer: Any) -> str | None:
    """The name of a LoRA layer's one active adapter, "" if only its base runs, or None if PEFT's code must run."""
    name, obstacle = _adapter_and_obstacle(layer)
    return None if obstacle else name


def why_pefts(layer: Any) -> str | None:
    return _adapter_and_obstacle(layer)[1]


def _adapter_and_obstacle(layer: Any) -> tuple[str, str | None]:
    children, downs = layer._modules, layer._modules["lora_A"]._modules
    if not libraries.has_genuine_forward(type(layer)):
        return "", "the forward of its class has been replaced"
    # A plan fetches a base's weight in the way that its adapter's class implies.
    is_known_base = is_linear if type(layer).__name__ == "Linear" else four_bit.is_one
    if (reason := hindrance(base := children["base_layer"])) or not is_known_base(base):
        return "", f"its base layer {reason or 'is not a plain one'}"
    active = [name for name in layer.active_adapters if name in downs]
    if layer.disable_adapters or layer.merged or not active:
        return "", "it must be unmerged first" if layer.disable_adapters and layer.merged else None
    if len(active) != 1:
        return "", "it has several active adapters"
    own, name = layer.__dict__, active[0]
    if name in own.get("lora_variant", ()) or own.get("use_dora", {}).get(name):  # The first came with PEFT 0.16.
        return name, "its adapter is a variant such as DoRA"
    down, up, dropout = downs[name], children["lora_B"]._modules[name], children["lora_dropout"]._modules[name]
    if reason := hindrance(down) or hindrance(up) or hindrance(dropout):
        return name, f"a part of its adapter {reason}"
    drops_plainly = type(dropout) is nn.Identity or (type(dropout) is nn.Dropout and not dropout.inplace)
    are_plain = type(down) is type(up) is nn.Linear and libraries.has_genuine_forward(nn.Linear)
    if not (are_plain and drops_plainly and libraries.has_genuine_forward(type(dropout))):
        return name, "a part of its adapter is not a plain linear layer or dropout"
    has_bias = tensor_of(down, "bias") is not None or tensor_of(up, "bias") is not None
    return name, "its adapter has a bias" if has_bias else None


def dropout_of(layer: Any, adapter: str) -> float:
    own = layer._modules["lora_dropout"]._modules[adapter].__dict__
    return own.get("p", 0.0) if own["training"] else 0.0


def why_watched() -> str | None:
    """Why every module must run its own code now, or None."""
    if (
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    ):
        return "a global module hook must see its children"
    if has_function_mode():
        return "a TorchFunctionMode must see its operations"
    has_plain_linear = F.linear is _LINEAR or libraries.is_zero3s_linear(F.linear)
    if not has_plain_linear or (F.layer_norm, F.rms_norm, F.dropout) != _FUNCTIONS:
        return "one of the functions in torch.nn.functional that it calls has been replaced"
    return None
