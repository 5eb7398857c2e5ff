"""The batch of one call of a stack of blocks: its layout under each mask, and its rotary tables in that layout."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fusewire import kernels
from fusewire.plan import layout as layouts
from fusewire.plan import replay
from fusewire.plan.layout import Layout
from fusewire.runtime import backends


class Batch:
    """`scored(hidden)` gives the positions whose results are read, or why that is unknown. By default all are."""

    def __init__(self, most_small: float, why_padded: str | None, scored: Callable[[Tensor], Any] | None) -> None:
        self._most_small, self.why_padded, self._scored = most_small, why_padded, scored
        # By the identity of a mask or of a rotary table, which each entry keeps alive.
        self._layouts: dict[tuple[int, bool], Layout] = {}
        self._tables: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        # Once padding has been dropped, the positions that are left.
        self.kept: Tensor | None = None

    def is_small(self, tokens: int) -> bool:
        """Whether the host takes longer to launch a block than the device to run it."""
        return tokens <= self._most_small

    def layout(self, hidden: Tensor, mask: Any, causal: bool) -> Layout | str:
        batch, length, _ = hidden.shape
        layout = self._layouts.get((id(mask), causal))
        if layout is not None and (layout.batch, layout.length) == (batch, length):
            return layout
        if mask is not None and (type(mask) is not Tensor or mask.requires_grad or mask.shape[2:] != (length, length)):
            return "its attention mask learns, or is not a square one"
        layout, seen = layouts.unchanged(batch, length, mask, causal), None

        def rounded(tokens: int) -> int:
            return replay.rounded(tokens, hidden, self.is_small(tokens))

        if mask is None and self.is_small(layout.tokens):
            layout = layouts.of_full_rows(batch, length, causal, rounded(layout.tokens), hidden.device)
        elif mask is not None and self.why_padded is None:
            found, seen = self._without_padding(hidden, mask, rounded)
            if isinstance(found, str):
                self.why_padded = found
            else:
                layout = found
        if self.kept is not None and (seen is None or seen.shape != self.kept.shape or (seen > self.kept).any()):
            raise RuntimeError(
                "a block attends to padding that an earlier block has dropped: pass unpad=False to fusewire.patch"
            )
        if layout.real < batch * length:
            self.kept = seen
        # The layout's own mask may be a view, so the key's is held too.
        self._layouts[id(mask), causal] = layout = layout._replace(mask=mask)
        return layout

    def _without_padding(self, hidden: Tensor, mask: Tensor, rounded: Callable[[int], int]) -> tuple[Layout | str, Any]:
        if mask.dtype is not torch.bool or mask.shape[1] != 1:
            return "its attention mask is not one of booleans that all heads share", None
        scored = None if self._scored is None else self._scored(hidden)
        if isinstance(scored, str):
            return scored, None
        return layouts.of_mask(mask.expand(len(hidden), -1, -1, -1), scored, rounded)

    def table(self, table: Any, layout: Layout, hidden: Tensor) -> Tensor | None:
        """None for a table that learns, or does not lie position by position."""
        if (id(table), id(layout)) not in self._tables:
            if type(table) is not Tensor or table.requires_grad or table.ndim != 3 or table.device != hidden.device:
                return None
            if table.shape[0] not in (1, layout.batch) or table.shape[1] != layout.length:
                return None
            rows = layout.packed(kernels.load(backends.choose(table)), table.expand(layout.batch, -1, -1))
            self._tables[id(table), id(layout)] = table, rows
        return self._tables[id(table), id(layout)][1]
