"""One operator's routes: the reference, a direct kernel call, or a registered op for `torch.compile`."""

import importlib
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from fusewire.runtime import backends
from fusewire.runtime.internals import (
    dispatch_modes,
    func_transforms_active,
    is_batched,
    jit_tracing,
    keeps_graph,
    needs_plain_operations,
)
from fusewire.runtime.tensors import with_true_signs

Tensors = tuple[Tensor | None, ...]

_LIBRARY = torch.library.Library("fusewire", "DEF")
_MODULES = {"triton": "gpu", "cpu": "cpu", "reference": "reference"}
PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRACING_TYPES = ("FakeTensor", "FunctionalTensor")

_is_compiling = torch.compiler.is_compiling


class Operator:
    """A differentiable operator whose arguments are tensors (or None) followed by plain options.

    `package` holds a module per back end (`gpu`, `cpu`) with `forward` and `backward`, which follow
    the two schemas and return tuples. `allocate` and `allocate_gradients` take the same arguments and
    return the same tuples unfilled. `save(ctx, tensors, options, outputs)` prepares backward, and
    `differentiate(ctx, kernels, needs, grads)` gives a gradient for each tensor.
    """

    def __init__(
        self,
        package: str,
        *,
        schema: str,
        backward_schema: str,
        reference: Callable[..., Any],
        allocate: Callable[..., Any],
        allocate_gradients: Callable[..., Tensors],
        save: Callable[[Any, Tensors, tuple[Any, ...], Tensors], None],
        differentiate: Callable[[Any, Any, Sequence[bool], Tensors], Tensors],
    ) -> None:
        self.name = package.rpartition(".")[2]
        self.reference = reference
        self._package = package
        self._kernels: dict[str, Any] = {}
        self._save = save
        self._differentiate = differentiate
        self.forward_op = self._register(self.name, "forward", schema, allocate)
        self.backward_op = self._register(f"{self.name}_backward", "backward", backward_schema, allocate_gradients)
        self._register_autograd()
        self._apply = self._direct_function()

    def __call__(self, tensors: Tensors, options: tuple[Any, ...], variant: Callable[[Any], Any] | None = None) -> Any:
        """`variant` wraps the back end's module, for extras that only a direct kernel call gives."""
        compiling = _is_compiling()
        obstacle = None
        if not compiling and needs_plain_operations():
            obstacle = "torch.func, forward-mode autograd and torch.jit.trace need the reference"
        traced = compiling or dispatch_modes() > 0
        differentiable = False
        for tensor in tensors:
            if tensor is None:
                continue
            if type(tensor) not in PLAIN_TYPES:
                traced = True
                if not is_plain(tensor):
                    obstacle = f"{type(tensor).__name__} is a tensor subclass"
            if tensor.dtype is torch.float64:
                obstacle = "there is no float64 kernel"
            if tensor.requires_grad:
                differentiable = True

        backend = backends.choose(tensors[0], obstacle)  # type: ignore[arg-type]
        if backend == "reference":
            return self.reference(*tensors, *options)
        if traced:
            return self.forward_op(backend, *tensors, *options)
        kernels = self._kernels.get(backend) or self.kernels(backend)
        if variant is not None:
            kernels = variant(kernels)
        tensors = with_true_signs(tensors)
        if differentiable and torch.is_grad_enabled():
            return self._apply(kernels, options, *tensors)
        return kernels.forward(*tensors, *options)

    def emulate(self, tensors: Tensors, options: tuple[Any, ...]) -> Any:
        """Run `forward` and `backward` of the module `reference`, where the gradient is not a formula's."""
        if _is_compiling() or dispatch_modes() > 0:
            return self.forward_op("reference", *tensors, *options)
        if needs_plain_operations() and not jit_tracing():
            raise RuntimeError(f"fusewire's 8-bit {self.name} supports neither torch.func nor forward-mode autograd")
        return self._apply(self.kernels("reference"), options, *tensors)

    def kernels(self, backend: str) -> Any:
        """A back end's module, imported on first use because Triton is slow to load."""
        if backend not in self._kernels:
            self._kernels[backend] = importlib.import_module(f"{self._package}.{_MODULES[backend]}")
        return self._kernels[backend]

    def _register(self, name: str, direction: str, schema: str, allocate: Callable[..., Any]) -> Any:
        _LIBRARY.define(f"{name}(str backend, {schema.removeprefix('(')}", tags=(torch.Tag.pt2_compliant_tag,))

        def run(backend: str, *arguments: object) -> Tensors:
            return getattr(self.kernels(backend), direction)(*arguments)

        _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
        # Through the library's own method: `register_fake` inspects the call stack, which slows the import.
        _LIBRARY.impl(name, lambda backend, *arguments: allocate(*arguments), "Meta")
        return getattr(torch.ops.fusewire, name).default

    def _register_autograd(self) -> None:
        count = sum("Tensor" in str(argument.type) for argument in self.forward_op._schema.arguments)

        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensors) -> None:
            ctx.backend, ctx.option_count = inputs[0], len(inputs) - 1 - count
            self._save(ctx, inputs[1 : 1 + count], inputs[1 + count :], output)

        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            kernels = SimpleNamespace(backward=lambda *arguments: self.backward_op(ctx.backend, *arguments))
            gradients = self._differentiate(ctx, kernels, ctx.needs_input_grad[1 : 1 + count], grads)
            return None, *gradients, *[None] * ctx.option_count

        torch.library.register_autograd(self.forward_op, backward, setup_context=setup_context, lib=_LIBRARY)

    def _direct_function(self) -> Callable[..., Tensors]:
        save, differentiate = self._save, self._differentiate

        def forward(ctx: Any, kernels: Any, options: tuple[Any, ...], *tensors: Tensor | None) -> Tensors:
            outputs = kernels.forward(*tensors, *options)
            ctx.kernels = kernels
            save(ctx, tensors, options, outputs)
            return outputs

        def backward(ctx: Any, *grads: Tensor | None) -> Tensors:
            return None, None, *differentiate(ctx, ctx.kernels, ctx.needs_input_grad[2:], with_true_signs(grads))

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


def is_plain(tensor: Tensor) -> bool:
    """Whether this is an ordinary tensor, or stands for one while `torch.compile` traces."""
    return type(tensor) in PLAIN_TYPES or type(tensor).__name__ in _TRACING_TYPES


def needs_formula() -> bool:
    """Whether a transform is active that can follow only plain PyTorch operations."""
    return not _is_compiling() and needs_plain_operations()


def needs_reference_backward(grads: Tensors) -> bool:
    """Whether this backward is itself being differentiated or batched, which no kernel can follow."""
    if torch.is_grad_enabled() or func_transforms_active():
        return True
    return grads[0] is not None and is_batched(grads[0])


def reference_gradients(
    formula: Callable[..., Tensor], tensors: Tensors, needs: Sequence[bool], grad: Tensor
) -> list[Tensor | None]:
    """The gradients of `formula(*tensors)` by autograd, differentiable in turn if grad mode is on."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases keep the gradients apart when one tensor is passed twice.
        aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in tensors]
        output = formula(*aliases)
    wanted = [alias for alias, need in zip(aliases, needs, strict=True) if need and alias is not None]
    found = iter(torch.autograd.grad(output, wanted, grad, create_graph=create_graph))
    return [next(found) if need else None for need in needs]
