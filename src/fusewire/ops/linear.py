"""Linear layers: with a fused GELU, or in 8 bits."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire import kernels
from fusewire.kernels import Backend
from fusewire.kernels.operands import Operand, QuantizedTensor
from fusewire.kernels.torch.gradients import gradients_of
from fusewire.kernels.torch.linear import apply
from fusewire.ops.arguments import cast_input, cast_parameter, gelu_kind, needs_gradients
from fusewire.ops.operator import Operator
from fusewire.ops.products import refuse_higher_order
from fusewire.quant import recipe as recipes
from fusewire.quant.recipe import RECIPES
from fusewire.quant.weight import Needs, Weight, quantize_matrix
from fusewire.runtime import backends
from fusewire.runtime.autocast import disabled
from fusewire.runtime.guards import needs_reference_backward
from fusewire.runtime.internals import checkpoints_selectively
from fusewire.runtime.tensors import Tensors, as_rows, with_leading


def gemm_fast_gelu(input: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """`gelu_tanh(input @ w + bias)` with `w` as [K, N]: ONNX Runtime's GemmFastGelu."""
    x = cast_input(input)
    return _with_gelu("gelu_tanh", x, cast_parameter("w", w, x, (x.shape[-1], None), None).T, bias)


def linear_gelu(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`F.gelu(F.linear(input, weight, bias), approximate=approximate)` in one kernel."""
    kind, x = gelu_kind(approximate), cast_input(input)
    return _with_gelu(kind, x, cast_parameter("weight", weight, x, (None, x.shape[-1]), None), bias)


def _with_gelu(kind: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = cast_parameter("bias", bias, x, (weight.shape[0],), None)
    if checkpoints_selectively():  # Its policies know torch's products, and not ours.
        return _formula(kind, x, weight, bias)
    return LINEAR((x, weight, bias, None, None), (kind, None, False, False, needs_gradients(x, weight, bias)))[0]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, precision: str | None = None) -> Tensor:
    """`torch.nn.functional.linear`, with its products in `precision`: None, "int8", "fp8" or "fp8-all"."""
    return switchback(input, weight, bias, precision)


def switchback(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    precision: str | None,
    vector_wise: bool = False,
    mem_efficient: bool = False,
    prepared: QuantizedTensor | None = None,
) -> Tensor:
    """`linear` with `SwitchBackLinear`'s options. `prepared` comes from `prepare_weight`."""
    x = cast_input(input)
    recipes.check(precision, x)
    weight = cast_parameter("weight", weight, x, (None, x.shape[-1]), precision)
    bias = cast_parameter("bias", bias, x, (weight.shape[0],), precision)
    if precision is None:
        return F.linear(x, weight, bias)
    keep_quantized = (mem_efficient or RECIPES[precision].wgrad is not None) and needs_gradients(weight)
    options = ("identity", precision, vector_wise, keep_quantized, False)
    return LINEAR((x, weight, bias, *(prepared or (None, None))), options)[0]


def prepare_weight(weight: Tensor, precision: str, vector_wise: bool) -> QuantizedTensor:
    """The weight as forward would quantise it."""
    recipes.check(precision, weight)
    backend = backends.choose(weight, "there is no float64 kernel" if weight.dtype is torch.float64 else None)
    return quantize_matrix(kernels.load(backend), weight.detach(), RECIPES[precision].fprop, vector_wise)


class Saved(NamedTuple):
    """What forward leaves for backward, besides its arguments."""

    # The activation's derivative.
    dact: Tensor | None = None
    x8: Tensor | None = None
    x_amax: Tensor | None = None
    weight_amax: Tensor | None = None


def linear_fwd(
    backend: Backend,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight8: Any,
    weight_amax: Any,
    kind: str,
    precision: str | None,
    vector_wise: bool,
    keep_quantized: bool,
    training: bool,
) -> Tensors:
    """The output, then the tensors of a `Saved`."""
    rows, format = as_rows(x), RECIPES[precision].fprop
    with disabled(x):
        if format is None:
            y, dact = backend.linear_activation(kind, rows, weight, bias, training)
            return with_leading(y, x), *Saved(dact)
        x8 = quantize_matrix(backend, rows, format, by_row=True)
        prepared = weight8 is not None
        matrix8 = (
            QuantizedTensor(weight8, weight_amax) if prepared else quantize_matrix(backend, weight, format, vector_wise)
        )
        y = backend.product(x8, matrix8, x.dtype, bias)
    values, amax = x8.for_saving() if keep_quantized else (None, None)
    return with_leading(y, x), *Saved(None, values, amax, None if prepared or vector_wise else matrix8.amax)


def linear_bwd(
    backend: Backend, dy: Tensor, tensors: list[Any], precision: str | None, vector_wise: bool, needs: Sequence[bool]
) -> Tensors:
    """`tensors` are the input, the weight, the bias and those of a `Saved`."""
    (x, matrix, bias), saved = tensors[:3], Saved(*tensors[3:])
    recipe, weight, dx, dweight = RECIPES[precision], Weight(matrix, bias), None, None
    kind, format = "identity" if saved.dact is None else "dact", recipe.gradient_format(needs[0], needs[1])
    with disabled(dy):
        grad, _, dbias, _ = backend.activate_backward(
            kind, as_rows(dy), saved.dact, None, format, wide=True, bias=bias if needs[2] else None
        )
        if needs[0]:
            dx = with_leading(weight.dgrad(backend, grad, None, saved.weight_amax, dy.dtype, by_row=vector_wise), dy)
        if needs[1]:
            kept = Operand.restored(as_rows(x) if saved.x8 is None else saved.x8, saved.x_amax, recipe.fprop)
            only_matrix = Needs(True, False, False, False)
            dweight = weight.wgrad(backend, recipe, grad, kept, None, dy.dtype, only_matrix)[0]
    return dx, dweight, dbias


def _formula(kind: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return apply(kind, F.linear(x, weight, bias))


def _reference(*arguments: Any) -> Any:
    tensors, options = arguments[:5], arguments[5:]
    return (_formula(options[0], *tensors[:3]),) if options[1] is None else LINEAR.emulate(tensors, options)


def _save(ctx: Any, tensors: tuple[Any, ...], options: tuple[Any, ...], results: Tensors) -> None:
    (x, weight, bias), saved = tensors[:3], Saved(*results[1:])
    ctx.options = options[:3]
    # Only the weight's gradient reads the input. Double backward does too, where it is supported.
    keeps_input = options[1] is None or (weight.requires_grad and saved.x8 is None)
    ctx.save_for_backward(x if keeps_input else None, weight, bias, *saved)
    ctx.mark_non_differentiable(*(tensor for tensor in saved if tensor is not None))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, backward: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    saved = list(ctx.saved_tensors)
    if grads[0] is None:
        return (None,) * 5
    if needs_reference_backward(grads):
        refuse_higher_order(ctx.options[1])
        return *gradients_of(functools.partial(_formula, ctx.options[0]), saved[:3], needs[:3], grads[0]), None, None
    return *backward(grads[0], saved, *ctx.options[1:], needs[:3]), None, None


LINEAR: Operator = Operator(
    "linear",
    schema=(
        "(Tensor x, Tensor weight, Tensor? bias, Tensor? weight8, Tensor? weight_amax, str kind, str? precision,"
        " bool vector_wise, bool keep_quantized, bool training) -> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    backward_schema=(
        "(Tensor dy, Tensor?[] saved, str? precision, bool vector_wise, bool[] needs) -> (Tensor, Tensor, Tensor)"
    ),
    reference=_reference,
    forward=linear_fwd,
    backward=linear_bwd,
    save=_save,
    differentiate=_differentiate,
)
