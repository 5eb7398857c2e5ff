"""How attention divides a list of sequences among its programs."""

import itertools
from collections.abc import Sequence

TILE = 64


def tiles_of(bounds: Sequence[int]) -> list[list[tuple[int, int, int, int]]]:
    """Each tile's first row, its sequence's start and end, and its number: as queries, and then as keys.

    The tiles with the most work come first, so that the GPU's processors finish together. Empty ones follow, up to a
    count that the lengths do not change.
    """
    spans = [(first, start, end) for start, end in itertools.pairwise(bounds) for first in range(start, end, TILE)]
    tiles = [(*span, number) for number, span in enumerate(spans)]
    empty = [(0, 0, 0, 0)] * (bounds[-1] // TILE + len(bounds) - len(tiles))
    return [sorted(tiles, key=lambda t: t[1] - t[0]) + empty, sorted(tiles, key=lambda t: t[0] - t[2]) + empty]
