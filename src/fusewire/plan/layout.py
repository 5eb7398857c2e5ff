"""Where a batch's real tokens lie, and which of them attend to which."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from fusewire import kernels
from fusewire.kernels.attention import tiles_of
from fusewire.plan.prefixes import Sharing
from fusewire.runtime import backends
from fusewire.runtime.guards import needs_reference_backward

# With few sequences the longest is taken to be this long, so that its true length makes no new graph.
_FEW_SEQUENCES, _ASSUMED_LONGEST = 15, 2048
# Told that the longest sequence is one token, FlashAttention takes a shortcut that is only right for decoding.
_LEAST_LONGEST = 16


class Layout(NamedTuple):
    """A batch as a list of `tokens` rows: its real tokens in order, then zeros up to a round number.

    Without `rows`, the list is the batch itself, padding and all. With `sharing`, it holds each token of a shared
    prompt once, and all the fields but `tokens` and `real` describe the `unshared` list.
    """

    batch: int
    length: int
    tokens: int
    real: int
    # The model's own attention mask. Without one, attention is `causal` or sees the whole row.
    mask: Any
    causal: bool
    # Each row's place in the batch, and each place's row. Where there is none, -1.
    rows: Any = None
    places: Any = None
    # If each token attends within its own sequence: their lengths, their boundaries on the device, a limit on the
    # lengths, and how far a token sees to the left and to the right, or None for all the way.
    lengths: tuple[int, ...] = ()
    cu_seqlens: Any = None
    longest: int = 0
    window: tuple[int | None, int | None] = (None, None)
    # If no token sees a later one there: the result of `tiles_of`, on the device.
    tiles: Any = None
    sharing: Sharing | None = None

    @property
    def moves_rows(self) -> bool:
        return not self.real == self.tokens == self.batch * self.length

    @property
    def is_dropping(self) -> bool:
        return self.real < self.batch * self.length

    @property
    def has_plain_rows(self) -> bool:
        """Whether each row of the batch is one whole sequence, without a window."""
        return self.lengths[: self.batch] == (self.length,) * self.batch and self.window == (None, None)

    def packed(self, x: Tensor, axis: int = 1) -> Tensor:
        """From [batch, length, ...] to [1, tokens, ...]. The length may lie along another `axis`."""
        if axis != 1:
            return self.packed(x.transpose(1, axis)).transpose(1, axis)
        if self.sharing is not None:
            return self.first_copies(self.unshared.packed(x))
        return _moved(x, (1, self.tokens), self.rows, self.places) if self.moves_rows else x.flatten(0, 1)[None]

    def unpacked(self, x: Tensor, axis: int = 1) -> Tensor:
        """The other way, with zeros at the padded positions. Along axis 0, the batch and the length are one."""
        if axis == 0:
            return self.unpacked(x.reshape(1, self.tokens, -1)).reshape(-1, *x.shape[1:])
        if axis != 1:
            return self.unpacked(x.transpose(1, axis)).transpose(1, axis)
        if self.sharing is not None:
            return self.unshared.unpacked(self.spread(x))
        sizes = self.batch, self.length
        return _moved(x, sizes, self.places, self.rows) if self.moves_rows else x.reshape(*sizes, *x.shape[2:])

    @property
    def unshared(self) -> "Layout":
        """The list with a whole sequence for each row of the batch."""
        sharing = self.sharing
        return self if sharing is None else self._replace(tokens=sharing.tokens, real=sharing.real, sharing=None)

    def spread(self, x: Tensor, axis: int = 1) -> Tensor:
        """From this list to the `unshared` one."""
        assert self.sharing is not None
        return _along(axis, x, self.sharing.sources, self.sharing.copies)

    def summed(self, x: Tensor, axis: int = 1) -> Tensor:
        """The gradient of `spread`."""
        assert self.sharing is not None
        return _along(axis, x, self.sharing.copies, self.sharing.sources)

    def first_copies(self, x: Tensor) -> Tensor:
        """From the `unshared` list to this one."""
        assert self.sharing is not None
        return _along(1, x, self.sharing.firsts, self.sharing.firsts_sources)

    def at_first_copies(self, x: Tensor) -> Tensor:
        """The gradient of `first_copies`."""
        assert self.sharing is not None
        return _along(1, x, self.sharing.firsts_sources, self.sharing.firsts)

    @property
    def graph_inputs(self) -> list[Tensor]:
        """The tensors that the steps' kernels read on the device."""
        given = self.cu_seqlens, self.tiles, *(() if self.sharing is None else self.sharing.tensors)
        return [tensor for tensor in given if tensor is not None]

    def with_inputs(self, own: dict[int, Tensor]) -> "Layout":
        """With other tensors in the place of its `graph_inputs`, by the identities of those."""
        cu_seqlens, tiles, sharing = own.get(id(self.cu_seqlens)), own.get(id(self.tiles)), self.sharing
        if sharing is not None:
            sharing = Sharing(
                sharing.tokens, sharing.real, sharing.distinct, *[own[id(tensor)] for tensor in sharing.tensors]
            )
        return self._replace(cu_seqlens=cu_seqlens, tiles=tiles, sharing=sharing)

    @property
    def signature(self) -> tuple[Any, ...]:
        """What else attention's launches depend on."""
        sizes = (self.batch, self.length) if self.rows is None else (len(self.cu_seqlens), self.longest)
        shared = self.sharing and (self.sharing.tokens, self.sharing.copies.shape)
        return self.rows is None, sizes, self.causal, self.window, shared

    def with_mask(self) -> "Layout":
        """With the mask that its sequences stand for, for an attention that takes nothing else."""
        token = self.places.view(self.batch, self.length)
        sequence = torch.bucketize(token, self.cu_seqlens, right=True)
        ahead, (left, right) = token[:, None] - token[..., None], self.window
        allowed = (sequence[:, None] == sequence[..., None]) & (ahead >= (-self.tokens if left is None else -left))
        allowed &= ahead <= (0 if self.causal else self.tokens if right is None else right)
        return self._replace(mask=allowed[:, None])


class Prompts(Protocol):
    """Finds the prompts that a batch's rows share."""

    # The tokens, if it has yet to see them. They come to the host together with the mask.
    ids: Tensor | None

    def sharing(self, is_real: Tensor, ids: Tensor | None, lengths: list[int]) -> Sharing | None:
        """From tensors of [batch, length] on the CPU, and the sequences' lengths if they are causal."""


def _along(axis: int, x: Tensor, index: Tensor, inverse: Tensor) -> Tensor:
    if axis != 1:
        return _along(1, x.transpose(1, axis), index, inverse).transpose(1, axis)
    return _moved(x, (1, index.shape[0]), index, inverse)


def _moved(x: Tensor, sizes: tuple[int, int], index: Tensor, inverse: Tensor) -> Tensor:
    if x.requires_grad and torch.is_grad_enabled():
        return _Move.apply(x, sizes, index, inverse)
    return _gathered(x, sizes, index)


def _gathered(x: Tensor, sizes: tuple[int, int], index: Tensor) -> Tensor:
    """An index with two axes names several rows for each, which are summed."""
    backend, shape = kernels.load(backends.choose(x)), (*sizes, *x.shape[2:])
    if index.ndim == 2:
        return backend.combine_rows(x.resolve_neg().contiguous().view(x.shape[1], -1), index).view(shape)
    return backend.gather_rows(x.resolve_neg(), index, x.new_empty(shape))


class _Move(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: tuple[int, int], index: Tensor, inverse: Tensor) -> Tensor:
        ctx.way_back = x.shape[:2], inverse, index
        ctx.set_materialize_grads(False)
        return _gathered(x, sizes, index)

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None) -> Any:  # type: ignore[override]
        sizes, index, _ = ctx.way_back
        if dy is not None and needs_reference_backward((dy,)):
            rows = dy.reshape(dy.shape[0] * dy.shape[1], -1)[index.clamp(min=0).long()].where(index[..., None] >= 0, 0)
            return (rows.sum(1) if index.ndim == 2 else rows).reshape(*sizes, *dy.shape[2:]), None, None, None
        return dy if dy is None else _gathered(dy, sizes, index), None, None, None


def unchanged(batch: int, length: int, mask: Any, causal: bool) -> Layout:
    return Layout(batch, length, batch * length, batch * length, mask, causal)


@functools.lru_cache(maxsize=16)
def of_full_rows(batch: int, length: int, causal: bool, tokens: int, device: torch.device) -> Layout:
    layout = unchanged(batch, length, None, causal)._replace(tokens=tokens)
    return _indexed(layout, torch.arange(batch * length, device="cpu"), [length] * batch, device)


def of_sequences(
    is_real: Tensor,
    starts: Tensor,
    causal: bool,
    window: int | None,
    tokens: int,
    device: torch.device,
    share: Callable[[list[int]], Sharing | None] | None = None,
) -> Layout:
    """From two masks of [batch, length] on the CPU. A token sees `window` tokens to one side, itself included."""
    places = is_real.flatten().nonzero()[:, 0]
    lengths = starts.flatten().cumsum(0)[places].unique_consecutive(return_counts=True)[1].tolist()
    layout = Layout(*is_real.shape, tokens, len(places), None, causal)  # type: ignore[call-arg]
    if window is not None and max(lengths) > window:
        layout = layout._replace(window=(window - 1, 0 if causal else window - 1))
    return _shared(layout, places, lengths, device, None if share is None else share(lengths))


def of_mask(
    mask: Tensor, scored: Tensor | None, rounded: Callable[[int], int], prompts: Prompts | None = None
) -> tuple[Layout | str, Tensor]:
    """The layout without the padding, or why there is none; and on the CPU, which positions any token attends to.

    `mask` is [batch, 1, length, length]. `scored` marks the positions whose results are read. The host waits for the
    device once.
    """
    allowed, (batch, _, length, _) = mask[:, 0], mask.shape
    as_bytes, own = allowed.view(torch.uint8), allowed.diagonal(0, 1, 2)
    reach = as_bytes.sum(2, dtype=torch.int32), as_bytes.argmax(2), as_bytes.flip(2).argmax(2)
    ids = [] if prompts is None or prompts.ids is None else [prompts.ids.to(mask.device)]
    found = torch.stack([own, allowed.any(1), own if scored is None else scored, *reach, *ids]).cpu().flatten(1)
    is_real, is_seen, is_scored = found[:3].bool()
    if (is_seen > is_real).any():
        return "a token attends to a position that does not attend to itself", is_seen
    if (is_scored > is_real).any():
        return "a label is predicted from a padded position", is_seen
    places = is_real.nonzero()[:, 0]
    if not len(places):
        return "the batch has no token", is_seen
    count, first, from_end = found[3:6, places]
    rank, row_start = is_real.cumsum(0) - 1, places - places % length
    low, high = rank[row_start + first], rank[row_start + length - 1 - from_end]
    lengths, left, right = _sequences(low, high) if torch.equal(count, high - low + 1) else ([], None, None)
    window = (None, None) if left is None else (left, right)
    layout = Layout(batch, length, rounded(len(places)), len(places), mask, right == 0, window=window)
    sharing = None
    if prompts is not None:
        on_host = found[6].view(batch, length) if ids else None
        sharing = prompts.sharing(is_real.view(batch, length), on_host, lengths if layout.causal else [])
    return _shared(layout, places, lengths, mask.device, sharing), is_seen


def _sequences(low: Tensor, high: Tensor) -> tuple[list[int], int | None, int | None]:
    """Token i sees the tokens from `low[i]` to `high[i]`. If that is a window in a sequence: their lengths, and it."""
    token = torch.arange(len(low), device="cpu")
    is_start = low == token
    starts, number = is_start.nonzero()[:, 0], is_start.cumsum(0) - 1
    ends = F.pad(starts[1:], (0, 1), value=len(low))
    left, right = int((token - low).max()), int((high - token).max())
    if not (
        torch.equal(low, torch.maximum(starts[number], token - left))
        and torch.equal(high, torch.minimum(ends[number] - 1, token + right))
    ):
        return [], None, None
    lengths = (ends - starts).tolist()
    whole = max(lengths) - 1
    if left == whole and right in (0, whole):
        return lengths, None, None if right else 0
    return lengths, left, right


def _shared(
    layout: Layout, places: Tensor, lengths: list[int], device: torch.device, sharing: Sharing | None
) -> Layout:
    if sharing is None:
        return _indexed(layout, places, lengths, device)
    layout = _indexed(layout._replace(tokens=sharing.tokens), places, lengths, device)
    return layout._replace(tokens=sharing.firsts.shape[0], real=sharing.distinct, sharing=sharing)


def _indexed(layout: Layout, places: Tensor, lengths: list[int], device: torch.device) -> Layout:
    bounds, longest, filler = [], 0, layout.tokens - layout.real
    if lengths:
        longest = _power_of_two(max(*lengths, _LEAST_LONGEST))
        longest = min(max(longest, _ASSUMED_LONGEST * (len(lengths) < _FEW_SEQUENCES)), layout.tokens)
        # The filler is sequences too, so that attention writes its rows. Empty ones make the count round.
        lengths = lengths + [longest] * (filler // longest) + [filler % longest]
        bounds = [0, *itertools.accumulate(lengths)]
        bounds += [layout.tokens] * (_power_of_two(max(len(bounds), 4)) - len(bounds))
    tiles = tiles_of(bounds) if lengths and layout.causal else []
    table = torch.tensor(tiles, dtype=torch.int32, device="cpu")
    parts = [table.numel(), layout.tokens, len(bounds), layout.batch * layout.length]
    indices = torch.full((sum(parts),), -1, dtype=torch.int32, device="cpu")
    flat_table, rows, boundaries, inverse = indices.split(parts)
    flat_table[:], rows[: layout.real], boundaries[:] = table.flatten(), places, boundaries.new_tensor(bounds)
    inverse[places] = torch.arange(layout.real, dtype=torch.int32, device="cpu")
    flat_table, rows, boundaries, inverse = indices.to(device, non_blocking=True).split(parts)
    return layout._replace(
        rows=rows,
        places=inverse,
        lengths=tuple(filter(None, lengths)),
        cu_seqlens=boundaries,
        longest=longest,
        tiles=flat_table.view(table.shape) if tiles else None,
    )


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
