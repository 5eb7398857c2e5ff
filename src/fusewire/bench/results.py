"""Result files: JSON Lines, one self-contained row per measurement."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

from fusewire.bench import result_schema
from fusewire.bench.errors import UsageError, at
from fusewire.bench.files import reading

FORMAT = 1
MOST_BYTES = 2**25

OURS = "fusewire"
RECOMPUTING = f"{OURS} recompute=auto"
OFFLOADING = f"{OURS} offload"

Row = dict[str, Any]


def is_ours(contender: str) -> bool:
    """Our contenders are "fusewire", and that with options, as in "fusewire int8"."""
    return contender.partition(" ")[0] == OURS


class Write(Protocol):
    def __call__(self, row: Row, is_draft: bool = False) -> None:
        """The next row takes the place of a draft."""


@contextlib.contextmanager
def writer(path: Path | None, overwrite: bool = False) -> Iterator[Write]:
    """Yields a function that writes a row at once, so that an interrupted run keeps what it has measured.

    An existing file is left as it is until there is a row to replace it with.
    """
    if path is None:
        yield lambda row, is_draft=False: None
        return
    existed = path.exists()
    if existed and not overwrite:
        raise UsageError(f"--out {path} exists already: choose another name, or pass --overwrite")
    try:
        file = path.open("ab")
    except OSError as error:
        raise UsageError(f"--out {path} cannot be written: {error.strerror}") from None
    kept_bytes, has_written = 0, False

    def write(row: Row, is_draft: bool = False) -> None:
        nonlocal kept_bytes, has_written
        line = (json.dumps({"format": FORMAT, **row}, allow_nan=False) + "\n").encode()
        if path.is_file():
            file.truncate(kept_bytes)
        elif is_draft:  # A pipe could not take it back.
            return
        file.write(line)
        file.flush()
        has_written = True
        if not is_draft:
            kept_bytes += len(line)

    try:
        yield write
    finally:
        file.close()
        if not existed and not has_written:
            path.unlink()


def read(path: Path) -> list[Row]:
    """The rows of a results file, checked. A last line that an interruption cut short is left out."""
    text = reading.read_text(path, MOST_BYTES)
    head, _, last = text.rpartition("\n")
    if head and not _is_json(last):
        text = head
    rows = []
    for line, row in reading.json_lines(text, str(path)):
        with at(f"{path}, line {line}"):
            if type(row.get("format")) is int and row["format"] > FORMAT:
                raise UsageError(
                    f"it has format {row['format']}, and this release reads up to {FORMAT}: upgrade fusewire"
                )
            result_schema.check(row)
        rows.append(row)
    if not rows:
        raise UsageError(f"{path} holds no results: write some with fusewire bench --out or fusewire compare --out")
    return rows


def _is_json(text: str) -> bool:
    try:
        reading.parse_json(text.strip(), 0, "")
    except UsageError:
        return False
    return True
