"""PolyNorm on Triton."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fusewire.kernels.outputs import for_poly_norm, for_poly_norm_gradients
from fusewire.kernels.triton.overlap import overlaps
from fusewire.kernels.triton.rowwise import configs
from fusewire.kernels.triton.rowwise import poly_norm_kernels as kernels
from fusewire.kernels.triton.rowwise.launch import RowLaunch
from fusewire.runtime import devices
from fusewire.runtime.tensors import Tensors, dense, zero_all


@functools.cache
def _forward_plan(device: int, width: int, item: int) -> RowLaunch:
    return RowLaunch(kernels.forward, device, configs.forward(devices.gpu(device), width, item), terms=3)


@functools.cache
def _backward_plan(device: int, width: int, item: int, inputs: int) -> RowLaunch:
    gpu = devices.gpu(device)
    tiling = configs.scalar_backward(gpu, width, item, inputs)
    return RowLaunch(kernels.backward, device, tiling, overlaps(gpu), terms=7)


def poly_norm_fwd(
    x: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, dtype: torch.dtype
) -> Tensor:
    y = for_poly_norm(x, weight, bias, gate, eps, dtype)
    count, width = x.numel(), x.shape[-1]
    if count:
        launch = _forward_plan(x.get_device(), width, x.element_size())
        launch((x.contiguous(), weight.contiguous(), bias, dense(gate), y), count // width, eps)
    return y


def poly_norm_bwd(
    x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor | None, gate: Tensor | None, eps: float, needs: Sequence[bool]
) -> Tensors:
    gradients = for_poly_norm_gradients(x, dy, weight, bias, gate, eps, needs)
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
