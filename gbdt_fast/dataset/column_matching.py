"""Match the columns of a schema to those of an input table, by name or by position."""

from collections.abc import Sequence

from gbdt_fast.dataset.column import UNUSED_METADATA_COPY
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import format_count, format_list, format_suggestion
from gbdt_fast.io.column_names import match_names
from gbdt_fast.io.source import Source


def match_columns(
    schema: Schema, source: Source, non_feature_columns: Sequence[str]
) -> list[str | None]:
    """Return the name in `source` of each column of `schema`, or None for an absent unused column.

    Columns are matched by name if both sides have names, and otherwise by position. A match by
    position never uses the metadata columns in `non_feature_columns`.
    """
    is_libsvm = source.is_file and source.sparse_matrix is not None
    if is_libsvm and not schema.has_names and schema.table_column_names[0] == "x0":
        return _match_libsvm_columns(schema, source)
    normalizers = [_replace_spaces] if schema.has_underscored_names else []
    matches = match_names(schema.table_column_names, source.names, normalizers)
    source_names = list(map(matches.get, schema.names))
    missing_names = [
        column.name
        for column, name in zip(schema.columns, source_names, strict=True)
        if name is None and not column.unused_reason
    ]
    # pandas labels unnamed columns 0, 1, ..., and a model may have those labels as its names.
    if not missing_names and (source.has_names or (schema.has_names and source.names[0] == "0")):
        return source_names
    if source.has_names and schema.has_names:
        suggestion = format_suggestion(missing_names[0], set(source.names) - set(schema.names))
        raise InputError(
            f"the data lacks {format_count(len(missing_names), 'column')} that the model "
            f"needs: {format_list(missing_names)}{suggestion}"
        )
    return _match_columns_by_position(schema, source, non_feature_columns)


def _replace_spaces(name: str) -> str:
    return name.replace(" ", "_")


def _match_columns_by_position(
    schema: Schema, source: Source, non_feature_columns: Sequence[str]
) -> list[str | None]:
    """Match `source` to the whole training table, or else to the model's columns alone."""
    feature_names = [name for name in source.names if name not in non_feature_columns]
    copy_names = {
        column.name for column in schema.columns if column.unused_reason == UNUSED_METADATA_COPY
    }
    for input_names, model_names in (
        (source.names, schema.table_column_names),
        (feature_names, schema.names),
        (source.names, schema.names),
        (feature_names, [name for name in schema.names if name not in copy_names]),
    ):
        if len(input_names) == len(model_names):
            matches = dict(zip(model_names, input_names, strict=True))
            source_names = [None if name in copy_names else matches[name] for name in schema.names]
            if set(source_names).isdisjoint(non_feature_columns):
                return source_names
    raise InputError(
        f"the data has {format_count(len(feature_names), 'column')}, but the model "
        f"takes {len(schema.columns)}; columns are matched by position unless both the data and "
        "the model have column names"
    )


def _match_libsvm_columns(schema: Schema, source: Source) -> list[str | None]:
    """Match a LibSVM file by index. It may lack trailing columns that have no entries."""
    matrix = source.sparse_matrix
    if "label" in schema.table_column_names or (matrix.indices == 0).any():
        return list(schema.names)
    if matrix.shape[1] != len(schema.table_column_names) + 1:
        raise InputError(
            "the model was trained on a matrix, and the LibSVM file does not show whether its "
            "indices start at 0 or 1; pass the matrix from scikit-learn's `load_svmlight_file`"
        )
    one_based_names = dict(zip(schema.table_column_names, source.names[1:], strict=False))
    return list(map(one_based_names.get, schema.names))
