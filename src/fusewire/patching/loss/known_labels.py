"""Labels that the host knows too, so that TRL's head picks the labelled rows without waiting for the blocks.

Indexing by a mask waits for the GPU, to count the rows. The GPU would then be idle while a trainer switches adapters.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewire.runtime.guards import is_recorded
from fusewire.runtime.host_copy import HostCopy


class _Known(Tensor):
    """So are its slices, and its comparisons with a number. Any other result is a plain tensor."""

    _on_host: Callable[[], Tensor]
    _known_version: int

    @staticmethod
    def of(tensor: Tensor, on_host: Callable[[], Tensor]) -> "_Known":
        known = tensor.as_subclass(_Known)
        known._on_host, known._known_version = on_host, tensor._version
        return known

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if kwargs or len(args) != 2:
                return function(*args, **kwargs or {})
            first, second = args
            picks_rows = function is Tensor.__getitem__ and _is_known(second) and second.dtype is torch.bool
            if picks_rows and first.shape[: second.ndim] == second.shape:
                indices = second._on_host().nonzero().T.contiguous()
                return first[tuple(indices.to(second.device, non_blocking=True))]
            result = function(first, second)
            compares = function in (Tensor.ne, Tensor.__ne__) and type(second) is int
            if _is_known(first) and (compares or (function is Tensor.__getitem__ and _only_slices(second))):
                return _Known.of(result, lambda: function(first._on_host(), second))
            return result


def _is_known(value: Any) -> bool:
    """A copy has lost its attributes."""
    return type(value) is _Known and value._version == vars(value).get("_known_version")


def _only_slices(index: Any) -> bool:
    return type(index) is tuple and all(type(each) is slice or each is ... for each in index)


def waits_for_device(labels: Tensor) -> bool:
    return labels.is_cuda


def call_with(call: Callable[..., Any], keywords: dict[str, Any]) -> Any:
    """Calls the model that has TRL's head."""
    name = "labels" if keywords.get("shift_labels") is None else "shift_labels"
    labels = keywords.get(name)
    stays_plain = torch.is_inference_mode_enabled() or is_recorded()
    if type(labels) is not Tensor or not waits_for_device(labels) or labels.is_inference() or stays_plain:
        return call(**keywords)
    outputs = call(**keywords | {name: _Known.of(labels, HostCopy(labels).get)})
    for key, value in list(outputs.items()) if isinstance(outputs, dict) else ():
        if type(value) is _Known:
            outputs[key] = value.as_subclass(Tensor)
    return outputs
