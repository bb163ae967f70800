"""`gbdt-fast inspect`."""

import os
import zipfile

from gbdt_fast.cli.console import print_json, print_lines, print_table
from gbdt_fast.cli.options import LibraryArguments
from gbdt_fast.cli.summaries import print_column_summary, print_model_summary, print_task_summary
from gbdt_fast.dataset.builder import build_training_dataset
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count
from gbdt_fast.model import Model, load
from gbdt_fast.report.summary import describe_columns, describe_model
from gbdt_fast.serialization.archive import DOCUMENT_NAME
from gbdt_fast.settings import Settings

_MAX_LISTED_IMPORTANCES = 10


def run_inspect(
    arguments: LibraryArguments, paths: list[str], tree_index: int | None, as_json: bool
) -> None:
    """Print a summary of a model file or of data files, or the rules of one tree."""
    if len(paths) == 1 and _is_model_file(paths[0]):
        model = load(paths[0])
        if tree_index is None:
            _inspect_model(model, as_json)
        else:
            print_lines(*model.tree_rules(tree_index).split("\n"))
    elif tree_index is None:
        _inspect_data(paths, Settings.from_arguments(arguments.settings), as_json)
    else:
        raise InputError("--tree requires a model file")


def _is_model_file(path: str) -> bool:
    if path.endswith(".gbdt"):
        return True
    if not (os.path.isfile(path) and zipfile.is_zipfile(path)):
        return False
    with zipfile.ZipFile(path) as archive:
        return DOCUMENT_NAME in archive.namelist()


def _inspect_data(paths: list[str], settings: Settings, as_json: bool) -> None:
    dataset = build_training_dataset(paths, {}, settings)
    columns = describe_columns(dataset.schema, {})
    if as_json:
        print_json({"rows": dataset.n_rows, "columns": columns, "notes": dataset.warnings})
        return
    row_count = format_count(dataset.n_rows, "row")
    print_lines(f"A table of {row_count} and {format_count(len(columns), 'column')}")
    print_column_summary(columns, dataset.warnings, abbreviate=False)


def _inspect_model(model: Model, as_json: bool) -> None:
    description = describe_model(model.predictor)
    if as_json:
        print_json(description)
        return
    if description["rows"]:
        print_lines(f"A model trained on {format_count(description['rows'], 'row')}")
    else:
        print_lines("An imported model")
    print_task_summary(description)
    print_column_summary(description["columns"], description["notes"])
    print_model_summary(model)
    print_lines("Feature importance (fraction of the total gain):")
    importances = list(model.importance().items())[:_MAX_LISTED_IMPORTANCES]
    print_table((name, f"{fraction:.1%}") for name, fraction in importances)
