"""Tables of shapes: delimited text with a header, or JSON Lines."""

import csv
import io
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from fusewire.bench.case import Case, check_size
from fusewire.bench.errors import UsageError, at
from fusewire.bench.files import reading, values
from fusewire.bench.spec import Spec

_COLUMNS = {
    "shape": ("shape",),
    "batch": ("batch_size", "batch", "rows", "m"),
    "length": ("seq_len", "seq", "sequence_length", "length"),
    "width": ("dim", "width", "hidden_size", "k"),
    "features": ("features", "out_features", "intermediate_size", "n"),
    "dtype": ("dtype",),
}
_ROLES = {name.replace("_", ""): role for role, names in _COLUMNS.items() for name in names}
_NEEDED = "a column shape, or dim with batch_size or seq_len"

Record = tuple[int, dict[str, Any]]


def read(path: Path, spec: Spec, dtype: torch.dtype) -> list[Case]:
    """`dtype` serves the rows that name none."""
    text = reading.read_text(path)
    records = list(
        _json_records(text, path) if re.search(r'^\s*\{\s*"', text, re.MULTILINE) else _delimited_records(text, path)
    )
    if not records:
        raise UsageError(f"{path} has no rows under its header")
    cases = []
    for line, record in records:
        with at(f"{path}, line {line}"):
            cases.append(_case(record, spec, dtype))
    return cases


def _role(name: str) -> str | None:
    return _ROLES.get(re.sub(r"\(.*\)|[^a-z0-9]", "", name.lower()))


def _roles(names: list[str]) -> list[str | None]:
    roles = list(map(_role, names))
    for role in filter(None, roles):
        if roles.count(role) > 1:
            twins = [name.strip() for name, other in zip(names, roles, strict=True) if other == role]
            raise UsageError(f"the columns {' and '.join(twins)} both give the {role}: keep one")
    return roles


def _is_header(roles: set[str | None]) -> bool:
    return "shape" in roles or ("width" in roles and bool({"batch", "length"} & roles))


def _json_records(text: str, path: Path) -> Iterator[Record]:
    for line, fields in reading.json_lines(text, str(path)):
        with at(f"{path}, line {line}"):
            roles = _roles(list(fields))
            if not _is_header(set(roles)):
                raise UsageError(f"it needs {_NEEDED}")
        yield line, {role: value for role, value in zip(roles, fields.values(), strict=True) if role}


def _rows(text: str, delimiter: str, path: Path) -> list[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        return [
            (reader.line_num, cells)
            for cells in reader
            if any(map(str.strip, cells)) and not cells[0].startswith(("#", "```"))
        ]
    except csv.Error as error:
        raise UsageError(f"{path}, line {reader.line_num}: {error}") from None


def _delimited_records(text: str, path: Path) -> Iterator[Record]:
    """The header is the first row that names the needed columns, under the delimiter that splits it best."""
    readings = []
    for delimiter in "\t;,|":
        rows = _rows(text, delimiter, path)
        place = next((i for i, (_, cells) in enumerate(rows) if _is_header(set(map(_role, cells)))), None)
        if place is not None:
            readings.append(rows[place:])
    if not readings:
        raise UsageError(f"{path} has no header with {_NEEDED}")
    (header_line, header), *rows = max(readings, key=lambda rows: len(rows[0][1]))
    with at(f"{path}, line {header_line}"):
        roles = _roles(header)
    for line, cells in rows:
        if cells == header or all(re.fullmatch(r"[\s:=-]*", cell) for cell in cells):
            continue
        if any(map(str.strip, cells[len(header) :])):
            raise UsageError(f"{path}, line {line}: it has {len(cells)} cells, and the header {len(header)}")
        cells += [""] * (len(header) - len(cells))
        yield line, {role: cell for role, cell in zip(roles, cells, strict=False) if role}


def _case(record: Mapping[str, Any], spec: Spec, dtype: torch.dtype) -> Case:
    if "shape" in record:
        shape = values.shape(record["shape"])
    else:
        shape = tuple(values.size(record[role]) for role in ("batch", "length", "width") if role in record)
        if spec.products:
            shape += (values.size(record["features"]) if "features" in record else 4 * shape[-1],)
    case = Case(spec.name, shape, values.dtype(record["dtype"]) if record.get("dtype") else dtype)
    check_size(case)
    return case
