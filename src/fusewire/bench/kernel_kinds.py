"""Where a step's GPU time goes, by kind of kernel."""

import re
from collections import defaultdict
from collections.abc import Callable

import torch

# The first match counts. Short whole names are those of fusewire's own kernels.
_PATTERNS = {
    "attention": r"flash|fmha|sdpa|attention|cudnn::fusion|^(query|key)_gradients?$",
    "products": r"gemm|nvjet|cutlass|xmma|cublas|gemv|^_(fprop|dgrad|wgrad|second|add_parts)$",
    "optimizer": r"^(measure|total|prepare|update|update_scale|ratios|tensor_sums)$|multi_tensor|lpnorm",
    "loss": r"^softmax$|soft_?max|nll_loss|cross_entropy",
    "norms": r"^(forward|(held_)?backward|_fold)$|norm",
    "activations, quantising": r"^(row_pass|recast|largest|\w+_pairs|_?balanced_\w+|_gate)$|gelu|silu",
    "rope": r"rope",
}
KINDS = (*_PATTERNS, "other")


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, kernel.lower())), "other")


def kernel_milliseconds(step: Callable[[], object]) -> dict[str, float]:
    """Run `step` under torch's profiler, and return each kernel's time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    found: dict[str, float] = defaultdict(float)
    events = [e for e in profile.events() or () if e.device_type.name == "CUDA" and not e.is_user_annotation]
    busy_until = 0.0
    # A kernel that starts early, to wait for the one before it, counts from that one's end.
    for event in sorted(events, key=lambda event: event.time_range.start):
        found[event.name] += max(event.time_range.end - max(event.time_range.start, busy_until), 0) / 1e3
        busy_until = max(busy_until, event.time_range.end)
    return found


def by_kind(step: Callable[[], object]) -> dict[str, float]:
    totals = dict.fromkeys(KINDS, 0.0)
    for kernel, milliseconds in kernel_milliseconds(step).items():
        totals[kind_of(kernel)] += milliseconds
    return {kind: round(total, 3) for kind, total in totals.items()}
