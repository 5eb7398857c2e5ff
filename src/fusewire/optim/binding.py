"""An optimizer's parameters and state as batches, kept for as long as nothing about them changes."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels import tables
from fusewire.kernels.adamw_work import Slots
from fusewire.ops.multi_tensor import batches, watchers
from fusewire.ops.multi_tensor.batches import Batch, local
from fusewire.optim.validation import MOMENTS, check_state
from fusewire.runtime import backends, checks

_KEYS = ("step", *MOMENTS)


def _in_layout_of(param: Tensor, tensor: Tensor) -> Tensor:
    """`tensor`, or if it must be, a copy with the parameter's dtype, device and order in memory."""
    shard, other = local(param), local(tensor)
    same_order = shard.stride() == other.stride() or (shard.is_contiguous() and other.is_contiguous())
    same_order &= not other.is_neg()
    if other.dtype is shard.dtype and other.device == shard.device and (same_order or not batches.is_dense(shard)):
        return tensor
    return torch.empty_like(param).copy_(tensor)


class Binding:
    """The parameters that have gradients."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, params: list[Tensor], grads: list[Tensor], places: Sequence[int]
    ) -> None:
        self.params = params
        groups = optimizer.param_groups
        group_of = [index for index, group in enumerate(groups) for _ in group["params"]]
        amsgrad = [bool(groups[group_of[place]]["amsgrad"]) for place in places]
        if len(batches.distinct(params)) != len(params):
            raise ValueError("params must name each parameter once, even a tied one")
        self._batches = batches.split("params", [param.detach() for param in params])
        for param, grad, place, wanted in zip(params, grads, places, amsgrad, strict=True):
            _check_gradient(param, grad)
            check_state(f"the state of params[{place}]", optimizer.state.get(param, {}), param, wanted)

        self._states = [
            _ready_state(optimizer.state[param], param, wanted) for param, wanted in zip(params, amsgrad, strict=True)
        ]
        self._amsgrad_states = list(itertools.compress(self._states, amsgrad))
        self._all_states = list(optimizer.state.values())
        self.slots = []
        for batch in self._batches:
            steps, firsts, seconds, largests = (
                [local(self._states[i].get(key)) for i in batch.places] for key in _KEYS
            )
            self.slots.append(
                Slots(
                    list(batch.tensors),
                    firsts,
                    seconds,
                    [tensor if amsgrad[i] else None for tensor, i in zip(largests, batch.places, strict=True)],
                    steps,
                    [group_of[places[i]] for i in batch.places],
                    [places[i] for i in batch.places],
                    [params[i].numel() for i in batch.places],
                )
            )
        shards = [local(param) for param in params]
        self._shards = shards if any(map(operator.is_not, shards, params)) else None
        self._held = list(self._state_tensors())
        self._settings = self._settings_of(optimizer)
        self._same_addresses = watchers.watch_addresses([*shards, *map(local, self._held)])
        self._same_forms = watchers.watch_forms(grads)
        self._conforming = all(self._conformed(param, grad) is grad for param, grad in zip(params, grads, strict=True))
        self._sizes = [tables.pack(map(Tensor.numel, batch.tensors)) for batch in self._batches]

    def _state_tensors(self) -> Iterator[Tensor]:
        columns = [map(operator.itemgetter(key), self._states) for key in _KEYS[:3]]
        return itertools.chain(*columns, map(operator.itemgetter(_KEYS[3]), self._amsgrad_states))

    @staticmethod
    def _settings_of(optimizer: torch.optim.Optimizer) -> tuple[Any, ...]:
        groups = [(len(group["params"]), group["amsgrad"]) for group in optimizer.param_groups]
        return backends.forced(), len(optimizer.state), groups

    def fits(self, optimizer: torch.optim.Optimizer, params: list[Tensor], grads: list[Tensor]) -> bool:
        try:
            return (
                self._settings_of(optimizer) == self._settings
                and self._same_forms(grads)
                and _same_objects(params, self.params)
                and _same_objects(optimizer.state.values(), self._all_states)
                and _same_objects(self._state_tensors(), self._held)
                and (self._shards is None or _same_objects(map(local, params), self._shards))
                and self._same_addresses()
            )
        except KeyError:  # Someone has edited a parameter's state.
            return False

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


def _ready_state(state: dict[str, Any], param: Tensor, amsgrad: bool) -> dict[str, Any]:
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
    return state
