"""How much of a block's forward pass is kept for backward."""

import enum


class Level(enum.IntEnum):
    """What backward computes again, from the cheapest on. An MLP's activation is never kept in the first place."""

    NOTHING = 0
    NORMS = 1
    PRODUCTS = 2
    ATTENTION = 3
