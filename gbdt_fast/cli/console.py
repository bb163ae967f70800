"""Print to standard output. User data is never interpreted as markup or control sequences."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gbdt_fast.cli.options import replace_names_with_flags
from gbdt_fast.formatting import escape_unprintable, format_table


def print_lines(*lines: str) -> None:
    """Print each line, with its control characters escaped."""
    for line in lines:
        print(escape_unprintable(line), flush=True)


def print_table(rows: Iterable[Sequence[Any]]) -> None:
    """Print rows in aligned columns."""
    print_lines(*format_table(rows))


def print_note(message: str) -> None:
    """Print a library message as a note, with parameter names replaced by their flags."""
    print_lines(f"Note: {replace_names_with_flags(message)}")


def print_metrics(title: str, metrics: Mapping[str, float], caveat: str = "") -> None:
    """Print a title, a table of metrics and an optional caveat."""
    print_lines(title)
    print_table(metrics.items())
    if caveat:
        print_note(f"{caveat}.")


def print_json(document: Any) -> None:
    """Print standard JSON, in which NaN and infinities become null."""
    with_nulls = json.loads(
        json.dumps(document, default=_to_json_value), parse_constant=lambda _: None
    )
    print(json.dumps(with_nulls, indent=2))


def _to_json_value(value: Any) -> Any:
    """Convert NumPy values to built-in types, functions to their names, and the rest to strings."""
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__name__", str(value))
