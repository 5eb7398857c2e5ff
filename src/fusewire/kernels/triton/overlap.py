"""Hiding a kernel's launch behind the kernel before it: programmatic dependent launch, from Hopper on."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fusewire.runtime.devices import Gpu
from fusewire.runtime.launch import Launch


def overlaps(gpu: Gpu) -> bool:
    return gpu.capability >= 90


def follower(gpu: Gpu, kernel: Any, *constants: object, **options: Any) -> Launch:
    """The launch of a kernel that calls `follow` before it touches memory. Its last constant, OVERLAP, is added."""
    if overlaps(gpu):
        options["launch_pdl"] = True
    return Launch(kernel, *constants, overlaps(gpu), **options)


@triton.jit
def release(OVERLAP: tl.constexpr):
    """Let the next kernel be scheduled while this one runs. That pays before a fold, but slows a product."""
    if OVERLAP:
        gdc_launch_dependents()


@triton.jit
def follow(OVERLAP: tl.constexpr):
    """Wait until the kernel before this one has ended, and its results can be read."""
    if OVERLAP:
        gdc_wait()
