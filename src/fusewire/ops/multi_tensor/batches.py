"""Sorting a list of tensors into batches that one launch can serve.

With a thousand tensors the host is the limit, so the common case is checked by `map` and never loops in Python.
"""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire import kernels
from fusewire.runtime import backends, checks
from fusewire.runtime.guards import is_plain

get_dtype = operator.attrgetter("dtype")
_get_layout = operator.attrgetter("layout")


class Sharding(NamedTuple):
    """A device mesh, and the number of its ranks that hold the same values."""

    mesh: Any
    copies: int


class Batch(NamedTuple):
    """Local tensors of one device, dtype and sharding, their places in the list, and the back end."""

    tensors: Sequence[Tensor]
    places: Sequence[int]
    backend: kernels.Backend
    sharding: Sharding | None


def local(tensor: Any) -> Tensor:
    """A DTensor's own shard, or the tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def is_dense(tensor: Tensor) -> bool:
    """Whether the elements fill one run of memory, in any order, and with the signs that they have there."""
    if tensor.is_neg():
        return False
    if tensor.is_contiguous():
        return True
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True)).is_contiguous()


def backend_for(tensor: Tensor, dense: bool = True) -> kernels.Backend:
    refusal = None
    if tensor.dtype is torch.float64:
        refusal = "there is no float64 kernel"
    elif type(tensor) not in (Tensor, torch.nn.Parameter) or torch.compiler.is_compiling():
        refusal = "tensor subclasses and torch.compile need the reference"
    elif not dense:
        refusal = "a tensor has gaps in memory, or is a negated view"
    return kernels.load(backends.choose(tensor, refusal))


def _sharding(name: str, tensor: Any) -> Sharding | None:
    if local(tensor) is tensor:
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError(f"{name} must be sharded or replicated, got placements {tensor.placements}")
    copies = 1
    for size, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
        copies *= size if placement.is_replicate() else 1
    return Sharding(tensor.device_mesh, copies)


def is_uniform(tensors: Sequence[Tensor]) -> bool:
    """Whether all are ordinary contiguous tensors of one kernel dtype on one device."""
    return (
        set(map(type, tensors)) == {Tensor}
        and tensors[0].dtype in backends.KERNEL_DTYPES
        and (tensors[0].is_cuda or tensors[0].is_cpu)
        and set(map(_get_layout, tensors)) == {torch.strided}
        and len(set(map(get_dtype, tensors))) == 1
        and len(set(map(Tensor.get_device, tensors))) == 1
        and all(map(Tensor.is_contiguous, tensors))
        and not any(map(Tensor.is_neg, tensors))
    )


def split(name: str, tensors: Sequence[Tensor]) -> list[Batch]:
    """Check the tensors, and batch them."""
    if is_uniform(tensors):
        return [Batch(tensors, range(len(tensors)), backend_for(tensors[0]), None)]
    groups: dict[tuple[Any, ...], list[int]] = {}
    for place, tensor in enumerate(tensors):
        checks.floating(f"{name}[{place}]", tensor)
        shard = local(tensor)
        key = (shard.device, shard.dtype, is_plain(shard), is_dense(shard), _sharding(f"{name}[{place}]", tensor))
        groups.setdefault(key, []).append(place)
    return [
        Batch(
            [local(tensors[place]) for place in places], places, backend_for(local(tensors[places[0]]), key[3]), key[4]
        )
        for key, places in groups.items()
    ]


def distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Each tensor once, as tied parameters need."""
    return list(dict(zip(map(id, tensors), tensors, strict=True)).values())


def mark_changed(tensors: Sequence[Tensor]) -> None:
    """Kernels write through pointers, which autograd's version counters cannot see."""
    torch.autograd.graph.increment_version(tensors)
