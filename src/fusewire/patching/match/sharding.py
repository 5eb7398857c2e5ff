"""Modules whose weights FSDP or DeepSpeed's ZeRO-3 gathers for each use. In between, nothing may read them."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from fusewire.patching.match.libraries import only_pauses_offloading

# The second only wraps functions of the first.
_ZERO3_HOOKS = ("deepspeed.runtime.zero.", "deepspeed.utils.nvtx")


def shape_of(weight: Any) -> tuple[int, ...] | None:
    """The shape that it has when it is gathered. FSDP1's shards do not tell."""
    own = weight.__dict__
    return None if "_fsdp_flattened" in own else tuple(own.get("ds_shape", weight.shape))


def may_have_shape(weight: Tensor, shape: tuple[int, ...]) -> bool:
    return weight.shape == shape or shape_of(weight) in (shape, None)


def hides_shapes(module: nn.Module) -> bool:
    return any(weight is not None and shape_of(weight) is None for weight in module._parameters.values())


def unwrapped(module: Any) -> nn.Module:
    """The module inside FSDP1's wrapper."""
    return module._fsdp_wrapped_module if "_fsdp_wrapped_module" in module._modules else module


def is_fsdp2(module: nn.Module) -> bool:
    return any(base.__name__ == "FSDPModule" for base in type(module).__mro__)


def is_zero3(module: nn.Module) -> bool:
    """Whether ZeRO-3 gathers for this module's calls. It does not for those inside one of its leaf modules."""
    return "ds_id" in module.__dict__


def moves_weights(module: nn.Module) -> bool:
    return "_is_fsdp_managed_module" in module.__dict__ or is_zero3(module) or is_fsdp2(module)


def moves_any_weights(model: nn.Module) -> bool:
    return any("_is_fsdp_managed_module" in own or "ds_id" in own for own in map(vars, model.modules()))


def gathers_for_itself(module: nn.Module) -> bool:
    """Whether a call of it needs the other ranks."""
    return is_zero3(module) or is_fsdp2(module)


def has_users_hooks(module: nn.Module, is_harmless: Callable[[Any], object] | None = None) -> bool:
    """Whether it has any but harmless forward hooks, and those that gather and free its weights."""
    before, after = module._forward_pre_hooks, module._forward_hooks
    if before and after:
        before, after = ({n: h for n, h in each.items() if not only_pauses_offloading(h)} for each in (before, after))
    if after and is_harmless is not None:
        after = {number: hook for number, hook in after.items() if not is_harmless(hook)}
    tables = before, after, module._backward_hooks, module._backward_pre_hooks
    if is_zero3(module):
        hooks = (hook for table in tables for hook in table.values())
        return not all(str(getattr(hook, "__module__", "")).startswith(_ZERO3_HOOKS) for hook in hooks)
    return any(tables) and not (list(map(len, tables)) == [1, 1, 0, 0] and is_fsdp2(module))
