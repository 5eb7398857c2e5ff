"""Linear layers for the contract tests and the benchmarks."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.spec import Input, Shape, Spec
from fusewire.ops.linear import gemm_fast_gelu, linear, linear_gelu
from fusewire.quant.recipe import has_fp8_cores

# Relative error against float64 of one layer's output and gradients, on Gaussian inputs.
ERROR_BOUNDS = {"int8": 0.03, "fp8": 0.06, "fp8-all": 0.06}


def _largest(values: Tensor, by_row: bool) -> Tensor:
    return (values.abs().amax(-1, keepdim=True) if by_row else values.abs().amax()).clamp_min(1e-30)


def _in_fp8(matrix: Tensor, by_row: bool) -> tuple[Tensor, Tensor]:
    """The fp8 values, and the step that they count in."""
    values = matrix.float()
    largest = _largest(values, by_row)
    step = torch.exp2(torch.log2(largest.double() / 448).ceil()).float()
    return (values / step).to(torch.float8_e4m3fn), step


def rounded(matrix: Tensor, precision: str, by_row: bool) -> Tensor:
    """The values that a matrix stands for once it is quantised, worked out apart from the back ends."""
    if not matrix.numel():
        return matrix.float()
    if precision != "int8":
        values, step = _in_fp8(matrix, by_row)
        return values.float() * step
    values = matrix.float()
    largest = _largest(values, by_row)
    factor = torch.full_like(largest, 127) / largest
    return (values * factor).round() / factor


def _product(x: Tensor, weight: Tensor, precision: str) -> Tensor:
    """`x @ weight.T` of the quantised values.

    fp8 tensor cores cut their sums short, which can tip a later rounding. Where there are some, cuBLAS uses them too.
    """
    if precision == "int8" or not has_fp8_cores(x) or not x.numel() or not weight.numel():
        return rounded(x, precision, True) @ rounded(weight, precision, False).T
    outputs, inputs = weight.shape
    a, a_step = _in_fp8(F.pad(x.reshape(-1, inputs), (0, -inputs % 16)).contiguous(), True)
    b, b_step = _in_fp8(F.pad(weight, (0, -inputs % 16, 0, -outputs % 16)).contiguous(), False)
    one = a_step.new_ones(())
    sums = torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32)
    return (sums[:, :outputs] * a_step * b_step).reshape(*x.shape[:-1], outputs)


class _Emulated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, precision: str) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.precision = precision
        y = _product(x, weight, precision)
        return (y if bias is None else y + bias).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        dx = _product(dy, weight.T, ctx.precision)
        dy, x = (t.reshape(math.prod(t.shape[:-1]), t.shape[-1]).float() for t in (dy, x))
        dbias = dy.sum(0) if ctx.needs_input_grad[2] else None
        if ctx.precision == "fp8-all":
            dy, x = rounded(dy, "fp8", True), rounded(x, "fp8", True)
        return dx, dy.T @ x, dbias, None


def emulated_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None, *, precision: str) -> Tensor:
    device = input.device.type
    x = input.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else input
    with torch.autocast(device, enabled=False):
        return _Emulated.apply(x, weight, bias, precision)


def weight_input(outputs: int, inputs: int, transposed: bool = False) -> Input:
    shape = (inputs, outputs) if transposed else (outputs, inputs)
    return Input(shape, parameter=True, scale=max(inputs, 1) ** -0.5, transposed=transposed)


def bias_input(outputs: int) -> Input:
    return Input((outputs,), parameter=True, scale=0.25, optional=True)


def _inputs(shape: Shape, features: int) -> dict[str, Input]:
    return {"input": Input(shape), "weight": weight_input(features, shape[-1]), "bias": bias_input(features)}


def _gemm_inputs(shape: Shape, features: int) -> dict[str, Input]:
    return {
        "input": Input(shape),
        "w": weight_input(features, shape[-1], transposed=True),
        "bias": bias_input(features),
    }


def _eager_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(input, weight, bias)


def _eager_linear_gelu(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(F.linear(input, weight, bias))


def _eager_gemm_fast_gelu(input: Tensor, w: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.gelu(F.linear(input, w.T, bias), approximate="tanh")


_SHAPES = ((16384, 1024, 1024), (16384, 1280, 1280), (16384, 768, 3072), (16384, 2048, 2048), (16384, 4096, 4096))

SPECS = [
    Spec("gemm_fast_gelu", gemm_fast_gelu, _eager_gemm_fast_gelu, _gemm_inputs, _SHAPES[2:4], products=1),
    Spec("linear_gelu", linear_gelu, _eager_linear_gelu, _inputs, _SHAPES[2:4], products=1),
    *(
        Spec(
            f"linear.{precision}",
            functools.partial(linear, precision=precision),
            _eager_linear,
            _inputs,
            _SHAPES,
            products=1,
            emulation=functools.partial(emulated_linear, precision=precision),
            error_bound=bound,
        )
        for precision, bound in ERROR_BOUNDS.items()
    ),
]
