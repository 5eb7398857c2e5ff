"""The projections on the CPU."""

from fusewire.blocks.projections.reference import backward, forward

__all__ = ["backward", "forward"]
