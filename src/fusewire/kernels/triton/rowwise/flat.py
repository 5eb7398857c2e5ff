"""Starting a kernel that sums nothing, so that each program takes one tile of a contiguous matrix."""

from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl

from fusewire.runtime.backends import INTERPRETING
from fusewire.runtime.launch import Launch

_TILE, _MOST_COLUMNS = 2**15 if INTERPRETING else 2048, 1024


@triton.jit
def places(rows, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return row, column, (row < rows) & (column < WIDTH)


def flat_launch(kernel: Any, width: int, *constants: object, whole_rows: bool = False) -> Callable[..., None]:
    """For a kernel whose first scalar is `rows`, and whose first constants are those of `places`.

    With `whole_rows`, a program is started for each tile of rows, and must loop over their columns.
    """
    columns = min(triton.next_power_of_2(width), _MOST_COLUMNS)
    tile_rows, across = _TILE // columns, 1 if whole_rows else -(-width // columns)
    launch = Launch(kernel, width, tile_rows, columns, *constants, num_warps=4)

    def start(device: int, rows: int, tensors: Sequence[Any], *scalars: float) -> None:
        launch(device, -(-rows // tile_rows) * across, tensors, rows, *scalars)

    return start
