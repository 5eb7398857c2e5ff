"""Fused kernels that make PyTorch transformers train faster, in less memory."""

from fusewire import amp, nn, optim
from fusewire.ops.conv import causal_conv1d
from fusewire.ops.delta_rule import gated_delta_rule
from fusewire.ops.linear import gemm_fast_gelu, linear, linear_gelu
from fusewire.ops.linear_loss import linear_cross_entropy
from fusewire.ops.mlp import gelu_mlp, swiglu_mlp
from fusewire.ops.moe import moe_mlp
from fusewire.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fusewire.ops.poly_norm import poly_norm
from fusewire.ops.rope import rope
from fusewire.ops.swiglu import swiglu
from fusewire.patching import explain, patch, unpatch
from fusewire.runtime.backends import backend

__version__ = "0.1.0"

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "amp",
    "backend",
    "causal_conv1d",
    "explain",
    "gated_delta_rule",
    "gelu_mlp",
    "gemm_fast_gelu",
    "layer_norm",
    "linear",
    "linear_cross_entropy",
    "linear_gelu",
    "moe_mlp",
    "nn",
    "optim",
    "patch",
    "poly_norm",
    "rms_norm",
    "rope",
    "swiglu",
    "swiglu_mlp",
    "unpatch",
]
