"""Where a step's GPU time goes, by kind of kernel."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

# The first match counts. Short whole names are those of fusewire's own kernels.
_PATTERNS = {
    "recurrences": r"^(carry_\w+|solve_chunks|(pair|key_and_gate)_gradients|conv_\w+|decay_gates_\w+)$|chunk_",
    "attention": r"flash|fmha|sdpa|attention|cudnn::fusion|^(query|key)_gradients?$",
    "products": r"gemm|nvjet|cutlass|xmma|cublas|gemv|^_(fprop|dgrad|wgrad|second|add_parts)$",
    "optimizer": r"^(measure|total|prepare|update|update_scale|ratios|tensor_sums)$|multi_tensor|lpnorm",
    "loss": r"^softmax$|soft_?max|nll_loss|cross_entropy",
    "norms": r"^(forward|(held_)?backward|_fold)$|norm",
    "activations, quantising": r"^(row_pass|recast|largest|\w+_pairs|_?balanced_\w+|_gate)$|gelu|silu",
    "rope": r"rope",
}
KINDS = (*_PATTERNS, "other")


class Kernel(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


class Recording:
    """The kernels and copies that the GPU runs from now until `stop`, those replayed from graphs included."""

    def __init__(self, device: torch.device) -> None:
        # torch's own remedy for the crashes of CUDA graphs when the profiler is started a second time.
        os.environ.update(TEARDOWN_CUPTI="0", DISABLE_CUPTI_LAZY_REINIT="1")
        self._kind = device.type.upper()
        self._profile = torch.autograd.profiler.profile(
            use_device=None if device.type == "cpu" else device.type, use_cpu=device.type == "cpu", use_kineto=True
        )
        self._profile.__enter__()

    def stop(self) -> list[Kernel]:
        self._profile.__exit__(None, None, None)
        assert self._profile.kineto_results is not None
        # The raw events, since torch's own summary takes seconds to build for one update.
        return [
            Kernel(event.start_ns(), event.start_ns() + event.duration_ns(), event.name())
            for event in self._profile.kineto_results.events()
            if event.device_type().name == self._kind and not event.is_user_annotation()
        ]


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, kernel.lower())), "other")


def milliseconds(kernels: Iterable[Kernel]) -> dict[str, float]:
    """Each kernel's time, by name. Together they are the time for which the device was busy."""
    found: dict[str, float] = defaultdict(float)
    busy_until = 0
    # A kernel that starts early, to wait for the one before it, counts from that one's end.
    for kernel in sorted(kernels):
        found[kernel.name] += max(kernel.end_ns - max(kernel.start_ns, busy_until), 0) / 1e6
        busy_until = max(busy_until, kernel.end_ns)
    return found


def by_kind(times: Mapping[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(KINDS, 0.0)
    for kernel, time in times.items():
        totals[kind_of(kernel)] += time
    return totals
