"""Linear layers as the rules see them, and when a parent may read their weights past their own forward."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.lazy import LazyModuleMixin

from fusewire.patching import fusion
from fusewire.runtime import autocast
from fusewire.runtime.backends import KERNEL_DTYPES
from fusewire.runtime.guards import is_plain


def _is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [inputs, outputs]."""
    return type(module).__name__ == "Conv1D" and type(module).__module__.startswith("transformers.")


def is_linear(module: nn.Module) -> bool:
    """A layer that computes `F.linear`. Subclasses with a forward of their own, quantised ones too, do not."""
    if type(module) is nn.Linear and not module._modules:
        return True
    if module._modules or isinstance(module, (torch.jit.ScriptModule, LazyModuleMixin)):
        return False
    return type(module).forward is nn.Linear.forward or _is_conv1d(module)


def tensor_of(module: nn.Module, name: str) -> Any:
    """`getattr`, past `nn.Module`'s slow search where the tensor is a parameter."""
    parameters = module._parameters
    return parameters[name] if name in parameters else getattr(module, name)


def weight_of(layer: nn.Module) -> Tensor:
    """The weight as [outputs, inputs]."""
    weight = tensor_of(layer, "weight")
    return weight if isinstance(layer, nn.Linear) else weight.t()


def small_copy(layer: Any, inputs: int, outputs: int) -> nn.Module:
    """A float32 layer of the same kind with random parameters, for a probe."""
    twin: Any = nn.Linear(inputs, outputs) if isinstance(layer, nn.Linear) else type(layer)(outputs, inputs)
    twin.weight = nn.Parameter(torch.randn(twin.weight.shape, dtype=torch.float32) * inputs**-0.5)
    twin.bias = None if layer.bias is None else nn.Parameter(torch.randn(outputs, dtype=torch.float32))
    return twin


def version_of(tensor: Tensor) -> int | None:
    """What shows a change in place, where torch counts them."""
    return None if torch.compiler.is_compiling() or tensor.is_inference() else tensor._version


def has_tensors(module: nn.Module) -> bool:
    return any(tensor is not None for tensor in (*module._parameters.values(), *module._buffers.values()))


def tensor_obstacle(x: Tensor, *parameters: Tensor | None) -> str | None:
    """Why no kernel takes these tensors, or None."""
    for tensor in (x, *parameters):
        if tensor is not None and (not is_plain(tensor) or tensor.dtype not in KERNEL_DTYPES):
            return f"no kernel takes a {type(tensor).__name__} of {tensor.dtype}"
    return "no kernel takes a nested tensor" if x.is_nested else None


def product_obstacle(x: Tensor, *layers: Any) -> str | None:
    tensors = [tensor_of(layer, name) for layer in layers for name in ("weight", "bias")]
    obstacle = tensor_obstacle(x, *tensors)
    if obstacle is None and autocast.active_dtype(x) is None and any(t.dtype != x.dtype for t in tensors[::2]):
        return "its input and its weights differ in dtype"
    return obstacle


def child_obstacle(name: str, child: nn.Module | None, expected: type) -> str | None:
    """Why a parent must call this child as usual, or None."""
    if type(child) is not expected or child is None:  # Adapters, parametrisations and sharding all change the class.
        return f"{name} has become a {type(child).__name__}"
    if child._forward_hooks or child._forward_pre_hooks or child._backward_hooks or child._backward_pre_hooks:
        return f"{name} has a hook"
    if fusion.has_foreign_forward(child):
        return f"{name}'s forward has been replaced"
    return None


def global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
