"""One mechanism for work on any number of tensors: batches, and a table on the device for each."""

from collections.abc import Sequence

from torch import Tensor

from fusewire.ops.multi_tensor import statistics
from fusewire.ops.multi_tensor.batches import Batch, mark_changed
from fusewire.ops.multi_tensor.statistics import on_device


def measure(
    batches: Sequence[Batch], factor: Tensor | None = None, *, divide: bool = False, write: bool = False
) -> Tensor:
    """The statistics of the tensors times `factor`, or over it. With `write`, the tensors keep those values."""
    parts = []
    for batch in batches:
        local_factor = None if factor is None else on_device(factor, batch.tensors[0].device)
        parts.append(batch.backend.measure(batch.tensors, local_factor, divide, write))
        if write:
            mark_changed(batch.tensors)
    return statistics.combine(batches, parts)
