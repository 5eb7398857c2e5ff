"""Gradient clipping."""

from collections.abc import Iterable

import torch
from torch import Tensor

from fusewire.ops import multi_tensor
from fusewire.ops.multi_tensor import batches
from fusewire.ops.multi_tensor.statistics import on_device
from fusewire.optim import partitioning
from fusewire.optim.validation import norm_limit


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_`, fused for the 2-norm, which it returns in float32.

    Under FSDP2 the norm is that of all ranks' shards. Only `error_if_nonfinite` waits for the host.
    """
    parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    max_norm = norm_limit("max_norm", max_norm)
    for place, parameter in enumerate(parameters):
        if not isinstance(parameter, Tensor):
            raise TypeError(f"parameters[{place}] must be a tensor, got {type(parameter).__name__}")
    if partitioning.is_fsdp1(parameters):
        name, way_out, _ = partitioning.FSDP1
        raise ValueError(f"parameters are one rank's shards under {name}, so their norm is not the model's: {way_out}")
    parameters = batches.distinct(parameters)
    split = batches.split("gradients", [parameter.grad for parameter in parameters if parameter.grad is not None])
    if float(norm_type) != 2 or not split or any(batch.tensors[0].dtype is torch.float64 for batch in split):
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach)

    statistics = multi_tensor.measure(split)
    norm = statistics[0].sqrt()
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"the gradients' total norm is non-finite ({norm.item()}), so they cannot be clipped")
    for batch in split:
        batch.backend.clip(batch.tensors, on_device(statistics, batch.tensors[0].device), max_norm)
        batches.mark_changed(batch.tensors)
    return norm
