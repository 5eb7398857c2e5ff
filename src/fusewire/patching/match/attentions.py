"""transformers' attention functions: how each is told what a token sees, and what else it does to its scores."""

import enum
import functools
import itertools
import sys
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusewire.patching.match import libraries, probe

_HEADS, _KEY_HEADS, _WIDTH, _TOKENS = 4, 2, 8, 5
_SCALE, _SOFT_CAP = 0.7, 1.3


class MaskKind(enum.Enum):
    # A mask of [batch, 1, length, length]. Without one, only the first may be causal.
    SDPA = enum.auto()
    EAGER = enum.auto()
    # A `BlockMask`.
    FLEX = enum.auto()
    # A mask of [batch, length], or the boundaries of packed sequences.
    FLASH = enum.auto()
    RECURRENT = enum.auto()
    # No step of the block is told anything.
    NONE = enum.auto()


_BOUNDS = {"cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"}
_EVERYWHERE = {"dropout", "scaling"}
_UNDERSTOOD = {
    MaskKind.SDPA: _EVERYWHERE | {"is_causal"},
    MaskKind.EAGER: _EVERYWHERE | {"softcap"},
    MaskKind.FLEX: _EVERYWHERE | {"softcap", "s_aux", "kernel_options"},
    MaskKind.FLASH: _EVERYWHERE | _BOUNDS | {"softcap", "s_aux", "is_causal", "sliding_window", "position_ids"},
}


class Masking(NamedTuple):
    """What a block's call says about which tokens belong together."""

    kind: MaskKind = MaskKind.NONE
    mask: Any = None
    causal: bool = False
    window: Any = None
    cu_seqlens: Any = None
    # Numbers for each position that show where sequences begin.
    position_ids: Any = None
    seq_idx: Any = None


class EagerForm(NamedTuple):
    # Whether it heeds the keyword `softcap`, and the module's `sinks`.
    caps: bool
    has_sinks: bool


def kind_of(function: object) -> MaskKind | None:
    tests = libraries.is_sdpa, libraries.is_eager, libraries.is_flex, libraries.is_flash
    return next((kind for kind, test in zip(MaskKind, tests, strict=False) if test(function)), None)


def is_known(name: object) -> bool:
    """Whether a config that names this attention gets one of transformers' own."""
    table = getattr(sys.modules.get("transformers.modeling_utils"), "ALL_ATTENTION_FUNCTIONS", {})
    return name not in table or kind_of(table[name]) is not None


def eager_form(function: FunctionType) -> EagerForm | None:
    helpers = [function.__globals__.get(name) for name in function.__code__.co_names]
    return _probed(function, function.__code__, tuple(each for each in helpers if isinstance(each, FunctionType)))


@functools.lru_cache(maxsize=64)
def _probed(function: FunctionType, code: object, helpers: tuple[FunctionType, ...]) -> EagerForm | None:
    """The module that it is given has only the attributes that we know the meaning of."""
    if not all(helper.__module__.startswith("transformers.") for helper in helpers):
        return None
    with probe.isolated():
        q, sinks = probe.scaled_rows((0.3, 3.0), _HEADS, _TOKENS, _WIDTH), probe.random(_HEADS)
        mask = torch.full((_TOKENS, _TOKENS), torch.finfo(torch.float32).min).triu(1).expand(2, 1, -1, -1)
        for key_heads, *flags in itertools.product((_KEY_HEADS, _HEADS), (False, True), (False, True)):
            k, v, form = *(probe.random(2, key_heads, _TOKENS, _WIDTH) for _ in range(2)), EagerForm(*flags)  # type: ignore[arg-type]
            module = SimpleNamespace(training=False, sinks=sinks, num_key_value_groups=_HEADS // key_heads)

            def theirs(*tensors: Tensor, module: Any = module) -> Tensor:
                return function(module, *tensors, mask, scaling=_SCALE, dropout=0.0, softcap=_SOFT_CAP)[0]

            if probe.agrees(theirs, functools.partial(_attention, mask, form, sinks), q, k, v):
                return form
    return None


def _attention(mask: Tensor, form: EagerForm, sinks: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    k, v = (x.repeat_interleave(_HEADS // x.shape[1], 1) for x in (k, v))
    scores = _SCALE * q @ k.mT
    scores = mask + (_SOFT_CAP * (scores / _SOFT_CAP).tanh() if form.caps else scores)
    if form.has_sinks:
        scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3)
    return (scores.softmax(3)[..., :_TOKENS] @ v).transpose(1, 2)


class AttentionCall(NamedTuple):
    """The code for what a call of attention is given besides q, k and v."""

    masking: str
    dropout: str | None
    scale: str | None
    soft_cap: str | None
    sinks: str | None


def keywords_of(function: FunctionType, kind: MaskKind) -> tuple[set[str], set[str]]:
    """Those that we follow, and the others that it reads."""
    codes = [function.__code__, *[libraries.inner_flash(function).__code__ for _ in range(kind is MaskKind.FLASH)]]
    read = {name for code in codes for name in (*code.co_varnames[5 : code.co_argcount], *code.co_consts)}
    read -= {*function.__code__.co_varnames[:5]}
    return _UNDERSTOOD[kind], read - _UNDERSTOOD[kind]  # type: ignore[return-value]


def call_of(
    kind: MaskKind, module: str, mask: str, given: dict[str, str], constant: Callable[[object], str]
) -> AttentionCall:
    """`given` has the code of each keyword that is not None."""
    causal, dropout = f"{constant(getattr)}({module}, 'is_causal', True)", given.get("dropout")
    if "is_causal" in given:
        causal = f"({causal} if {constant(_is_none)}({given['is_causal']}) else {given['is_causal']})"
    if kind is MaskKind.EAGER and dropout is not None:
        dropout = f"({dropout} if {module}.training else 0.0)"
    fields = [constant(kind), mask, causal if kind in (MaskKind.SDPA, MaskKind.FLASH) else "False"]
    bounds = given["cu_seq_lens_q"] if given.keys() >= _BOUNDS else "None"
    fields += [given.get("sliding_window", "None"), bounds, given.get("position_ids", "None")]
    masking = f"{constant(Masking)}({', '.join(fields)})"
    return AttentionCall(masking, dropout, given.get("scaling"), given.get("softcap"), given.get("s_aux"))


def _is_none(value: object) -> bool:
    return value is None
