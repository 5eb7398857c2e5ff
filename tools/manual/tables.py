"""The two forms of table in the manual."""

from collections.abc import Iterable, Sequence

from fusewire.bench.reports import formats
from fusewire.bench.reports.tables import Table


def markdown(title: str, lines: list[dict[str, str]]) -> str:
    """A table of lines that map columns to cells. Columns that are empty throughout are left out."""
    header = [
        name for name in dict.fromkeys(name for line in lines for name in line) if any(x.get(name) for x in lines)
    ]
    return formats.markdown([Table(title, header, [[line.get(name, "") for name in header] for line in lines], [])])


def plain(header: Sequence[str], lines: Iterable[Sequence[str]], alignment: str = "---") -> str:
    """A table without a title, whose cells are Markdown already. The first column is aligned on the left."""
    rule = ["---", *[alignment] * (len(header) - 1)]
    return "".join(f"| {' | '.join(line)} |\n" for line in (header, rule, *lines))
