"""A norm over an inner axis on Triton. No tensor is empty."""

import functools
from dataclasses import dataclass

import torch
import triton
from torch import Tensor

from fusewire.kernels.triton.overlap import overlaps
from fusewire.kernels.triton.rowwise import channel_kernels as kernels
from fusewire.kernels.triton.rowwise.fold import fold_plan
from fusewire.runtime import devices
from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.launch import Launch
from fusewire.runtime.tensors import Tensors, dense

_VECTOR = 8
_HELD_WIDTHS = range(32, 513)


@dataclass(frozen=True)
class Config:
    width: int
    center: bool
    # This many neighbouring rows are always adjacent in memory.
    vector: int
    # A program takes `rows` rows, `block` columns at a time.
    rows: int
    block: int
    unroll: int
    warps: int
    residents: int
    stages: int


def _config(width: int, center: bool, vector: int, is_backward: bool) -> Config:
    """From a sweep on an H100. Wide rows get few programs, so that their second walk finds them in L2."""
    if width < 256:
        return Config(width, center, vector, 64, min(triton.next_power_of_2(width), 16), 2, 2, 8, 1)
    return Config(width, center, vector, 32, 64, *((1, 4, 2, 4) if is_backward else (4, 8, 2, 1)))


def _held_config(width: int, center: bool) -> Config:
    """A thread holds up to 64 elements of each input, and so 8 warps fill a processor's registers."""
    rows, warps = 32 if width <= 128 else 16, max(triton.next_power_of_2(width) // 128, 2)
    block = width if width.bit_count() == 1 else warps * 32 * _VECTOR // rows
    return Config(width, center, _VECTOR, rows, block, 1, warps, 8 // warps, 3)


@functools.cache
def _forward_plan(width: int, center: bool, vector: int) -> tuple[Launch, Config]:
    config = _config(width, center, vector, False)
    return Launch(kernels.forward, config, num_warps=config.warps), config


@functools.cache
def _backward_plan(
    device: int, width: int, center: bool, vector: int, item: int, *needs: bool
) -> tuple[Launch, Config]:
    gpu = devices.gpu(device)
    # The next tiles wait in shared memory, and smaller GPUs have too little of it.
    holds = width in _HELD_WIDTHS and (vector, item) == (_VECTOR, 2) and (INTERPRETING or gpu.shared_memory > 200_000)
    config = _held_config(width, center) if holds else _config(width, center, vector, True)
    kernel = kernels.held_backward if holds else kernels.backward
    return Launch(kernel, config, *map(int, needs), overlaps(gpu), num_warps=config.warps), config


def _vector(inner: int) -> int:
    return 1 if inner % _VECTOR else _VECTOR


def forward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    outputs: Tensors,
    width: int,
    inner: int,
    center: bool,
    *scalars: float,
) -> None:
    """`outputs` are the result, the mean and the deviation, and `scalars` are eps and the weight's offset."""
    (launch, config), rows = _forward_plan(width, center, _vector(inner)), x.numel() // width
    tensors = x.contiguous(), dense(weight), dense(bias), *outputs
    launch(x.get_device(), -(-rows // config.rows), tensors, rows, inner, *scalars)


def backward(
    x: Tensor,
    dy: Tensor,
    weight: Tensor | None,
    gradients: Tensors,
    width: int,
    inner: int,
    center: bool,
    *scalars: float,
) -> None:
    """`gradients` are those of the input, the weight and the bias."""
    device, rows, (dx, dweight, dbias) = x.get_device(), x.numel() // width, gradients
    needs = dweight is not None, dbias is not None
    launch, config = _backward_plan(device, width, center, _vector(inner), max(x.itemsize, dy.itemsize), *needs)
    programs = min(-(-rows // config.rows), devices.gpu(device).processors * config.residents)
    partial = x.new_empty((programs, sum(needs) * width), dtype=torch.float32) if any(needs) else None
    launch(device, programs, (x.contiguous(), dy.contiguous(), dense(weight), dx, partial), rows, inner, *scalars)
    if partial is not None:
        fold, folders = fold_plan(device, needs[0] * width, needs[1] * width)
        fold(device, folders, (partial, dweight, dbias), programs)
