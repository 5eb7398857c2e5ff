"""Loss scaling that never waits for the host."""

from fusewire.amp.functional import unscale_and_check, update_loss_scaling
from fusewire.amp.scaler import GradScaler

__all__ = ["GradScaler", "unscale_and_check", "update_loss_scaling"]
