"""The other implementations of an operator, each at its best settings."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from fusewire.ops.spec import Spec

PEERS = ("eager", "compile", "liger")


def implementation(peer: str, spec: Spec, device: torch.device) -> Callable[..., Any] | None:
    """The peer's function for this spec, or None where it has none or is not installed."""
    if peer == "eager":
        return spec.eager
    if peer == "compile":
        return _compiled(spec.eager)
    if device.type == "cuda" and importlib.util.find_spec("liger_kernel") is not None:
        return _liger(spec.name)
    return None


def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Dynamo falls back to eager, silently, once it has seen a few shapes.
    torch.compiler.reset()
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
