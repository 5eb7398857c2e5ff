"""Activations and quantising by row, on Triton."""

import functools

import torch
from torch import Tensor

from fusewire.kernels import activations
from fusewire.kernels.operands import FP8, Gradients, QuantizedTensor
from fusewire.kernels.torch import linear as reference
from fusewire.kernels.triton.rowwise import configs
from fusewire.kernels.triton.rowwise.activation_kernels import row_pass
from fusewire.kernels.triton.rowwise.launch import RowLaunch
from fusewire.kernels.triton.rowwise.tiling import Tiling
from fusewire.runtime import devices

_ABSENT = (None, None)


def _row_launch(device: int, tiling: Tiling, kind: str, quantizes: bool) -> RowLaunch:
    return RowLaunch(row_pass, device, tiling, kind, terms=3 * quantizes, combine=torch.amax, follows=True)


@functools.cache
def _plan(device: int, width: int, item: int, kind: str, inputs: int, quantizes: bool, sums: bool) -> RowLaunch:
    tiling = configs.activation(devices.gpu(device), width, item, inputs, quantizes, sums)
    return _row_launch(device, tiling, kind, quantizes)


@functools.cache
def _kept_plan(device: int, width: int, item: int, kind: str) -> RowLaunch:
    return _row_launch(device, configs.kept_gate(devices.gpu(device), width, item), kind, True)


def _run(kind: str, a: Tensor, b: Tensor | None, g: Tensor | None, outputs: Gradients) -> None:
    first, second, dbias, activation = outputs
    device, (rows, width) = a.get_device(), a.shape
    inputs = 1 + (b is not None) + (g is not None)
    launch = _plan(device, width, a.element_size(), kind, inputs, first.quantized is not None, dbias is not None)
    quantized = (*(first.quantized or _ABSENT), *(second.quantized or _ABSENT), *_ABSENT)
    tensors = (a, None, b, None, g, first.wide, second.wide, activation, *quantized, dbias)
    launch.with_gradients(tensors, dbias, None, width, width, rows)


activate = functools.partial(activations.activate, _run)
activate_backward = functools.partial(activations.activate_backward, _run)
cast_gradient = functools.partial(activations.cast_gradient, _run)


def gate_and_keep(kind: str, a: Tensor, b: Tensor) -> tuple[QuantizedTensor, QuantizedTensor, QuantizedTensor]:
    if not a.numel():
        return reference.gate_and_keep(kind, a, b)
    rows, width = a.shape
    a8, b8, value = (QuantizedTensor.empty(a, rows, width, FP8) for _ in range(3))
    inputs = (a.contiguous(), None, b.contiguous(), None, None)
    launch = _kept_plan(a.get_device(), width, a.element_size(), kind)
    launch((*inputs, None, None, None, *a8, *b8, *value, None, None), rows)
    return a8, b8, value


def kept_gate_backward(
    kind: str, grad: Tensor, a: QuantizedTensor, b: QuantizedTensor, activation: bool
) -> tuple[QuantizedTensor, QuantizedTensor, QuantizedTensor | None]:
    if not grad.numel():
        return reference.kept_gate_backward(kind, grad, a, b, activation)
    rows, width = grad.shape
    da, db = (QuantizedTensor.empty(grad, rows, width, FP8) for _ in range(2))
    value = QuantizedTensor.empty(grad, rows, width, FP8) if activation else None
    inputs = (tensor.contiguous() for tensor in (*a, *b, grad))
    launch = _kept_plan(grad.get_device(), width, grad.element_size(), kind)
    launch((*inputs, None, None, None, *da, *db, *(value or _ABSENT), None, None), rows)
    return da, db, value
