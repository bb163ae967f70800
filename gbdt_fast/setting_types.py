"""The value types of settings: validation, normalization and parsing from the command line."""

import codecs
import datetime
import json
import math
import numbers
import operator
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_suggestion

SECONDS_PER_UNIT = {"s": 1, "h": 3600, "d": 86_400, "w": 604_800}
"""The unit suffixes of a duration such as "7d"."""


class SettingType(NamedTuple):
    """The values that a setting accepts, and their command-line syntax."""

    description: str
    """Completes the sentence "`name` must be ..."."""
    normalize: Callable[[Any], Any]
    """Converts to built-in types. Raises ValueError, TypeError or LookupError if invalid."""
    from_command_line: Callable[[Any], Any] = str
    metavar: str = "TEXT"
    is_repeatable: bool = False
    """Whether the flag may be repeated, in which case `from_command_line` receives a list."""
    is_boolean: bool = False
    """Whether the setting is a `--name/--no-name` flag pair."""
    choices: tuple[str, ...] = ()

    def validate(self, name: str, value: Any) -> Any:
        """Return the normalized `value`, or raise an `InputError` that names the setting."""
        return self._convert(name, value, self.normalize)

    def parse(self, name: str, argument: Any) -> Any:
        """Parse and validate the command-line `argument` of the setting `name`."""
        return self._convert(
            name, argument, lambda raw: self.normalize(self.from_command_line(raw))
        )

    def _convert(self, name: str, value: Any, converter: Callable[[Any], Any]) -> Any:
        try:
            return converter(value)
        except InputError:
            raise
        except ValueError, TypeError, LookupError:
            suggestion = format_suggestion(value, self.choices) if isinstance(value, str) else ""
            raise InputError(
                f"`{name}` must be {self.description}, not {value!r}{suggestion}"
            ) from None


def make_integer_type(
    minimum: int, maximum: float = math.inf, keyword: str | None = None
) -> SettingType:
    """Return the type of integers in [`minimum`, `maximum`], plus an optional string `keyword`."""

    def normalize(value: Any) -> int | str:
        if isinstance(value, str) and value == keyword:
            return value
        _require(isinstance(value, numbers.Integral) and not isinstance(value, bool))
        _require(minimum <= int(value) <= maximum)
        return int(value)

    if maximum == math.inf:
        description = f"an integer of at least {minimum}"
    else:
        description = f"an integer from {minimum} to {maximum:,}"
    if keyword:
        description += f", or {keyword!r}"
    return SettingType(
        description, normalize, lambda text: text if text == keyword else int(text), "N"
    )


def make_float_type(constraint: str, is_valid: Callable[[float], bool]) -> SettingType:
    """Return the type of finite numbers that satisfy `is_valid`, which `constraint` describes."""

    def normalize(value: Any) -> float:
        _require(isinstance(value, numbers.Real) and not isinstance(value, bool))
        _require(math.isfinite(value) and is_valid(value))
        return float(value)

    return SettingType(f"a number {constraint}", normalize, float, "X")


def make_choice_type(*choices: str) -> SettingType:
    """Return the type that accepts one of the strings in `choices`."""

    def normalize(value: Any) -> Any:
        _require(value in choices)
        return value

    description = "one of " + ", ".join(map(repr, choices))
    return SettingType(description, normalize, metavar="|".join(choices), choices=choices)


def make_scalar_or_list_type(element_type: SettingType) -> SettingType:
    """Return the type that accepts one value of `element_type`, or a non-empty list of them."""

    def normalize(value: Any) -> Any:
        if not _is_collection(value):
            return element_type.normalize(value)
        elements = [element_type.normalize(element) for element in value]
        _require(elements)
        return elements

    def from_command_line(arguments: list[str]) -> Any:
        elements = [element_type.from_command_line(text) for text in _split_on_commas(arguments)]
        return elements if len(elements) > 1 else elements[0]

    return SettingType(
        f"{element_type.description}, or a list of them",
        normalize,
        from_command_line,
        element_type.metavar,
        is_repeatable=True,
        choices=element_type.choices,
    )


def _require(condition: object) -> None:
    """Raise `ValueError` if `condition` is false. `SettingType` supplies the message."""
    if not condition:
        raise ValueError


def _is_collection(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str)


def _to_builtin_scalar(value: Any) -> Any:
    """Unwrap a NumPy scalar. NumPy is not imported, so that `--help` starts quickly."""
    return value.item() if type(value).__module__ == "numpy" else value


def _make_instance_normalizer(*types: type) -> Callable[[Any], Any]:
    """Return a `normalize` function that accepts instances of `types` and their NumPy scalars."""

    def normalize(value: Any) -> Any:
        scalar = _to_builtin_scalar(value)
        _require(isinstance(scalar, types))
        return scalar

    return normalize


def _split_on_commas(arguments: list[str]) -> list[str]:
    return [text.strip() for argument in arguments for text in argument.split(",")]


def _parse_name_or_function(argument: str) -> Any:
    """Import `module:function`, searching the working directory first. Return a name unchanged."""
    if ":" not in argument:
        return argument
    sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(argument)
    except (ImportError, AttributeError) as error:
        raise InputError(f"cannot import {argument!r}: {error}") from None
    finally:
        sys.path.pop(0)


def _parse_mapping(arguments: list[str]) -> Any:
    """Parse `a=1,b=-1`, or a JSON object, which allows commas in keys. "balanced" is a keyword."""
    if arguments == ["balanced"]:
        return "balanced"
    if arguments[0].startswith("{"):
        return json.loads(arguments[0])
    mapping = {}
    for argument in arguments:
        entries = _split_on_commas([argument]) if argument.count("=") > 1 else [argument]
        for entry in entries:
            key, _, value = entry.rpartition("=")
            mapping[key] = float(value)
    return mapping


def _normalize_name_or_function(value: Any) -> Any:
    _require(isinstance(value, str) or callable(value))
    return value


def _normalize_columns(value: Any) -> list[str | int]:
    columns = list(map(_to_builtin_scalar, value if _is_collection(value) else [value]))
    _require(all(type(column) in (str, int) for column in columns))
    return columns


def _normalize_column_groups(value: Any) -> list[list[str | int]]:
    _require(_is_collection(value))
    groups = list(map(_normalize_columns, value))
    _require(all(groups))
    return groups


def _normalize_monotone_constraints(value: Any) -> dict[str | int, int]:
    _require(isinstance(value, Mapping))
    _require(all(sign in (1, 0, -1) for sign in value.values()))
    return {_normalize_columns(column)[0]: int(sign) for column, sign in value.items()}


def _normalize_class_weights(value: Any) -> Any:
    if not isinstance(value, Mapping):
        _require(isinstance(value, str) and value == "balanced")
        return value
    return {
        _to_builtin_scalar(label): NON_NEGATIVE_FLOAT.normalize(weight)
        for label, weight in value.items()
    }


def _normalize_verbosity(value: Any) -> bool:
    """Accept a boolean or another library's integer verbosity level, such as -1."""
    return operator.index(_to_builtin_scalar(value)) > 0


def _normalize_delimiter(value: Any) -> str:
    delimiter = "\t" if value in ("tab", "\\t") else value
    _require(isinstance(delimiter, str) and len(delimiter.encode()) == 1)
    _require(delimiter not in '"\r\n')
    return delimiter


def _normalize_encoding(value: Any) -> str:
    "".encode(value)  # Raises LookupError for a codec that is not a text encoding, such as "hex".
    return codecs.lookup(value).name


def _normalize_n_jobs(value: Any) -> int:
    n_jobs = make_integer_type(-(1 << 16), 1 << 10).normalize(value)
    _require(n_jobs != 0)
    return n_jobs


def _normalize_seed(value: Any) -> int:
    """Accept an integer, or draw one from a NumPy generator, which advances as in scikit-learn."""
    if type(value).__module__.startswith("numpy.random"):
        return int.from_bytes(value.bytes(4))
    return make_integer_type(0, (1 << 32) - 1).normalize(value)


def _normalize_time_gap(value: Any) -> int | str:
    if type(value).__name__ == "timedelta64":
        value = value.astype("timedelta64[us]").item()
    if isinstance(value, datetime.timedelta):
        value = f"{math.ceil(value.total_seconds())}s"
    if isinstance(value, str):
        _require(re.fullmatch(f"[0-9]{{1,12}}[{''.join(SECONDS_PER_UNIT)}]", value))
        return value
    return make_integer_type(0, 1 << 32).normalize(value)


def _normalize_model(value: Any) -> Any:
    # `Model` is in a higher layer, so it is recognized by an attribute.
    _require(isinstance(value, str | os.PathLike) or hasattr(value, "forest"))
    return value


POSITIVE_FLOAT = make_float_type("greater than 0", lambda x: x > 0)
NON_NEGATIVE_FLOAT = make_float_type("of at least 0", lambda x: x >= 0)
POSITIVE_FRACTION = make_float_type("greater than 0 and at most 1", lambda x: 0 < x <= 1)
OPEN_UNIT_INTERVAL = make_float_type("strictly between 0 and 1", lambda x: 0 < x < 1)
BOOLEAN = SettingType("True or False", _make_instance_normalizer(bool), bool, is_boolean=True)
VERBOSITY = BOOLEAN._replace(normalize=_normalize_verbosity)
TIME_GAP = SettingType(
    "a count of distinct time values, a timedelta, or a duration such as '7d' (in s, h, d or w)",
    _normalize_time_gap,
    lambda text: int(text) if text.isdecimal() else text,
    "N|7d",
)
N_JOBS = SettingType("a non-zero integer", _normalize_n_jobs, int, "N")
SEED = SettingType(
    "an integer from 0 to 4,294,967,295, or a NumPy random generator", _normalize_seed, int, "N"
)
NAME_OR_FUNCTION = SettingType(
    "a name or a function",
    _normalize_name_or_function,
    _parse_name_or_function,
    "NAME|MODULE:FUNCTION",
)
CLASS_LABEL = SettingType("a class label", _make_instance_normalizer(str, numbers.Real))
COLUMN_LIST = SettingType(
    "column names or indices", _normalize_columns, list, "COLUMN", is_repeatable=True
)
COLUMN_GROUPS = SettingType(
    "a list of lists of columns",
    _normalize_column_groups,
    lambda arguments: [[argument] for argument in arguments],
    "A,B",
    is_repeatable=True,
)
MONOTONE_CONSTRAINTS = SettingType(
    "a dict from columns to 1 or -1",
    _normalize_monotone_constraints,
    _parse_mapping,
    "COLUMN=1",
    is_repeatable=True,
)
CLASS_WEIGHTS = SettingType(
    "'balanced' or a dict from class labels to weights",
    _normalize_class_weights,
    _parse_mapping,
    "CLASS=X",
    is_repeatable=True,
)
DELIMITER = SettingType("a single character", _normalize_delimiter, metavar="CHAR")
ENCODING = SettingType("the name of a text encoding", _normalize_encoding)
SHEET = SettingType("a sheet name or index", _make_instance_normalizer(str, int))
MODEL = SettingType("a Model or the path of a model file", _normalize_model, metavar="FILE")
