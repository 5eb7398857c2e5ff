"""PolyNorm on Triton."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.ops.poly_norm import kernels
from fusewire.ops.poly_norm.outputs import allocate, allocate_gradients
from fusewire.primitives import row_plans
from fusewire.primitives.overlap import overlaps
from fusewire.primitives.row_launch import RowLaunch
from fusewire.runtime import devices
from fusewire.runtime.operator import Tensors
from fusewire.runtime.tensors import dense, zero_all


@functools.cache
def _forward_plan(device: int, width: int, item: int) -> RowLaunch:
    return RowLaunch(kernels.forward, device, row_plans.forward(devices.gpu(device), width, item), terms=3)


@functools.cache
def _backward_plan(device: int, width: int, item: int, inputs: int) -> RowLaunch:
    gpu = devices.gpu(device)
    tiling = row_plans.scalar_backward(gpu, width, item, inputs)
    return RowLaunch(kernels.backward, device, tiling, overlaps(gpu), terms=7)


def forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    y = allocate(x, weight, bias, gate, eps, dtype)
    count, width = x.numel(), x.shape[-1]
    if count:
        launch = _forward_plan(x.get_device(), width, x.element_size())
        launch((x.contiguous(), weight.contiguous(), bias, dense(gate), y), count // width, eps)
    return y


def backward(
    x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, needs: Sequence[bool]
) -> Tensors:
    gradients = allocate_gradients(x, dy, weight, bias, gate, eps, needs)
    dweight, dbias = gradients[1:3]
    if not x.numel():
        zero_all(dweight, dbias)
        return gradients

    device, width = x.get_device(), x.shape[-1]
    rows = x.numel() // width
    launch = _backward_plan(device, width, max(x.element_size(), dy.element_size()), 2 if gate is None else 3)
    tensors = (x.contiguous(), dy.contiguous(), weight.contiguous(), bias, dense(gate), *gradients)
    launch.with_gradients(tensors, dweight, dbias, 3, 4, rows, eps)
    return gradients
