"""A truth value that a GPU gives when it gets there, so that the host need not wait for it."""

import torch
from torch import Tensor


class Flag:
    def __init__(self, value: Tensor) -> None:
        self._on_host = value.to("cpu", non_blocking=True)
        self._copied = torch.cuda.current_stream(value.device).record_event() if value.is_cuda else None

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def __bool__(self) -> bool:
        """It waits for this value, and not for any work that was queued later."""
        if self._copied is not None:
            self._copied.synchronize()
        return bool(self._on_host)
