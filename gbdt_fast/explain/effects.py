"""Feature importance and partial dependence, by input column."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, DATE, Column
from gbdt_fast.dataset.column_profiler import describe_unused_reason
from gbdt_fast.dataset.derived_features import DatePart
from gbdt_fast.dataset.scan import Chunk
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.task import squeeze_outputs
from gbdt_fast.dataset.tokenization import TokenizedColumn
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.explain.shap import TreeExplainer
from gbdt_fast.formatting import format_value
from gbdt_fast.io.column_names import resolve_column_name
from gbdt_fast.io.column_values import DictionaryArray
from gbdt_fast.prediction import Predictor
from gbdt_fast.setting_types import make_choice_type

_IMPORTANCE_KIND = make_choice_type("gain", "splits", "shap")
_GRID_QUANTILE_RANGE = (0.01, 0.99)
"""The grid of a numeric column spans these quantiles, so that outliers do not stretch it."""


class Dependence(NamedTuple):
    """The partial dependence that `Model.partial_dependence` returns.

    It unpacks as `values, predictions`.

    Attributes:
        values: The grid, as an array of numbers, dates or categories. For two columns, a tuple
            with one such array per column.
        predictions: The mean prediction, or mean probability for a classifier, when every row is
            set to each grid point. The shape is `(n_values,)`, or `(n_values_1, n_values_2)` for
            two columns. A multiclass or multi-output model adds a last axis of outputs. For two
            classes, it is the probability of `Model.positive_class`.
    """

    values: Any
    predictions: Array


def compute_feature_importance(
    model: Predictor, kind: str = "gain", data: Any = None
) -> dict[str, float]:
    """Return the importance of each column in descending order. Gains are normalized to sum 1."""
    if _IMPORTANCE_KIND.validate("kind", kind) == "shap":
        if data is None:
            raise InputError("`kind='shap'` requires `data`, the rows to compute SHAP values for")
        sample = model.sample_rows(data, needs_offset=False)
        importances = compute_mean_absolute_shap(TreeExplainer(model).compute_shap_values(sample))
    else:
        importances = model.schema.compute_column_importance(model.forest, kind)
        if kind == "gain":
            importances /= importances.sum() or 1.0
    return {
        model.schema.names[index]: float(importances[index])
        for index in np.argsort(-importances, kind="stable")
    }


def compute_mean_absolute_shap(shap_values: Array) -> Array:
    """Return each column's mean absolute SHAP value, summed over the outputs.

    `shap_values` has shape (rows, columns + 1, outputs), with the base value last.
    """
    return np.asarray(np.abs(shap_values[:, :-1]).sum(axis=2).mean(axis=0))


def compute_partial_dependence(
    model: Predictor, sample: Chunk, features: Sequence[int], n_points: int
) -> Dependence:
    """Vary one or two features over their sample quantiles or their most frequent categories."""
    schema = model.schema
    rows = sample.features.copy(order="F")
    grids = [_build_grid(schema, sample.features, feature, n_points) for feature in features]
    # Date parts keep each row's value, so that varying a date shows its trend without seasonality.
    dependent_features = [
        (index, derived_feature)
        for index, derived_feature in enumerate(schema.derived_features, len(schema.columns))
        if set(derived_feature.sources) & set(features)
        and not isinstance(derived_feature, DatePart)
    ]
    mean_predictions = []
    for point in itertools.product(*grids):
        rows[:, features] = point
        tokenized_columns = {
            feature: _tokenize_category(schema.columns[feature], int(value))
            for feature, value in zip(features, point, strict=True)
            if feature in schema.text_columns
        }
        for index, derived_feature in dependent_features:
            rows[:, index] = schema.compute_derived_feature(
                derived_feature, rows.T, tokenized_columns
            )
        raw_scores = model.compute_raw_scores(sample._replace(features=rows))
        mean_predictions.append(model.task.loss.link.inverse(raw_scores).mean(axis=0))
    grid_values = [
        decode_feature_values(schema.columns[feature], grid)
        if feature < len(schema.columns)
        else grid
        for feature, grid in zip(features, grids, strict=True)
    ]
    predictions = squeeze_outputs(np.reshape(mean_predictions, (*map(len, grids), -1)))
    return Dependence(grid_values[0] if len(features) == 1 else tuple(grid_values), predictions)


def _tokenize_category(column: Column, code: int) -> TokenizedColumn:
    """Return a single tokenized row that holds the text of one category."""
    strings = DictionaryArray([column.categories[code]], np.zeros(1, np.int64))
    return TokenizedColumn.from_strings(strings)


def _build_grid(schema: Schema, rows: Array, feature: int, n_points: int) -> Array:
    column = schema.columns[schema.get_source_columns(feature)[0]]
    if column.is_pure_text:
        raise InputError(
            f"column {column.name!r} is free text; partial dependence requires a numeric, date or "
            "categorical column"
        )
    values = rows[:, feature]
    values = values[np.isfinite(values)]
    if column.kind == CATEGORY:
        grid = np.arange(min(n_points, len(column.categories)), dtype=np.float64)
    elif feature >= len(schema.columns):  # A date part.
        grid = np.unique(np.floor(values))
    elif len(values):
        quantiles = np.linspace(*_GRID_QUANTILE_RANGE, n_points)
        grid = np.unique(np.quantile(values, quantiles, method="nearest"))
    else:
        grid = np.empty(0)
    if len(grid) == 0:
        description = describe_unused_reason(column.unused_reason)
        reason = f": it is unused ({description})" if description else ""
        raise InputError(f"column {column.name!r} has no values for partial dependence{reason}")
    return grid


def resolve_dependence_features(schema: Schema, columns: Any, cycle: str | None) -> list[int]:
    """Return the feature indices of one or two columns. `cycle` selects a part of the first."""
    references = list(columns) if isinstance(columns, list | tuple) else [columns]
    indices = [
        schema.names.index(resolve_column_name(reference, schema.names, "column"))
        for reference in references
    ]
    if len(indices) not in (1, 2) or len(set(indices)) < len(indices):
        raise InputError(f"`column` must be one column or two different columns; got {columns!r}")
    if cycle is None:
        return indices
    date_part_features = find_date_part_features(schema, indices[0])
    if make_choice_type(*DatePart.LABELS).validate("cycle", cycle) not in date_part_features:
        raise InputError(
            f"`cycle={cycle!r}` is not available: the model has no {cycle} feature for column "
            f"{schema.names[indices[0]]!r}"
        )
    return [date_part_features[cycle], *indices[1:]]


def find_date_part_features(schema: Schema, column_index: int) -> dict[str, int]:
    """Return the feature indices of a date column's parts (month, weekday, ...), by kind."""
    return {
        derived_feature.kind: index
        for index, derived_feature in enumerate(schema.derived_features, len(schema.columns))
        if isinstance(derived_feature, DatePart) and derived_feature.sources == (column_index,)
    }


def decode_feature_values(column: Column, values: Array) -> Array:
    """Convert a column's encoded values back to categories (None if missing), dates or numbers."""
    if column.kind == CATEGORY:
        codes = np.fmax(values, -1).astype(np.int64)
        return np.array([*column.categories, None], object)[codes]
    if column.kind == DATE:
        return np.datetime64(0, "s") + values * np.timedelta64(1, "s")
    return values


def format_feature_values(column: Column, values: Array) -> list[str]:
    """Format the encoded values of a numeric or date column as short strings."""
    if column.kind == DATE:
        return list(np.datetime_as_string(decode_feature_values(column, values), "auto"))
    return [format_value(value, 4) for value in values.tolist()]
