"""Data drift and prediction drift relative to the training rows. Neither needs labels.

A column's shift is its population stability index (PSI) over the bins of the model's drift profile.
The predictions' shift is the squared change of their mean, in standard deviations, which is the PSI
of two normal distributions with equal variance. Their variances are not compared, because a model
is more confident on its training rows than on any others.
"""

import copy
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, MAX_LOW_CARDINALITY, Column
from gbdt_fast.dataset.drift_profile import DriftHistogram, compute_moments, count_rows_per_bin
from gbdt_fast.dataset.scan import Chunk, TableScan
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.bins import MAX_EDGES, EdgeTables, bin_matrix
from gbdt_fast.engine.binning.feature_matrix import get_dense_column, get_shape
from gbdt_fast.errors import InputError, emit_data_warnings
from gbdt_fast.explain.effects import format_feature_values
from gbdt_fast.formatting import (
    escape_unprintable,
    format_count,
    format_list,
    format_table,
    format_value,
)
from gbdt_fast.io.column_names import resolve_column_names
from gbdt_fast.prediction import Predictor
from gbdt_fast.serialization.integrity import check_integrity
from gbdt_fast.setting_types import COLUMN_LIST, NON_NEGATIVE_FLOAT

DEFAULT_DRIFT_THRESHOLD = 0.25
"""The conventional PSI above which a shift counts as large."""

_FALSE_POSITIVE_RATE = 1e-3
"""Bounds the probability that sampling noise alone gives any nonzero shift."""
_MIN_DESCRIBED_SHIFT = 0.01
_TABLE_TOP_COLUMNS = 20
"""The table lists this many top-ranked columns, and after them only columns that have drifted."""
_MAX_TABLE_COLUMNS = 100

# A column's bins are: missing values, one per interval between its edges, and unseen categories.
_MISSING_BIN = 0
_LAST_VALUE_BIN = -2
_UNSEEN_BIN = -1


@dataclasses.dataclass(frozen=True)
class Shift:
    """The drift of one column, or of the predictions.

    Attributes:
        name: The column name, or `"(predictions)"`.
        shift: The population stability index, minus an upper bound on its sampling noise for
            these row counts. It is at least 0.
        reliance: The column's fraction of the model's total split gain. It is 1 for the
            predictions.
        has_drifted: Whether `shift` exceeds the threshold and `reliance` is positive.
        change: A description of the largest difference from training. It is empty for a column
            whose `shift` is below 0.01.
        missing_share: The fraction of the new rows in which the column is missing.
        training_missing_share: The same fraction for the training rows.
    """

    name: str
    shift: float
    reliance: float
    has_drifted: bool
    change: str
    missing_share: float = 0.0
    training_missing_share: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        """Return the attributes as a JSON-serializable dict."""
        return {
            "name": self.name,
            "shift": self.shift,
            "reliance": self.reliance,
            "has_drifted": self.has_drifted,
            "change": self.change,
            "missing_share": self.missing_share,
            "training_missing_share": self.training_missing_share,
        }


@dataclasses.dataclass(frozen=True, repr=False)
class Drift:
    """The comparison of new rows with the training rows that `Model.drift` returns.

    Printing it shows `verdict` and a table of the largest shifts.

    Attributes:
        has_drifted: Whether the predictions, or any column that the model splits on, have a
            shift above `threshold`.
        rows: The number of new rows.
        threshold: The shift above which a column or the predictions count as drifted.
        predictions: The `Shift` of the predictions, computed without any offset.
        columns: The `Shift` of each compared column, in descending order of `shift * reliance`.
    """

    has_drifted: bool
    rows: int
    threshold: float
    predictions: Shift
    columns: list[Shift]

    @property
    def verdict(self) -> str:
        """One sentence that names what has drifted."""
        drifted = []
        if names := [column.name for column in self.columns if column.has_drifted]:
            drifted.append(format_list(names, 5))
        if self.predictions.has_drifted:
            drifted.append("the predictions")
        context = f"in {format_count(self.rows, 'row')}, at the threshold {self.threshold:g}"
        return f"Drift {context}: {' and '.join(drifted)}." if drifted else f"No drift {context}."

    def table(self) -> list[list[str]]:
        """Format the largest shifts as a table.

        Returns:
            Rows of strings: a header, the predictions, the first 20 columns, and then other
            drifted columns up to a total of 100. The first cell is `"drifted"` or empty.
        """
        listed_columns = [
            column
            for rank, column in enumerate(self.columns)
            if rank < _TABLE_TOP_COLUMNS or column.has_drifted
        ]
        table_rows = [["", "column", "shift", "reliance", "largest change"]]
        for entry in (self.predictions, *listed_columns[:_MAX_TABLE_COLUMNS]):
            status = "drifted" if entry.has_drifted else ""
            reliance = "" if entry is self.predictions else f"{entry.reliance:.1%}"
            table_rows.append([status, entry.name, f"{entry.shift:.2f}", reliance, entry.change])
        return table_rows

    def to_dict(self) -> dict[str, Any]:
        """Convert the result to JSON-serializable types.

        Returns:
            The attributes by name, in the form that `gbdt-fast drift --json` prints.
        """
        return {
            "has_drifted": self.has_drifted,
            "rows": self.rows,
            "threshold": self.threshold,
            "predictions": self.predictions.to_dict(),
            "columns": [column.to_dict() for column in self.columns],
        }

    def __repr__(self) -> str:
        return "\n".join([escape_unprintable(self.verdict), *format_table(self.table())])


class _TrainingProfile(NamedTuple):
    """The contents of a model's drift profile. The dicts are keyed by column index."""

    n_rows: int
    edges_by_column: dict[int, Array]
    counts_by_column: dict[int, Array]
    prediction_moments: Array
    """(2, outputs): the means and the variances."""


def measure_drift(model: Predictor, data: Any, threshold: float, ignore: Any) -> Drift:
    """Compare all the rows of `data` with the model's training rows."""
    threshold = NON_NEGATIVE_FLOAT.validate("threshold", threshold)
    accumulator = DriftAccumulator(model, ignore)
    # Unseen categories and unparsed cells are being measured, so they must not raise or warn.
    options = copy.replace(model.options, on_unknown="ignore")
    scan = copy.replace(model, options=options).open_scan(data)
    for chunk in scan:
        accumulator.add_chunk(chunk)
    emit_data_warnings(scan.warnings)
    return accumulator.compute_drift(scan, threshold)


class DriftAccumulator:
    """Counts new rows in the bins of a model's drift profile, one chunk at a time."""

    def __init__(self, model: Predictor, ignore: Any = None) -> None:
        stored_profile = model.training_summary.drift_profile
        if stored_profile is None:
            raise InputError(
                "the model has no drift profile, because it was imported or saved by version 0.1; "
                "retrain it, or pass it to `train` as `init_model` with `n_estimators=0`"
            )
        references = COLUMN_LIST.validate("ignore", ignore or [])
        ignored_names = set(resolve_column_names(references, model.schema.names, "ignore"))
        self._model = model
        self._profile = _read_profile(stored_profile, model, ignored_names)
        self._edge_tables = EdgeTables(list(self._profile.edges_by_column.values()))
        self._histogram: DriftHistogram | None = None

    def add_chunk(self, chunk: Chunk) -> None:
        """Add the rows of `chunk` to the bin counts and the prediction moments."""
        if get_shape(chunk.features)[0] == 0:
            return
        model = self._model
        features = chunk.features
        for index, tokenized in chunk.tokenized_columns.items():
            if model.schema.columns[index].is_pure_text:  # Free text is compared by its length.
                features = [*features[:index], tokenized.lengths, *features[index + 1 :]]
        column_indices = np.array(list(self._profile.edges_by_column), np.int64)
        bins = bin_matrix(features, column_indices, self._edge_tables, model.options.n_threads)
        raw_scores = model.compute_raw_scores(chunk._replace(offset=None))
        counts = count_rows_per_bin(bins, np.arange(len(column_indices)))
        self._move_unseen_ids_to_missing_bin(counts, chunk)
        histogram = DriftHistogram(
            self._profile.edges_by_column,
            counts,
            compute_moments(model.task.loss.link.inverse(raw_scores)),
        )
        earlier_histograms = [] if self._histogram is None else [self._histogram]
        self._histogram = DriftHistogram.merge([*earlier_histograms, histogram])

    def _move_unseen_ids_to_missing_bin(self, counts: Array, chunk: Chunk) -> None:
        """Update `counts` in place as if unseen IDs were NaN, as unseen categories can be."""
        edges_by_column = self._profile.edges_by_column
        for column_counts, (index, edges) in zip(counts, edges_by_column.items(), strict=True):
            if known_ids := self._model.schema.known_ids.get(index):
                unseen_ids = known_ids.select_unseen(get_dense_column(chunk.features, index))
                np.subtract.at(column_counts, edges.searchsorted(unseen_ids) + 1, 1)
                column_counts[_MISSING_BIN] += len(unseen_ids)

    def compute_drift(self, scan: TableScan, threshold: float = DEFAULT_DRIFT_THRESHOLD) -> Drift:
        """Compare the accumulated rows with training. `scan` must have been read to its end."""
        histogram = self._histogram
        if histogram is None:
            raise InputError("`data` has no rows")
        row_counts, prediction_means, _ = histogram.moments
        n_rows = int(row_counts[0])
        gains = self._model.schema.compute_column_importance(self._model.forest, "gain")
        reliances = gains / (gains.sum() or 1)
        columns = [
            self._compare_column(
                index,
                counts,
                scan.violations.count_unseen_rows(index),
                float(reliances[index]),
                threshold,
            )
            for index, counts in zip(self._profile.edges_by_column, histogram.counts, strict=True)
        ]
        columns.sort(
            key=lambda column: (-column.shift * column.reliance, -column.shift, -column.reliance)
        )
        predictions = self._compare_predictions(prediction_means, n_rows, threshold)
        has_drifted = predictions.has_drifted or any(column.has_drifted for column in columns)
        return Drift(has_drifted, n_rows, threshold, predictions, columns)

    def _compare_column(
        self, index: int, counts: Array, n_unseen: int, reliance: float, threshold: float
    ) -> Shift:
        column = self._model.schema.columns[index]
        edges = self._profile.edges_by_column[index]
        training_counts = self._profile.counts_by_column[index]
        expected, actual = _compute_bin_fractions(column, training_counts, counts, n_unseen)
        if known_ids := self._model.schema.known_ids.get(index):
            # The expected unseen IDs replace known ones throughout the column's range.
            unseen_fraction = min(known_ids.unseen_fraction, actual[_UNSEEN_BIN])
            expected[1:] *= 1 - unseen_fraction / max(1 - expected[_MISSING_BIN], 1e-9)
            expected = expected.clip(0)
            expected[_UNSEEN_BIN] = unseen_fraction
        if column.name in self._model.metadata_columns.get("time", ()):
            # The `time` column is expected to advance, so compare only its missing fraction.
            edges = edges[:0]
            expected = np.array([expected[_MISSING_BIN], 1 - expected[_MISSING_BIN]])
            actual = np.array([actual[_MISSING_BIN], 1 - actual[_MISSING_BIN]])
        n_rows = int(counts.sum())
        # Adding half a row to every bin keeps the logarithm finite for an empty bin.
        smoothing = 0.5 / min(n_rows, self._profile.n_rows)
        psi_terms = (actual - expected) * np.log((actual + smoothing) / (expected + smoothing))
        degrees_of_freedom = len(np.flatnonzero(expected + actual)) - 1
        shift = self._subtract_sampling_noise(psi_terms.sum(), degrees_of_freedom, n_rows)
        change = ""
        if shift >= _MIN_DESCRIBED_SHIFT:
            top_bin = int(np.argmax(psi_terms * (actual > expected)))
            change = (
                f"{actual[top_bin]:.0%} {_describe_bin(column, edges, top_bin)}, "
                f"against {expected[top_bin]:.0%} in training"
            )
        return Shift(
            name=column.name,
            shift=shift,
            reliance=reliance,
            has_drifted=shift > threshold and reliance > 0,
            change=change,
            missing_share=float(actual[_MISSING_BIN]),
            training_missing_share=float(expected[_MISSING_BIN]),
        )

    def _compare_predictions(self, means: Array, n_rows: int, threshold: float) -> Shift:
        """Return the shift of the output whose mean changed most."""
        training_means, training_variances = self._profile.prediction_moments
        # A constant prediction has no variance, but its mean can differ by a rounding error.
        variances = training_variances + (1e-9 * training_means) ** 2
        with np.errstate(all="ignore"):
            output_psis = np.nan_to_num((means - training_means) ** 2 / variances)
        output = int(output_psis.argmax())
        shift = self._subtract_sampling_noise(output_psis[output], 1, n_rows)
        label = f"mean for {self._model.task.output_names[output]}" if len(means) > 1 else "mean"
        change = (
            f"{label} {format_value(float(means[output]), 4)}, "
            f"against {format_value(float(training_means[output]), 4)} in training"
        )
        return Shift("(predictions)", shift, 1.0, shift > threshold, change)

    def _subtract_sampling_noise(self, psi: float, degrees_of_freedom: int, n_rows: int) -> float:
        """Subtract a chi-squared tail bound (Laurent and Massart, 2000) from `psi`.

        The bound has a Bonferroni correction for testing every column and the predictions.
        """
        n_tests = len(self._profile.edges_by_column) + 1
        tail_exponent = math.log(n_tests / _FALSE_POSITIVE_RATE)
        chi_squared_bound = (
            degrees_of_freedom
            + 2 * math.sqrt(degrees_of_freedom * tail_exponent)
            + 2 * tail_exponent
        )
        return max(0.0, float(psi) - chi_squared_bound * (1 / n_rows + 1 / self._profile.n_rows))


def _read_profile(
    stored_profile: Mapping[str, Any], model: Predictor, ignored_names: Collection[str]
) -> _TrainingProfile:
    """Parse and validate the profile, which may come from an untrusted model file."""
    index_by_name = {name: index for index, name in enumerate(model.schema.names)}
    try:
        edges_by_column = {}
        counts_by_column = {}
        for name, entry in stored_profile["columns"].items():
            if name not in ignored_names:
                index = index_by_name[name]
                edges_by_column[index] = np.array(entry["edges"], np.float64).ravel()
                counts_by_column[index] = np.array(entry["counts"], np.float64).ravel()
        moments = np.array([stored_profile["means"], stored_profile["variances"]], np.float64)
        profile = _TrainingProfile(
            stored_profile["rows"], edges_by_column, counts_by_column, moments
        )
        is_valid = _is_valid_profile(profile, model.task.loss.n_outputs)
    except LookupError, TypeError, ValueError, AttributeError:
        is_valid = False
    check_integrity(is_valid, "its drift profile is malformed")
    return profile


def _is_valid_profile(profile: _TrainingProfile, n_outputs: int) -> bool:
    for index, counts in profile.counts_by_column.items():
        n_edges = len(profile.edges_by_column[index])
        if n_edges > MAX_EDGES or len(counts) != n_edges + 2:
            return False
        if not (counts.min() >= 0 and counts.sum() == profile.n_rows):
            return False
    return profile.n_rows > 0 and profile.prediction_moments.shape == (2, n_outputs)


def _compute_bin_fractions(
    column: Column, training_counts: Array, new_counts: Array, n_unseen: int
) -> tuple[Array, Array]:
    """Return the expected and actual fractions per bin, with a last bin for unseen categories."""
    expected = np.append(training_counts, 0.0)
    actual = np.append(new_counts[: len(training_counts)], 0.0)
    if column.has_pooled_code and len(column.categories) <= MAX_LOW_CARDINALITY:
        n_unseen = 0  # The pooled code has a bin of its own, in training too.
    # The encoder gives an unseen category the last code if the column has one for it, or else NaN.
    source_bin = _LAST_VALUE_BIN if column.has_pooled_code else _MISSING_BIN
    # Fewer unseen categories than expected is not drift: known IDs may be scored repeatedly.
    unseen_fraction = min(column.unseen_fraction, n_unseen / actual.sum())
    n_expected_unseen = min(unseen_fraction * expected.sum(), expected[source_bin])
    expected[source_bin] -= n_expected_unseen
    expected[_UNSEEN_BIN] += n_expected_unseen
    actual[source_bin] -= n_unseen
    actual[_UNSEEN_BIN] += n_unseen
    return expected / expected.sum(), np.maximum(actual, 0) / actual.sum()


def _describe_bin(column: Column, edges: Array, bin_index: int) -> str:
    if bin_index == _MISSING_BIN:
        return "missing"
    if bin_index == len(edges) + 2:
        return "unseen categories"
    if len(edges) == 0:
        return "non-missing"
    if column.kind == CATEGORY and not column.is_pure_text:
        code_starts = [0, *np.ceil(edges).astype(int).tolist(), column.n_codes]
        categories = column.code_labels[code_starts[bin_index - 1] : code_starts[bin_index]]
        return f"in {format_list(categories, 2)}"
    unit = " characters" if column.is_pure_text else ""
    bounds = [text + unit for text in format_feature_values(column, edges)]
    if bin_index == 1:
        return f"up to {bounds[0]}"
    if bin_index > len(edges):
        return f"above {bounds[-1]}"
    return f"from {bounds[bin_index - 2]} to {bounds[bin_index - 1]}"
