"""An MLP that works through its rows a tile at a time, so that no tensor of rows × hidden width exists whole.

Forward saves only the adapters' low-rank values. Backward computes each tile's first products again.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels import Backend
from fusewire.kernels.operands import Operand
from fusewire.ops.mlp import Saved, mlp_bwd, mlp_fwd
from fusewire.ops.products import Input, Settings, restored_input
from fusewire.quant.weight import Weight

# Enough for products at full speed. It must be a power of two, for the sake of `_on_rows`.
TILE_ROWS = 8192
_FULL_WIDTH = 4096


def _rows_in_a_tile(width: int, on_gpu: bool) -> int:
    """A narrower MLP takes more, or a GPU would wait for the launches."""
    return TILE_ROWS << max((_FULL_WIDTH // width).bit_length() - 1, 0) * on_gpu


def pay_for(rows: int, width: int, on_gpu: bool) -> bool:
    return width > 0 and rows > 2 * _rows_in_a_tile(width, on_gpu)


def _tiles(x: Tensor, weights: Sequence[Weight]) -> Iterator[slice]:
    rows = _rows_in_a_tile(weights[0].matrix.shape[0], x.is_cuda)
    return (slice(start, start + rows) for start in range(0, len(x), rows))


def _on_rows(weight: Weight, tile: slice, low_rank: Tensor | None) -> Weight:
    """Dropout hashes `row ^ seed`, so with the tile's start in its seed it draws the very masks of the whole."""
    seed = weight.adapter.seed
    seed = seed if seed is None else seed ^ tile.start
    return weight._replace(adapter=weight.adapter._replace(seed=seed, low_rank=_cut(low_rank, tile)))


def _cut(whole: Tensor | None, tile: slice) -> Tensor | None:
    return None if whole is None else whole[tile]


def _filled(whole: Tensor | None, rows: int, tile: slice, piece: Tensor | None) -> Tensor | None:
    if piece is not None:
        whole = piece.new_empty((rows, piece.shape[1])) if whole is None else whole
        whole[tile] = piece
    return whole


def tiled_mlp_fwd(
    backend: Backend, settings: Settings, x: Operand, weights: Sequence[Weight], residual: Tensor | None = None
) -> tuple[list[Any], Saved]:
    rows, known = len(x.wide), [weight.adapter.low_rank for weight in weights]
    y, low_ranks, settings = None, list(known), settings._replace(need_saved=False)
    for tile in _tiles(x.wide, weights) if settings.need_outputs else ():
        own = [_on_rows(weight, tile, low_rank) for weight, low_rank in zip(weights, known, strict=True)]
        (piece,), saved = mlp_fwd(backend, settings, Operand(x.wide[tile]), own, _cut(residual, tile))
        y = _filled(y, rows, tile, piece)
        for index, found in enumerate(saved.low_ranks(len(weights))):
            low_ranks[index] = _filled(low_ranks[index], rows, tile, found if known[index] is None else None)
        del piece, saved
    gate, *up, down = low_ranks
    return [y], Saved(w_gate_low_rank=gate, w_up_low_rank=up[0] if up else None, w_down_low_rank=down)


def tiled_mlp_bwd(
    backend: Backend,
    settings: Settings,
    x: Input,
    weights: Sequence[Weight],
    tensors: list[Any],
    grads: Sequence[Tensor],
    last_use: bool,
) -> list[Any]:
    """The weights' gradients are summed in float32, so that their error does not grow with the number of tiles."""
    whole, low_ranks = restored_input(x, None, None, None).wide, Saved._make(tensors).low_ranks(len(weights))
    again = settings._replace(need_outputs=False, need_saved=True)
    dx, totals = None, list[Any]()
    for tile in _tiles(whole, weights):
        own = [_on_rows(weight, tile, low_rank) for weight, low_rank in zip(weights, low_ranks, strict=True)]
        saved = list(mlp_fwd(backend, again, Operand(whole[tile]), own)[1])
        piece, *found = mlp_bwd(backend, settings, whole[tile], own, saved, [grads[0][tile]], True)
        dx = _filled(dx, len(whole), tile, piece)
        if not totals:
            dtypes = [None if gradient is None else gradient.dtype for gradient in found]
            totals = [None if gradient is None else gradient.to(torch.float32) for gradient in found]
        else:
            for total, gradient in zip(totals, found, strict=True):
                if total is not None:
                    total.add_(gradient)
        del piece, found
    return [dx, *[dtype and total.to(dtype) for total, dtype in zip(totals, dtypes, strict=True)]]
