"""The facts about a GPU that launch plans depend on."""

import functools
from dataclasses import dataclass

import torch

from fusewire.runtime.backends import INTERPRETING


@dataclass(frozen=True)
class Gpu:
    """`capability` is NVIDIA's compute capability times ten, and 0 for other makers and the interpreter."""

    capability: int
    processors: int
    warp_size: int
    shared_memory: int
    # Whether tensor descriptors are served by a copy engine (Hopper's TMA and its successors).
    has_descriptors: bool = False

    @property
    def has_fast_dot(self) -> bool:
        """Whether Triton multiplies on tensor cores. Before Ampere only the libraries do."""
        return not 0 < self.capability < 80

    @property
    def max_warps(self) -> int:
        return 1024 // self.warp_size


# Few processors, so that small tests already make persistent programs loop.
INTERPRETER = Gpu(capability=0, processors=2, warp_size=32, shared_memory=64 * 1024, has_descriptors=True)


@functools.cache
def gpu(index: int) -> Gpu:
    """The facts for `Tensor.get_device()`'s index."""
    if INTERPRETING:
        return INTERPRETER
    found = torch.cuda.get_device_properties(index)
    return Gpu(
        capability=0 if torch.version.hip else 10 * found.major + found.minor,
        processors=found.multi_processor_count,
        warp_size=found.warp_size,
        shared_memory=getattr(found, "shared_memory_per_block_optin", 64 * 1024),
        has_descriptors=not torch.version.hip and found.major >= 9,
    )


def has_wide_products(tensor: torch.Tensor) -> bool:
    """Whether torch can write a product of this tensor's 16-bit dtype in float32."""
    return tensor.is_cuda and gpu(tensor.get_device()).capability >= 80


def is_capturing() -> bool:
    """Whether a CUDA graph is being captured. Asking does not start CUDA."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
