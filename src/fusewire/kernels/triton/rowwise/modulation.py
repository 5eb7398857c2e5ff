"""The norms' kernels with a weight and a bias for each sample."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from fusewire.kernels import modulation
from fusewire.kernels.triton.rowwise import configs, norm
from fusewire.kernels.triton.rowwise import norm_kernels as kernels
from fusewire.kernels.triton.rowwise.tiling import Tiling
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch
from fusewire.runtime.tensors import Tensors, empty_like


@functools.cache
def _forward_plan(device: int, width: int, item: int, center: bool) -> tuple[Launch, Tiling]:
    tiling = replace(configs.forward(devices.gpu(device), width, item), by_sample=True)
    return Launch(kernels.forward, tiling, False, center, num_warps=tiling.warps), tiling


@functools.cache
def _backward_plan(device: int, width: int, item: int, center: bool) -> tuple[Launch, Tiling]:
    tiling = replace(configs.column_backward(devices.gpu(device), width, item, 2), by_sample=True)
    return Launch(kernels.backward, tiling, False, center, False, num_warps=tiling.warps), tiling


def modulated_norm_fwd(x: Tensor, scale: Tensor, shift: Tensor, center: bool, eps: float, dtype: torch.dtype) -> Tensor:
    device, (samples, rows, width) = x.get_device(), x.shape
    launch, tiling = _forward_plan(device, width, x.element_size(), center)
    if tiling.segments > 1:
        return modulation.forward(norm.norm_fwd, x, scale, shift, center, eps, dtype)
    y = empty_like(x, dtype)
    tensors = x.contiguous(), None, scale.contiguous(), shift.contiguous(), None, y, *[None] * 7
    launch(device, samples * -(-rows // tiling.rows), tensors, rows, eps, 0.0, *norm.NO_DROPOUT, samples)
    return y


def modulated_norm_bwd(x: Tensor, dy: Tensor, scale: Tensor, shift: Tensor, center: bool, eps: float) -> Tensors:
    device, (samples, rows, width) = x.get_device(), x.shape
    launch, tiling = _backward_plan(device, width, max(x.element_size(), dy.element_size()), center)
    if tiling.segments > 1:
        return modulation.backward(norm.norm_bwd, x, dy, scale, shift, center, eps)
    walkers = max(min(devices.gpu(device).processors * tiling.residents // samples, -(-rows // tiling.rows)), 1)
    dx, partial = empty_like(x), x.new_empty((samples, walkers, 2, width), dtype=torch.float32)
    # A lone walker writes the gradients themselves, which here are its partial sums.
    gradients = dx, None, partial, partial[:, :, 1], partial
    tensors = x.contiguous(), None, dy.contiguous(), None, None, scale.contiguous(), None, *gradients, None
    launch(device, samples * walkers, tensors, rows, eps, 0.0, *norm.NO_DROPOUT, samples)
    dscale, dshift = partial.sum(1).unbind(1)
    return dx, dscale.to(scale.dtype), dshift.to(shift.dtype)
