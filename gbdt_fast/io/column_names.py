"""Generate, normalize and resolve column names."""

import collections
import numbers
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_list, format_suggestion
from gbdt_fast.io.column_values import to_canonical_string


def normalize_whitespace(name: str) -> str:
    """Strip `name` and collapse each run of whitespace, including line breaks, to one space."""
    return " ".join(to_canonical_string(name).split())


def normalize_text(text: str) -> str:
    """Return a comparison key that ignores letter case, character width and spacing."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split())


def make_positional_names(count: int) -> list[str]:
    """Return the column names of an array: `x0`, `x1` and so on."""
    return [f"x{index}" for index in range(count)]


def make_unique_names(names: Iterable[Any]) -> list[str]:
    """Name an unnamed third column `column_3`, and rename a second `name` to `name_2`."""
    base_names = [str(name) or f"column_{index + 1}" for index, name in enumerate(names)]
    reserved = set(base_names)
    assigned: set[str] = set()
    unique_names = []
    for name in base_names:
        candidate = name
        suffix = 1
        while candidate in assigned or (suffix > 1 and candidate in reserved):
            suffix += 1
            candidate = f"{name}_{suffix}"
        assigned.add(candidate)
        unique_names.append(candidate)
    return unique_names


def match_names(
    requested: Iterable[str], available: Iterable[str], keys: Sequence[Callable[[str], str]] = ()
) -> dict[str, str]:
    """Map requested names to available names, omitting those that have no match.

    Exact matches come first. The rest are compared by `normalize_whitespace`, each of `keys` and
    `normalize_text` in turn, and match only if the key is unique on both sides.
    """
    unmatched = set(requested)
    unused = set(available)
    matches = {name: name for name in unmatched & unused}
    for key in (normalize_whitespace, *keys, normalize_text):
        unmatched = unmatched - set(matches)
        if not unmatched:
            break
        unused = unused - set(matches.values())
        unused_by_key = _group_by_key(unused, key)
        for key_value, names in _group_by_key(unmatched, key).items():
            if len(names) == len(unused_by_key[key_value]) == 1:
                matches[names[0]] = unused_by_key[key_value][0]
    return matches


def _group_by_key(
    names: Iterable[str], key: Callable[[str], str]
) -> collections.defaultdict[str, list[str]]:
    groups = collections.defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def resolve_column_names(
    references: Iterable[str | int] | None, names: Sequence[str], parameter: str
) -> list[str]:
    """Resolve each reference. `"a,b"` refers to two columns, unless a column has that name."""
    resolved = []
    for reference in references or ():
        if isinstance(reference, str) and reference not in names:
            resolved += [
                resolve_column_name(name, names, parameter) for name in reference.split(",")
            ]
        else:
            resolved.append(resolve_column_name(reference, names, parameter))
    return resolved


def resolve_column_name(reference: str | int, names: Sequence[str], parameter: str) -> str:
    """Resolve a column name or index to one of `names`. `parameter` prefixes the error message."""
    name = str(reference)
    if name in names:
        return name
    if isinstance(reference, numbers.Integral) and -len(names) <= reference < len(names):
        return names[int(reference)]
    if matches := match_names([name], names):
        return matches[name]
    hint = format_suggestion(name, names) or f"; the columns are {format_list(names)}"
    raise InputError(f"{parameter}: there is no column {reference!r}{hint}")
