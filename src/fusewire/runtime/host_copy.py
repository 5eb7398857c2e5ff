"""A small tensor that a GPU gives to the host when it gets there, so that the host need not wait for it."""

import torch
from torch import Tensor


class HostCopy:
    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._copied = torch.cuda.current_stream(tensor.device).record_event() if tensor.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def get(self) -> Tensor:
        """It waits for this copy, and not for any work that was queued later."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._copy
