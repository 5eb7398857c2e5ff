"""Fused kernels that make PyTorch transformers train faster, in less memory."""

from fusewire import nn
from fusewire.ops.norm import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from fusewire.ops.poly_norm import poly_norm
from fusewire.patching import explain, patch, unpatch
from fusewire.runtime.backends import backend

__version__ = "0.1.0"

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "backend",
    "explain",
    "layer_norm",
    "nn",
    "patch",
    "poly_norm",
    "rms_norm",
    "unpatch",
]
