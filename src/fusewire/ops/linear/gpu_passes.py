"""The toolkit's passes along rows, on Triton."""

import functools

import torch
from torch import Tensor

from fusewire.ops.linear import passes
from fusewire.ops.linear.toolkit import Gradients
from fusewire.primitives import row_plans
from fusewire.primitives.fold import overlaps
from fusewire.primitives.row_launch import RowLaunch
from fusewire.primitives.row_pass import row_pass
from fusewire.runtime import devices


@functools.cache
def _plan(device: int, width: int, item: int, kind: str, inputs: int, quantizes: bool, sums: bool) -> RowLaunch:
    gpu = devices.gpu(device)
    tiling = row_plans.activation(gpu, width, item, inputs, quantizes, sums)
    return RowLaunch(row_pass, device, tiling, kind, overlaps(gpu), terms=2 * quantizes, combine=torch.amax)


def _run(
    kind: str,
    a: Tensor,
    b: Tensor | None,
    g: Tensor | None,
    outputs: Gradients,
    activation_limits: Tensor | None = None,
) -> None:
    first, second, dbias, activation = outputs
    first8, second8 = first.quantized or (None, None), second.quantized or (None, None)
    device, (rows, width) = a.get_device(), a.shape
    inputs = 1 + (b is not None) + (g is not None)
    launch = _plan(device, width, a.element_size(), kind, inputs, first.quantized is not None, dbias is not None)
    tensors = (a, b, g, first.wide, second.wide, activation, activation_limits, *first8, *second8, dbias)
    launch.with_gradients(tensors, dbias, None, width, width, rows)


activate = functools.partial(passes.activate, _run)
activate_backward = functools.partial(passes.activate_backward, _run, quantizes_activation=True)
