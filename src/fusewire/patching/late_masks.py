"""Attention masks that are made only if someone reads them, since they grow with the square of the length.

A model's forward runs with transformers' builders of causal masks replaced, for that call alone. Blocks that run whole
then read the rule that a mask stands for.
"""

import functools
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fusewire.patching.loss.late import LateTensor
from fusewire.patching.match import libraries

_SLIDING = "create_sliding_window_causal_mask"
_BUILDERS = ("create_causal_mask", _SLIDING)
_UNDERSTOOD = {"config", "inputs_embeds", "attention_mask", "position_ids", *libraries.CACHE_KEYWORDS}


class Rule(NamedTuple):
    """A token sees the real ones of its sequence up to itself. The tensors are [batch, length], on the CPU."""

    is_real: Tensor
    starts: Tensor
    # How many tokens it sees at most, itself included.
    window: int | None


class _LateMask(LateTensor):
    rule: Rule


def made(value: Any) -> Any:
    return value.value() if isinstance(value, LateTensor) else value


def rule_of(mask: Any) -> Rule | None:
    """None once the mask has been made, since its reader may have changed it."""
    return mask.rule if type(mask) is _LateMask and not mask._compute.cache_info().currsize else None  # type: ignore[attr-defined]


def forward_of(kind: type[nn.Module]) -> Callable[..., Any]:
    """The class's forward, with late masks if it calls a known builder itself."""
    return (_with_late_masks(kind.forward) if libraries.has_genuine_forward(kind) else None) or kind.forward


def _with_late_masks(function: Any) -> FunctionType | None:
    """A copy of the function and of its wrappers."""
    names, cells = function.__globals__, function.__closure__
    if (inner := getattr(function, "__wrapped__", None)) is None:
        called = [name for name in _BUILDERS if name in function.__code__.co_names and name in names]
        if not called:
            return None
        names = names | {name: functools.partial(_built, names[name], name == _SLIDING) for name in called}
    else:
        if (own := _with_late_masks(inner)) is None:
            return None
        cells = tuple(CellType(own) if cell.cell_contents is inner else cell for cell in cells or ())
    copy = FunctionType(function.__code__, names, function.__name__, function.__defaults__, cells)
    copy.__kwdefaults__, copy.__qualname__ = function.__kwdefaults__, function.__qualname__
    vars(copy).update(vars(function))
    return copy


def _built(builder: Callable[..., Any], slides: bool, /, *args: Any, **given: Any) -> Any:
    if args or not _is_understood(builder, given):
        return builder(*args, **given)
    config, embeddings, mask = given["config"], given["inputs_embeds"], given.get("attention_mask")
    batch, length, _ = embeddings.shape
    if type(window := getattr(config, "sliding_window", None) if slides else length) is not int:
        return builder(**given)
    window = window if window < length else None
    # As in transformers, positions mark packed sequences only where there is neither a mask nor a cache.
    packs = mask is None and all(given.get(name) is None for name in libraries.CACHE_KEYWORDS)
    positions = given.get("position_ids") if packs else None
    is_real = torch.ones((batch, length), dtype=torch.bool, device="cpu") if mask is None else mask.cpu() != 0
    starts = torch.zeros_like(is_real)
    if positions is not None:
        starts[:, 1:] = positions.cpu().diff() != 1
    is_padded, is_packed = not is_real.all(), bool(starts.any())
    starts[:, 0] = True

    # With copies of what it reads, since the caller's tensors and the cache may have changed by then.
    now: dict[str, Any] = {name: None for name in given if name in libraries.CACHE_KEYWORDS} | {"config": config}
    now["inputs_embeds"] = embeddings.new_empty(()).expand(embeddings.shape)
    now["position_ids"] = positions.clone() if is_packed else None  # type: ignore[union-attr]
    build = functools.partial(builder, **now, attention_mask=is_real if is_padded else None)
    is_eager = config._attn_implementation == "eager"
    window_counts_holes = window and (F.pad(is_real, (1, 0)).diff() & is_real).sum(1).max() > 1
    if not (is_padded or is_packed or window or is_eager) or window_counts_holes:
        return build()
    dtype = embeddings.dtype if is_eager else torch.bool
    like = embeddings.new_empty(0, dtype=dtype)
    late = _LateMask.unlinked(functools.cache(build), (batch, 1, length, length), like)
    late.rule = Rule(is_real, starts, window)
    return late


def _is_understood(builder: Callable[..., Any], given: dict[str, Any]) -> bool:
    if not all(name in _UNDERSTOOD or value is None for name, value in given.items()):
        return False
    config, embeddings = given.get("config"), given.get("inputs_embeds")
    if type(embeddings) not in (Tensor, nn.Parameter) or embeddings.ndim != 3 or embeddings.is_meta:  # type: ignore[union-attr]
        return False
    shape, mask, positions = embeddings.shape[:2], given.get("attention_mask"), given.get("position_ids")  # type: ignore[union-attr]
    return (
        shape.numel() > 0
        and (mask is None or (type(mask) is Tensor and mask.shape == shape))
        and (positions is None or (type(positions) is Tensor and positions.shape in (shape, (1, shape[1]))))
        and all(given.get(name) is None or libraries.is_fresh_cache(given[name]) for name in libraries.CACHE_KEYWORDS)
        and getattr(config, "is_causal", True)
        and libraries.builds_plain_masks(builder, getattr(config, "_attn_implementation", None))
    )
