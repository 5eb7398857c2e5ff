"""Matrix products on Triton, and on cuBLAS where that is faster or more exact."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.kernels import cuda
from fusewire.kernels.operands import FP8, FULL_SCALE, MOST_FAST_FP8_TERMS, MOST_INT8_TERMS, QuantizedTensor
from fusewire.kernels.torch import linear as reference
from fusewire.kernels.triton.gemm import configs
from fusewire.kernels.triton.gemm.launch import Epilogue, float32_precision, run_gemm
from fusewire.kernels.triton.quantize.balancing import balanced_transposes
from fusewire.kernels.triton.quantize.formats import stored_layout, transposed
from fusewire.kernels.triton.rowwise.activations import activate, activate_backward
from fusewire.kernels.triton.rowwise.fold import fold_plan
from fusewire.runtime import devices
from fusewire.runtime.tensors import dense, empty_like, gradient_for, in_dtype

# Longer float32 sums go to cuBLAS, which splits them, and so loses fewer digits than one running total.
MOST_FLOAT32_TERMS = 2**14

_compiled_problems: set[tuple[object, ...]] = set()


def product(
    a: QuantizedTensor, b: QuantizedTensor, dtype: torch.dtype, bias: Tensor | None = None, addend: Tensor | None = None
) -> Tensor:
    if not a.values.numel() or not b.values.numel():
        return reference.product(a, b, dtype, bias, addend)
    format, terms = a.values.dtype, a.values.shape[1]
    most = MOST_INT8_TERMS if format is not FP8 else MOST_FAST_FP8_TERMS
    if terms <= most and cuda.serves(a.values, dtype, b.values.shape[0]):
        return cuda.product(a, b, dtype, bias, addend)
    out = a.values.new_empty((a.values.shape[0], b.values.shape[0]), dtype=dtype) if addend is None else addend
    epilogue = Epilogue(bias=dense(bias), c=addend, a_amax=a.amax, b_amax=b.amax, unit=FULL_SCALE[format] ** -2)
    # Triton adds a long fp8 sum up outside the tensor cores on Hopper only. Elsewhere it is cut into pieces.
    if terms <= most or (format is FP8 and devices.gpu(out.get_device()).capability == 90):
        run_gemm(a.values, b.values, True, out, epilogue)
        return out
    total = out.new_zeros(out.shape, dtype=torch.float32) if addend is None else addend.float()
    for left, right in zip(a.values.split(most, 1), b.values.split(most, 1), strict=True):
        run_gemm(left, right, True, total, epilogue._replace(c=total))
        epilogue = epilogue._replace(bias=None)
    return out.copy_(total)


def outer_product(a: QuantizedTensor, b: QuantizedTensor, dtype: torch.dtype) -> Tensor:
    if not a.values.numel() or not b.values.numel():
        return reference.outer_product(a, b, dtype)
    left, right, top, unit = balanced_transposes(a, b)
    # This sum runs over all rows, so it goes to cuBLAS, which keeps it in float32 at little cost.
    return torch._scaled_mm(left, right.t(), top, unit, out_dtype=dtype, use_fast_accum=False)


def linear_activation(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    if not x.numel() or not weight.numel():
        return reference.linear_activation(kind, x, weight, bias, training)
    is_long_float32 = x.element_size() == 4 and x.shape[1] > MOST_FLOAT32_TERMS
    if is_long_float32 or not devices.gpu(x.get_device()).has_fast_dot:
        return _activated(kind, F.linear(x, weight, bias), training)
    x, bias = x.contiguous(), dense(bias)
    if not training:
        # Inference has plans by row count. The first call compiles them all, so that no later one has to.
        problem = (x.device, x.dtype, weight.shape, weight.stride(), kind, bias is None, float32_precision(x))
        if problem not in _compiled_problems:
            _compiled_problems.add(problem)
            for rows in (1, 2, configs.most_short_rows(len(weight)) + 1):
                _linear_activation(kind, x.new_zeros((rows, x.shape[1])), weight, bias, training)
    return _linear_activation(kind, x, weight, bias, training)


def _activated(kind: str, a: Tensor, training: bool) -> Any:
    if not training:
        return activate(kind, a, None, None).wide, None
    found = activate_backward(kind, torch.ones_like(a), a, None, None, wide=True, activation=True, overwrite_grad=True)
    return found.activation, found.first.wide


def _linear_activation(
    kind: str, x: Tensor, weight: Tensor, bias: Tensor | None, training: bool
) -> tuple[Tensor, Tensor | None]:
    short = not training and len(x) <= configs.most_short_rows(len(weight))
    out = x.new_empty((x.shape[0], weight.shape[0]))
    dact = torch.empty_like(out) if training else None
    if not short and cuda.serves(x, x.dtype, len(weight)):
        cuda.activation(kind, x, (weight,), x.dtype, (None, dact, out), (bias,))
        return out, dact
    has_epilogue = kind == "gelu_tanh" and bias is not None and x.is_cuda and not torch.version.hip
    if has_epilogue and not training and not short and x.element_size() == 2:
        # cuBLASLt has this very epilogue, and tile shapes that Triton lacks.
        return torch._addmm_activation(bias, x, weight.T, use_gelu=True, out=out), None  # type: ignore[arg-type]
    b, is_transposed = stored_layout(weight)
    if is_transposed and x.element_size() == 4 and not short:  # Tensor cores read float32 K-major only.
        b, is_transposed = transposed(b), False
    run_gemm(x, b, not is_transposed, out, Epilogue(kind, bias, aux=dact), short)
    return out, dact


def dact_product(
    dy: Tensor, weight: Tensor, dact: Tensor, bias: Tensor | None, overwrite: bool
) -> tuple[Tensor, Tensor | None]:
    if not dy.numel() or not weight.numel() or dy.element_size() == 4 or not devices.gpu(dy.get_device()).has_fast_dot:
        results = activate_backward("dact", dy @ weight, dact, None, None, wide=True, bias=bias, overwrite_grad=True)
        return results.first.wide, results.dbias  # type: ignore[return-value]
    dact = dact.contiguous()
    da = dact if overwrite else empty_like(dact)
    if cuda.serves(dy, dy.dtype, dact.shape[1]) and da.data_ptr() % 16 == 0:
        sums = cuda.gradient("dact", dy, weight.t(), dy.dtype, (dact,), (da,), sums_columns=bias is not None)
        return da, None if bias is None else in_dtype(sums, bias.dtype)
    (b, k_major), dbias = stored_layout(weight), gradient_for(bias, True)
    partial = run_gemm(dy.contiguous(), b, k_major, da, Epilogue("dact", c=dact, column_sums=bias is not None))
    if partial is not None:
        launch, programs = fold_plan(da.get_device(), da.shape[1], 0)
        launch(da.get_device(), programs, (partial, dbias, None), partial.shape[0])
    return da, dbias
