"""Where a step's GPU time goes, by kind of kernel."""

import re
from collections import Counter
from collections.abc import Callable

import torch

# The first match counts. Short whole names are those of fusewire's own kernels.
_PATTERNS = {
    "attention": r"flash|fmha|sdpa|attention|cudnn.*(convert_dq|compute_dot|reduce_head)",
    "products": r"gemm|nvjet|cutlass|xmma|cublas|gemv",
    "optimizer": r"^(measure|total|prepare|update|update_scale|ratios|tensor_sums)$|multi_tensor|lpnorm",
    "loss": r"^softmax$|soft_?max|nll_loss|cross_entropy",
    "norms": r"^(forward|backward|_fold)$|norm",
    "activations, quantising": r"^(row_pass|recast|largest)$|gelu|silu",
    "rope": r"rope",
}
KINDS = (*_PATTERNS, "other")


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, kernel.lower())), "other")


def kernel_milliseconds(step: Callable[[], object]) -> Counter[str]:
    """Run `step` under torch's profiler, and return each kernel's time."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
    found: Counter[str] = Counter()
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            found[event.name] += event.device_time / 1e3
    return found


def by_kind(step: Callable[[], object]) -> dict[str, float]:
    totals = dict.fromkeys(KINDS, 0.0)
    for kernel, milliseconds in kernel_milliseconds(step).items():
        totals[kind_of(kernel)] += milliseconds
    return {kind: round(total, 3) for kind, total in totals.items()}
