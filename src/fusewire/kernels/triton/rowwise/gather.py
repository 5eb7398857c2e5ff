"""Moving rows between a padded batch and a packed one, on Triton."""

import functools

import triton.language as tl
from torch import Tensor

from fusewire.kernels.triton.rowwise.flat import flat_launch, places
from fusewire.runtime.launch import kernel


@kernel
def _gather(x_ptr, index_ptr, out_ptr, rows: tl.int64, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column, inside = places(rows, WIDTH, ROWS, COLUMNS)
    source = tl.load(index_ptr + row, row < rows, -1).to(tl.int64)
    values = tl.load(x_ptr + source * WIDTH + column, inside & (source >= 0), 0.0)
    tl.store(out_ptr + row * WIDTH + column, values, inside)


_plan = functools.cache(functools.partial(flat_launch, _gather))


def gather_rows(x: Tensor, index: Tensor, out: Tensor) -> Tensor:
    rows = index.numel()
    _plan(out.numel() // rows)(x.get_device(), rows, (x.contiguous(), index, out))
    return out
