"""Generate command-line flags from the declarations of the settings and metadata columns."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import typer

from gbdt_fast.errors import InputError
from gbdt_fast.metadata_columns import (
    METADATA_COLUMN_SPECS,
    MetadataType,
    MetadataUsage,
    get_metadata_names,
)
from gbdt_fast.settings import SETTING_SPECS, SettingGroup, get_setting_names

_NAMES_WITH_FLAGS = frozenset(
    {*SETTING_SPECS, *METADATA_COLUMN_SPECS, "valid", "rounds", "coverage"}
)


class LibraryArguments(NamedTuple):
    """The parsed metadata columns and settings of a command line, by their Python names."""

    metadata_columns: dict[str, Any]
    settings: dict[str, Any]

    def to_keywords(self, **other_keywords: Any) -> dict[str, Any]:
        """Return the metadata columns, the settings and `other_keywords` as one dict."""
        return self.metadata_columns | self.settings | other_keywords


class CommandWithLossList(typer.core.TyperCommand):
    """A command whose help lists the losses and metrics. Their slow import happens only then."""

    def format_epilog(self, _: Any, formatter: Any) -> None:
        from gbdt_fast.objectives.losses import LOSSES
        from gbdt_fast.objectives.metrics import METRICS

        for title, names in (("Losses", LOSSES), ("Metrics", METRICS)):
            with formatter.section(title):
                formatter.write_text(", ".join(names))


def to_flag(name: str) -> str:
    """Convert a parameter name such as `max_leaves` to its flag, `--max-leaves`."""
    return "--" + name.replace("_", "-")


def replace_names_with_flags(message: str) -> str:
    """Replace each backquoted parameter name in `message`, and any =True or =False, with a flag."""

    def replace_match(match: re.Match[str]) -> str:
        name, value = match.groups()
        if name not in _NAMES_WITH_FLAGS:
            return match[0]
        return to_flag(f"no_{name}" if value == "False" else name)

    return re.sub(r"`(\w+)`(?:=(True|False))?", replace_match, message)


def add_library_flags(
    *groups: SettingGroup, metadata_usages: tuple[MetadataUsage, ...] = ()
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return a decorator that adds flags for setting `groups` and metadata columns to a command.

    The command receives their values as a `LibraryArguments`, in its parameter `arguments`.
    """
    setting_names = get_setting_names(*groups)
    metadata_names = [
        name for name in get_metadata_names(*metadata_usages) if METADATA_COLUMN_SPECS[name].help
    ]

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def wrapper(**values: Any) -> Any:
            metadata_columns = {
                name: _parse_metadata_columns(name, column_names)
                for name in metadata_names
                if (column_names := values.pop(name))
            }
            settings = {
                name: SETTING_SPECS[name].value_type.parse(name, value)
                for name in setting_names
                if (value := values.pop(name)) is not None
            }
            return command(arguments=LibraryArguments(metadata_columns, settings), **values)

        # Typer builds the flags from the signature and the annotations.
        declared_parameters = dict(inspect.signature(command).parameters)
        del declared_parameters["arguments"]
        parameters = [
            *declared_parameters.values(),
            *map(_make_metadata_parameter, metadata_names),
            *map(_make_setting_parameter, setting_names),
        ]
        wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return wrapper

    return decorate


def _parse_metadata_columns(name: str, column_names: list[str]) -> str | list[str]:
    value_type = METADATA_COLUMN_SPECS[name].value_type
    if value_type == MetadataType.TIME:
        return column_names
    if len(column_names) == 1:
        return column_names[0]
    if value_type != MetadataType.LABEL:
        raise InputError(f"`{name}` takes one column; got {len(column_names)}")
    return column_names


def _make_parameter(name: str, annotation: Any, option: Any) -> inspect.Parameter:
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[annotation | None, option],
    )


def _make_metadata_parameter(name: str) -> inspect.Parameter:
    option = typer.Option(
        to_flag(name),
        help=METADATA_COLUMN_SPECS[name].help,
        metavar="COLUMN",
        rich_help_panel="Metadata columns",
    )
    return _make_parameter(name, list[str], option)


def _make_setting_parameter(name: str) -> inspect.Parameter:
    spec = SETTING_SPECS[name]
    annotation: Any
    if spec.value_type.is_boolean:
        declaration = f"{to_flag(name)}/{to_flag(f'no_{name}')}"
        metavar = None
        annotation = bool
    else:
        declaration = to_flag(name)
        metavar = spec.value_type.metavar
        annotation = list[str] if spec.value_type.is_repeatable else str
    option = typer.Option(
        declaration,
        help=replace_names_with_flags(spec.help),
        metavar=metavar,
        rich_help_panel=spec.group,
        show_default=False,
    )
    return _make_parameter(name, annotation, option)
