"""Starting a row kernel: its grid, and the extra launch that long rows need."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels.triton.overlap import follower
from fusewire.kernels.triton.rowwise.fold import fold_plan
from fusewire.kernels.triton.rowwise.tiling import Tiling
from fusewire.runtime import devices
from fusewire.runtime.launch import Launch


class RowLaunch:
    """A row kernel, whose last pointer is `sums_ptr`, first scalar `rows`, and first constants `T, COLLECT`.

    `terms` is the number of sums that it takes along each row, or of maxima if `combine` is `torch.amax`.
    With `follows` it is started as an `overlap.follower`.
    """

    def __init__(
        self,
        kernel: Any,
        device: int,
        tiling: Tiling,
        *constants: object,
        terms: int,
        combine: Callable[[Tensor, int], Tensor] = torch.sum,
        follows: bool = False,
    ) -> None:
        self._device = device
        self._tile_rows = tiling.rows
        self._segments = tiling.segments
        self._terms = terms
        self._combine = combine
        gpu = devices.gpu(device)
        resident = gpu.processors * tiling.residents
        # A walker is a program that loops over tiles of rows. Rows that are cut into segments have one per segment.
        self._most_walkers = max(1, resident // tiling.segments) if resident else 2**31 - 1
        launch: Callable[..., Launch] = functools.partial(follower, gpu) if follows else Launch
        self._collect = launch(kernel, tiling, True, *constants, num_warps=tiling.warps)
        self._apply = launch(kernel, tiling, False, *constants, num_warps=tiling.warps)

    def compile_with(self, other: "RowLaunch") -> None:
        """Have this launch and `other` compiled together, when either is first started."""
        self._apply.alternative, other._apply.alternative = other._apply, self._apply

    def __call__(self, tensors: tuple[Any, ...], rows: int, *scalars: float) -> None:
        self._start(min(-(-rows // self._tile_rows), self._most_walkers), tensors, rows, scalars)

    def with_gradients(
        self,
        tensors: tuple[Any, ...],
        first: Tensor | None,
        second: Tensor | None,
        split: int,
        columns: int,
        rows: int,
        *scalars: float,
    ) -> None:
        """For a kernel whose pointers end with `partial_ptr, sums_ptr`: start it, then fold its partial sums.

        A row of partial sums has `columns` values: `split` for the gradient `first`, and the rest for `second`.
        """
        if first is None and second is None:
            self((*tensors, None), rows, *scalars)
            return
        walkers = min(-(-rows // self._tile_rows), self._most_walkers)
        partial = tensors[0].new_empty((walkers, columns), dtype=torch.float32)
        self._start(walkers, (*tensors, partial), rows, scalars)
        # If one program took all the rows, it has written the gradients itself. The fold is then launched with
        # no programs, which compiles it now, so that a later, longer input does not have to wait.
        launch, programs = fold_plan(self._device, split, columns - split)
        launch(self._device, programs if walkers > 1 else 0, (partial, first, second), walkers)

    def _start(self, walkers: int, tensors: tuple[Any, ...], rows: int, scalars: tuple[float, ...]) -> None:
        programs, totals = walkers * self._segments, None
        if self._segments > 1 and self._terms:
            sums: Tensor = tensors[0].new_empty((rows, self._segments, self._terms), dtype=torch.float32)
            self._collect(self._device, programs, (*tensors, sums), rows, *scalars)
            totals = self._combine(sums, 1)
        self._apply(self._device, programs, (*tensors, totals), rows, *scalars)
