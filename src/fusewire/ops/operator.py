"""One operator's routes: the reference, a direct kernel call, or a registered op for `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire import kernels
from fusewire.runtime import backends
from fusewire.runtime.guards import PLAIN_TYPES, is_plain
from fusewire.runtime.internals import (
    dispatch_modes,
    jit_tracing,
    keeps_graph,
    needs_plain_operations,
)
from fusewire.runtime.tensors import Tensors, with_true_signs

_LIBRARY = torch.library.Library("fusewire", "DEF")

_is_compiling = torch.compiler.is_compiling


class Operator:
    """A differentiable operator whose arguments are tensors (or None) followed by plain options.

    `forward` and `backward` take a back end and the arguments of the two schemas, and as registered ops also the
    keywords `traced_options`. `allocate` and `allocate_gradients` return the same results unfilled; without them, the
    reference back end finds their shapes.
    `save(ctx, tensors, options, outputs)` prepares backward, and `differentiate(ctx, backward, needs, grads)` gives
    a gradient for each tensor, where `backward` is bound to the back end that served forward.
    """

    def __init__(
        self,
        name: str,
        *,
        schema: str,
        backward_schema: str,
        reference: Callable[..., Any],
        forward: Callable[..., Any],
        backward: Callable[..., Any],
        traced_options: dict[str, Any] | None = None,
        allocate: Callable[..., Any] | None = None,
        allocate_gradients: Callable[..., Tensors] | None = None,
        save: Callable[[Any, Tensors, tuple[Any, ...], Tensors], None],
        differentiate: Callable[[Any, Any, Sequence[bool], Tensors], Tensors],
    ) -> None:
        self.name = name
        self.reference = reference
        self._forward, self._backward = forward, backward
        self._save = save
        self._differentiate = differentiate
        forward, backward = (functools.partial(function, **traced_options or {}) for function in (forward, backward))
        self.forward_op = self._register(name, forward, schema, allocate)
        self.backward_op = self._register(f"{name}_backward", backward, backward_schema, allocate_gradients)
        self._register_autograd()
        self._apply = self._direct_function()

    def __call__(self, tensors: Tensors, options: tuple[Any, ...]) -> Any:
        compiling = _is_compiling()
        refusal = None
        if not compiling and needs_plain_operations():
            refusal = "torch.func, forward-mode autograd and torch.jit.trace need the reference"
        traced = compiling or dispatch_modes() > 0
        differentiable = False
        for tensor in tensors:
            if tensor is None:
                continue
            if type(tensor) not in PLAIN_TYPES:
                traced = True
                if not is_plain(tensor):
                    refusal = f"{type(tensor).__name__} is a tensor subclass"
            if tensor.dtype is torch.float64:
                refusal = "there is no float64 kernel"
            if tensor.requires_grad:
                differentiable = True

        backend = backends.choose(tensors[0], refusal)  # type: ignore[arg-type]
        if backend == "reference":
            return self.reference(*tensors, *options)
        if traced:
            return self.forward_op(backend, *tensors, *options)
        loaded = kernels.load(backend)
        tensors = with_true_signs(tensors)
        if differentiable and torch.is_grad_enabled():
            return self._apply(loaded, options, *tensors)
        return self._forward(loaded, *tensors, *options)

    def emulate(self, tensors: Tensors, options: tuple[Any, ...]) -> Any:
        """Run `forward` and `backward` on the reference back end, where the gradient is not a formula's."""
        if _is_compiling() or dispatch_modes() > 0:
            return self.forward_op("reference", *tensors, *options)
        if needs_plain_operations() and not jit_tracing():
            raise RuntimeError(f"fusewire's 8-bit {self.name} supports neither torch.func nor forward-mode autograd")
        return self._apply(kernels.load("reference"), options, *tensors)

    def _register(
        self, name: str, function: Callable[..., Any], schema: str, allocate: Callable[..., Any] | None
    ) -> Any:
        _LIBRARY.define(f"{name}(str backend, {schema.removeprefix('(')}", tags=(torch.Tag.pt2_compliant_tag,))

        def run(backend: str, *arguments: object) -> Tensors:
            return function(kernels.load(backend), *arguments)

        unfilled = allocate or functools.partial(run, "reference")
        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        # Through the library's own method: `register_fake` inspects the call stack, which slows the import.
        _LIBRARY.impl(name, lambda backend, *arguments: unfilled(*arguments), "Meta")
        return getattr(torch.ops.fusewire, name).default

    def _register_autograd(self) -> None:
        count = sum("Tensor" in str(argument.type) for argument in self.forward_op._schema.arguments)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
            ctx.backend, ctx.option_count = inputs[0], len(inputs) - 1 - count
            self._save(ctx, inputs[1 : 1 + count], inputs[1 + count :], output)

        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            bound = functools.partial(self.backward_op, ctx.backend)
            gradients = self._differentiate(ctx, bound, ctx.needs_input_grad[1 : 1 + count], grads)
            return None, *gradients, *[None] * ctx.option_count

        torch.library.register_autograd(self.forward_op, backward, setup_context=setup_context, lib=_LIBRARY)

    def _direct_function(self) -> Callable[..., Tensors]:
        save, differentiate = self._save, self._differentiate

        def forward(ctx: Any, backend: Any, options: tuple[Any, ...], *tensors: Tensor | None) -> Tensors:
            outputs = self._forward(backend, *tensors, *options)
            ctx.kernels = backend
            save(ctx, tensors, options, outputs)
            return outputs

        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            bound = functools.partial(self._backward, ctx.kernels)
            return None, None, *differentiate(ctx, bound, ctx.needs_input_grad[2:], with_true_signs(grads))

        name = "Fused" + self.name.title().replace("_", "")
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
        function: Any = type(name, (torch.autograd.Function,), methods)
        # `Function.apply` only adds torch.func support, which `__call__` has sent to the reference.
        return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def take_saved(ctx: Any) -> tuple[list[Any], bool]:
    """The saved tensors, and whether this is their last use, so that backward may overwrite or free its own."""
    saved = list(ctx.saved_tensors)
    last_use = hasattr(ctx, "kernels") and not keeps_graph() and dispatch_modes() == 0
    if last_use and hasattr(ctx, "maybe_clear_saved_tensors"):
        ctx.maybe_clear_saved_tensors()
    return saved, last_use
