"""The batch of one call of a stack of blocks: each block bound to it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from fusewire.patching.batch_layouts import Layouts
from fusewire.patching.decision import Decision
from fusewire.patching.rewrite.packed import Given, Whole
from fusewire.patching.stack_blocks import Planned
from fusewire.plan.layout import Layout
from fusewire.plan.program import Stage
from fusewire.plan.recompute import Level
from fusewire.plan.span import Block
from fusewire.plan.step import Call, Meta
from fusewire.runtime import autocast, backends
from fusewire.runtime.guards import PLAIN_TYPES

_UNCHANGING = (type(None), bool, int, float, str, BlockMask)
_LONGEST_MASKED = 2048


class Prepared(NamedTuple):
    """A block that is ready to run whole."""

    planned: Planned
    given: Given
    layout: Layout
    block: Block
    can_be_captured: bool


class Batch:
    def __init__(self, layouts: Layouts) -> None:
        self.layouts = layouts
        # By the identities of a table and a layout. Each entry keeps its table alive.
        self._tables: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}
        # By the identity of a layout, which each entry keeps alive: that layout with a mask.
        self._masked: dict[int, tuple[Layout, Layout]] = {}
        # For each program: all that its last stage followed from, the stage, and whether it can be captured.
        self._stages: dict[object, tuple[Any, Stage, bool]] = {}

    def prepared(
        self, planned: Planned, given: Given, level: Level, decision: Decision, span: list[Prepared]
    ) -> Prepared | str:
        """The block as the next of this span, or why it cannot be that."""
        hidden, whole = span[0].given.hidden if span else given.hidden, planned.whole
        if not span and not is_plain_batch(hidden):
            return "its hidden states are not a plain batch on a GPU or the CPU"
        if isinstance(layout := self.layouts.of(hidden, given.masking), str):
            return layout
        if span and (layout.tokens, layout.real) != (span[0].layout.tokens, span[0].layout.real):
            return "its rows are packed otherwise than the last block's"
        tables: list[Any] = [
            self._table(*pair, layout, hidden) for pair in zip(given.tables, whole.table_axes, strict=True)
        ]
        if any(table is None for table in tables):
            return "its rotary tables, or another tensor that it is given, do not lie position by position"
        if given.children and not _is_constant(given.children_arguments):
            return "a child that runs its own code is given something that learns, or that it might change"
        if isinstance(weights := planned.metas(hidden), str):
            return weights
        learns = torch.is_grad_enabled()
        if span:
            x = (bound := span[-1].block.stage.bound).metas[bound.program.outputs[0]]
        else:
            x = Meta((1, layout.tokens, hidden.shape[2]), hidden.dtype, hidden.requires_grad and learns)
        metas = x, *[Meta(t.shape, t.dtype, t.requires_grad and learns) for t in tables], *weights
        if planned.has_tensor_scalars:
            return "one of its settings, such as an adapter's scale, is a tensor"
        key, own = (id(layout), level, decision.memory.is_tight, metas, planned.own.scalars), planned.own
        if (last := self._stages.get(whole.program)) is None or last[0] != key:
            modes = backends.choose(hidden), autocast.active_dtype(hidden), hidden, not decision.avoids_8_bits, False
            call = Call(own.scalars, own.modules, *modes, layout, given.children)
            if isinstance(found := _stage(whole, metas, call, level, self._with_mask), str):
                return found
            last = self._stages[whole.program] = key, found[0]._replace(is_tight=decision.memory.is_tight), found[1]
        stage = last[1]._replace(children=given.children) if given.children else last[1]
        block = Block(stage, tables, own.weights, [output.is_read for output in whole.outputs])
        return Prepared(planned, given, layout, block, last[2])

    def _with_mask(self, layout: Layout) -> Layout:
        if id(layout) not in self._masked:
            self._masked[id(layout)] = layout, layout.with_mask()
        return self._masked[id(layout)][1]

    def check_shared_inputs(self, span: list[Prepared], follows_other_code: bool) -> None:
        assert self.layouts.prompts is not None
        pairs = (zip(each.given.tables, each.planned.whole.table_axes, strict=True) for each in span)
        hidden = [(span[0].given.hidden, 1)] if follows_other_code else []
        self.layouts.prompts.check(hidden + [pair for each in pairs for pair in each])

    def _table(self, table: Any, axis: int, layout: Layout, hidden: Tensor) -> Tensor | None:
        """None for a table that does not lie position by position."""
        if (id(table), id(layout)) not in self._tables:
            if not _is_plain(table) or table.ndim <= axis + 1 or table.device != hidden.device:
                return None
            if table.shape[0] not in (1, layout.batch) or table.shape[axis] != layout.length:
                return None
            rows = table if len(table) == layout.batch else table.expand(layout.batch, *table.shape[1:])
            self._tables[id(table), id(layout)] = table, layout.packed(rows, axis)
        return self._tables[id(table), id(layout)][1]


def _is_plain(x: Any) -> bool:
    is_plain = type(x) in PLAIN_TYPES and x.dtype in backends.KERNEL_DTYPES and not (x.is_nested or x.is_neg())
    return is_plain and x.layout is torch.strided and x.numel() > 0 and (x.is_cuda or x.is_cpu)


def is_plain_batch(x: Any) -> bool:
    return _is_plain(x) and x.ndim == 3


def _is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_constant, value))
    return type(value) in _UNCHANGING or (type(value) is Tensor and not value.requires_grad)


def _wants_mask(layout: Layout, like: Tensor) -> bool:
    """On a GPU one call over the batch's shape is the fastest for short rows. Long ones attend sequence by sequence."""
    has_none = layout.mask is None and layout.rows is not None and not layout.has_plain_rows
    return has_none and like.is_cuda and layout.length <= _LONGEST_MASKED


def _stage(
    whole: Whole, metas: Any, call: Call, level: Level, with_mask: Callable[[Layout], Layout]
) -> tuple[Stage, bool] | str:
    """The stage, and whether it can be captured."""
    layout = call.layout
    assert layout is not None
    if isinstance(bound := whole.program.bind(metas, call), str):
        return bound
    if bound.is_composed:
        return "its rotary tables learn"
    if any(tuple(bound.metas[r].shape) != rows.shape_for(layout.tokens) for r, rows in whole.rows.items()):
        return "a layer's width has changed"
    attentions = bound.attentions
    if all(attention.is_flat(layout) for attention in attentions):
        layout = layout._replace(mask=None)  # Backward would hold it for nothing.
    else:
        goes_by_sequence = all(attention.weighting.needs_scores for attention in attentions)
        layout = with_mask(layout) if _wants_mask(layout, call.like) and not goes_by_sequence else layout
        # Only a flat kernel's results can be kept on their own.
        level = Level.ATTENTION if level is Level.PRODUCTS else level
    bound = bound if layout.sharing is None else bound.for_shared_prompts
    stage = Stage(bound, level if bound.has_backward else None, layout)
    return stage, not call.children and all(attention.can_be_captured(layout, stage.level) for attention in attentions)
