"""`train` and `prepare`: from the user's data and arguments to a `Model`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gbdt_fast.boosting import continuation
from gbdt_fast.boosting.backend import Backend
from gbdt_fast.boosting.data_splits import has_temporal_target_drift
from gbdt_fast.boosting.fit_result import FitResult
from gbdt_fast.boosting.local_backend import LocalBackend
from gbdt_fast.boosting.trainer import Callback, Trainer
from gbdt_fast.boosting.validation_sets import read_validation_sets
from gbdt_fast.dataset.builder import build_training_dataset
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.task import Task, infer_task
from gbdt_fast.errors import (
    ClusterError,
    InputError,
    WarningKind,
    emit_data_warnings,
    flush_data_warnings,
    merge_data_warnings,
)
from gbdt_fast.feature_engineering import exportability
from gbdt_fast.feature_engineering.continued_training import build_continuation_dataset
from gbdt_fast.fitting import build_predictor, encode_training_dataset, fit_and_calibrate
from gbdt_fast.metadata_columns import (
    MISSING_TARGET_MESSAGE,
    split_metadata_arguments,
    to_metadata_argument,
)
from gbdt_fast.model import Model, load
from gbdt_fast.objectives.custom import CUSTOM_LOSS_NAME
from gbdt_fast.objectives.losses import make_builtin_loss
from gbdt_fast.prediction import IntervalCalibration, Predictor
from gbdt_fast.progress import attach_progress_display
from gbdt_fast.serialization.lightgbm_export import validate_threshold_magnitudes
from gbdt_fast.settings import (
    LIGHTGBM_FORMAT,
    MEDIUM_EFFORT,
    SettingGroup,
    Settings,
    get_setting_names,
)

_UNDEFINED_CONCORDANCE_WARNING = (
    "the validation concordance is undefined, because `event` has too few events: no validation "
    "row has an event before another row's time"
)
_SETTINGS_FIXED_BY_PREPARE = (
    *get_setting_names(SettingGroup.COLUMNS, SettingGroup.PARSING),
    "init_model",
    "event_value",
)
_SETTINGS_FIXED_BY_INIT_MODEL = (
    "quantile",
    "positive_class",
    "class_weight",
    *(name for name in get_setting_names(SettingGroup.COLUMNS) if name != "max_bins"),
)
_SETTINGS_INHERITED_FROM_INIT_MODEL = (
    *(
        name
        for name in get_setting_names(
            SettingGroup.BOOSTING, SettingGroup.TREES, SettingGroup.TASK, SettingGroup.COLUMNS
        )
        if name not in ("n_estimators", "init_model", "effort")
    ),
    "random_state",
)


class TrainingInterrupted(KeyboardInterrupt):
    """The `KeyboardInterrupt` that `train` raises when Ctrl-C interrupts boosting.

    An interrupt before boosting starts is an ordinary `KeyboardInterrupt`.

    Attributes:
        model: A usable `Model` with the completed rounds. Pass it as `init_model` to continue.
            With `n_estimators="auto"` it may be a tuning trial, trained without the holdout rows.
    """

    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self.model = model

    def __str__(self) -> str:
        return f"the {self.model.n_rounds:,} completed rounds are in this exception's .model"


@merge_data_warnings()
def train(
    data: Any,
    target: Any = None,
    *,
    valid: Any = None,
    callbacks: Sequence[Callback] = (),
    **metadata_and_settings: Any,
) -> Model:
    """Train a gradient-boosted tree model.

    By default (`n_estimators="auto"`), AutoML tunes the hyperparameters that you leave unset on
    holdouts, and refits on all rows. With an integer `n_estimators`, one booster is trained.

    Training that lasts over two seconds shows the columns and a progress bar in a terminal or a
    notebook. `verbose` enables or disables that in any environment.

    **Custom loss.** `loss` may be a function `f(target, raw_scores) -> (gradients, hessians)`.
    Sample weights are applied afterwards. Classes are numbered from 0. With two classes, the
    positive class is 1 and the raw scores are log-odds; with more, the raw scores have the shape
    `(n_rows, n_classes)`. A model file cannot store the function: a loaded model predicts as
    before, but needs `loss` again for continued training.

    **Custom metric.** `metric` may be any `f(target, predictions[, sample_weight]) -> float`,
    as in scikit-learn. The predictions are values or probabilities. It is also called on a sample
    of the training rows. Whether greater is better is inferred from its value for a perfect
    prediction. The loss decides early stopping in ties, and until the metric is better than that of
    a constant prediction.

    **Continued training.** `init_model` adds rounds to a model, on the same rows or on new ones.
    Its loss cannot change, and its other settings and metadata column names become the defaults.
    The new rounds can use new categories, and columns that were constant. With
    `n_estimators="auto"`, rounds are added only if they significantly improve the validation loss.
    Holdouts and interval calibration use only the rows that the model was not trained on.

    Args:
        data: File paths or a glob pattern; a pandas, Polars or Arrow table; an array; a SciPy
            sparse matrix; a list of dicts; or the result of `prepare`.
        target: A column name or an array. For multi-output training, a list of names or a 2-D
            array. Omit it for prepared data, or to use the target column of `init_model`.
        valid: Validation data for metrics and early stopping, which is never trained on: a table
            with the same columns, `(X, y)`, `(X, y, weight)`, or a dict such as
            `{"data": X, "target": y, "exposure": years}`. A dict from names to such sets records
            each in `Model.validation["sets"]`, and in `Model.history` as `NAME_METRIC` beside
            `train_METRIC`. Early stopping uses the first set.
        callbacks: Functions that receive a `Progress` after each round. If one returns True,
            training stops and the best model so far is returned.
        **metadata_and_settings: The metadata columns `weight`, `event`, `offset`, `exposure`,
            `query`, `groups` and `time`, each a column name or an array; and any setting in the
            settings reference, such as `learning_rate` or `early_stopping_rounds`.

    Returns:
        The trained model. Its `settings` include the values that were chosen automatically.

    Raises:
        InputError: The data, a metadata column or a setting is invalid.
        TrainingInterrupted: Ctrl-C interrupted boosting. Its `model` has the completed rounds.

    Warns:
        DataWarning: Rows or columns were skipped, or the model or its validation score has a
            limitation, such as reaching the round limit.
    """
    arguments = {"target": target, **metadata_and_settings}
    dataset, settings = resolve_dataset_and_settings(data, arguments)
    return train_on_dataset(dataset, infer_task(dataset, settings), valid, callbacks)


@merge_data_warnings()
def prepare(data: Any, target: Any = None, **metadata_and_settings: Any) -> Dataset:
    """Read and bin a dataset once, for repeated calls to `train` or `cross_validate`.

    Later calls may change any setting except `init_model` and those that control column selection,
    binning and parsing. They cannot pass metadata columns.

    Args:
        data: The training data, in any format that `train` accepts.
        target: The target, as for `train`.
        **metadata_and_settings: The metadata columns and settings that `train` accepts. The
            settings become the defaults of later calls.

    Returns:
        A binned dataset, to pass as `data` without a `target`.

    Raises:
        InputError: The data, a metadata column or a setting is invalid.

    Warns:
        DataWarning: Rows or columns were skipped.
    """
    arguments = {"target": target, **metadata_and_settings}
    dataset, _ = resolve_dataset_and_settings(data, arguments, is_reusable=True)
    return dataset


def resolve_dataset_and_settings(
    data: Any, arguments: Mapping[str, Any], *, is_reusable: bool = False
) -> tuple[Dataset, Settings]:
    """Validate the metadata arguments and the settings, and read `data` unless it is prepared.

    With `is_reusable`, the dataset keeps the raw columns that AutoML would need in a later call.
    """
    if isinstance(data, Dataset):
        return data, _resolve_prepared_settings(data, arguments)
    metadata_arguments, settings = resolve_arguments(arguments)
    if settings.init_model:
        dataset = build_continuation_dataset(data, metadata_arguments, settings)
        settings = dataset.settings  # Its `init_model` has the new categories and columns.
    else:
        keep_raw_columns = is_reusable or settings.learns_features
        dataset = build_training_dataset(data, metadata_arguments, settings, keep_raw_columns)
    emit_data_warnings(dataset.warnings)
    return dataset, settings


def _resolve_prepared_settings(dataset: Dataset, arguments: Mapping[str, Any]) -> Settings:
    """Merge `arguments` into a prepared dataset's settings, unless they would change its bins."""
    metadata_arguments, setting_arguments = split_metadata_arguments(arguments)
    settings = Settings.from_arguments(setting_arguments)
    changed_settings = [
        name
        for name in _SETTINGS_FIXED_BY_PREPARE
        if name in setting_arguments and getattr(settings, name) != getattr(dataset.settings, name)
    ]
    if conflicts := [*metadata_arguments, *changed_settings]:
        raise InputError(f"the data is already prepared, so pass `{conflicts[0]}` to `prepare`")
    return _resolve_settings(dataset.settings.get_non_default_values() | setting_arguments)


def resolve_arguments(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Settings]:
    """Return the metadata arguments and the validated settings. `init_model` supplies defaults."""
    metadata_arguments, setting_arguments = split_metadata_arguments(arguments)
    settings = _resolve_settings(setting_arguments)
    if init_model := settings.init_model:
        inherited_arguments = {
            name: to_metadata_argument(name, columns)
            for name, columns in init_model.metadata_columns.items()
            if all(columns) and name != "folds"
        }
        metadata_arguments = inherited_arguments | metadata_arguments
        init_model.require_offsets(metadata_arguments)
    if "target" not in metadata_arguments:
        raise InputError(MISSING_TARGET_MESSAGE)
    return metadata_arguments, settings


def _resolve_settings(arguments: dict[str, Any]) -> Settings:
    """Validate the settings, load `init_model`, and inherit its settings."""
    settings = Settings.from_arguments(arguments)
    make_builtin_loss(settings)  # Reject an unknown loss name before any data is read.
    if settings.effort != MEDIUM_EFFORT and settings.n_estimators != "auto":
        raise InputError(
            f"`effort`={settings.effort!r} requires `n_estimators`='auto'; "
            f"got {settings.n_estimators}"
        )
    if settings.init_model is None:
        return settings
    init_model = _load_predictor(settings.init_model)
    _validate_fixed_settings(settings, init_model)
    inherited_settings = {
        name: getattr(init_model.settings, name)
        for name in _SETTINGS_INHERITED_FROM_INIT_MODEL
        if arguments.get(name) is None
    }
    return dataclasses.replace(settings, init_model=init_model, **inherited_settings)


def _load_predictor(init_model: Any) -> Predictor:
    """Return the predictor of `init_model`, which is a `Predictor`, a `Model` or a path."""
    if isinstance(init_model, Predictor):
        return init_model
    model = init_model if isinstance(init_model, Model) else load(init_model)
    return model.predictor


def _validate_fixed_settings(settings: Settings, init_model: Predictor) -> None:
    """Reject a change to a setting that continued training must keep."""
    names = list(_SETTINGS_FIXED_BY_INIT_MODEL)
    if not (callable(settings.loss) or init_model.task.loss.name == CUSTOM_LOSS_NAME):
        names.insert(0, "loss")
    for name in names:
        value = getattr(settings, name)
        expected = getattr(init_model.settings, name)
        if value not in (None, expected):
            raise InputError(
                f"`{name}` must keep its value in `init_model`, {expected!r}; got {value!r}"
            )


def train_on_dataset(
    dataset: Dataset, task: Task, valid: Any = None, callbacks: Sequence[Callback] = ()
) -> Model:
    """Train on a binned dataset whose target is not yet encoded."""
    dataset = encode_training_dataset(dataset, task, has_valid=valid is not None)
    if valid is None:
        backend = LocalBackend(task, dataset)
    else:
        validation_sets = read_validation_sets(valid, dataset, task)
        backend = LocalBackend.from_validation_sets(task, dataset, validation_sets)
    return train_on_backend(backend, callbacks)


def train_on_backend(backend: Backend, callbacks: Sequence[Callback]) -> Model:
    """Train a model on a local or distributed backend, with the progress display and warnings."""
    validate_export_format(backend.dataset, backend.task)
    flush_data_warnings()
    with attach_progress_display(backend.dataset, backend.task, callbacks) as all_callbacks:
        model, warnings = _train_interruptibly(backend, all_callbacks)
    caveat = model.validation.get("caveat")
    if caveat and has_temporal_target_drift(backend.dataset):
        warnings = (*warnings, caveat)
    if math.isnan(model.validation.get("metrics", {}).get("concordance", 0.0)):
        warnings = (*warnings, _UNDEFINED_CONCORDANCE_WARNING)
    emit_data_warnings(warnings, WarningKind.TRAINING)
    return model


def validate_export_format(dataset: Dataset, task: Task) -> None:
    """Reject what `export_format` can never export, and warn of the features that it excludes."""
    export_format, init_model = task.settings.export_format, task.settings.init_model
    if export_format is None:
        return
    try:
        exportability.validate_exportable_task(task, dataset.metadata_columns, export_format)
        if export_format == LIGHTGBM_FORMAT:
            _validate_possible_thresholds(dataset, init_model)
    except InputError as error:
        raise InputError(f"`export_format`={export_format!r} does not apply: {error}") from None
    if init_model and (
        problem := exportability.describe_unsupported_splits(
            init_model.schema, init_model.forest, export_format
        )
    ):
        raise InputError(
            f"`export_format`={export_format!r} does not apply to the trees of `init_model`: "
            f"{problem}"
        )
    warnings = exportability.list_exclusion_warnings(dataset.schema, export_format)
    emit_data_warnings(warnings, WarningKind.EXCLUDED_COLUMNS)


def _validate_possible_thresholds(dataset: Dataset, init_model: Predictor | None) -> None:
    """Check every bin edge, and every threshold of `init_model`, against LightGBM's range."""
    features, edges = dataset.bin_mapper
    edge_features = np.repeat(features, list(map(len, edges)))
    validate_threshold_magnitudes(dataset.schema, edge_features, np.concatenate(edges))
    if init_model:
        forest = init_model.forest
        validate_threshold_magnitudes(
            init_model.schema, forest.threshold_features, forest.thresholds
        )


def _train_interruptibly(
    backend: Backend, callbacks: Sequence[Callback]
) -> tuple[Model, tuple[str, ...]]:
    """Return the model and its training warnings. An interruption carries the partial model."""
    trainer = Trainer(callbacks)
    try:
        fit, calibration = fit_and_calibrate(backend, trainer, callbacks)
        fit = continuation.qualify_holdout_score(fit, backend)
        return build_model(fit, backend, calibration), fit.warnings
    except (KeyboardInterrupt, ClusterError) as error:
        if trainer.build_partial_result is None:
            raise
        model = build_model(
            trainer.build_partial_result(),
            backend,
            include_drift_profile=backend.is_usable_after_interrupt,
        )
        if isinstance(error, KeyboardInterrupt):
            raise TrainingInterrupted(model) from None
        error.model = model
        raise


def build_model(
    fit: FitResult,
    backend: Backend,
    calibration: IntervalCalibration | None = None,
    *,
    include_drift_profile: bool = True,
) -> Model:
    """Convert `fit` into a `Model`."""
    return Model(
        build_predictor(fit, backend, calibration, include_drift_profile=include_drift_profile)
    )
