"""The linear loss on Triton, around torch's matrix products."""

import functools
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from fusewire.kernels.triton.rowwise import loss_kernels as kernels
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch


@dataclass(frozen=True)
class Config:
    classes: int
    stride: int
    smooth: bool
    capped: bool
    stats: bool
    # At least one per thread. With fewer, two threads would hold one logit, which is overwritten in place.
    lanes: int

    @property
    def body(self) -> int:
        return self.classes // (8 * self.lanes) * (8 * self.lanes)


@functools.cache
def _plan(device: int, classes: int, stride: int, smooth: bool, capped: bool, stats: bool) -> Launch:
    threads = min(max(triton.next_power_of_2(stride) // 64, 64), 1024)
    # With more lanes only one program fits on a processor, and the rows in flight then fit in L2.
    # Smoothing and the statistics keep more sums per lane, and need the registers for those.
    lanes = threads * (4 if stride > 2**16 and not (smooth or stats) else 1)
    plan = Config(classes, stride, smooth, capped, stats, lanes)
    return Launch(kernels.softmax, plan, num_warps=threads // devices.gpu(device).warp_size)


def softmax(
    logits: Tensor,
    classes: int,
    target: Tensor,
    class_weight: Tensor | None,
    gain: Tensor | None,
    entropy: Tensor | None,
    correct: Tensor | None,
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    temperature: float,
) -> Tensor:
    device, (rows, stride) = logits.get_device(), logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    launch = _plan(device, classes, stride, smoothing > 0, softcap is not None, entropy is not None)
    gain_stride = int(gain is not None and len(gain) > 1)
    tensors = (logits, target, class_weight, gain, losses, entropy, correct)
    launch(device, rows, tensors, gain_stride, ignore_index, smoothing, softcap or 1.0, 1 / temperature)
    return losses
