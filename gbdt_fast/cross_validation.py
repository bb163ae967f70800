"""Cross-validation. The data is binned once; whatever uses the target is fitted in each fold."""

import dataclasses
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from gbdt_fast.boosting.backend import DEFAULT_VALIDATION_SET_NAME
from gbdt_fast.boosting.continuation import restrict_folds_to_new_rows
from gbdt_fast.boosting.data_splits import Split, describe_temporal_caveat, make_fold_splits
from gbdt_fast.boosting.early_stopping import TRAINING_SET_NAME, format_history_key
from gbdt_fast.boosting.learning_curves import History, average_histories, compute_learning_curves
from gbdt_fast.boosting.local_backend import LocalBackend
from gbdt_fast.boosting.trainer import Callback, Progress, Trainer
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.duplicates import with_duplicate_groups
from gbdt_fast.dataset.task import Task, infer_task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError, flush_data_warnings, merge_data_warnings
from gbdt_fast.feature_engineering.category_pooling import pool_duplicated_categories
from gbdt_fast.fitting import fit_backend
from gbdt_fast.model import Model
from gbdt_fast.objectives.links import LOG, LOGIT, SOFTMAX, Link
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.objectives.metrics import average_defined_values, get_metric_name, group_by_metric
from gbdt_fast.progress import attach_progress_display
from gbdt_fast.serialization.atomic_write import write_bytes_atomically
from gbdt_fast.serialization.cross_validation_file import (
    CrossValidationContent,
    read_cross_validation,
    serialize_cross_validation,
)
from gbdt_fast.training import (
    build_model,
    resolve_dataset_and_settings,
    validate_export_format,
)

_UNTESTED_FOLD = -1
_FOLD_STAGE = "Cross-validation"


@dataclasses.dataclass(frozen=True, eq=False)
class CrossValidation:
    """The result of `cross_validate`: scores, out-of-fold predictions and the fold models.

    The per-row arrays follow the order of the input rows. A row that no fold tested, such as a
    skipped row or one of the earliest rows with `time`, has the fold -1 and the prediction NaN, or
    None for a class label. A row that several folds tested has the last of them, and the mean of
    their predictions.

    Attributes:
        scores: Each metric's mean over the folds in which it is defined.
        fold_scores: Each metric's value in each fold, or NaN where it is undefined.
        split: A description of the folds, for display only.
        caveat: A note if the data has a date column but `time` is not set, and otherwise empty.
        thresholds: For binary classification, the out-of-fold precision and recall at a range of
            probability thresholds.
        folds: The index of the fold that tested each row, of shape `(n_rows,)`.
        predictions: The out-of-fold labels or values, in the format of `Model.predict`.
        classes: The class labels, or None if the task is not classification.
        probabilities: The out-of-fold probabilities, in the format of `Model.predict_proba`, or
            None if the task is not classification.
        models: The model of each fold, trained without that fold's test rows.
    """

    scores: dict[str, float]
    fold_scores: dict[str, list[float]]
    split: str
    caveat: str
    thresholds: list[dict[str, float]] = dataclasses.field(repr=False)
    folds: Array = dataclasses.field(repr=False)
    predictions: Array = dataclasses.field(repr=False)
    classes: Array | None = dataclasses.field(repr=False)
    probabilities: Array | None = dataclasses.field(repr=False)
    models: list[Model] = dataclasses.field(repr=False)
    _raw_scores: Array = dataclasses.field(repr=False)
    _fold_histories: list[History | Callable[[], History]] = dataclasses.field(repr=False)

    @functools.cached_property
    def history(self) -> History:
        """The metrics by round, averaged over the folds, with the keys of `Model.history`.

        `valid_METRIC` is measured on each fold's test rows, and `train_METRIC` on a sample of its
        training rows. A fold with fewer rounds continues at its last value.
        """
        self._fold_histories[:] = [
            history() if callable(history) else history for history in self._fold_histories
        ]
        return average_histories(self._fold_histories)  # type: ignore[arg-type]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result, with its fold models, to one file that `CrossValidation.load` reads.

        Args:
            path: The output file. It is replaced atomically.

        Raises:
            OSError: If `path` cannot be written.
        """
        summary = {
            "fold_scores": self.fold_scores,
            "split": self.split,
            "caveat": self.caveat,
            "thresholds": self.thresholds,
            "history": self.history,
        }
        predictors = [model.predictor for model in self.models]
        content = CrossValidationContent(summary, self.folds, self._raw_scores, predictors)
        write_bytes_atomically(path, serialize_cross_validation(content))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Read a result that `save` wrote. No code in the file is executed.

        Args:
            path: The file.

        Returns:
            The result.

        Raises:
            InputError: If the file is of another format, or is corrupt.
            OSError: If `path` cannot be read.
        """
        with Path(path).open("rb") as file:
            try:
                summary, folds, raw_scores, predictors = read_cross_validation(file)
                return cls._from_raw_scores(
                    list(map(Model, predictors)),
                    folds,
                    raw_scores,
                    [summary["history"]],
                    summary["fold_scores"],
                    split=summary["split"],
                    caveat=summary["caveat"],
                    thresholds=summary["thresholds"],
                )
            except Exception as error:  # Malformed input makes zipfile and NumPy raise many types.
                raise InputError(f"{path} is not a valid cross-validation file: {error}") from None

    @classmethod
    def _from_raw_scores(
        cls,
        models: list[Model],
        folds: Array,
        raw_scores: Array,
        fold_histories: list[History | Callable[[], History]],
        fold_scores: dict[str, list[float]],
        **fields: Any,
    ) -> Self:
        """Build a result from the tested rows' `raw_scores`, of shape (n_tested, n_outputs)."""
        task = models[0].predictor.task
        is_tested = folds != _UNTESTED_FOLD

        def scatter_to_input_rows(values: Array, fill_value: Any) -> Array:
            if is_tested.all():
                return values
            result = np.full((len(folds), *values.shape[1:]), fill_value)
            result[is_tested] = values
            return result

        probabilities = None
        if task.is_classification:
            probabilities = scatter_to_input_rows(task.to_probabilities(raw_scores), np.nan)
        missing_prediction = None if task.is_classification else np.nan
        return cls(
            scores={name: average_defined_values(values) for name, values in fold_scores.items()},
            fold_scores=fold_scores,
            folds=folds,
            predictions=scatter_to_input_rows(task.to_predictions(raw_scores), missing_prediction),
            classes=models[0].classes,
            probabilities=probabilities,
            models=models,
            _raw_scores=raw_scores,
            _fold_histories=fold_histories,
            **fields,
        )

    def __getstate__(self) -> dict[str, Any]:
        """Compute `history` first, so that a pickle holds no binned rows."""
        return {"history": self.history, **self.__dict__}

    @merge_data_warnings()
    def predict(self, data: Any, **options: Any) -> Array:
        """Predict with the average of the fold models.

        Args:
            data: The rows to predict, in any format that `Model.predict` accepts.
            **options: The options of `Model.predict`, such as `offset` or `threshold`.

        Returns:
            The mean of the models' predictions. For classification, the labels that follow from
            their mean probabilities.

        Raises:
            InputError: The data does not match the models' columns, or an option is invalid.
        """
        if self.classes is None:
            return np.mean([model.predict(data, **options) for model in self.models], axis=0)
        task = self.models[0].predictor.with_options(options).task
        return task.to_predictions(_to_raw_scores(self.predict_proba(data, **options), task))

    @merge_data_warnings()
    def predict_proba(self, data: Any, **options: Any) -> Array:
        """Predict class probabilities with the average of the fold models.

        Args:
            data: The rows to predict, in any format that `Model.predict_proba` accepts.
            **options: The options of `Model.predict_proba`.

        Returns:
            The mean probabilities, of shape `(n_rows, n_classes)` in the order of `classes`, or
            `(n_rows, n_targets)` for multi-label classification.

        Raises:
            InputError: The task is not classification, the data does not match the models'
                columns, or an option is invalid.
        """
        return np.mean([model.predict_proba(data, **options) for model in self.models], axis=0)


def _to_raw_scores(probabilities: Array, task: Task) -> Array:
    """Invert `Task.to_probabilities`. The result has the shape (n_rows, n_outputs)."""
    if task.loss.link == LOGIT and not task.target.target_columns:
        probabilities = probabilities[:, [task.target.positive_index]]
    return _apply_link(task.loss.link, probabilities)


def _apply_link(link: Link, predictions: Array) -> Array:
    """Return the raw scores that `link.inverse` maps to `predictions`."""
    with np.errstate(divide="ignore"):
        if link == LOGIT:
            return np.log(predictions) - np.log1p(-predictions)
        return np.log(predictions) if link in (LOG, SOFTMAX) else predictions


@merge_data_warnings()
def cross_validate(
    data: Any,
    target: Any = None,
    *,
    folds: Any = 5,
    callbacks: Sequence[Callback] = (),
    fold_callbacks: Sequence[Callback] = (),
    **metadata_and_settings: Any,
) -> CrossValidation:
    """Estimate by cross-validation how a model with these arguments performs on new rows.

    The data is binned once. Everything that depends on the target, such as target encoding and
    hyperparameter tuning, is fitted within each fold to prevent leakage. `intervals` is ignored.

    Args:
        data: The training data, in any format that `train` accepts, or the result of `prepare`.
        target: The target, as for `train`.
        folds: The number of folds; a column name or an array with each row's fold; a
            scikit-learn splitter; or pairs of training and test row indices.
            With a number, the folds are stratified by class, and keep each
            of `groups`, each `query` and each set of duplicate rows together. With `time`, each
            fold trains on earlier rows only, and the earliest block of rows is never tested.
        callbacks: Functions that receive a `Progress` after each round. If one returns True, the
            current fold's training stops.
        fold_callbacks: Functions that receive a `Progress` after each fold, in which `round` counts
            folds and `metrics` has the mean test scores so far. If one returns True, the remaining
            folds are pruned.
        **metadata_and_settings: The metadata columns and settings that `train` accepts.

    Returns:
        The scores, the out-of-fold predictions and the fold models.

    Raises:
        InputError: The data or a setting is invalid, or the rows cannot be split into `folds`.

    Warns:
        DataWarning: Rows or columns were skipped.
    """
    if isinstance(folds, Iterator):
        folds = list(folds)
    is_fold_column = isinstance(folds, str) or (not _is_index_pairs(folds) and np.ndim(folds) == 1)
    arguments = {
        "target": target,
        "folds": folds if is_fold_column else None,
        **metadata_and_settings,
    }
    dataset, settings = resolve_dataset_and_settings(data, arguments)
    return cross_validate_dataset(
        dataset, infer_task(dataset, settings), folds, callbacks, fold_callbacks
    )


def cross_validate_dataset(
    dataset: Dataset,
    task: Task,
    folds: Any,
    callbacks: Sequence[Callback],
    fold_callbacks: Sequence[Callback] = (),
) -> CrossValidation:
    """Cross-validate on a binned dataset whose target is not yet encoded."""
    dataset = pool_duplicated_categories(with_duplicate_groups(task.encode_dataset(dataset)))
    task = task.with_settings(intervals=False)
    validate_export_format(dataset, task)
    if _is_index_pairs(folds):
        splits = _convert_index_pairs(folds, dataset, task)
        split_description = f"{len(splits)} folds (as given)"
    else:
        splits, split_description = make_fold_splits(dataset.metadata, task, folds)
    splits = restrict_folds_to_new_rows(splits, dataset.metadata)
    results = []
    flush_data_warnings()
    with attach_progress_display(dataset, task, callbacks) as all_callbacks:
        for split in splits:
            results.append(_evaluate_fold(dataset, task, split, Trainer(all_callbacks)))
            progress = Progress(_FOLD_STAGE, len(results), len(splits), _summarize(task, results))
            prune_requests = [callback(progress) for callback in fold_callbacks]
            if any(prune_requests):
                break
    if len(results) < len(splits):
        split_description += f", pruned after {len(results)}"
    return _build_result(dataset, task, results, split_description)


def _is_index_pairs(folds: Any) -> bool:
    return isinstance(folds, list | tuple) and bool(folds) and isinstance(folds[0], list | tuple)


def _convert_index_pairs(pairs: Sequence[Any], dataset: Dataset, task: Task) -> list[Split]:
    """Convert indices of input rows to indices of the rows that were not dropped."""
    if task.settings.gap or task.settings.horizon:
        raise InputError("`gap` and `horizon` require an integer `folds`; got pairs of indices")
    source_rows = dataset.metadata.source_rows
    input_rows = np.arange(dataset.n_input_rows)
    kept_rows = input_rows if source_rows is None else source_rows
    splits = []
    for fold, pair in enumerate(pairs):
        try:
            train, test = (np.flatnonzero(np.isin(kept_rows, input_rows[rows])) for rows in pair)
        except (IndexError, ValueError) as error:
            raise InputError(f"`folds`[{fold}] is not a pair of row indices: {error}") from None
        if not (len(train) and len(test)) or np.isin(test, train).any():
            raise InputError(f"`folds`[{fold}] needs training and test rows that are disjoint")
        splits.append(Split(train, test))
    return splits


class _FoldResult(NamedTuple):
    model: Model
    test_rows: Array
    raw_scores: Array
    """(n_test_rows, n_outputs)."""
    metrics: dict[str, float]
    compute_history: Callable[[], History]
    """Deferred, because replaying the rounds can cost as much as training on a small table."""


def _evaluate_fold(dataset: Dataset, task: Task, split: Split, trainer: Trainer) -> _FoldResult:
    backend = LocalBackend(task, dataset.take(split.train))
    fit = fit_backend(backend, trainer)
    test_dataset = fit.pipeline.transform(dataset.take(split.test))
    raw_scores = test_dataset.predict_raw_scores(fit.forest)
    training_dataset = fit.pipeline.training_dataset
    # A sample of about the test set's size. Ranking needs whole queries.
    stride = 1 if "query" in dataset.metadata_columns else len(split.train) // len(split.test) | 1
    datasets = {
        DEFAULT_VALIDATION_SET_NAME: test_dataset,
        TRAINING_SET_NAME: training_dataset.take(np.arange(0, training_dataset.n_rows, stride)),
    }
    return _FoldResult(
        model=build_model(fit, backend),
        test_rows=split.test,
        raw_scores=raw_scores.T,
        metrics=_compute_fold_metrics(task, test_dataset.metadata, raw_scores),
        compute_history=functools.partial(compute_learning_curves, task, fit.forest, datasets),
    )


def _summarize(task: Task, results: Sequence[_FoldResult]) -> dict[str, float]:
    """Return the mean of each of the task's metrics over the finished folds."""
    return {
        format_history_key(DEFAULT_VALIDATION_SET_NAME, metric): average_defined_values(
            result.metrics[get_metric_name(metric)] for result in results
        )
        for metric in task.metrics
    }


def _compute_fold_metrics(task: Task, metadata: Metadata, raw_scores: Array) -> dict[str, float]:
    """Return the task's metrics, followed by the other applicable built-in metrics."""
    metric_input = task.create_metric_input(metadata, raw_scores)
    metrics = {
        get_metric_name(metric): metric_input.compute_metric(metric) for metric in task.metrics
    }
    for name, value in metric_input.compute_metrics().items():
        metrics.setdefault(name, value)  # A custom metric may have the name of a built-in one.
    return metrics


def _build_result(
    dataset: Dataset, task: Task, results: Sequence[_FoldResult], split_description: str
) -> CrossValidation:
    tested_rows, raw_scores = _merge_raw_scores(results, task.loss.link, dataset.n_rows)
    source_rows = dataset.metadata.source_rows
    folds = np.full(dataset.n_input_rows, _UNTESTED_FOLD)
    for fold, result in enumerate(results):
        folds[result.test_rows if source_rows is None else source_rows[result.test_rows]] = fold
    metric_input = task.create_metric_input(dataset.metadata.take(tested_rows), raw_scores.T.copy())
    return CrossValidation._from_raw_scores(
        [result.model for result in results],
        folds,
        raw_scores,
        [result.compute_history for result in results],
        group_by_metric([result.metrics for result in results]),
        split=split_description,
        caveat=describe_temporal_caveat(dataset.schema, "time" in dataset.metadata_columns),
        thresholds=metric_input.compute_threshold_table(),
    )


def _merge_raw_scores(
    results: Sequence[_FoldResult], link: Link, n_rows: int
) -> tuple[Array, Array]:
    """Return the tested rows, and the raw scores of their mean predictions over the folds."""
    raw_scores = np.zeros((n_rows, results[0].raw_scores.shape[1]))
    prediction_sums = np.zeros_like(raw_scores)
    counts = np.zeros(n_rows)
    for result in results:
        raw_scores[result.test_rows] = result.raw_scores
        prediction_sums[result.test_rows] += link.inverse(result.raw_scores)
        counts[result.test_rows] += 1
    repeated = counts > 1
    raw_scores[repeated] = _apply_link(link, prediction_sums[repeated] / counts[repeated, None])
    tested_rows = np.flatnonzero(counts)
    return tested_rows, raw_scores[tested_rows]
