"""How much of a block's forward pass is kept for backward, and how the rest comes back."""

import enum
import functools
import itertools
import math
import os
import time
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from fusewire.kernels import Backend
from fusewire.plan.attention_step import AttentionStep
from fusewire.plan.light_steps import AddStep, DropoutStep, ViewStep
from fusewire.plan.norm_step import NormStep
from fusewire.plan.product_step import ProductStep
from fusewire.plan.segment import Bound, Segment

# The share of the free memory that activations may fill. The rest is for the gaps between allocations.
_USABLE = 0.8
_LOSS_CHUNK = 4096
_SECONDS = 2


class Level(enum.IntEnum):
    """What backward computes again, from the cheapest on. An MLP's activation is never kept in the first place."""

    NOTHING = 0
    NORMS = 1
    PRODUCTS = 2
    ATTENTION = 3


class Passes:
    """A block's forward at any level. What it returns for backward is a flat list."""

    def __init__(self, segment: Segment) -> None:
        self._segment, steps = segment, segment.steps
        self._attention = next(index for index, step in enumerate(steps) if isinstance(step, AttentionStep))
        self.layout = steps[self._attention].layout  # type: ignore[attr-defined]
        norms = {step.y: index for index, step in enumerate(steps) if isinstance(step, NormStep)}
        # For each product that reads a norm's output, that norm.
        self._fed = {i: norms[s.x] for i, s in enumerate(steps) if isinstance(s, ProductStep) and s.x in norms}
        # Only the block's output depends on what follows this step, so a second pass ends with it.
        self._last = max(i for i, step in enumerate(steps) if not isinstance(step, (AddStep, DropoutStep, ViewStep)))

    def forward(
        self, backend: Backend, bound: Bound, inputs: Sequence[Any], layout: Any, level: Level | None
    ) -> tuple[list[Any], list[Any], list[int]]:
        """The outputs, what backward needs, and how many of those belong to each step. Without a level, nothing."""
        registers = self._segment.filled(inputs)
        registers[self.layout] = layout
        saves = level is not None and level <= Level.NORMS
        steps = bound.steps if saves else self._with(bound.steps, need_saved=False)
        saved = self._run(backend, steps, registers, saves, self._fed if level is Level.NORMS else ())
        if level is not None and level >= Level.PRODUCTS:
            saved = [[registers[register] for register in step.carried] for step in self._segment.steps]
            settings = bound.steps[self._attention][1]
            # FlashAttention cannot be told which dropout mask to draw again.
            saved[self._attention] = saved[self._attention][0] or () if level is Level.PRODUCTS or settings.p else ()
            saved.append(inputs[:1])
        outputs = [registers[register] for register in self._segment.outputs]
        return outputs, list(itertools.chain(*saved)), list(map(len, saved))

    def _with(self, steps: Sequence[Any], **changes: bool) -> list[Any]:
        """The steps, with these changes to the settings of the block's last products."""
        steps, (last, settings) = list(steps), steps[self._last]
        if isinstance(last, ProductStep):
            steps[self._last] = last, settings._replace(products=settings.products._replace(**changes))
        return steps

    def _run(
        self, backend: Backend, steps: Sequence[Any], registers: list[Any], saves: bool, without_input: Collection[int]
    ) -> list[Sequence[Any]]:
        saved = []
        for index, ((step, settings), spent) in enumerate(zip(steps, self._segment.spent, strict=False)):
            saved.append(step.forward(backend, settings, registers))
            if not saves:
                saved.clear()
            elif index in without_input:
                saved[index] = None, *saved[index][1:]
            for register in spent:
                registers[register] = None
        return saved

    def restored(
        self,
        backend: Backend,
        bound: Bound,
        inputs: Sequence[Any],
        layout: Any,
        level: Level,
        kept: list[Any],
        counts: list[int],
    ) -> tuple[list[Any], list[int]]:
        """All that the steps' backward reads. It empties `kept`, and does not read the first of the `inputs`."""
        each = iter(kept)
        saved: list[Any] = [list(itertools.islice(each, count)) for count in counts]
        kept.clear()
        without_input: Collection[int] = self._fed if level is Level.NORMS else ()
        if level >= Level.PRODUCTS:
            registers = self._segment.filled([*saved.pop(), *inputs[1:]])
            registers[self.layout] = layout
            for index, (step, carried) in enumerate(zip(self._segment.steps, saved, strict=True)):
                for register, value in zip(
                    step.carried, [carried or None] if index == self._attention else carried, strict=True
                ):
                    registers[register] = value
            # Weights are in 4 bits where memory is short, and it is shortest in a block's backward.
            without_input = [index for index in self._fed if bound.steps[index][1].formats]
            steps = self._with(bound.steps, need_outputs=False)[: self._last + 1]
            saved[: self._last + 1] = self._run(backend, steps, registers, True, without_input)
        for index in without_input:
            if (settings := bound.steps[index][1]).keeps_input:
                norm = *bound.steps[self._fed[index]], saved[self._fed[index]]
                saved[index] = functools.partial(_normed, backend, *norm, settings.products.dtype), *saved[index][1:]
        return list(itertools.chain(*saved)), list(map(len, saved))

    def bytes_kept(self, bound: Bound) -> list[int]:
        """At each level, rounded up."""

        def size(*registers: int) -> int:
            metas = [bound.metas[register] for register in set(registers)]
            return sum(math.prod(meta.shape) * meta.dtype.itemsize for meta in metas if meta is not None)

        steps, (x, *_) = self._segment.steps, self._segment.inputs
        products = [(step, settings) for step, settings in bound.steps if isinstance(step, ProductStep)]
        tokens = bound.metas[x].shape[1]
        inner = sum(tokens * settings.inner_width * settings.products.dtype.itemsize for _, settings in products)
        # A product keeps its input or the cast of it, and a norm with a residual keeps only the sum.
        kept = [
            step.kept[: 1 if isinstance(step, ProductStep) else None]
            for step in steps
            if not isinstance(step, NormStep)
        ]
        everything = inner + size(*itertools.chain(*kept), *[s.total or s.x for s in steps if isinstance(s, NormStep)])
        normed = size(*[steps[index].kept[0] for index in self._fed])
        return [everything, everything - normed, size(x, *steps[self._attention].outputs), size(x)]


def _normed(backend: Backend, norm: Any, settings: Any, saved: Sequence[Any], dtype: torch.dtype) -> Tensor:
    return norm.output_from(backend, settings, saved).to(dtype)


def levels_within(free: float, bytes_kept: Sequence[int], blocks: int) -> list[Level]:
    """The cheapest levels that fit. The first blocks give way first: memory is emptiest in their backward."""
    # One block's backward holds all its activations and their gradients.
    excess = (blocks + 2) * bytes_kept[Level.NOTHING] - _USABLE * free
    levels = [Level.NOTHING] * blocks
    for level, index in itertools.product(list(Level)[1:], range(blocks)):
        if excess <= 0:
            break
        levels[index], excess = level, excess - (bytes_kept[level - 1] - bytes_kept[level])
    return levels


def loss_bytes(positions: int, width: int, classes: int, is_fused: bool) -> int:
    """A fused loss holds its head's gradient in float32 and a chunk of logits. Another holds several copies of all."""
    return 4 * classes * (width + min(positions, _LOSS_CHUNK)) if is_fused else 14 * classes * positions


def free_bytes(device: torch.device) -> float:
    if device.type != "cuda":
        knows = hasattr(os, "sysconf") and "SC_AVPHYS_PAGES" in os.sysconf_names
        return os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if knows else 0
    allocated = torch.cuda.memory_stats_as_nested_dict(device)["allocated_bytes"]["all"]["current"]
    return (
        _capacity(device, torch.cuda.get_per_process_memory_fraction(device), time.monotonic() // _SECONDS) - allocated
    )


@functools.lru_cache(maxsize=16)
def _capacity(device: torch.device, fraction: float, period: float) -> float:
    """What other processes leave to this one. The driver takes milliseconds to tell, so it is asked once a period."""
    free, total = torch.cuda.mem_get_info(device)
    return min(free + torch.cuda.memory_reserved(device), total * fraction)
