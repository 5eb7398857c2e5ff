"""The questions that only torch's private functions answer. Where one is gone, a slower but safe answer stands in."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# The private names that this torch lacks.
MISSING: list[str] = []


def _private(path: str, fallback: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return functools.reduce(getattr, path.split("."), torch._C)  # type: ignore[return-value]
    except AttributeError:
        MISSING.append(path)
        return fallback


def _has_no_memory(tensor: Tensor) -> bool:
    try:
        tensor.untyped_storage()
    except (RuntimeError, NotImplementedError):
        return True
    return False


any_autocast = _private("_is_any_autocast_enabled", lambda: True)
# Taken as active, a mode sends every call through the registered operators.
dispatch_modes = _private("_len_torch_dispatch_stack", lambda: 1)
_dispatch_mode_at = _private("_get_dispatch_stack_at", lambda index: None)
without_dispatch_modes = _private("_DisableTorchDispatch", contextlib.nullcontext)
_function_modes = _private("_len_torch_function_stack", lambda: 1)
_function_mode_at = _private("_get_function_stack_at", lambda index: None)
# Taken as active, a transform sends every call to the reference.
func_transforms_active = _private("_are_functorch_transforms_active", lambda: True)
is_batched = _private("_functorch.is_legacy_batchedtensor", _has_no_memory)
jit_tracing = _private("_is_tracing", torch.jit.is_tracing)
keeps_graph = _private("_autograd._get_current_graph_task_keep_graph", lambda: True)
# The number of the backward pass that this thread is in, or -1.
current_backward = _private("_current_graph_task_id", lambda: -1)
saved_tensor_hooks = _private("_autograd._top_saved_tensors_default_hooks", lambda ignore_tracing: None)
# False inside a custom autograd function's forward.
forward_gradients_enabled = _private("_is_fwd_grad_enabled", torch.is_grad_enabled)
set_forward_gradients = _private("_set_fwd_grad_enabled", lambda enabled: None)
has_kernel = _private("_dispatch_has_kernel_for_dispatch_key", lambda name, key: "layer_norm" in name and "CUDA" in key)
# A storage over memory that it does not own, from an address, a device and a size. Without it no graph is captured.
borrow_storage = _private("_construct_storage_from_data_pointer", lambda *arguments: None)
# After a capture that failed, torch 2.11 goes on allocating from its pool. A CPU build of torch has no such function.
stop_allocating_to_pool = getattr(torch._C, "_cuda_endAllocateToPool", lambda index, pool: None)
# A CPU build of torch has neither.
current_device = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


class _NeverAlike:
    def __init__(self, *tensors: Tensor, **options: Any) -> None:
        self.check = lambda *tensors: False


_TensorGuards = _private("_dynamo.guards.TensorGuards", _NeverAlike)


def likeness(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """A quick test of whether other tensors match these in all but their values and strides. It holds none of them."""
    sizes, strides = [list(t.shape) for t in tensors], [[None] * t.ndim for t in tensors]
    return _TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check


def without_saved_tensor_hooks(work: Callable[[], Any]) -> Any:
    if (hooks := saved_tensor_hooks(True)) is None:
        return work()
    context = torch.autograd.graph.saved_tensors_hooks(*hooks)
    context.__exit__()
    try:
        return without_saved_tensor_hooks(work)
    finally:
        context.__enter__()


def needs_plain_operations() -> bool:
    """Whether `torch.func`, forward-mode autograd or `torch.jit.trace` is watching, which no kernel can serve."""
    return func_transforms_active() or getattr(forward_ad, "_current_level", 0) >= 0 or jit_tracing()


def has_function_mode() -> bool:
    """Whether a `TorchFunctionMode` may change what torch's functions do. That of a default device does not count."""
    count = _function_modes()
    return count > 0 and any(type(_function_mode_at(i)).__name__ != "DeviceContext" for i in range(count))


def checkpoints_selectively() -> bool:
    """Whether a policy of torch's selective checkpointing is choosing, by operation, what backward finds kept."""
    if torch.compiler.is_compiling() or not dispatch_modes():
        return False
    modes = map(_dispatch_mode_at, range(dispatch_modes()))
    return any(kind.__module__ == "torch.utils.checkpoint" for mode in modes for kind in type(mode).__mro__)
