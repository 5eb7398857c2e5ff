"""A tensor that is computed when it is first used, and that wrappers of a model can pass on without using it."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fusewire.runtime.internals import forward_gradients_enabled

ADVICE = "pass fuse_loss=False to fusewire.patch"
_LATE = "these outputs are computed when they are first read"
CHANGED = f"{_LATE}, and the weights, adapters, mode or inputs have changed since: read them earlier, or {ADVICE}"
SHARDED = f"{_LATE}, which needs weights that other ranks hold: {ADVICE}"
# These cast, move and link a model's outputs on their way to its caller, and never look at the values.
_PASSING = ("accelerate.", "deepspeed.", "lightning", "torch.distributed.", "torch.nn.parallel.")
_PASSED_THROUGH = (Tensor.float, Tensor.to, Tensor.clone, Tensor.detach)
_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_cuda", "is_cpu", "is_meta")
_AUTOGRAD_PROPERTIES = ("requires_grad", "grad_fn", "is_leaf", "_base")
_METADATA = {
    *[getattr(Tensor, name).__get__ for name in _PROPERTIES + _AUTOGRAD_PROPERTIES],
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.element_size, Tensor.is_floating_point, Tensor.is_complex),
}
Gradients = Callable[[Tensor], Sequence[Tensor | None]]


class LateTensor(Tensor):
    """Any use is that of the computed tensor, with its own autograd graph.

    A custom autograd function is given this tensor itself, which is why it has a place in the graph too.
    """

    _compute: Callable[[], Tensor]
    # Whether a wrapper has put a node or a hook of its own behind it, which its gradient must then pass.
    _is_linked: bool

    @classmethod
    def unlinked(
        cls, compute: Callable[[], Tensor], shape: Sequence[int], like: Tensor, is_linked: bool = False
    ) -> Any:
        """One without a place in autograd's graph."""
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=like.dtype, device=like.device)
        tensor._compute, tensor._is_linked = compute, is_linked
        torch._C._set_throw_on_mutable_data_ptr(tensor)  # It has no memory that C code could be given.
        return tensor

    def value(self) -> Tensor:
        if self._is_linked and self.requires_grad:
            return _Link.apply([self._compute().detach()], lambda grad: [grad], self)
        return self._compute()

    def _passed_on(self, function: Callable[[Tensor], Tensor], like: Tensor) -> Tensor:
        dtype, device = self.dtype, self.device
        passed = late(lambda: function(self.value()), self.shape, like, [self], lambda grad: [grad.to(device, dtype)])
        passed._is_linked = not forward_gradients_enabled()  # Inside an autograd function, which will return it.
        return passed

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first, kwargs = args[0] if args else None, kwargs or {}
        if isinstance(first, LateTensor):
            is_hook = function in (Tensor.register_hook, Tensor.retain_grad)
            if is_hook and not _is_passing():
                raise RuntimeError(f"the loss was computed without this tensor, so it gets no gradient: {ADVICE}")
            if is_hook or function in _METADATA:
                first._is_linked |= is_hook
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*args, **kwargs)
            if function in _PASSED_THROUGH and _is_passing():
                like = function(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
                return first._passed_on(lambda x: function(x, *args[1:], **kwargs), like)
        args, kwargs = tree_map_only(LateTensor, LateTensor.value, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Only C++ comes here, as when autograd makes a view of an input that a function has returned."""
        if function is torch.ops.aten.view.default and tuple(args[1]) == args[0].shape:
            return cls.unlinked(args[0]._compute, args[0].shape, args[0], is_linked=True)
        args, kwargs = tree_map_only(LateTensor, lambda x: x._compute().detach(), (args, kwargs or {}))
        return function(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.value().__reduce_ex__(protocol)


def late(
    compute: Callable[[], Tensor], shape: Sequence[int], like: Tensor, inputs: Sequence[Tensor], gradients: Gradients
) -> LateTensor:
    """It has the dtype and the device of `like`. `gradients` gives those of the `inputs` from its own."""
    if torch.is_inference_mode_enabled():
        return LateTensor.unlinked(functools.cache(torch.inference_mode()(compute)), shape, like)
    enables_grad = torch.is_grad_enabled() or not forward_gradients_enabled()
    once = functools.cache(torch.inference_mode(False)(torch.set_grad_enabled(enables_grad)(compute)))
    return _Link.apply([LateTensor.unlinked(once, shape, like)], gradients, *inputs)


def _is_passing() -> bool:
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") in ("torch.overrides", "torch._tensor"):
        frame = frame.f_back
    return frame.f_globals.get("__name__", "").startswith(_PASSING)


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[Tensor], gradients: Gradients, *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        ctx.set_materialize_grads(False)
        return result[0]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:  # type: ignore[override]
        return (None,) * len(ctx.needs_input_grad) if grad is None else (None, None, *ctx.gradients(grad))
