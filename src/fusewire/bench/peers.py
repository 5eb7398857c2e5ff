"""The other implementations of an operator, each at its best settings."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire.bench.case import Case

PEERS = ("eager", "compile", "liger", "cublaslt", "torchao", "my_standard")
COMPILED_PEERS = ("compile", "torchao")
# These compute in 8 bits by recipes of their own, so their error is reported and not judged.
QUANTIZED_PEERS = ("torchao",)


def implementation(peer: str, case: Case, device: torch.device) -> Callable[..., Any] | None:
    """The peer's function for this case, or None where it has none or is not installed."""
    spec, on_gpu = case.spec, device.type == "cuda"
    is_mlp = spec.products > 1
    if peer == "eager":
        return spec.eager
    if peer == "compile":
        return _compiled(spec.eager)
    if peer == "liger" and on_gpu and _installed("liger_kernel"):
        return _liger(spec.name)
    if peer == "cublaslt" and on_gpu and spec.name == "gemm_fast_gelu" and not case.backward:
        return _cublaslt_epilogue(case, device)
    if peer == "torchao" and on_gpu and is_mlp and (case.precisions or spec.emulation) and _installed("torchao"):
        return _compiled(functools.partial(spec.eager, linear=_torchao_linear()))
    if peer == "my_standard" and is_mlp:
        return functools.partial(spec.eager, linear=_custom_function_linear)
    return None


def _installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def forget_compilations() -> None:
    """Call between cases: Dynamo falls back to eager, silently, once it has seen a few shapes."""
    torch.compiler.reset()


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Tuning is never read back from disk, where a busy GPU may have left a poor choice.
    return torch.compile(function, dynamic=False, fullgraph=True, options={"autotune_local_cache": False})


def _liger(name: str) -> Callable[..., Any] | None:
    from liger_kernel.transformers import functional as liger

    # Its defaults overwrite the incoming gradient, which saves it an allocation.
    functions: dict[str, Callable[..., Any]] = {
        "poly_norm": lambda input, weight, bias: liger.liger_poly_norm(input, weight, bias.squeeze(0)),
        "layer_norm": lambda input, weight, bias: liger.liger_layer_norm(input, weight, bias, 1e-5),
        "rms_norm": lambda input, weight: liger.liger_rms_norm(input, weight, 1e-5),
        "add_rms_norm": lambda input, residual, weight: liger.liger_fused_add_rms_norm(input, residual, weight, 1e-5),
    }
    return functions.get(name)


def _cublaslt_epilogue(case: Case, device: torch.device) -> Callable[..., Tensor]:
    zeros = torch.zeros(case.shape[-1], dtype=case.dtype, device=device)

    def call(input: Tensor, w: Tensor, bias: Tensor = zeros) -> Tensor:
        return torch._addmm_activation(bias, input.flatten(0, -2), w, use_gelu=True).unflatten(0, input.shape[:-1])

    return call


def _torchao_linear(**config: Any) -> Callable[..., Tensor]:
    """Its tensorwise fp8 recipe, the fastest of its 8-bit ones."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    layer = convert_to_float8_training(torch.nn.Linear(16, 16, device="meta"), config=Float8LinearConfig(**config))

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.func.functional_call(layer, {"weight": weight, "bias": bias}, (x,))  # type: ignore[dict-item]

    return linear


class _CustomFunctionLinear(torch.autograd.Function):
    """A plain linear layer as a Python autograd function: what that wrapper alone costs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:  # type: ignore[override]
        x, weight = ctx.saved_tensors
        rows = dy.flatten(0, -2)
        return dy @ weight, rows.T @ x.flatten(0, -2), rows.sum(0) if ctx.needs_input_grad[2] else None


def _custom_function_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return _CustomFunctionLinear.apply(x, weight, bias)
