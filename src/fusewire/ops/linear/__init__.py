"""Linear layers: with a fused GELU, or in 8 bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.ops.linear import layer
from fusewire.ops.linear.arguments import cast_input, cast_parameter, gelu_kind, needs_gradients
from fusewire.ops.linear.autograd import LINEAR
from fusewire.ops.linear.toolkit import Quantized
from fusewire.runtime import backends, precisions


def gemm_fast_gelu(input: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    """`gelu_tanh(input @ w + bias)` with `w` as [K, N]: ONNX Runtime's GemmFastGelu."""
    x = cast_input(input)
    return _with_gelu("gelu_tanh", x, cast_parameter("w", w, x, (x.shape[-1], None), None).T, bias)


def linear_gelu(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, approximate: str = "none") -> Tensor:
    """`F.gelu(F.linear(input, weight, bias), approximate=approximate)` in one kernel."""
    kind, x = gelu_kind(approximate), cast_input(input)
    return _with_gelu(kind, x, cast_parameter("weight", weight, x, (None, x.shape[-1]), None), bias)


def _with_gelu(kind: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    bias = cast_parameter("bias", bias, x, (weight.shape[0],), None)
    return LINEAR((x, weight, bias, None, None), (kind, None, False, False, needs_gradients(x, weight, bias)))[0]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, precision: str | None = None) -> Tensor:
    """`torch.nn.functional.linear`, with its products in `precision`: None, "int8", "fp8" or "fp8-all"."""
    return switchback(input, weight, bias, precision)


def switchback(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    precision: str | None,
    vector_wise: bool = False,
    mem_efficient: bool = False,
    prepared: Quantized | None = None,
) -> Tensor:
    """`linear` with `SwitchBackLinear`'s options. `prepared` comes from `prepare_weight`."""
    x = cast_input(input)
    precisions.check(precision, x)
    weight = cast_parameter("weight", weight, x, (None, x.shape[-1]), precision)
    bias = cast_parameter("bias", bias, x, (weight.shape[0],), precision)
    if precision is None:
        return F.linear(x, weight, bias)
    keep_quantized = (mem_efficient or precision == "fp8-all") and needs_gradients(weight)
    options = ("identity", precision, vector_wise, keep_quantized, False)
    return LINEAR((x, weight, bias, *(prepared or (None, None))), options)[0]


def prepare_weight(weight: Tensor, precision: str, vector_wise: bool) -> Quantized:
    """The weight as forward would quantise it."""
    precisions.check(precision, weight)
    backend = backends.choose(weight, "there is no float64 kernel" if weight.dtype is torch.float64 else None)
    toolkit = LINEAR.kernels(backend).toolkit
    return layer.quantize_weight(toolkit, weight.detach(), precisions.FORMATS[precision], vector_wise)
