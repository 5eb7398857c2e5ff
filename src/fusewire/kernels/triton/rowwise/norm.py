"""LayerNorm and RMSNorm on Triton. One over an inner axis has no residual."""

import functools
import math
from typing import Any

from torch import Tensor

from fusewire.kernels.operands import Operand
from fusewire.kernels.outputs import for_norm, for_norm_gradients
from fusewire.kernels.torch.dropout import threshold_and_scale
from fusewire.kernels.triton.overlap import overlaps
from fusewire.kernels.triton.rowwise import channels, configs
from fusewire.kernels.triton.rowwise import norm_kernels as kernels
from fusewire.kernels.triton.rowwise.launch import RowLaunch
from fusewire.kernels.triton.rowwise.tiling import Tiling
from fusewire.runtime import devices
from fusewire.runtime.tensors import Tensors, dense, zero_all

NO_DROPOUT = threshold_and_scale(0.0)
_NO_COPIES = Operand(None)
# Wider rows would not stay in the registers until their amax is known.
_WIDEST_QUANTIZED = 8192


@functools.cache
def _forward_plan(device: int, width: int, item: int, center: bool) -> RowLaunch:
    tiling = configs.forward(devices.gpu(device), width, item)
    return RowLaunch(kernels.forward, device, tiling, center, terms=1 + center)


@functools.cache
def _backward_plans(device: int, width: int, item: int, center: bool, inputs: int) -> tuple[RowLaunch, RowLaunch, int]:
    """The usual launch, a launch for few rows, and the row count up to which that one is used."""
    gpu = devices.gpu(device)

    def launch(tiling: Tiling) -> RowLaunch:
        return RowLaunch(kernels.backward, device, tiling, center, overlaps(gpu), terms=2 + 2 * center)

    usual = short = launch(configs.column_backward(gpu, width, item, inputs))
    if (tiling := configs.short_column_backward(gpu, width, item)) is not None:
        usual.compile_with(short := launch(tiling))
    return usual, short, gpu.processors


def can_quantize(width: int, inner: int) -> bool:
    return inner == 1 and width % 16 == 0 and 0 < width <= _WIDEST_QUANTIZED


def norm_fwd(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    *options: Any,
    copies: Operand = _NO_COPIES,
) -> Tensors:
    """`copies` take the result in a narrower dtype, and that in 8 bits."""
    outputs = for_norm(x, residual, weight, bias, seed, *options)
    width, inner, center, eps, weight_offset, dropout_p, _, _ = options
    count = x.numel()
    if count and inner > 1:
        channels.forward(x, weight, bias, (outputs[0], *outputs[2:]), width, inner, center, eps, weight_offset)
    elif count:
        launch = _forward_plan(x.get_device(), width, x.element_size(), center)
        quantized = copies.quantized or (None, None)
        tensors = (x.contiguous(), dense(residual), dense(weight), dense(bias), seed, *outputs, copies.wide, *quantized)
        dropout = NO_DROPOUT if seed is None else threshold_and_scale(dropout_p)
        launch(tensors, count // width, eps, weight_offset, *dropout, 1)
    else:
        for statistic in outputs[2:]:
            if statistic is not None:
                statistic.fill_(math.nan)
    return outputs


def norm_bwd(
    x: Tensor,
    dy: Tensor,
    dsum: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    seed: Tensor | None,
    *options: Any,
    addend: Tensor | None = None,
    second_dy: Tensor | None = None,
) -> Tensors:
    """With an `addend`, the norm's input was `x + addend`. A `second_dy` is added to `dy`."""
    gradients = for_norm_gradients(x, dy, dsum, weight, bias, seed, *options)
    width, inner, center, eps, weight_offset, dropout_p = options[:6]
    dweight, dbias = gradients[2:]
    if not x.numel():
        zero_all(dweight, dbias)
        return gradients
    if inner > 1:
        channels.backward(x, dy, weight, (gradients[0], dweight, dbias), width, inner, center, eps, weight_offset)
        return gradients

    device, rows = x.get_device(), x.numel() // width
    item = max(x.element_size(), dy.element_size())
    inputs = 2 + (dsum is not None) + (second_dy is not None)
    if addend is not None and dy.element_size() == 4:  # Two 16-bit tensors count as one.
        inputs += 1
    usual, short, most_short_rows = _backward_plans(device, width, item, center, inputs)
    launch = short if rows <= most_short_rows else usual
    split = 0 if dweight is None else width
    columns = split if dbias is None else split + width
    tensors = (
        x.contiguous(),
        dense(addend),
        dy.contiguous(),
        dense(second_dy),
        dense(dsum),
        dense(weight),
        seed,
        *gradients,
    )
    dropout = NO_DROPOUT if seed is None else threshold_and_scale(dropout_p)
    launch.with_gradients(tensors, dweight, dbias, split, columns, rows, eps, weight_offset, *dropout, 1)
    return gradients
