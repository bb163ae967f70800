"""SHAP values together with the input values: per-row reason codes, and `shap.Explanation`."""

from typing import Any

import numpy as np
import polars as pl

from gbdt_fast.dataset.column import NUMBER
from gbdt_fast.dataset.scan import Chunk, TableScan
from gbdt_fast.dataset.task import squeeze_outputs
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.feature_matrix import to_array
from gbdt_fast.errors import emit_data_warnings, require_extra
from gbdt_fast.explain.shap import TreeExplainer
from gbdt_fast.io.column_values import take_values, to_canonical_string
from gbdt_fast.io.polars_series import to_polars_series, validate_not_forked
from gbdt_fast.metadata_columns import MetadataUsage
from gbdt_fast.prediction import Predictor
from gbdt_fast.setting_types import make_choice_type, make_integer_type

_RANKING_KEY_BY_DIRECTION: dict[str, np.ufunc] = {
    "both": np.abs,
    "up": np.positive,
    "down": np.negative,
}
"""Maps a SHAP value to its ranking key. Only a column with a positive key is a reason."""


def compute_reasons(
    model: Predictor, explainer: TreeExplainer, data: Any, top: int, direction: str, output: Any
) -> pl.DataFrame:
    """Validate the arguments of `Model.reasons`, and return the `top` columns of every row."""
    top = make_integer_type(1).validate("top", top)
    direction = make_choice_type(*_RANKING_KEY_BY_DIRECTION).validate("direction", direction)
    output_index = None
    if output is not None:
        names = model.task.output_names
        name = make_choice_type(*names).validate("output", to_canonical_string(output))
        output_index = names.index(name)
    scan = model.open_scan(data, MetadataUsage.PREDICTION)
    frames = [
        build_reasons_frame(
            model, scan, chunk, explainer.compute_shap_values(chunk), top, direction, output_index
        )
        for chunk in scan
    ]
    emit_data_warnings(scan.warnings)
    return pl.concat(frames)


def build_reasons_frame(
    model: Predictor,
    scan: TableScan,
    chunk: Chunk,
    shap_values: Array,
    top: int,
    direction: str = "both",
    output_index: int | None = None,
) -> pl.DataFrame:
    """Return the name, input value and SHAP value of the `top` columns of each row of `chunk`.

    `shap_values` has shape (rows, columns + 1, outputs), with the base value last.
    """
    validate_not_forked()
    n_rows, _, n_outputs = shap_values.shape
    rows = np.arange(n_rows)
    outputs = _select_outputs(model, shap_values, output_index)
    frame_columns = {}
    if n_outputs > 1:
        frame_columns["reasons_for"] = pl.Series(model.task.output_names).gather(outputs)
    output_shap_values = shap_values[rows, :-1, outputs]
    ranking_keys = _RANKING_KEY_BY_DIRECTION[direction](output_shap_values)
    top_columns = _find_top_columns(ranking_keys, top)
    names = pl.Series(model.schema.names)
    input_values = _format_selected_values(scan, chunk, top_columns)
    for rank, column_indices in enumerate(top_columns):
        prefix = f"reason_{rank + 1}"
        reason_columns = {
            prefix: names.gather(column_indices),
            f"{prefix}_value": input_values.slice(rank * n_rows, n_rows),
            f"{prefix}_shap": pl.Series(output_shap_values[rows, column_indices]),
        }
        null_rows = np.flatnonzero(ranking_keys[rows, column_indices] <= 0)
        for name, series in reason_columns.items():
            frame_columns[name] = series.scatter(null_rows, None) if len(null_rows) else series
    return pl.DataFrame(frame_columns)


def _select_outputs(model: Predictor, shap_values: Array, output_index: int | None) -> Array:
    """Return the output to explain for each row.

    The default is the output with the highest raw score for a classifier. Otherwise it is the
    first target, or the middle quantile.
    """
    n_rows, _, n_outputs = shap_values.shape
    if output_index is not None:
        return np.full(n_rows, output_index)
    if n_outputs > 1 and model.task.is_classification:
        return shap_values.sum(axis=1).argmax(axis=1)
    return np.full(n_rows, 0 if model.target.target_columns else n_outputs // 2)


def _find_top_columns(ranking_keys: Array, top: int) -> Array:
    """Return the column indices of each row's largest keys, of shape (ranks, rows).

    For a small `top`, repeated argmax is faster than sorting a wide row.
    """
    n_rows, n_columns = ranking_keys.shape
    remaining_keys = ranking_keys.copy()
    top_columns = np.empty((min(top, n_columns), n_rows), np.int64)
    for column_indices in top_columns:
        remaining_keys.argmax(axis=1, out=column_indices)
        remaining_keys[np.arange(n_rows), column_indices] = -np.inf
    return top_columns


def _format_selected_values(scan: TableScan, chunk: Chunk, column_indices: Array) -> pl.Series:
    """Format the input values that `column_indices`, of shape (ranks, rows), selects.

    The result is flattened in C order. Each distinct column is formatted in one call.
    """
    n_rows = column_indices.shape[1]
    order = np.argsort(column_indices, axis=None, kind="stable")
    distinct_columns, group_starts = np.unique(column_indices.ravel()[order], return_index=True)
    groups = np.split(order, group_starts[1:])
    formatted_groups = [pl.Series(dtype=pl.String)]
    for column_index, flat_indices in zip(distinct_columns.tolist(), groups, strict=False):
        formatted_groups.append(_format_column(scan, chunk, column_index, flat_indices % n_rows))
    inverse_order = np.empty_like(order)
    inverse_order[order] = np.arange(len(order))
    return pl.concat(formatted_groups).gather(inverse_order)


def _format_column(
    scan: TableScan, chunk: Chunk, column_index: int, rows: Array | slice
) -> pl.Series:
    """Format input values as strings. A cell that could not be parsed keeps its original text."""
    validate_not_forked()
    values, unparsed_cells = scan.get_raw_column(chunk, column_index)
    series = to_polars_series("", take_values(values, rows))
    if series.dtype.is_temporal():
        strings = series.dt.to_string("iso")
        strings = strings.str.strip_suffix(".000000").str.strip_suffix(" 00:00:00")
    elif series.dtype.is_float():
        strings = series.cast(pl.String).str.strip_suffix(".0")
    else:
        strings = series.cast(pl.String)
    if unparsed_cells is None:
        return strings
    return strings.fill_null(to_polars_series("", unparsed_cells.take(rows)))


def build_shap_explanation(model: Predictor, explainer: TreeExplainer, data: Any) -> Any:
    """Return a `shap.Explanation`: `data` has the encoded values, `display_data` the input ones."""
    with require_extra("shap"):
        import shap
    scan = model.open_scan(data, MetadataUsage.PREDICTION)
    columns = model.schema.columns
    non_numeric_indices = [index for index, column in enumerate(columns) if column.kind != NUMBER]
    chunk_results = []
    for chunk in scan:
        encoded_values = to_array(chunk.features)[:, : len(columns)]
        display_values = encoded_values.astype(object) if non_numeric_indices else encoded_values
        for index in non_numeric_indices:
            strings = _format_column(scan, chunk, index, slice(None))
            display_values[:, index] = strings.fill_null("missing")
        chunk_results.append((explainer.compute_shap_values(chunk), encoded_values, display_values))
    emit_data_warnings(scan.warnings)
    shap_values, encoded_values, display_values = map(
        np.concatenate, zip(*chunk_results, strict=True)
    )
    return shap.Explanation(
        squeeze_outputs(shap_values[:, :-1]),
        base_values=squeeze_outputs(shap_values[:, -1]),
        data=encoded_values,
        display_data=display_values if non_numeric_indices else None,
        feature_names=list(model.schema.names),
        output_names=model.task.output_names if shap_values.shape[2] > 1 else None,
    )
