"""The linear loss in plain PyTorch: its formula on whole logits, and the passes of its chunked form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.runtime.autocast import disabled
from fusewire.runtime.tensors import widened


def loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    class_weight: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    temperature: float,
    stats: bool,
    reduction: str,
) -> tuple[Tensor, ...]:
    """The loss, and with `stats` each row's entropy and whether it is correct."""
    with disabled(x):
        flat_bias = None if bias is None else bias.flatten().to(x.dtype)
        logits = F.linear(x, weight.flatten(0, -2).to(x.dtype), flat_bias).to(widened(x))
        per_class, per_row = weight.shape[:-1], weight.shape[1:-1]
        logits = logits.reshape(-1, *per_class)
        target = target.reshape(-1, *per_class) if target.is_floating_point() else target.reshape(-1, *per_row).long()
        z = logits if softcap is None else softcap * torch.tanh(logits / softcap)
        z = z if temperature == 1 else z / temperature
        losses = F.cross_entropy(
            z,
            target,
            None if class_weight is None else class_weight.to(logits.dtype),
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=smoothing,
        )
        found = _statistics(logits.detach(), F.log_softmax(z.detach(), 1), target, ignore_index) if stats else ()
    shape = (*x.shape[:-1], *per_row)
    return losses.view(shape) if reduction == "none" else losses, *(tensor.view(shape) for tensor in found)


def _statistics(logits: Tensor, log_p: Tensor, target: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The largest logit is found before the cap, whose rounding would make ties of its own."""
    counted = target != ignore_index
    # Bounded, so that a masked logit gives 0, and not 0 · -inf.
    entropy = (log_p.exp() * -log_p.clamp(min=torch.finfo(log_p.dtype).min)).sum(1)
    top, first = logits.max(1)
    return entropy.masked_fill(~counted, 0.0), (first == target) & ~top.isnan() & counted


def softmax(
    logits: Tensor,
    classes: int,
    target: Tensor,
    class_weight: Tensor | None,
    gain: Tensor | None,
    entropy: Tensor | None,
    correct: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    temperature: float,
) -> Tensor:
    """Each row's float32 loss, from contiguous logits whose columns past `classes` are padding.

    Given a float32 `gain`, one for all rows or one each, the logits are overwritten with their gradient times
    it, and the padding with zeros. The gradient's factor `1 / temperature` is left to the caller, as it could
    overflow float16. `entropy` and `correct`, given together, are filled. An ignored row has zeros in all of these.
    """
    z = logits[:, :classes].float()
    if softcap is not None:
        tanh = torch.tanh(z / softcap)
        z = softcap * tanh
    log_p = F.log_softmax(z if temperature == 1 else z / temperature, 1)
    if entropy is not None and correct is not None:
        entropy[:], correct[:] = _statistics(logits[:, :classes], log_p, target, ignore_index)
    counted = (target != ignore_index)[:, None]
    label = target[:, None].clamp(0, classes - 1)
    weights = z.new_ones(classes) if class_weight is None else class_weight
    hard, soft = (1 - smoothing) * weights[label], smoothing / classes * weights
    losses = -hard * log_p.gather(1, label)
    if smoothing:
        losses -= (log_p * soft).sum(1, keepdim=True)
    if gain is not None:
        gradient = log_p.exp_().mul_(hard + soft.sum()).scatter_add_(1, label, -hard)
        if smoothing:
            gradient -= soft
        if softcap is not None:
            gradient *= 1 - tanh * tanh
        logits[:, :classes] = gradient.mul_(gain[:, None]).masked_fill_(~counted, 0.0)
        logits[:, classes:] = 0
    return losses.masked_fill_(~counted, 0.0).squeeze(1)


def scaled(matrix: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """A contiguous float32 matrix times one float32 factor, as a new tensor in `dtype`."""
    return (matrix * factor).to(dtype)
