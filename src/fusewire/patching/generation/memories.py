"""The keys and states of one call of `generate`, taken over from transformers' cache once the prompts are done."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.plan.decode_steps import Memory

# The new tokens that each row has room for at first. The room doubles whenever it is used up.
_FIRST_ROOM = 256


class Piece(NamedTuple):
    """One row's state, or one token's keys and values."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Needs(NamedTuple):
    """What one block's steps read, in the order of a `Memory`. None if it has no such step."""

    keys: Piece | None = None
    conv: Piece | None = None
    recurrent: Piece | None = None


def why_not_taken(layer: Any, needs: Needs, rows: int, length: int, window: int | None) -> str | None:
    """Whether this layer of the cache holds what the block needs, after prompts of this padded length."""
    found = getattr(layer, "keys", None), *(_state(layer, name) for name in ("conv_states", "recurrent_states"))
    keys, conv, recurrent = [list(x.shape) if type(x) is Tensor else [] for x in found]
    if needs.keys is not None:
        (_, heads, width), least = needs.keys.shape, length if window is None else min(window, length)
        if keys[:2] + keys[3:] != [rows, heads, width] or not least <= keys[2] <= length:
            return "its cache does not hold the keys that its attention needs"
    if needs.conv is not None and not (conv[:2] == [rows, needs.conv.shape[1]] and conv[2] >= needs.conv.shape[0]):
        return "its cache does not hold its convolution's last inputs"
    if needs.recurrent is not None and recurrent != [rows, *needs.recurrent.shape]:
        return "its cache does not hold its recurrent state"
    return None


def _state(layer: Any, name: str) -> Any:
    states = getattr(layer, name, None)
    return states.get(0) if isinstance(states, dict) else states


class Memories:
    """Each row's real keys lie together, with room after them. No slot is kept for the padding."""

    def __init__(
        self, memories: Sequence[Memory], needs: Sequence[Needs], counts: Tensor, device: torch.device
    ) -> None:
        """`counts` has the length of each row's prompt, on the CPU."""
        self._memories, self._needs, self._counts, self._device = memories, needs, counts, device
        self._room, self.tokens = _FIRST_ROOM, 0
        self.slots = torch.stack([self._firsts(), counts, torch.ones_like(counts)]).to(device, torch.int32)

    def _firsts(self) -> Tensor:
        sizes = self._counts + self._room
        return sizes.cumsum(0) - sizes

    def _empty_keys(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return torch.empty((int((self._counts + self._room).sum()), *shape), dtype=dtype, device=self._device)

    def fill_with_zeros(self) -> None:
        """For steps whose results do not count. All blocks of one kind share their tensors."""
        shared: dict[tuple[int, Piece], Tensor] = {}
        for memory, needs in zip(self._memories, self._needs, strict=True):
            for movable, piece, each in zip(memory.movables, needs, (self._room, 1, 1), strict=True):
                if piece is not None:
                    if (key := (len(self._counts) * each, piece)) not in shared:
                        shared[key] = torch.zeros((key[0], *piece.shape), dtype=piece.dtype, device=self._device)
                    movable.hold(shared[key])

    def take_over(self, layers: Sequence[Any]) -> None:
        """It empties each layer of the cache as it goes, so that the keys never exist twice."""
        places: dict[int, list[Tensor]] = {}
        for memory, needs, layer in zip(self._memories, self._needs, layers, strict=False):
            if needs.keys is not None:
                if (kept := layer.keys.shape[2]) not in places:
                    places[kept] = self._places_of_last(kept)
                row, column, slot = places[kept]
                store = self._empty_keys(*needs.keys)
                store[slot] = torch.stack([x[row, :, column] for x in (layer.keys, layer.values)], 1).to(store.dtype)
                memory.keys.hold(store)
                layer.keys = layer.values = layer.keys[:, :, :0].clone()
            if needs.conv is not None:
                inputs, ((width, _), dtype) = _state(layer, "conv_states"), needs.conv
                memory.conv.hold(inputs[..., inputs.shape[2] - width :].mT.to(dtype).contiguous())
            if needs.recurrent is not None:
                memory.recurrent.hold(_state(layer, "recurrent_states").float().contiguous())

    def _places_of_last(self, kept: int) -> list[Tensor]:
        """The row, the column and the slot of each real token among a batch's last `kept` positions."""
        numbers = self._counts[:, None] - kept + torch.arange(kept, device="cpu")
        row, column = (numbers >= 0).nonzero().T
        return list(torch.stack([row, column, self._firsts()[row] + numbers[row, column]]).to(self._device))

    def make_room(self, is_active: Tensor | None) -> None:
        """Before each step."""
        if is_active is not None:
            self.slots[2] = is_active
        if self.tokens < self._room:
            return
        rows = torch.repeat_interleave(self._counts + self._room)
        target = (torch.arange(len(rows), device="cpu") + self._room * rows).to(self._device)
        self._room *= 2
        self.slots[0] = self._firsts().to(self._device)
        for memory, needs in zip(self._memories, self._needs, strict=True):
            if needs.keys is not None:
                memory.keys.hold(self._empty_keys(*needs.keys).index_copy_(0, target, memory.keys.tensor))

    def note_step(self) -> None:
        self.tokens += 1
        self.slots[1] += 1

    def release(self) -> None:
        for memory in self._memories:
            for movable in memory.movables:
                movable.release()
