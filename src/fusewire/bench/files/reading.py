"""Text and JSON from files as people save them, within limits."""

import codecs
import json
import re
from pathlib import Path
from typing import Any

from fusewire.bench.errors import UsageError

MOST_CASE_FILE_BYTES = 2**20
MOST_NESTING = 32
# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_STRING_OR_BRACKET = re.compile(r'"(?:[^"\\\n]|\\.)*"?|[\[\]{}]')


def encoding_of(data: bytes) -> str:
    return next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")


def read_bytes(path: Path, most: int, what: str = "") -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(most)
    except OSError as error:
        raise UsageError(f"{what}{path} cannot be read: {error.strerror}") from None


def decode(data: bytes, what: str, is_whole: bool = True) -> str:
    """UTF-8, or UTF-16 or UTF-32 with a byte-order mark, and no guess: every character matters. With Unix line ends."""
    encoding = encoding_of(data)
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=is_whole)
    except UnicodeDecodeError as error:
        raise UsageError(f"{what} is not {encoding} text (at byte {error.start}): save it as UTF-8") from None
    if "\0" in text:
        raise UsageError(f"{what} holds NUL bytes, so it is not UTF-8 text: save it as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, most_bytes: int = MOST_CASE_FILE_BYTES) -> str:
    """The text, with Unix line ends. What matters in these files is ASCII, so Windows' code page is safe to assume."""
    data = read_bytes(path, most_bytes + 1)
    if len(data) > most_bytes:
        raise UsageError(f"{path} is larger than the limit of {most_bytes // 2**20} MiB")
    encoding = encoding_of(data)
    if encoding == "utf-8" and b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise UsageError(f"{path} is not a text file")
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\ufeff", "").replace("\xa0", " ").rstrip("\x1a")


def key(name: str) -> str:
    """A column's or a field's name, whatever its letter case and spacing."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    seen = set()
    for name, _ in pairs:
        if key(name) in seen:
            raise ValueError(f"the key {name!r} stands twice in one object")
        seen.add(key(name))
    return dict(pairs)


def parse_json(text: str, start: int, where: str, first_line: int = 1) -> tuple[Any, int]:
    """The JSON value at `start`, and where it ends."""
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        depth += (token[0] in "[{") - (token[0] in "]}")
        if depth > MOST_NESTING:
            raise UsageError(f"{where}: the JSON is nested deeper than the limit of {MOST_NESTING}")
        if depth <= 0:
            break
    try:
        return json.JSONDecoder(object_pairs_hook=unique_keys).raw_decode(text, start)
    except json.JSONDecodeError as error:
        raise UsageError(f"{where}, line {error.lineno + first_line - 1}: the JSON is broken: {error.msg}") from None
    except ValueError as error:
        raise UsageError(f"{where}, from line {first_line}: {error}") from None


def json_lines(text: str, where: str) -> list[tuple[int, dict[str, Any]]]:
    """Each line's number and object. Lines with no object are a title or notes."""
    found = []
    for number, line in enumerate(text.split("\n"), 1):
        if "{" in line and not line.lstrip().startswith(("#", "//")):
            value, end = parse_json(line, line.index("{"), where, number)
            if "{" in line[end:]:
                raise UsageError(f"{where}, line {number}: a line must hold one JSON object")
            found.append((number, value))
    return found
