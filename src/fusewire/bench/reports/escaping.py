"""Keeping names from users' files plain text, wherever they are shown."""

import html
import re


def printable(text: str) -> str:
    """Control characters, which a terminal would obey, as escapes."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def for_html(text: str) -> str:
    return html.escape(printable(text))


def for_markdown(text: str) -> str:
    """Marks that could start emphasis, code, a link, a tag, a mention or a new cell."""
    return re.sub(r"[\\`*\[\]<>|&~#$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", r"\\\g<0>", printable(text))


def for_csv(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(r"[+-][\d.]+%", text)
    return "'" * is_formula + printable(text)
