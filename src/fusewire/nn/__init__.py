"""Modules over the fused operators. Their state dicts interchange with torch's."""

from fusewire.nn.norms import LayerNorm, PolyNorm, RMSNorm
from fusewire.nn.switchback import SwitchBackLinear

__all__ = ["LayerNorm", "PolyNorm", "RMSNorm", "SwitchBackLinear"]
