"""Modules over the fused operators. Their state dicts interchange with torch's."""

from fusewire.nn.norms import LayerNorm, PolyNorm, RMSNorm

__all__ = ["LayerNorm", "PolyNorm", "RMSNorm"]
