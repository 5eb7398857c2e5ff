"""An optimizer's parameters and state as batches, kept for as long as nothing about them changes."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels import tables
from fusewire.kernels.adamw_work import Slots
from fusewire.ops.multi_tensor import batches, watchers
from fusewire.ops.multi_tensor.batches import Batch, local
from fusewire.optim.validation import MOMENTS, check_state
from fusewire.runtime import backends, checks

_get_step, _get_first, _get_second, _get_largest = map(operator.itemgetter, ("step", *MOMENTS))


def _in_layout_of(param: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, or if it must be, a copy with the parameter's dtype, device and order in memory."""
    shard, other = local(param), local(tensor)
    same_order = shard.stride() == other.stride() or (shard.is_contiguous() and other.is_contiguous())
    same_order &= not other.is_neg()
    if other.dtype is shard.dtype and other.device == shard.device and (same_order or not batches.is_dense(shard)):
        return tensor
    return torch.empty_like(param).copy_(tensor)


class Binding:
    """The parameters that have gradients.

    It holds no moment and no alias of a parameter, so that memory is freed as soon as its owner moves them away.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, params: list[Tensor], grads: list[Tensor], places: Sequence[int]
    ) -> None:
        self.params = params
        groups = optimizer.param_groups
        group_of = [index for index, group in enumerate(groups) for _ in group["params"]]
        amsgrad = [bool(groups[group_of[place]]["amsgrad"]) for place in places]
        if len(batches.distinct(params)) != len(params):
            raise ValueError("params must name each parameter once, even a tied one")
        split = batches.split("params", [param.detach() for param in params])
        for param, grad, place, wanted in zip(params, grads, places, amsgrad, strict=True):
            _check_gradient(param, grad)
            check_state(f"the state of params[{place}]", optimizer.state.get(param, {}), param, wanted)
        for param, wanted in zip(params, amsgrad, strict=True):
            _ready_state(optimizer.state[param], param, wanted)

        self._batches = [batch._replace(tensors=()) for batch in split]
        self._sizes = [tables.pack(map(Tensor.numel, batch.tensors)) for batch in split]
        # What `Slots` holds besides tensors.
        self._facts: list[tuple[list[int], list[int], list[int], dict[str, Any]]] = [
            (
                [group_of[places[i]] for i in batch.places],
                [places[i] for i in batch.places],
                [params[i].numel() for i in batch.places],
                {},
            )
            for batch in split
        ]
        # From here on the parameters lie batch after batch, so that a batch is a slice.
        order = [i for batch in split for i in batch.places]
        self._ordered, self._amsgrad = [params[i] for i in order], [amsgrad[i] for i in order]
        self._owners = list(optimizer.state)
        position = {id(owner): index for index, owner in enumerate(self._owners)}
        self._positions = [position[id(param)] for param in self._ordered]
        self._is_sharded = any(batch.sharding is not None for batch in split)
        self._settings = self._settings_of(optimizer)
        tensors = self.tensors(optimizer)
        self._same_addresses, self._same_forms = watchers.watch_addresses(tensors), watchers.watch_forms(tensors)
        self._same_gradient_forms = watchers.watch_forms(grads)
        self._conforming = all(self._conformed(param, grad) is grad for param, grad in zip(params, grads, strict=True))

    @staticmethod
    def _settings_of(optimizer: torch.optim.Optimizer) -> tuple[Any, ...]:
        groups = [(len(group["params"]), group["amsgrad"]) for group in optimizer.param_groups]
        return backends.forced(), len(optimizer.state), groups

    def tensors(self, optimizer: torch.optim.Optimizer) -> list[Tensor]:
        """This rank's parameters, first moments, second moments, step counts and largest second moments."""
        every = list(optimizer.state.values())
        states = [every[position] for position in self._positions]
        tensors = [*self._ordered, *map(_get_first, states), *map(_get_second, states), *map(_get_step, states)]
        tensors += map(_get_largest, itertools.compress(states, self._amsgrad))
        return list(map(local, tensors)) if self._is_sharded else tensors

    def unchanged_tensors(
        self, optimizer: torch.optim.Optimizer, params: list[Tensor], grads: list[Tensor]
    ) -> list[Tensor] | None:
        """`tensors`, if this binding still fits."""
        if not (
            self._settings_of(optimizer) == self._settings
            and self._same_gradient_forms(grads)
            and _same_objects(params, self.params)
            and _same_objects(optimizer.state, self._owners)
        ):
            return None
        try:
            tensors = self.tensors(optimizer)
        except KeyError:  # Someone has edited a parameter's state.
            return None
        return tensors if self._same_forms(tensors) and self._same_addresses(tensors) else None

    def slots(self, tensors: list[Tensor]) -> list[Slots]:
        count, end, slots = len(self.params), 0, []
        largests: list[Tensor | None] = [None] * count
        if len(tensors) > 4 * count:
            each = iter(tensors[4 * count :])
            largests = [next(each) if wanted else None for wanted in self._amsgrad]
        for facts in self._facts:
            start, end = end, end + len(facts[0])
            params, firsts, seconds, steps = (tensors[i * count + start : i * count + end] for i in range(4))
            slots.append(Slots(params, firsts, seconds, largests[start:end], steps, *facts))
        return slots

    def gradients(self, grads: list[Tensor]) -> list[Batch]:
        """The gradients in the parameters' batches and layouts."""
        if not self._conforming:
            grads = [self._conformed(param, grad) for param, grad in zip(self.params, grads, strict=True)]
        whole = len(self._batches) == 1
        return [
            batch._replace(tensors=tables.Packed(grads if whole else [grads[i] for i in batch.places], sizes))
            for batch, sizes in zip(self._batches, self._sizes, strict=True)
        ]

    @staticmethod
    def _conformed(param: Any, grad: Any) -> Tensor:
        if local(grad) is not grad and grad.placements != param.placements:
            grad = grad.redistribute(placements=param.placements)
        return local(_in_layout_of(param, grad))


def _same_objects(these: Iterable[object], those: Iterable[object]) -> bool:
    return all(map(operator.is_, these, those))


def _check_gradient(param: Tensor, grad: Tensor) -> None:
    checks.floating("a gradient", grad)
    if grad.shape != param.shape:
        raise ValueError(f"a gradient must have its parameter's shape {tuple(param.shape)}, got {tuple(grad.shape)}")


def _ready_state(state: dict[str, Any], param: Tensor, amsgrad: bool) -> None:
    """Create the state if it is new, and bring it to where the kernels expect it."""
    device = local(param).device
    step = state.get("step")
    state["step"] = (
        torch.zeros((), dtype=torch.float32, device=device)
        if step is None
        else torch.as_tensor(step).to(device, torch.float32)
    )
    for key in MOMENTS[: 2 + amsgrad]:
        state[key] = _in_layout_of(param, state[key]) if key in state else torch.zeros_like(param)
