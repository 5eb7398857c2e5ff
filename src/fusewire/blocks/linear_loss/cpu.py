"""The linear loss on the CPU."""

from fusewire.blocks.linear_loss.reference import backward, forward

__all__ = ["backward", "forward"]
