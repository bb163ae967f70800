"""Format values, lists and tables for messages and console output.

Rich is imported on first use, because every entry point imports this module.
"""

import difflib
import io
import math
import sys
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import RenderableType

_UNLIMITED_WIDTH = sys.maxsize
_UNPRINTABLE_CATEGORIES = ("Cc", "Cf", "Zl", "Zp")
"""The Unicode categories of control and format characters, and line and paragraph separators."""


def find_closest_match(
    name: str, choices: Iterable[str], min_similarity: float = 0.6
) -> str | None:
    """Return the choice most similar to `name`, ignoring case, or None if none is close enough."""
    choice_by_folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(name.casefold(), choice_by_folded, 1, min_similarity)
    return choice_by_folded[matches[0]] if matches else None


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a "; did you mean ...?" suffix for an error message, or "" if no choice is close."""
    match = find_closest_match(name, choices)
    return f"; did you mean {match!r}?" if match is not None else ""


def format_count(count: int, noun: str) -> str:
    """Format a count with a singular or plural noun: "1 row", "1,200 rows"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def format_list(values: Sequence[Any], max_items: int = 10) -> str:
    """Join the `repr` of the first `max_items` values, and count the omitted ones."""
    suffix = f", and {len(values) - max_items:,} more" if len(values) > max_items else ""
    return ", ".join(map(repr, values[:max_items])) + suffix


def format_value(value: Any, digits: int = 5) -> str:
    """Format a value for display, with thousands separators and `digits` significant digits."""
    if not isinstance(value, float):
        return f"{value:,}" if type(value) is int else str(value)
    if math.isnan(value):
        return "undefined"
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{value:.{digits}g}"


def escape_unprintable(text: str) -> str:
    """Backslash-escape control characters, and characters that standard output cannot encode."""
    escaped = "".join(
        ascii(char)[1:-1] if unicodedata.category(char) in _UNPRINTABLE_CATEGORIES else char
        for char in text
    )
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return escaped.encode(encoding, "backslashreplace").decode(encoding)


def format_table(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Lay out rows as lines of indented, aligned columns. Cells are escaped and never markup."""
    from rich.table import Table
    from rich.text import Text

    lines = [[escape_unprintable(format_value(value)) for value in row] for row in rows]
    if not lines:
        return []
    # Rich has a high cost per cell, so each column is rendered as one multi-line cell.
    table = Table.grid(padding=(0, 0, 0, 2), collapse_padding=False, pad_edge=True)
    table.add_row(*(Text("\n".join(column), no_wrap=True) for column in zip(*lines, strict=True)))
    return render_plain_lines(table)


def render_plain_lines(
    renderable: RenderableType, max_width: int | None = None, encoding: str = "utf-8"
) -> list[str]:
    """Render a Rich object to lines without escape sequences or trailing whitespace.

    The caller writes the lines itself: a Rich console exits the process on a broken pipe, and
    bypasses its stream in a notebook. Unless `encoding` is a UTF encoding, Rich draws in ASCII.
    """
    from rich.console import Console

    console = Console(
        file=io.StringIO(),
        width=max_width or _UNLIMITED_WIDTH,
        color_system=None,
        force_terminal=False,
        force_jupyter=False,
        legacy_windows=False,
    )
    options = console.options
    options.encoding = encoding.lower()
    lines = console.render_lines(renderable, options, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]
