"""Whether a kernel may serve a call, or torch must see plain operations."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.runtime.devices import is_capturing
from fusewire.runtime.internals import dispatch_modes, func_transforms_active, is_batched, needs_plain_operations

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_TRACING_TYPES = ("FakeTensor", "FunctionalTensor")


def is_plain(tensor: object) -> bool:
    """Whether this is an ordinary tensor, or stands for one while `torch.compile` traces."""
    return type(tensor) in PLAIN_TYPES or type(tensor).__name__ in _TRACING_TYPES


def is_watched(tensors: Sequence[Tensor | None]) -> bool:
    """Whether one of these plain tensors is a tracer's, or has a sign that its memory does not show."""
    return any(t is not None and (type(t).__name__ in _TRACING_TYPES or t.is_neg()) for t in tensors)


def needs_formula() -> bool:
    """Whether a transform is active that can follow only plain PyTorch operations."""
    return not torch.compiler.is_compiling() and needs_plain_operations()


def is_recorded() -> bool:
    """Whether a CUDA graph's capture, a transform or a dispatch mode sees each operation as a part of the step."""
    return is_capturing() or needs_formula() or dispatch_modes() > 0


def needs_reference_backward(grads: Sequence[Tensor | None]) -> bool:
    """Whether this backward is itself being differentiated or batched, which no kernel can follow."""
    if torch.is_grad_enabled() or func_transforms_active():
        return True
    return any(grad is not None and is_batched(grad) for grad in grads)
