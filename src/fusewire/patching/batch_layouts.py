"""The layouts of one batch: from whatever each block is given to say which tokens belong together."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from fusewire.patching import unpadding
from fusewire.patching.late_masks import Rule, made, rule_of
from fusewire.patching.match.attentions import Masking, MaskKind
from fusewire.patching.rewrite.packed import Padding
from fusewire.patching.shared_prompts import SharedPrompts
from fusewire.plan import layout as layouts
from fusewire.plan import limits
from fusewire.plan.layout import Layout
from fusewire.plan.prefixes import Sharing

_MISPLACED = {
    Padding.AT_THE_ENDS: "a recurrent layer would count the padding in the middle of a row",
    Padding.ON_THE_RIGHT: "a layer that mixes tokens is known to ignore only padding on the right",
}
_BY_ROWS = (MaskKind.FLASH, MaskKind.RECURRENT, MaskKind.NONE)


class Layouts:
    """`keywords` are those of the stack's call, and `positions` the result of `packing_positions`.

    `scored(hidden)` gives the positions whose results are read, or why that is unknown. By default all are.
    """

    def __init__(
        self,
        keywords: dict[str, Any],
        most_rounded: float = 0,
        why_padded: str | None = None,
        scored: Callable[[Tensor], Any] | None = None,
        padding: Padding = Padding.ANYWHERE,
        prompts: SharedPrompts | None = None,
        positions: Any = None,
    ) -> None:
        self._keywords, self._most_rounded, self._scored, self._padding = keywords, most_rounded, scored, padding
        self.why_padded, self.prompts, self._positions = why_padded, prompts, positions
        # By the identities of a masking's parts, which each entry keeps alive.
        self._known: dict[tuple[Any, ...], tuple[Masking, Layout | str]] = {}
        self._last: Layout | None = None
        # Once padding has been dropped, the positions that are left.
        self.kept: Tensor | None = None
        # Whether a recurrent layer has been told of boundaries that the model's own code would let its state cross.
        self.stops_leaks = False

    def of(self, hidden: Tensor, masking: Masking) -> Layout | str:
        """Or why a block with this masking must run as usual."""
        shape, last = hidden.shape[:2], self._last
        if masking.kind is MaskKind.NONE and last is not None and (last.batch, last.length) == shape:
            return last
        key = shape, masking.kind, id(masking.mask), bool(masking.causal), masking.window, *map(id, masking[4:])
        if key not in self._known:
            read = self._by_rows if masking.kind in _BY_ROWS else self._by_pairs
            self._known[key] = masking, self._admitted(*read(hidden, masking))
        found = self._known[key][1]
        if isinstance(found, str) or found.sharing is None:
            self.stop_sharing()
        if not isinstance(found, str):
            self._last = found
        return found

    def stop_sharing(self) -> None:
        """Before a block that does not share. It may mix later tokens into a shared one, so that its copies differ."""
        if self.prompts is not None and self.prompts.stop():
            # Under new keys, since tables and stages are known by the identities of the old layouts.
            self._known = {(key, "shared"): entry for key, entry in self._known.items()}
            self._last = None

    def _admitted(self, layout: Layout | str, seen: Tensor | None) -> Layout | str:
        """`seen` has the positions that any token reads, on the CPU. None stands for all."""
        if self.kept is not None and (seen is None or seen.shape != self.kept.shape or (seen > self.kept).any()):
            raise RuntimeError(
                "a block attends to padding that an earlier block has dropped: pass unpad=False to fusewire.patch"
            )
        if not isinstance(layout, str) and layout.is_dropping:
            self.kept = seen
            if (scoring := unpadding.current.scoring) is not None:
                scoring.places = layout.places
        return layout

    def _rounded(self, hidden: Tensor, tokens: int) -> int:
        return limits.rounded(tokens, hidden, tokens <= self._most_rounded)

    def _of_full_rows(self, hidden: Tensor, causal: bool) -> Layout:
        batch, length, _ = hidden.shape
        if batch * length > self._most_rounded:
            return layouts.unchanged(batch, length, None, causal)
        return layouts.of_full_rows(batch, length, causal, self._rounded(hidden, batch * length), hidden.device)

    def _by_pairs(self, hidden: Tensor, masking: Masking) -> tuple[Layout | str, Tensor | None]:
        """From a mask with an entry for each pair of positions."""
        (batch, length, _), mask = hidden.shape, masking.mask
        if mask is None:
            return self._of_full_rows(hidden, bool(masking.causal)), None
        if (rule := rule_of(mask)) is not None and (ruled := self._by_rule(hidden, rule)) is not None:
            return ruled, rule.is_real.flatten()
        mask = made(mask)
        is_transformers = type(mask) is BlockMask and mask.mask_mod.__module__.startswith("transformers.")
        if masking.kind is MaskKind.FLEX and is_transformers and mask.shape[1:] == (1, length, length):
            mask = create_mask(mask.mask_mod, batch, 1, length, length, hidden.device)
        if type(mask) is not Tensor or mask.requires_grad or mask.shape[2:] != (length, length):
            return "its attention mask learns, or is not a square one", self.kept
        seen = None
        if self.why_padded is None or self.kept is not None:
            is_added = masking.kind is not MaskKind.SDPA and isinstance(masking.mask, Tensor)
            found, seen = self._without_padding(hidden, mask, is_added)
            if self.why_padded is None and not isinstance(found, str):
                return found, seen
            self.why_padded = self.why_padded or found  # type: ignore[assignment]
        if masking.kind is not MaskKind.SDPA:  # Only its own code knows what the padded positions then hold.
            return self.why_padded, seen  # type: ignore[return-value]
        return layouts.unchanged(batch, length, mask, bool(masking.causal)), seen

    def _by_rule(self, hidden: Tensor, rule: Rule) -> Layout | None:
        """None if the padding must stay, for which attention needs the mask after all."""
        is_real, prompts = rule.is_real, None if self.why_padded else self.prompts
        if is_real.shape != hidden.shape[:2]:
            return None
        ids = None
        if not is_real.all():
            if self.why_padded or _why_misplaced(is_real, self._padding):
                return None
            if isinstance(scored := None if self._scored is None else self._scored(hidden), str):
                return None
            parts = [x for x in (scored, None if prompts is None else prompts.ids) if x is not None]
            found = list(torch.stack(parts).cpu()) if parts else []
            if _why_needed(is_real, is_real if scored is None else found.pop(0) != 0):
                return None
            ids = found[0] if found else None
        real = int(is_real.sum())
        tokens = real if self.why_padded else self._rounded(hidden, real)
        share = None if prompts is None else functools.partial(prompts.sharing, is_real, ids)
        return layouts.of_sequences(is_real, rule.starts, True, rule.window, tokens, hidden.device, share)

    def _without_padding(self, hidden: Tensor, mask: Tensor, is_added: bool) -> tuple[Layout | str, Tensor | None]:
        if mask.is_floating_point() and ((mask == 0) | (mask <= torch.finfo(mask.dtype).min)).all():
            mask, is_added = mask == 0, False
        if mask.dtype is not torch.bool or is_added or mask.shape[1] != 1:
            return "its attention mask is not one of booleans that all heads share", None
        if isinstance(scored := None if self._scored is None else self._scored(hidden), str):
            return scored, None
        mask = mask.expand(len(hidden), -1, -1, -1)
        found, seen = layouts.of_mask(mask, scored, lambda tokens: self._rounded(hidden, tokens), self.prompts)
        return _why_misplaced(seen.view(hidden.shape[:2]), self._padding) or found, seen

    def _by_rows(self, hidden: Tensor, masking: Masking) -> tuple[Layout | str, Tensor | None]:
        """From a mask with an entry for each position, or from the boundaries of packed sequences."""
        kind, mask, padding, shape = masking.kind, masking.mask, self._padding, hidden.shape[:2]
        if mask is None and kind is not MaskKind.FLASH:
            mask = callers_mask(self._keywords)
            # Nothing hides the padding from a recurrence that is given no mask.
            padding = Padding.ON_THE_RIGHT if kind is MaskKind.RECURRENT else padding
        numbers, window = self._numbers_of_sequences(masking, shape), masking.window
        if mask is None and numbers is None and (window is None or (type(window) is int and window >= shape[1])):
            return self._of_full_rows(hidden, bool(masking.causal)), None
        if kind is MaskKind.RECURRENT and masking.mask is None and mask is not None and not _is_like(mask, shape):
            mask = None
        given = [torch.ones(shape, dtype=torch.bool, device=hidden.device) if mask is None else mask, numbers]
        if type(window) not in (int, type(None)) or not all(x is None or _is_like(x, shape) for x in given):
            return self._refused(hidden, masking, "its mask, window or boundaries are not of a known form", self.kept)
        scored = None if self._scored is None or mask is None else self._scored(hidden)
        parts = [given[0] if x is None or isinstance(x, str) else x for x in (*given, scored)]
        prompts = None if self.why_padded else self.prompts
        parts += [] if prompts is None or prompts.ids is None else [prompts.ids]
        flags, numbers_here, is_scored, *ids = torch.stack([x.to(hidden.device, torch.float32) for x in parts]).cpu()
        is_real, starts = flags != 0, torch.zeros(shape, dtype=torch.bool, device="cpu")
        starts[:, 0] = True
        starts[:, 1:] = numbers_here.diff() != 0 if numbers is not None else False
        reason = "its mask holds other numbers than zeros and ones" if (flags[is_real] != 1).any() else None
        if reason is None and not is_real.all():
            reason = self.why_padded or (scored if isinstance(scored, str) else None)
            reason = reason or _why_misplaced(is_real, padding) or _why_needed(is_real, is_scored != 0)
        if reason is not None:
            is_masked = masking.mask is not None or kind is MaskKind.NONE or not _why_misplaced(is_real, padding)
            return self._refused(hidden, masking, reason, is_real.flatten() if is_masked else None)
        if is_real.all() and not starts[:, 1:].any() and window is None:
            return self._of_full_rows(hidden, bool(masking.causal)), None
        is_told = kind is not MaskKind.RECURRENT or masking.cu_seqlens is not None or masking.seq_idx is not None
        self.stops_leaks |= not is_told and bool(starts[:, 1:].any())
        tokens = int(is_real.sum()) if self.why_padded else self._rounded(hidden, int(is_real.sum()))

        def share(lengths: list[int]) -> Sharing | None:
            is_causal = masking.causal or kind is not MaskKind.FLASH  # Convolutions and recurrences always are.
            on_host = ids[0].long() if ids else None
            return None if prompts is None else prompts.sharing(is_real, on_host, lengths if is_causal else [])

        layout = layouts.of_sequences(is_real, starts, bool(masking.causal), window, tokens, hidden.device, share)
        return layout, is_real.flatten()

    def _refused(self, hidden: Tensor, masking: Masking, reason: str, seen: Any) -> tuple[Layout | str, Tensor | None]:
        self.why_padded = self.why_padded or reason
        return layouts.unchanged(*hidden.shape[:2], None, False) if masking.kind is MaskKind.NONE else reason, seen  # type: ignore[call-arg]

    def _numbers_of_sequences(self, masking: Masking, shape: torch.Size) -> Any:
        """[batch, length], with a number that changes where a packed sequence begins. None if rows are not packed."""
        if masking.mask is not None and masking.kind is MaskKind.FLASH:
            return None
        if type(bounds := masking.cu_seqlens) is Tensor and bounds.ndim == 1 and shape[0] == 1:
            return torch.bucketize(torch.arange(shape[1], device=bounds.device), bounds, right=True)[None]
        if bounds is not None or masking.seq_idx is not None:
            return masking.seq_idx if bounds is None else ()
        is_flash = masking.kind is MaskKind.FLASH
        positions = self._positions if not is_flash else masking.position_ids if shape[0] == 1 else None
        if type(positions) is not Tensor or positions.ndim != 2 or positions.shape[1] != shape[1]:
            return None if positions is None else ()
        begins = positions == positions.min() if is_flash else F.pad(positions.diff() != 1, (1, 0))
        return begins.cumsum(1).expand(shape) if len(positions) in (1, shape[0]) else ()


def callers_mask(keywords: dict[str, Any]) -> Any:
    """The stack's, unless the model has already made another form of the one of [batch, length] that it was given."""
    mask, scoring = keywords.get("attention_mask"), unpadding.current.scoring
    return mask if getattr(mask, "ndim", 0) == 2 or scoring is None else scoring.keywords.get("attention_mask", mask)


def packing_positions(keywords: dict[str, Any], cache: Any) -> Any:
    """The positions from which transformers draws the boundaries of packed sequences for attention, if it does."""
    positions = keywords.get("position_ids")
    if positions is None or keywords.get("attention_mask") is not None or cache is not None:
        return None
    # With images, three more rows of positions follow those of the text.
    return positions if positions.ndim == 2 else positions[0] if len(positions) == 4 else None


def _is_like(x: Any, shape: torch.Size) -> bool:
    return type(x) is Tensor and x.shape == shape and not x.requires_grad


def _why_misplaced(is_real: Tensor, padding: Padding) -> str | None:
    if padding is Padding.ANYWHERE:
        return None
    runs = (is_real[:, 1:] > is_real[:, :-1]).sum(1) + (is_real[:, 0] if padding is Padding.AT_THE_ENDS else 1)
    return _MISPLACED[padding] if (runs > 1).any() else None


def _why_needed(is_real: Tensor, is_scored: Tensor) -> str | None:
    if (is_scored > is_real).any():
        return "a label is predicted from a padded position"
    return None if is_real.any() else "the batch has no token"
