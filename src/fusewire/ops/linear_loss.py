"""A linear layer and its cross-entropy loss as one operator, which never holds all the logits."""

from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import Tensor

from fusewire.kernels.torch import loss as reference
from fusewire.kernels.torch.gradients import gradients_of
from fusewire.ops import loss_chunks
from fusewire.ops.arguments import cast_input, check_parameter, needs_gradients
from fusewire.ops.operator import Operator, take_saved
from fusewire.runtime import checks
from fusewire.runtime.guards import is_plain, needs_formula, needs_reference_backward
from fusewire.runtime.tensors import Tensors

_REDUCTIONS = ("mean", "sum", "none")
_DEFAULT_IGNORE_INDEX = -100


@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    return_stats: Literal[False] = False,
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    return_stats: Literal[True],
) -> tuple[Tensor, Tensor, Tensor]: ...
def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    return_stats: bool = False,
) -> Tensor | tuple[Tensor, ...]:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias).float(), target)`, a chunk of rows at a time.

    `target` has `input`'s leading dimensions, and its class indices may lie on another device, as under `device_map`.
    `weight` is per class, and `ignore_index=None` means -100.
    `softcap` turns the logits into `softcap * tanh(logits / softcap)`, and `temperature` then divides them.
    Class probabilities as the target, and a `linear_weight` of more dimensions, are computed from whole logits.

    `return_stats` gives `(loss, entropy, correct)`. The last two have `target`'s shape and no gradient: the softmax's
    entropy, and whether the first largest logit is the target's. They are 0 and False at ignored rows.
    """
    x = cast_input(input)
    checks.companion("linear_weight", linear_weight, x, None)
    extra = tuple(linear_weight.shape[1:-1]) if linear_weight.shape[-1:] == x.shape[-1:] and x.ndim == 2 else ()
    check_parameter("linear_weight", linear_weight, x, (None, *extra, x.shape[-1]))
    classes = linear_weight.shape[0]
    if linear_bias is not None:
        check_parameter("linear_bias", linear_bias, x, (classes, *extra))
    if weight is not None:
        checks.companion("weight", weight, x, (classes,))
        if needs_gradients(weight):
            raise ValueError("weight must not require a gradient, got a tensor that does")
    if classes == 0:
        raise ValueError(f"linear_weight must have at least one class, got shape {tuple(linear_weight.shape)}")
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {_REDUCTIONS}, got {reduction!r}")
    ignored = _DEFAULT_IGNORE_INDEX if ignore_index is None else checks.integer("ignore_index", ignore_index, -(2**31))
    smoothing = checks.number("label_smoothing", label_smoothing, 0.0, 1.0)
    if softcap is not None and not (softcap := checks.number("softcap", softcap)) > 0:
        raise ValueError(f"softcap must be above 0, got {softcap}")
    if not (temperature := checks.number("temperature", temperature)) > 0:
        raise ValueError(f"temperature must be above 0, got {temperature}")
    if not isinstance(return_stats, bool):
        raise TypeError(f"return_stats must be True or False, got {type(return_stats).__name__}")
    _check_target(target, x, classes, extra, ignore_index)
    if return_stats and target.is_floating_point():
        raise ValueError("return_stats must be False when target holds probabilities, got True")

    if target.device != x.device:
        target = target.to(x.device)
    tensors = (x, linear_weight, linear_bias, target, weight)
    options = (ignored, smoothing, softcap, temperature, return_stats)
    if extra or target.is_floating_point():
        results = reference.loss(*tensors, *options, reduction)
        return results if return_stats else results[0]
    target = target.long()
    summed = reduction != "none"
    needs = [summed and needs_gradients(tensor) for tensor in tensors[:3]]
    results = LINEAR_LOSS((x, linear_weight, linear_bias, target, weight), (*options, summed, needs))
    loss = _mean(results[0], target, weight, ignored) if reduction == "mean" else results[0]
    return (loss, results[1], results[2]) if return_stats else loss


def _check_target(target: Tensor, x: Tensor, classes: int, extra: tuple[int, ...], ignore_index: int | None) -> None:
    if not isinstance(target, Tensor):
        raise TypeError(f"target must be a tensor, got {type(target).__name__}")
    if target.is_floating_point():
        checks.companion("target", target, x, (*x.shape[:-1], classes, *extra))
        if ignore_index is not None:
            raise ValueError(f"ignore_index must be None when target holds probabilities, got {ignore_index}")
        return
    if target.dtype not in (torch.int64, torch.int32, torch.uint8) or target.layout is not torch.strided:
        raise TypeError(f"target must be a dense tensor of class indices or probabilities, got {target.dtype}")
    if target.shape != (*x.shape[:-1], *extra):
        raise ValueError(f"target must have shape {(*x.shape[:-1], *extra)}, got {tuple(target.shape)}")
    if target.is_meta and not x.is_meta:
        raise ValueError(f"target must be on {x.device} like input, got {target.device}")


def _mean(total: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
    """As in torch, a batch whose labels are all ignored has a loss of NaN and gradients of zero."""
    counted = target != ignored
    if weight is not None:
        counted = weight.to(total.dtype)[target.clamp(0, len(weight) - 1)] * counted
    count = counted.sum(dtype=total.dtype)
    empty = count == 0
    return (total / count.masked_fill(empty, 1)).masked_fill(empty, torch.nan)


_OPTIONS = "int ignore_index, float smoothing, float? softcap, float temperature, bool stats, bool summed, bool[] needs"


def _formula(tensors: Sequence[Any], options: tuple[Any, ...]) -> tuple[Tensor, ...]:
    return reference.loss(*tensors, *options[:5], "sum" if options[5] else "none")  # type: ignore[call-arg]


def _reference(*arguments: Any) -> Any:
    """Chunked as well, wherever the gradient need not be a formula's."""
    tensors, options = arguments[:5], arguments[5:]
    if needs_formula() or any(t is not None and (t.dtype is torch.float64 or not is_plain(t)) for t in tensors):
        return _formula(tensors, options)
    return LINEAR_LOSS.emulate(tensors, options)


def _save(ctx: Any, tensors: Tensors, options: tuple[Any, ...], results: Tensors) -> None:
    ctx.options = options[:-1]
    ctx.save_for_backward(*tensors, *results[3:])
    ctx.mark_non_differentiable(*(tensor for tensor in results[1:] if tensor is not None))
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, backward: Any, needs: Sequence[bool], grads: Tensors) -> Tensors:
    if grads[0] is None:
        return (None,) * 5
    if needs_reference_backward(grads):
        saved = ctx.saved_tensors[:5]
        return gradients_of(lambda *tensors: _formula(tensors, ctx.options)[0], saved, needs, grads[0])
    return *backward(grads[0], take_saved(ctx)[0], *ctx.options, needs[:3]), None, None


LINEAR_LOSS: Operator = Operator(
    "linear_loss",
    schema=(
        f"(Tensor x, Tensor weight, Tensor? bias, Tensor target, Tensor? class_weight, {_OPTIONS})"
        " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    backward_schema=f"(Tensor dy, Tensor?[] saved, {_OPTIONS}) -> (Tensor, Tensor, Tensor)",
    reference=_reference,
    forward=loss_chunks.linear_loss_fwd,
    backward=loss_chunks.linear_loss_bwd,
    allocate=loss_chunks.allocate,
    allocate_gradients=loss_chunks.allocate_gradients,
    save=_save,
    differentiate=_differentiate,
)
