"""What each column of a table of shapes means."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fusewire.bench.errors import UsageError

_COLUMNS = {
    "shape": ("shape",),
    "batch": ("batch_size", "batch", "bs", "rows", "m"),
    "length": ("seq_len", "seq", "seq_length", "sequence_length", "length"),
    "width": ("dim", "width", "hidden_size", "hidden_dim", "d_model", "in_features", "k"),
    "features": ("features", "out_features", "intermediate_size", "n"),
    "dtype": ("dtype",),
}
_ROLES = {name.replace("_", ""): role for role, names in _COLUMNS.items() for name in names}
NEEDED = "a column shape, or dim with batch_size or seq_len"
_SIZING = re.compile(r"size|len|dim|width|height|head|channel|token|batch|seq|hidden|feature|context|vocab")
# Words in the name of a column that numbers the rows or holds a measurement.
_NOT_SIZING = re.compile(
    r"#|%|/s\b|\b(id|index|no|nr|case|run|runs|repeats?|seed|notes?|comments?|time|latency|speedup|memory|bytes"
    r"|per|[mnuµ]s|[kmg]i?b|gbps|[gt]?flops|unnamed)\b|^\W*$"
)
_WHOLE_NUMBER = re.compile(r"'?[1-9]\d*([.,]0+|\s*k|([.,]\d+)?e\+?\d+)?", re.IGNORECASE)
_GROUPED = re.compile(r"[1-9]\d{0,2}([,. ]\d{3})+")


def role_of(name: str) -> str | None:
    return _ROLES.get(re.sub(r"\(.*\)|[^a-z0-9]", "", name.lower()))


def roles_of(names: Sequence[str]) -> list[str | None]:
    roles = list(map(role_of, names))
    for role in filter(None, roles):
        if roles.count(role) > 1:
            twins = [name.strip() for name, other in zip(names, roles, strict=True) if other == role]
            raise UsageError(f"the columns {' and '.join(twins)} both give the {role}: keep one")
    return roles


def is_header(names: Iterable[str]) -> bool:
    roles = set(map(role_of, names))
    return "shape" in roles or ("width" in roles and bool({"batch", "length"} & roles))


def _may_be_a_size(cell: object) -> bool:
    """3.807 is a measurement, but 4.096 is probably a size with its thousands marked."""
    if isinstance(cell, str) and _GROUPED.fullmatch(cell.strip()):
        return int(cell.strip()[-3:]) % 8 == 0
    return bool(_WHOLE_NUMBER.fullmatch(str(cell).strip()))


def check_unread(columns: Mapping[str, Sequence[Any]], has_features: bool) -> None:
    """Refuse a column that is not read but may hold a size, since another shape would be timed without it."""
    roles = set(map(role_of, columns))
    lacks_a_size = not roles >= {"batch", "length", *["features"] * has_features}
    for name, cells in () if "shape" in roles else columns.items():
        words = name.strip().lower().replace("_", " ")
        # To an operator without a second width, `n` might be a count of rows.
        if (role_of(name) and (has_features or words != "n")) or _NOT_SIZING.search(words):
            continue
        filled = [cell for cell in cells if str(cell).strip()]
        holds_sizes = 2 * sum(map(_may_be_a_size, filled)) > len(filled)
        if holds_sizes and (lacks_a_size or _SIZING.search(words)):
            known = "batch_size, seq_len, dim or features" if has_features else "batch_size, seq_len or dim"
            raise UsageError(
                f"the column {name.strip()!r} holds whole numbers, but is no size that is known:"
                f" name it {known}, give a column shape, or remove it"
            )
