"""Starting a row kernel: its grid, and the extra launch that long rows need."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.primitives.tiling import Tiling
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch


class RowLaunch:
    """A row kernel, whose last pointer is `sums_ptr`, first scalar `rows`, and first constants `T, COLLECT`.

    `terms` is the number of sums that it takes along each row, or of maxima if `combine` is `torch.amax`.
    A `persistent` kernel loops over tiles.
    """

    def __init__(
        self,
        kernel: Any,
        device: int,
        tiling: Tiling,
        *constants: object,
        terms: int,
        persistent: bool = False,
        combine: Callable[[Tensor, int], Tensor] = torch.sum,
    ) -> None:
        self._device = device
        self._tile_rows = tiling.rows
        self._segments = tiling.segments
        self._terms = terms
        self._combine = combine
        resident = devices.gpu(device).processors * tiling.residents
        self._most_walkers = max(1, resident // tiling.segments) if persistent else 2**31 - 1
        self._collect = Launch(kernel, tiling, True, *constants, num_warps=tiling.warps)
        self._apply = Launch(kernel, tiling, False, *constants, num_warps=tiling.warps)

    def walkers(self, rows: int) -> int:
        """How many programs share the tiles of one segment; each leaves one row of partial sums."""
        return min(-(-rows // self._tile_rows), self._most_walkers)

    def __call__(self, tensors: Sequence[Any], rows: int, *scalars: float) -> None:
        programs = self.walkers(rows) * self._segments
        totals = None
        if self._segments > 1 and self._terms:
            sums: Tensor = tensors[0].new_empty((rows, self._segments, self._terms), dtype=torch.float32)
            self._collect(self._device, programs, (*tensors, sums), rows, *scalars)
            totals = self._combine(sums, 1)
        self._apply(self._device, programs, (*tensors, totals), rows, *scalars)
