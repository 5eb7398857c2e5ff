"""Many tensors as one, so that a single copy takes them out of a graph's memory, and a single copy brings them back."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 128


def pieces_of(values: Sequence[Any], given: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
    """Pieces for `torch.cat` that hold the values, and a table of contents. Those among `given` are only named."""
    places = {id(value): place for place, value in enumerate(given)}
    pieces, starts, end = [], {}, 0
    contents: list[Any] = []
    for value in values:
        if value is None or id(value) in places:
            contents.append(None if value is None else places[id(value)])
            continue
        storage = value.untyped_storage()
        if storage.data_ptr() not in starts:  # Views of one tensor share a piece.
            piece = value.new_empty(0, dtype=torch.uint8).set_(storage)
            if len(piece) % _ALIGNMENT:
                piece = torch.constant_pad_nd(piece, (0, -len(piece) % _ALIGNMENT))
            pieces.append(piece.view(torch.int64))
            starts[storage.data_ptr()], end = end, end + len(piece)
        offset = starts[storage.data_ptr()] // value.itemsize + value.storage_offset()
        contents.append((value.dtype, value.shape, value.stride(), offset))
    return pieces, contents


def values_in(bundle: Tensor, contents: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    return [
        entry
        if entry is None
        else given[entry]
        if isinstance(entry, int)
        else bundle.view(entry[0]).as_strided(*entry[1:])
        for entry in contents
    ]
