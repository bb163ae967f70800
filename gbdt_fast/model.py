"""The trained `Model`, and the functions that load or import one."""

import copy
import dataclasses
import functools
import io
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.task import squeeze_outputs
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.errors import InputError, merge_data_warnings
from gbdt_fast.explain import effects, rules
from gbdt_fast.explain.interventional import InterventionalExplainer
from gbdt_fast.explain.shap import TreeExplainer
from gbdt_fast.feature_engineering.feature_table import build_feature_table, copy_features
from gbdt_fast.formatting import format_count
from gbdt_fast.metadata_columns import MetadataUsage
from gbdt_fast.prediction import PredictionOptions, Predictor
from gbdt_fast.report import summary
from gbdt_fast.report.drift import DEFAULT_DRIFT_THRESHOLD, Drift, measure_drift
from gbdt_fast.serialization import json_export, lightgbm_export, model_file
from gbdt_fast.serialization.atomic_write import write_bytes_atomically
from gbdt_fast.serialization.model_import import import_external_model
from gbdt_fast.setting_types import BOOLEAN, make_integer_type
from gbdt_fast.settings import SETTING_SPECS
from gbdt_fast.training_summary import ValidationResult

if TYPE_CHECKING:
    import polars as pl

    from gbdt_fast.explain.interactions import InteractionExplainer
    from gbdt_fast.report.rendering import Report

SKOPS_TYPES = [
    "gbdt_fast.model.Model",
    "gbdt_fast.estimators.GBDTClassifier",
    "gbdt_fast.estimators.GBDTRanker",
    "gbdt_fast.estimators.GBDTRegressor",
    "gbdt_fast.estimators.GBDTSurvival",
]
"""The type names to pass as `trusted` to skops, or as `skops_trusted_types` to MLflow."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A trained gradient-boosted tree model, with the preprocessing of its input columns.

    `train`, `load` and `import_model` create models. A model is immutable, thread-safe and
    picklable, and it stores no training rows.

    **Input data.** A `data` argument accepts file paths or a glob; a pandas, Polars or Arrow
    frame; a NumPy array; a SciPy sparse matrix; a dict for one row; or a list of dicts. Columns
    are matched by name, or by position if the model or the data has no names.

    **Prediction options.** Every method that takes `data` also takes these keyword arguments:

    | Option | Meaning |
    |---|---|
    | `offset`, `exposure` | A column name, array or scalar. By default the training column. |
    | `rounds` | Use only the first `rounds` boosting rounds. |
    | `threshold` | The decision threshold of a binary or multi-label classifier. |
    | `on_unknown` | `"warn"`, `"error"` or `"ignore"`. By default as in training. |
    | `n_jobs` | The number of threads. |
    | `delimiter`, `encoding`, `header`, `decimal`, `date_order`, `sheet` | File parsing. |

    **Errors.** These methods raise `InputError` if `data` is malformed or lacks a column, offset
    or exposure that the model needs, or if an option is invalid. Unseen categories, unparsed cells
    and newly empty columns emit a `DataWarning`, or raise `InputError` with `on_unknown="error"`.
    That option also rejects any missing value in a column that had none in training.
    """

    predictor: Predictor

    @property
    def schema(self) -> Schema:
        """The input columns and the derived features. This is internal API."""
        return self.predictor.schema

    @property
    def forest(self) -> Forest:
        """The trees. This is internal API; `trees_frame` is the public view."""
        return self.predictor.forest

    @property
    def task(self) -> str:
        """The learning task: `"regression"`, `"classification"`, `"ranking"` or `"survival"`."""
        return self.predictor.target.task

    @property
    def loss(self) -> str:
        """The name of the loss function that training minimized, such as `"log_loss"`."""
        return self.predictor.task.loss.name

    @property
    def columns(self) -> list[str]:
        """The input column names, in the order of array inputs and of SHAP values."""
        return list(self.schema.names)

    @property
    def classes(self) -> Array | None:
        """The class labels in the order of `predict_proba`, or None if this is not a classifier.

        For multi-label classification the shape is (n_targets, 2).
        """
        if not self.predictor.task.is_classification:
            return None
        return self.predictor.target.classes.copy()

    @property
    def positive_class(self) -> Any:
        """The label whose log-odds is the raw score of a binary classifier, or else None."""
        return self.predictor.target.positive_class

    @property
    def n_rounds(self) -> int:
        """The number of boosting rounds. Each has one tree per output, or one for all outputs."""
        return self.forest.n_rounds

    @property
    def settings(self) -> dict[str, Any]:
        """A copy of all settings by name, including the hyperparameters that AutoML chose.

        Pass them to `train` as keyword arguments to retrain.
        """
        settings = self.predictor.settings
        return {name: copy.deepcopy(getattr(settings, name)) for name in SETTING_SPECS}

    @property
    def history(self) -> dict[str, list[float]]:
        """The learning curves: the value of each metric after each boosting round.

        The keys are `valid_METRIC`, or `NAME_METRIC` for a named validation set, and
        `train_METRIC`, which is measured on a sample of the training rows.
        """
        return copy.deepcopy(self.predictor.training_summary.history)

    @property
    def validation(self) -> ValidationResult:
        """The validation results, or an empty dict if training had no validation rows.

        The keys are `metrics` (values by name), `rows` (the row count), `split` (a description of
        those rows) and, where they apply, `sets` (the metrics of each named validation set) and
        `caveat` (why the metrics may be optimistic).
        """
        return copy.deepcopy(self.predictor.training_summary.validation)

    def predict(self, data: Any, **options: Any) -> Array:
        """Predict a class label or a value for each row.

        Args:
            data: The input rows, in any format that `Model` accepts.
            **options: The prediction options that `Model` lists.

        Returns:
            An array of shape (n_rows,), or (n_rows, n_outputs) for several targets or quantiles.
                A classifier returns the original labels, and a ranker returns ranking scores. A
                survival model returns the relative hazard (`cox`) or the median time (`aft`).

        Raises:
            InputError: If `data` does not match the model, or an option is invalid.
        """
        predictor = self._get_predictor(options)
        raw_scores = predictor.map_chunks(predictor.compute_raw_scores, data)
        return predictor.task.to_predictions(raw_scores)

    def predict_proba(self, data: Any, **options: Any) -> Array:
        """Predict class probabilities.

        Args:
            data: The input rows, in any format that `Model` accepts.
            **options: The prediction options that `Model` lists.

        Returns:
            An array of shape (n_rows, n_classes), in the order of `classes`. For multi-label
                classification, the probability of each target's positive class, of shape
                (n_rows, n_targets).

        Raises:
            InputError: If the model is not a classifier, or `data` or an option is invalid.
        """
        predictor = self._get_predictor(options)
        raw_scores = predictor.map_chunks(predictor.compute_raw_scores, data)
        return predictor.task.to_probabilities(raw_scores)

    def predict_raw(self, data: Any, **options: Any) -> Array:
        """Predict raw scores (margins): the model output before the inverse link function.

        Args:
            data: The input rows, in any format that `Model` accepts.
            **options: The prediction options that `Model` lists.

        Returns:
            An array of shape (n_rows,) or (n_rows, n_outputs) that includes any offset. For binary
                classification it is the log-odds of `positive_class`.

        Raises:
            InputError: If `data` does not match the model, or an option is invalid.
        """
        predictor = self._get_predictor(options)
        return squeeze_outputs(predictor.map_chunks(predictor.compute_raw_scores, data))

    def predict_interval(self, data: Any, coverage: float = 0.9, **options: Any) -> Array:
        """Predict conformal prediction intervals, for a model trained with `intervals=True`.

        Args:
            data: The input rows, in any format that `Model` accepts.
            coverage: The expected fraction of new rows whose target is inside the interval,
                strictly between 0 and 1.
            **options: The prediction options that `Model` lists.

        Returns:
            The lower and upper bounds, of shape (n_rows, 2).

        Raises:
            InputError: If the model was trained without `intervals=True` or has too few
                calibration rows for `coverage`, or `data` or an option is invalid.
        """
        predictor = self._get_predictor(options)
        return predictor.map_chunks(predictor.make_interval_function(coverage), data)

    def predict_survival(self, data: Any, times: Any, **options: Any) -> Array:
        """Predict survival curves: the probability that no event occurs up to each time.

        Args:
            data: The input rows, in any format that `Model` accepts.
            times: A non-negative time or a list of them, in the unit of the training durations.
            **options: The prediction options that `Model` lists, except `rounds`.

        Returns:
            Survival probabilities of shape (n_rows, n_times).

        Raises:
            InputError: If this is not a survival model, `rounds` is passed, or `data`, `times` or
                an option is invalid.
        """
        if options.get("rounds") is not None:
            raise InputError(
                "`rounds` does not apply to `predict_survival`: the baseline hazard was estimated "
                "with all rounds"
            )
        predictor = self._get_predictor(options)
        return predictor.map_chunks(predictor.make_survival_function(times), data)

    def predict_leaves(self, data: Any, **options: Any) -> Array:
        """Return the leaf index of each row in each tree.

        Args:
            data: The input rows. It needs no offset or exposure.
            **options: The prediction options that `Model` lists.

        Returns:
            An integer array of shape (n_rows, n_trees). The values are node indices within each
                tree, as in the `node` column of `trees_frame`.

        Raises:
            InputError: If `data` does not match the model, or an option is invalid.
        """
        predictor = self._get_predictor(options)
        return predictor.map_chunks(predictor.compute_leaf_indices, data, needs_offset=False)

    def transform(self, data: Any, **options: Any) -> Any:
        """Compute the features that the trees split on.

        Args:
            data: The input rows. It needs no offset or exposure.
            **options: The prediction options that `Model` lists.

        Returns:
            A Polars frame of floats, with `columns` and then the derived features, such as date
                parts and target encodings. A category is its code, a date is in seconds since 1970,
                and a missing value or an unused column is NaN. Sparse `data` gives a sparse matrix.

        Raises:
            InputError: If `data` does not match the model, or an option is invalid.
        """
        features = self._get_predictor(options).map_chunks(copy_features, data, needs_offset=False)
        return build_feature_table(self.schema, features)

    @merge_data_warnings()
    def refit(self, data: Any, target: Any = None, **metadata_and_settings: Any) -> Model:
        """Train the same features, ensemble members and rounds on other rows, with no search.

        Categories, bin edges, encodings, the trend, the trees and any intervals are learned from
        `data` alone. On the original rows, the result has the same trees as this model.

        Args:
            data: The new training rows, with the model's columns.
            target: A column name or an array. By default the training target's column.
            **metadata_and_settings: The metadata columns that training had, which default to their
                names in training; the file parsing settings, `on_unknown`, `n_jobs` and `verbose`;
                and `loss`, for a loaded model that was trained with a custom loss.

        Returns:
            A new model. Its `validation` is empty, unless the original was stopped early on a
                holdout, which is then drawn again.

        Raises:
            InputError: If the model was imported, continued from `init_model`, trained on a cluster
                or saved before version 0.3; if `data` lacks a column or has other classes; or if an
                argument is invalid.
        """
        from gbdt_fast.refitting import refit_predictor

        arguments = {"target": target, **metadata_and_settings}
        return Model(refit_predictor(self.predictor, data, arguments))

    def evaluate(self, data: Any, target: Any = None, **options: Any) -> dict[str, float]:
        """Compute the evaluation metrics of the model's task on labeled data.

        Args:
            data: The input rows, in any format that `Model` accepts.
            target: A column name or an array, or a list of names or a 2-D array for several
                targets. By default the training target's column.
            **options: The prediction options that `Model` lists, and the metadata arguments
                `weight`, `event` and `query`, which default to their training columns.

        Returns:
            The metrics by name. With several targets, each metric has the mean over the targets
                and one entry per target, such as `"rmse (price)"`.

        Raises:
            InputError: If the target is missing or invalid, `data` has no rows or does not match
                the model, or an option is invalid.
        """
        predictor = self.predictor.with_options(
            {"target": target, **options}, MetadataUsage.EVALUATION
        )
        return predictor.score_labeled_data(data).compute_metrics()

    def shap_values(
        self, data: Any, *, background: Any = None, **options: Any
    ) -> tuple[Array, Array]:
        """Compute SHAP values: the contribution of each input column to each raw score.

        Args:
            data: The input rows, in any format that `Model` accepts.
            background: A reference population, in any format that `Model` accepts. If it is set,
                the values are interventional SHAP values relative to its mean raw score, and their
                cost is proportional to its rows, of which at most 2,000 are sampled. By default
                the values are path-dependent, and relative to the training rows.
            **options: The prediction options that `Model` lists.

        Returns:
            values: The SHAP values, of shape (n_rows, n_columns), with a last axis of n_outputs if
                the model has several outputs.
            base: The base values, including any offset, of shape (n_rows,) or (n_rows, n_outputs).
                `values.sum(axis=1) + base` equals the raw score.

        Raises:
            InputError: If `data` does not match the model, or an option is invalid.
        """
        predictor, explainer = self._get_predictor_and_explainer(options, background)
        contributions = predictor.map_chunks(explainer.compute_shap_values, data)
        return squeeze_outputs(contributions[:, :-1]), squeeze_outputs(contributions[:, -1])

    def explain(self, data: Any, *, background: Any = None, **options: Any) -> Any:
        """Compute SHAP values as a `shap.Explanation`, for the plots of the shap package.

        Args:
            data: The input rows, in any format that `Model` accepts.
            background: A reference population, as in `shap_values`.
            **options: The prediction options that `Model` lists.

        Returns:
            A `shap.Explanation` with the results of `shap_values` and the feature values.

        Raises:
            ImportError: If the `shap` extra is not installed.
            InputError: If `data` does not match the model, or an option is invalid.
        """
        from gbdt_fast.explain.reasons import build_shap_explanation

        predictor, explainer = self._get_predictor_and_explainer(options, background)
        return build_shap_explanation(predictor, explainer, data)

    def reasons(
        self,
        data: Any,
        top: int = 4,
        direction: str = "both",
        output: Any = None,
        *,
        background: Any = None,
        **options: Any,
    ) -> "pl.DataFrame":
        """Return reason codes: the columns with the largest SHAP values in each row.

        Args:
            data: The input rows, in any format that `Model` accepts.
            top: The number of reasons per row.
            direction: `"both"` ranks by absolute SHAP value. `"up"` and `"down"` keep only the
                columns that increase or decrease the raw score.
            output: The class, target or quantile to explain. By default the most probable class,
                the first target or the middle quantile.
            background: A reference population, as in `shap_values`.
            **options: The prediction options that `Model` lists.

        Returns:
            A Polars frame with one row per input row. For each rank N it has `reason_N` (the
                column name), `reason_N_value` (the cell, as text) and `reason_N_shap`. With
                several outputs, `reasons_for` names the output that is explained.

        Raises:
            InputError: If `data` does not match the model, or another argument is invalid.
        """
        from gbdt_fast.explain.reasons import compute_reasons

        predictor, explainer = self._get_predictor_and_explainer(options, background)
        return compute_reasons(predictor, explainer, data, top, direction, output)

    def shap_interactions(self, data: Any, **options: Any) -> Array:
        """Compute exact SHAP interaction values for every pair of input columns.

        The contribution of a feature that is derived from several columns is distributed over
        the entries of those columns.

        Args:
            data: The input rows. It needs no offset or exposure.
            **options: The prediction options that `Model` lists.

        Returns:
            An array of shape (n_rows, n_columns, n_columns), with a last axis of n_outputs if the
                model has several outputs. It is symmetric in the two column axes, and its sum over
                either one equals the SHAP values.

        Raises:
            InputError: If the result would not fit in memory, or `data` or an option is invalid.
        """
        predictor, explainer = self._get_predictor_and_interaction_explainer(options)
        values = predictor.map_chunks(
            explainer.compute_interaction_values, data, needs_offset=False
        )
        return squeeze_outputs(values)

    def strongest_pairs(
        self, data: Any, top: int = 10, **options: Any
    ) -> dict[tuple[str, str], float]:
        """Rank the pairwise feature interactions by their SHAP interaction values.

        Args:
            data: The input rows. At most 2,000 rows are sampled.
            top: The maximum number of pairs.
            **options: The prediction options that `Model` lists.

        Returns:
            The mean absolute interaction effect of each pair of column names, in descending order.
                Pairs that do not interact are omitted.

        Raises:
            InputError: If `data` has no rows or does not match the model, or another argument is
                invalid.
        """
        predictor, explainer = self._get_predictor_and_interaction_explainer(options)
        sample = predictor.sample_rows(data, needs_offset=False)
        strengths = explainer.rank_column_pairs(sample, make_integer_type(1).validate("top", top))
        names = self.columns
        return {
            (names[first_index], names[second_index]): strength
            for (first_index, second_index), strength in strengths.items()
        }

    def importance(self, kind: str = "gain", data: Any = None, **options: Any) -> dict[str, float]:
        """Compute the feature importance of each input column.

        Args:
            kind: `"gain"` for the fraction of the total split gain, `"splits"` for the number of
                splits, or `"shap"` for the mean absolute SHAP value, summed over the outputs.
            data: The rows for `kind="shap"`. At most 2,000 rows are sampled.
            **options: The prediction options that `Model` lists.

        Returns:
            The importance by column name, in descending order.

        Raises:
            InputError: If `kind` is unknown, `kind="shap"` is passed without `data`, or `data` or
                an option is invalid.
        """
        return effects.compute_feature_importance(self._get_predictor(options), kind, data)

    def partial_dependence(
        self,
        data: Any,
        column: str | int | Sequence[str | int],
        points: int = 20,
        cycle: str | None = None,
        **options: Any,
    ) -> effects.Dependence:
        """Compute the partial dependence of the prediction on one column or on a pair of columns.

        Args:
            data: The rows to average over. At most 2,000 rows are sampled.
            column: A column name or index, or a pair of them.
            points: The maximum number of grid points per column. They are quantiles of a numeric
                column, or the most frequent categories.
            cycle: For a date column, the calendar component to vary: `"month"`, `"day"`,
                `"weekday"` or `"hour"`. By default the result is the date's trend.
            **options: The prediction options that `Model` lists.

        Returns:
            A named tuple of the grid `values` and the mean `predictions` (probabilities, for a
                classifier) when every row has each value. For two columns, `values` is a pair of
                arrays and `predictions` has an axis for each.

        Raises:
            InputError: If `column` is unknown, `cycle` does not apply to it, or `data` or another
                argument is invalid.
        """
        predictor = self._get_predictor(options)
        features = effects.resolve_dependence_features(self.schema, column, cycle)
        n_points = make_integer_type(1).validate("points", points)
        sample = predictor.sample_rows(data)
        return effects.compute_partial_dependence(predictor, sample, features, n_points)

    def drift(
        self,
        data: Any,
        threshold: float = DEFAULT_DRIFT_THRESHOLD,
        ignore: Any = None,
        **options: Any,
    ) -> Drift:
        """Detect data drift and prediction drift relative to the training data, without labels.

        The shift of a column is its population stability index (PSI). The shift of the
        predictions is the squared change of their mean, in standard deviations. Both are reduced
        by what sampling noise could explain.

        Args:
            data: The input rows, in any format that `Model` accepts.
            threshold: The shift above which a column or the predictions count as drifted.
            ignore: The names or indices of columns to exclude.
            **options: The prediction options that `Model` lists, except the decision threshold.

        Returns:
            A `Drift` with `has_drifted` and the shifts of the `columns` and the `predictions`.

        Raises:
            InputError: If the model has no training distribution because it was imported or saved
                by version 0.1, or `data` or another argument is invalid.
        """
        return measure_drift(self._get_predictor(options), data, threshold, ignore)

    def report(
        self, data: Any, path: str | os.PathLike[str] | None = None, **options: Any
    ) -> "Report":
        """Build a self-contained HTML report with metrics, feature importance, effects and drift.

        Args:
            data: The input rows. Without a target, the metrics are omitted.
            path: A file to also write the report to.
            **options: The options of `evaluate`, including `target`.

        Returns:
            A `Report`, which a notebook displays. Its `html` attribute is the page.

        Raises:
            ImportError: If the `plots` extra is not installed.
            InputError: If `data` has no rows or does not match the model, or an option is invalid.
            OSError: If `path` cannot be written.
        """
        from gbdt_fast.report.rendering import render_report

        evaluated_predictor = self.predictor.with_options(options, MetadataUsage.EVALUATION)
        report = render_report(self.predictor, evaluated_predictor, data)
        if path is not None:
            write_bytes_atomically(path, report.html.encode())
        return report

    def tree_rules(self, tree: int = 0) -> str:
        """Format one tree as nested if/else rules.

        Args:
            tree: The zero-based index of the tree.

        Returns:
            The rules, as multi-line text.

        Raises:
            InputError: If `tree` is out of range.
        """
        return rules.format_tree_rules(self.schema, self.forest, tree)

    def trees_frame(self) -> "pl.DataFrame":
        """Return the nodes of all trees as a data frame.

        Returns:
            A Polars frame with one row per node. `tree`, `output` and `node` identify the node.
                `feature`, `goes_left_if`, `threshold`, `left`, `right` and `gain` describe a split,
                and are null for a leaf. `value`, `count` and `weight` are the node's statistics.
                A model with multi-output trees also has `values`, the vector of each such leaf.
        """
        return rules.build_trees_frame(self.schema, self.forest)

    def to_estimator(self) -> Any:
        """Wrap the model in a fitted scikit-learn estimator.

        The estimator works with tools such as `permutation_importance`, `partial_dependence` and,
        inside `FrozenEstimator`, `CalibratedClassifierCV`. Its parameters are `settings`.

        Returns:
            A `GBDTClassifier`, `GBDTRegressor`, `GBDTRanker` or `GBDTSurvival` whose `model_` is
                this model.
        """
        from gbdt_fast.estimators import wrap_model  # Imports scikit-learn.

        return wrap_model(self)

    def to_onnx(self, path: str | os.PathLike[str]) -> None:
        """Export the model, including its feature encoding, as an ONNX graph.

        The outputs are `prediction`, `raw` and, for a classifier, `probabilities`. Prediction
        intervals and survival curves are not exported.

        Args:
            path: The output file. An existing file is replaced atomically.

        Raises:
            ImportError: If the `onnx` extra is not installed.
            InputError: If the model uses free-text features, which cannot be exported.
                Training with `export_format="onnx"` prevents this.
            OSError: If `path` cannot be written.
        """
        from gbdt_fast.serialization.onnx_export import to_onnx

        write_bytes_atomically(path, to_onnx(self.predictor))

    def to_lightgbm(self, path: str | os.PathLike[str], *, transformed: bool = False) -> None:
        """Export the model in LightGBM's text format, with `columns` as its features.

        Class labels, the decision threshold, prediction intervals and the survival baseline are
        not exported.

        Args:
            path: The output file. An existing file is replaced atomically.
            transformed: Whether the file's features are the result of `transform` instead. Every
                derived feature can then be exported.

        Raises:
            InputError: If the format cannot represent the model, as with interaction features,
                free text, an offset or several targets. The message names the cause.
                Training with `export_format="lightgbm"` prevents this.
            OSError: If `path` cannot be written.
        """
        is_transformed = BOOLEAN.validate("transformed", transformed)
        write_bytes_atomically(path, lightgbm_export.to_lightgbm(self.predictor, is_transformed))

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """Export the complete model as JSON, for other programs to read.

        Args:
            path: The output file. An existing file is replaced atomically.

        Raises:
            OSError: If `path` cannot be written.
        """
        write_bytes_atomically(path, json_export.to_json(self.predictor))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Save the model to a single file, which `load` reads.

        Custom loss and metric functions are not saved. The loaded model gives the same
        predictions, but continued training needs `loss` to be passed again.

        Args:
            path: The output file. An existing file is replaced atomically.

        Raises:
            OSError: If `path` cannot be written.
        """
        write_bytes_atomically(path, model_file.serialize_model(self.predictor))

    def _get_predictor(self, options: Mapping[str, Any]) -> Predictor:
        return self.predictor.with_options(options) if options else self.predictor

    def _get_predictor_and_explainer(
        self, options: Mapping[str, Any], background: Any
    ) -> tuple[Predictor, TreeExplainer]:
        predictor = self._get_predictor(options)
        if background is not None:
            return predictor, InterventionalExplainer(predictor, background)
        return predictor, TreeExplainer(predictor) if options else self._default_explainer

    def _get_predictor_and_interaction_explainer(
        self, options: Mapping[str, Any]
    ) -> tuple[Predictor, InteractionExplainer]:
        predictor = self._get_predictor(options)
        if options:
            return predictor, _create_interaction_explainer(predictor)
        return predictor, self._default_interaction_explainer

    @functools.cached_property
    def _default_explainer(self) -> TreeExplainer:
        return TreeExplainer(self.predictor)

    @functools.cached_property
    def _default_interaction_explainer(self) -> InteractionExplainer:
        return _create_interaction_explainer(self.predictor)

    def __getstate__(self) -> tuple[bytes, int | None]:
        """Return the model file's bytes, so that pickle and skops store no internal types."""
        return model_file.serialize_model(self.predictor), self.predictor.settings.n_jobs

    def __setstate__(self, state: tuple[bytes, int | None]) -> None:
        # The dataclass is frozen, so the field is set as its generated `__init__` would set it.
        object.__setattr__(self, "predictor", _unpickle(*state).predictor)

    def _repr_html_(self) -> str:
        return summary.render_notebook_summary(self.predictor)

    def __repr__(self) -> str:
        round_count = format_count(self.n_rounds, "round")
        column_count = format_count(len(self.columns), "column")
        description = f"Model for {self.task} ({self.loss}): {round_count} on {column_count}"
        caveat = self.validation.get("caveat")
        return f"<{description}; {caveat}>" if caveat else f"<{description}>"


def load(path: str | os.PathLike[str]) -> Model:
    """Load a model that `Model.save` wrote. The file is validated, and no code in it is executed.

    Args:
        path: The model file.

    Returns:
        The model.

    Raises:
        InputError: If the file is not a model file, is corrupt, or has a newer format version.
        OSError: If `path` cannot be read.
    """
    try:
        with Path(path).open("rb") as file:
            return Model(model_file.read_model(file))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def import_model(
    path: Any, *, missing: float | None = None, categorical_features: Any = None
) -> Model:
    """Convert a LightGBM or XGBoost model to a `Model`.

    Args:
        path: A booster or scikit-learn estimator of either library, or the path of a LightGBM text
            file or of an XGBoost JSON or UBJSON file.
        missing: The sentinel value that XGBoost treated as missing. Its estimators store this
            value, but its boosters and files do not.
        categorical_features: All the columns that LightGBM received as pandas categoricals,
            including ordered ones. It is needed only if the model does not identify them.

    Returns:
        A model that can predict, explain, be exported and continue training like any other.

    Raises:
        InputError: If the file is corrupt, or the model uses an unsupported feature such as linear
            trees, vector leaves, several targets or a survival objective.
        OSError: If `path` cannot be read.
    """
    return Model(import_external_model(path, missing, categorical_features))


def _create_interaction_explainer(predictor: Predictor) -> InteractionExplainer:
    from gbdt_fast.explain.interactions import InteractionExplainer  # Imports SciPy.

    return InteractionExplainer(predictor)


def _unpickle(content: bytes, n_jobs: int | None) -> Model:
    """Restore a model from its file's bytes. Pickles from version 0.1 refer to this name."""
    predictor = model_file.read_model(io.BytesIO(content))
    task = predictor.task.with_settings(n_jobs=n_jobs)  # The model file does not store `n_jobs`.
    options = PredictionOptions.from_settings(task.settings)
    return Model(dataclasses.replace(predictor, task=task, options=options))
