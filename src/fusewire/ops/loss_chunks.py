"""Forward and backward of the linear loss, a chunk of rows at a time, over a back end's passes.

A summed loss forms its gradients during forward, in float32, and backward only scales them: recomputing
the logits would add a fourth product to the three. Per-row losses cannot know their rows' weights that early,
so their backward does recompute.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels import Backend
from fusewire.quant import wide
from fusewire.runtime.autocast import disabled
from fusewire.runtime.devices import has_wide_products
from fusewire.runtime.tensors import Tensors, as_rows, gradient_for, reshaped

# Per chunk: the most logits, and bounds on the rows. Each chunk reads and writes the weight's whole gradient.
_GPU_CHUNK, _OTHER_CHUNK = (2**29, 2048, 8192), (2**24, 256, 4096)
# A frozen weight has no such gradient, and chunks of this many logits, or rows, keep the products busy.
_FROZEN_CHUNK = 2**27, 1024
# Tensor cores need rows of a multiple of the first. Others are padded to the second, on which they are fastest.
_ALIGNED, _CLASS_MULTIPLE = 8, 64
# Gradients of float16 logits are formed at this size, far from underflow.
_FLOAT16_TOP = 2.0**14


def linear_loss_fwd(
    backend: Backend,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    *rest: Any,
) -> Tensors:
    """The loss and its two statistics, then for backward the three tensors' gradients, and the unit of those."""
    *options, with_stats, summed, needs = rest
    _check_labels(target, len(weight), options[0])
    with disabled(x):
        ones = x.new_ones(1, dtype=torch.float32)
        gain, unit = _gain(x, ones, class_weight, options[-1]) if any(needs) else (None, None)
        stats = _statistics(target, with_stats)
        losses, *gradients = _chunks(backend, x, weight, bias, target, class_weight, gain, stats, options, needs)
        return losses.sum() if summed else reshaped(losses, target.shape), *stats, *gradients, unit


def linear_loss_bwd(backend: Backend, dy: Tensor, saved: list[Any], *rest: Any) -> Tensors:
    *options, _, summed, needs = rest
    x, weight, bias, target, class_weight, *gradients, unit = saved
    with disabled(dy):
        if summed:
            unit = unit * dy
        else:
            gain, unit = _gain(x, dy.reshape(-1).contiguous(), class_weight, options[-1])
            _, *gradients = _chunks(backend, x, weight, bias, target, class_weight, gain, (None, None), options, needs)
        return tuple(
            reshaped(backend.scaled(as_rows(gradient), unit, like.dtype), like.shape) if needed else None
            for gradient, like, needed in zip(gradients, (x, weight, bias), needs, strict=True)
        )


def allocate(
    x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, class_weight: Tensor | None, *rest: Any
) -> Tensors:
    with_stats, summed, needs = rest[-3:]
    loss = x.new_empty(() if summed else target.shape, dtype=torch.float32)
    unit = loss.new_empty(1) if any(needs) else None
    return loss, *_statistics(target, with_stats), *_accumulators(x, weight.shape[0], needs), unit


def allocate_gradients(dy: Tensor, saved: list[Any], *rest: Any) -> Tensors:
    return tuple(map(gradient_for, saved[:3], rest[-1]))


def _statistics(target: Tensor, wanted: bool) -> Tensors:
    """Room for each row's entropy, and for whether it is correct."""
    if not wanted:
        return None, None
    return target.new_empty(target.shape, dtype=torch.float32), target.new_empty(target.shape, dtype=torch.bool)


def _accumulators(x: Tensor, classes: int, needs: Sequence[bool]) -> list[Any]:
    width = x.shape[-1]
    shapes = (math.prod(x.shape[:-1]), width), (classes, width), (classes,)
    return [x.new_empty(s, dtype=torch.float32) if needed else None for s, needed in zip(shapes, needs, strict=True)]


def _check_labels(target: Tensor, classes: int, ignore_index: int) -> None:
    valid = (target.clamp(0, classes - 1) == target) | (target == ignore_index)
    message = f"target must be from 0 to {classes - 1}, or the ignore_index {ignore_index}"
    if not target.is_cpu:  # As torch's own loss does, since raising here would wait for the device.
        torch._assert_async(valid.all(), message)
    elif not valid.all():
        raise IndexError(f"{message}, got {target[~valid][0].item()}")


def _gain(x: Tensor, upstream: Tensor, class_weight: Tensor | None, temperature: float) -> tuple[Tensor, Tensor]:
    """What to multiply the logits' gradients by, and the unit that turns the results into true gradients."""
    if x.dtype is not torch.float16:
        return upstream, upstream.new_full((1,), 1 / temperature)
    unit = upstream.new_full((1,), 1 / _FLOAT16_TOP)
    for factor in (upstream, class_weight):
        if factor is not None and factor.numel():
            unit = unit * factor.float().nan_to_num(0.0, 0.0, 0.0).abs().amax()
    unit = unit.masked_fill(unit == 0, 1.0)
    return upstream / unit, unit if temperature == 1 else unit / temperature


def _chunk_rows(rows: int, classes: int, on_gpu: bool, frozen: bool) -> int:
    logits, least, most = _GPU_CHUNK if on_gpu else _OTHER_CHUNK
    limit = min(max(logits // classes // least * least, least), most)
    if frozen:
        # Beside a large batch's activations the chunk is small, so there it grows again, for speed.
        limit = min(limit, max(_FROZEN_CHUNK[0] // classes, _FROZEN_CHUNK[1], -(-rows // 4)))
    chunks = -(-rows // limit)
    return min(-(-rows // (128 * chunks)) * 128, rows) if rows else 1


def _padded(parameter: Tensor, classes: int, dtype: torch.dtype) -> Tensor:
    if len(parameter) == classes:
        return parameter.to(dtype)
    padded = parameter.new_empty((classes, *parameter.shape[1:]), dtype=dtype)
    padded[: len(parameter)] = parameter
    padded[len(parameter) :].zero_()
    return padded


def _chunks(
    backend: Backend,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    gain: Tensor | None,
    stats: Tensors,
    options: Sequence[Any],
    needs: Sequence[bool],
) -> tuple[Any, ...]:
    """Each row's loss, and the float32 gradients that `needs` asks for, times `gain`. It fills `stats`."""
    classes, frozen = len(weight), not (needs[1] or weight.requires_grad)
    padded = classes if x.is_cpu or classes % _ALIGNED == 0 else -(-classes // _CLASS_MULTIPLE) * _CLASS_MULTIPLE
    dx, dweight, dbias = _accumulators(x, padded, needs)
    x, target, weight = as_rows(x), target.reshape(-1).contiguous(), _padded(weight, padded, x.dtype)
    bias = None if bias is None else _padded(bias, padded, x.dtype)
    class_weight = None if class_weight is None else class_weight.float().contiguous()
    for total in (dweight if not len(x) else None, dbias):
        if total is not None:
            total.zero_()

    losses, step = [x.new_empty(0, dtype=torch.float32)], _chunk_rows(len(x), padded, x.is_cuda, frozen)
    for start in range(0, len(x), step):
        rows = slice(start, start + step)
        logits = wide.logits(backend, x[rows], weight, bias)
        gains = gain if gain is None or len(gain) == 1 else gain[rows]
        filled = [None if statistic is None else statistic.view(-1)[rows] for statistic in stats]
        losses.append(backend.softmax(logits, classes, target[rows], class_weight, gains, *filled, *options))
        if dx is not None:
            _product_into(dx[rows], logits, weight, add=False)
        if dweight is not None and not wide.sums_head_gradient(backend, dweight, logits, x[rows], start > 0):
            _product_into(dweight, logits.T, x[rows], add=start > 0)
        if dbias is not None:
            dbias += logits.sum(0, dtype=torch.float32)
        del logits
    return torch.cat(losses), dx, *(None if total is None else total[:classes] for total in (dweight, dbias))


def _product_into(total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    """Sums across chunks stay in float32, so that their error does not grow with the number of chunks."""
    if a.dtype is torch.float32:
        total.addmm_(a, b, beta=int(add))
    elif has_wide_products(a) and a.numel() and b.numel():
        torch.addmm(total, a, b, out_dtype=torch.float32, beta=int(add), out=total)
    else:
        product = a.float() @ b.float() if a.dtype is torch.float16 else a @ b
        total.add_(product) if add else total.copy_(product)
