"""Every setting, declared once for `train`, the estimators, the command line and the manual."""

import dataclasses
import enum
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, Self

from gbdt_fast import setting_types
from gbdt_fast.errors import InputError
from gbdt_fast.formatting import find_closest_match
from gbdt_fast.metadata_columns import METADATA_COLUMN_SPECS

REGRESSION = "regression"
CLASSIFICATION = "classification"
RANKING = "ranking"
SURVIVAL = "survival"
TASKS = (REGRESSION, CLASSIFICATION, RANKING, SURVIVAL)

LOW_EFFORT = "low"
MEDIUM_EFFORT = "medium"
HIGH_EFFORT = "high"
EFFORTS = (LOW_EFFORT, MEDIUM_EFFORT, HIGH_EFFORT)

ONNX_FORMAT = "onnx"
LIGHTGBM_FORMAT = "lightgbm"

type ColumnKey = str | int
"""A column name or a zero-based column index."""
type NameOrFunction = str | Callable[..., Any]


class SettingGroup(enum.StrEnum):
    """A section of the settings reference and of `--help`. The value is the section heading."""

    BOOSTING = "Boosting"
    TREES = "Trees"
    TASK = "Task"
    VALIDATION = "Validation"
    COLUMNS = "Columns"
    PARSING = "File parsing"
    RUNTIME = "Runtime"


class SettingSpec(NamedTuple):
    """How one setting is validated and documented."""

    value_type: setting_types.SettingType
    group: SettingGroup
    help: str


SINGLE_BOOSTER_DEFAULTS: dict[str, Any] = {
    "learning_rate": 0.1,
    "max_leaves": 31,
    "min_samples_leaf": 20,
    "l2_regularization": 1.0,
    "subsample": 1.0,
    "max_features": 1.0,
    "random_thresholds": False,
}
"""The values of the hyperparameters that are None, when `n_estimators` is an integer."""

_OTHER_LIBRARY_NAMES = {
    "loss": "objective loss_function application",
    "n_estimators": (
        "num_iterations num_boost_round num_round num_rounds num_trees iterations max_iter"
    ),
    "learning_rate": "eta shrinkage_rate",
    "max_leaves": "num_leaves max_leaf_nodes",
    "max_depth": "depth",
    "min_samples_leaf": "min_data_in_leaf min_child_samples",
    "min_child_weight": "min_sum_hessian_in_leaf",
    "l2_regularization": "lambda lambda_l2 reg_lambda l2_leaf_reg",
    "l1_regularization": "alpha lambda_l1 reg_alpha",
    "min_split_gain": "gamma min_gain_to_split min_split_loss",
    "subsample": "bagging_fraction sub_row",
    "sampling": "sampling_method data_sample_strategy bootstrap_type",
    "max_features": "feature_fraction_bynode colsample_bynode colsample_bylevel rsm",
    "max_features_per_tree": "feature_fraction colsample_bytree",
    "random_thresholds": "extra_trees",
    "shared_trees": "multi_strategy",
    "max_bins": "max_bin border_count",
    "categorical_features": "categorical_feature cat_features enable_categorical",
    "monotone_constraints": "monotonic_cst",
    "interaction_constraints": "interaction_cst",
    "class_weight": "scale_pos_weight is_unbalance class_weights auto_class_weights",
    "quantile": "quantile_alpha",
    "tweedie_power": "tweedie_variance_power",
    "metric": "eval_metric feval scoring",
    "early_stopping_rounds": "early_stopping early_stopping_round n_iter_no_change od_wait",
    "init_model": "xgb_model warm_start",
    "verbose": "verbosity verbose_eval logging_level",
    "n_jobs": "num_threads nthread thread_count",
    "random_state": "seed random_seed",
    "weight": "sample_weight",
    "offset": "init_score base_margin",
    "query": "group qid group_id",
    "valid": "eval_set valid_sets evals X_val y_val",
    "delimiter": "sep separator",
    "date_order": "dayfirst",
}
"""For each parameter, its space-separated names in LightGBM, XGBoost, CatBoost, scikit-learn and
pandas. They are not accepted as aliases, and only appear in suggestions."""

_MIN_SUGGESTION_SIMILARITY = 0.8
"""A less similar unknown name is more likely an unsupported feature than a typo."""


def _declare_setting(
    default: Any, value_type: setting_types.SettingType, group: SettingGroup, help_text: str
) -> Any:
    spec = SettingSpec(value_type, group, help_text)
    return dataclasses.field(default=default, metadata={"spec": spec})


@dataclasses.dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """The settings that the user passed. None means that the value is chosen automatically.

    The annotations are the types after `from_arguments` has normalized the values. The estimators
    inherit these fields and, as scikit-learn requires, store their arguments unvalidated.
    """

    task: str | None = _declare_setting(
        None,
        setting_types.make_choice_type(*TASKS),
        SettingGroup.TASK,
        "The learning task. By default it is inferred from the target values and the metadata "
        "columns.",
    )
    loss: NameOrFunction | None = _declare_setting(
        None,
        setting_types.NAME_OR_FUNCTION,
        SettingGroup.TASK,
        "The loss function (objective) to minimize: a built-in name, or a custom loss that "
        "returns gradients and hessians. By default it is inferred from the task and the "
        "metadata columns.",
    )
    n_estimators: int | Literal["auto"] = _declare_setting(
        "auto",
        setting_types.make_integer_type(0, keyword="auto"),
        SettingGroup.BOOSTING,
        "The number of boosting rounds of a single booster, trained on all rows; or 'auto' for "
        "AutoML: hyperparameter tuning, early stopping and ensembling.",
    )
    effort: str = _declare_setting(
        MEDIUM_EFFORT,
        setting_types.make_choice_type(*EFFORTS),
        SettingGroup.BOOSTING,
        "The AutoML search budget: one fast booster ('low'), a small ensemble ('medium'), or a "
        "wider search and a larger ensemble ('high').",
    )
    combinations: bool | None = _declare_setting(
        None,
        setting_types.BOOLEAN,
        SettingGroup.BOOSTING,
        "Whether to engineer interaction features from several columns. By default only AutoML "
        "does. If true, a single booster also gets them, and encodings of integer ID columns.",
    )
    export_format: str | None = _declare_setting(
        None,
        setting_types.make_choice_type(ONNX_FORMAT, LIGHTGBM_FORMAT),
        SettingGroup.BOOSTING,
        "Train only with the features that this format can represent, so that the model can be "
        "exported to it.",
    )
    target_encoding: bool = _declare_setting(
        True,
        setting_types.BOOLEAN,
        SettingGroup.BOOSTING,
        "Whether high-cardinality categorical columns get target and count encodings, in addition "
        "to splits on sets of their frequent categories.",
    )
    learning_rate: float | None = _declare_setting(
        None,
        setting_types.POSITIVE_FLOAT,
        SettingGroup.BOOSTING,
        "The shrinkage factor (eta) applied to the leaf values of each tree.",
    )
    subsample: float | None = _declare_setting(
        None,
        setting_types.POSITIVE_FRACTION,
        SettingGroup.BOOSTING,
        "The fraction of rows sampled for each tree (row subsampling, bagging fraction).",
    )
    sampling: str = _declare_setting(
        "gradient",
        setting_types.make_choice_type("gradient", "uniform"),
        SettingGroup.BOOSTING,
        "How `subsample` draws rows: by gradient magnitude (gradient-based sampling), or "
        "uniformly.",
    )
    # A path or a `Model`, which `train` replaces with its `Predictor`. Both are in higher layers.
    init_model: Any = _declare_setting(
        None,
        setting_types.MODEL,
        SettingGroup.BOOSTING,
        "A model to continue training from (warm start). New rounds are appended to it.",
    )
    verbose: bool | None = _declare_setting(
        None,
        setting_types.VERBOSITY,
        SettingGroup.BOOSTING,
        "Print the inferred column types and a progress bar. By default only long fits in a "
        "terminal or notebook do.",
    )

    max_leaves: int | None = _declare_setting(
        None,
        setting_types.make_integer_type(2, 1 << 16),
        SettingGroup.TREES,
        "The maximum number of leaves per tree.",
    )
    max_depth: int | None = _declare_setting(
        None,
        setting_types.make_integer_type(1),
        SettingGroup.TREES,
        "The maximum tree depth, in splits from the root to a leaf. Unlimited by default.",
    )
    min_samples_leaf: int | None = _declare_setting(
        None,
        setting_types.make_integer_type(1, 1 << 32),
        SettingGroup.TREES,
        "The minimum number of rows per leaf, regardless of sample weights.",
    )
    min_child_weight: float = _declare_setting(
        0.0,
        setting_types.NON_NEGATIVE_FLOAT,
        SettingGroup.TREES,
        "The minimum sum of hessians per leaf, with the sample weights scaled to a mean of 1.",
    )
    l2_regularization: float | None = _declare_setting(
        None,
        setting_types.NON_NEGATIVE_FLOAT,
        SettingGroup.TREES,
        "The L2 penalty on leaf values (lambda), added to each leaf's sum of hessians.",
    )
    l1_regularization: float = _declare_setting(
        0.0,
        setting_types.NON_NEGATIVE_FLOAT,
        SettingGroup.TREES,
        "The L1 penalty on leaf values (alpha), subtracted from the magnitude of each leaf's sum "
        "of gradients.",
    )
    min_split_gain: float = _declare_setting(
        0.0,
        setting_types.NON_NEGATIVE_FLOAT,
        SettingGroup.TREES,
        "The gain that a split must exceed (gamma).",
    )
    max_delta_step: float | None = _declare_setting(
        None,
        setting_types.POSITIVE_FLOAT,
        SettingGroup.TREES,
        "The maximum absolute Newton step of a leaf, before shrinkage. By default 10 for two "
        "classes, 5 for more or under a log link, and otherwise unlimited.",
    )
    max_features: float | None = _declare_setting(
        None,
        setting_types.POSITIVE_FRACTION,
        SettingGroup.TREES,
        "The fraction of features sampled for each split (column subsampling, feature fraction).",
    )
    max_features_per_tree: float = _declare_setting(
        1.0,
        setting_types.POSITIVE_FRACTION,
        SettingGroup.TREES,
        "The fraction of features sampled for each tree. `max_features` samples from those.",
    )
    random_thresholds: bool | None = _declare_setting(
        None,
        setting_types.BOOLEAN,
        SettingGroup.TREES,
        "Evaluate one random threshold per feature instead of all thresholds, as in extremely "
        "randomized trees (extra trees).",
    )
    split_search: str | None = _declare_setting(
        None,
        setting_types.make_choice_type("screened", "exact"),
        SettingGroup.TREES,
        "The split-finding method: screen features on coarse histograms first ('screened'), or "
        "evaluate every bin ('exact'). By default it is chosen from the dataset.",
    )
    shared_trees: bool | None = _declare_setting(
        None,
        setting_types.BOOLEAN,
        SettingGroup.TREES,
        "Grow one multi-output tree per round, with vector leaves, instead of one tree per class "
        "or target. By default only AutoML may enable it.",
    )
    monotone_constraints: dict[ColumnKey, int] | None = _declare_setting(
        None,
        setting_types.MONOTONE_CONSTRAINTS,
        SettingGroup.TREES,
        "Monotonic constraints by column: the prediction is non-decreasing (1) or non-increasing "
        "(-1) in that column.",
    )
    interaction_constraints: list[list[ColumnKey]] | None = _declare_setting(
        None,
        setting_types.COLUMN_GROUPS,
        SettingGroup.TREES,
        "Feature interaction constraints: groups of columns that may appear on the same "
        "root-to-leaf path. Unlisted columns form one more group.",
    )

    class_weight: dict[Any, float] | Literal["balanced"] | None = _declare_setting(
        None,
        setting_types.CLASS_WEIGHTS,
        SettingGroup.TASK,
        "Class weights for imbalanced classes: a weight per class, or 'balanced' to give every "
        "class the same total weight.",
    )
    positive_class: str | float | None = _declare_setting(
        None,
        setting_types.CLASS_LABEL,
        SettingGroup.TASK,
        "The positive class in binary classification. By default the last label in sorted order.",
    )
    event_value: str | float | None = _declare_setting(
        None,
        setting_types.CLASS_LABEL,
        SettingGroup.TASK,
        "The value of `event` that means that the event was observed. Other values are censored. "
        "It is not needed for 1/0, true/false, yes/no or dead/alive.",
    )
    threshold: float | None = _declare_setting(
        None,
        setting_types.OPEN_UNIT_INTERVAL,
        SettingGroup.TASK,
        "The decision threshold: the probability above which the positive class is predicted. By "
        "default 0.5.",
    )
    quantile: float | list[float] | None = _declare_setting(
        None,
        setting_types.make_scalar_or_list_type(setting_types.OPEN_UNIT_INTERVAL),
        SettingGroup.TASK,
        "The quantile or quantiles to predict in quantile regression. By default 0.5.",
    )
    huber_quantile: float = _declare_setting(
        0.9,
        setting_types.OPEN_UNIT_INTERVAL,
        SettingGroup.TASK,
        "The quantile of the absolute residuals at which the Huber loss changes from quadratic "
        "to linear.",
    )
    tweedie_power: float = _declare_setting(
        1.5,
        setting_types.make_float_type("strictly between 1 and 2", lambda x: 1 < x < 2),
        SettingGroup.TASK,
        "The Tweedie variance power: the variance is proportional to the mean raised to this "
        "power.",
    )
    ndcg_at: int = _declare_setting(
        10,
        setting_types.make_integer_type(1, 1 << 32),
        SettingGroup.TASK,
        "The NDCG cutoff (the k of NDCG@k): the number of top-ranked rows scored per query.",
    )
    intervals: bool = _declare_setting(
        False,
        setting_types.BOOLEAN,
        SettingGroup.TASK,
        "Calibrate conformal prediction intervals. This trains a second model.",
    )

    metric: NameOrFunction | list[NameOrFunction] | None = _declare_setting(
        None,
        setting_types.make_scalar_or_list_type(setting_types.NAME_OR_FUNCTION),
        SettingGroup.VALIDATION,
        "The evaluation metrics to record on validation data. The first is used for early "
        "stopping. By default the loss.",
    )
    early_stopping_rounds: int | None = _declare_setting(
        None,
        setting_types.make_integer_type(1),
        SettingGroup.VALIDATION,
        "Early stopping: stop after this many rounds without an improvement in the validation "
        "metric, and keep the best round.",
    )
    validation_fraction: float | None = _declare_setting(
        None,
        setting_types.OPEN_UNIT_INTERVAL,
        SettingGroup.VALIDATION,
        "The fraction of rows held out for early stopping when no validation set is passed.",
    )
    gap: int | str | None = _declare_setting(
        None,
        setting_types.TIME_GAP,
        SettingGroup.VALIDATION,
        "With `time`, the gap (embargo) between the training rows and the holdout rows of a time "
        "series split.",
    )
    horizon: int | str | None = _declare_setting(
        None,
        setting_types.TIME_GAP,
        SettingGroup.VALIDATION,
        "With `time`, the length of each cross-validation fold and of the holdout. The last one "
        "ends at the latest row.",
    )

    features: list[ColumnKey] | None = _declare_setting(
        None, setting_types.COLUMN_LIST, SettingGroup.COLUMNS, "Use only these columns as features."
    )
    drop: list[ColumnKey] | None = _declare_setting(
        None,
        setting_types.COLUMN_LIST,
        SettingGroup.COLUMNS,
        "Exclude these columns from the features.",
    )
    categorical_features: list[ColumnKey] | None = _declare_setting(
        None,
        setting_types.COLUMN_LIST,
        SettingGroup.COLUMNS,
        "Columns to treat as categorical features, in addition to those that are detected.",
    )
    text_features: list[ColumnKey] | None = _declare_setting(
        None,
        setting_types.COLUMN_LIST,
        SettingGroup.COLUMNS,
        "Columns to treat as free-text features. Detected by default.",
    )
    numeric_features: list[ColumnKey] | None = _declare_setting(
        None,
        setting_types.COLUMN_LIST,
        SettingGroup.COLUMNS,
        "Columns to treat as numeric features. Cells that do not parse as numbers become missing "
        "values.",
    )
    max_bins: int = _declare_setting(
        255,
        setting_types.make_integer_type(2, 255),
        SettingGroup.COLUMNS,
        "The maximum number of histogram bins per feature. Missing values have one additional bin.",
    )

    delimiter: str | None = _declare_setting(
        None,
        setting_types.DELIMITER,
        SettingGroup.PARSING,
        "The field separator of a CSV or other delimited text file. Detected by default.",
    )
    encoding: str | None = _declare_setting(
        None,
        setting_types.ENCODING,
        SettingGroup.PARSING,
        "The character encoding of a text file. Detected by default.",
    )
    header: bool | None = _declare_setting(
        None,
        setting_types.BOOLEAN,
        SettingGroup.PARSING,
        "Whether a text file starts with a header row of column names. Detected by default.",
    )
    decimal: str | None = _declare_setting(
        None,
        setting_types.make_choice_type(".", ","),
        SettingGroup.PARSING,
        "The decimal separator. Detected by default.",
    )
    date_order: str | None = _declare_setting(
        None,
        setting_types.make_choice_type("dmy", "mdy"),
        SettingGroup.PARSING,
        "Whether dates are day-first ('dmy') or month-first ('mdy'). Detected by default.",
    )
    sheet: str | int | None = _declare_setting(
        None,
        setting_types.SHEET,
        SettingGroup.PARSING,
        "The name or zero-based index of the sheet in an Excel workbook. By default the first "
        "that has the target or the model's columns.",
    )

    on_unknown: str = _declare_setting(
        "warn",
        setting_types.make_choice_type("warn", "error", "ignore"),
        SettingGroup.RUNTIME,
        "What to do when new data has unseen categories, unparsed cells, or columns that are "
        "empty but had values in training.",
    )
    n_jobs: int | None = _declare_setting(
        None,
        setting_types.N_JOBS,
        SettingGroup.RUNTIME,
        "The number of threads. By default all available cores are used; -1 is all cores and -2 "
        "all but one.",
    )
    random_state: int = _declare_setting(
        0,
        setting_types.SEED,
        SettingGroup.RUNTIME,
        "The random seed for sampling and data splitting. None is equivalent to 0.",
    )

    @classmethod
    def from_arguments(
        cls, arguments: Mapping[str, Any], groups: Iterable[SettingGroup] = SettingGroup
    ) -> Settings:
        """Validate and normalize keyword arguments. Only the settings in `groups` are allowed."""
        validate_setting_names(arguments, get_setting_names(*groups))
        values = {
            name: SETTING_SPECS[name].value_type.validate(name, value)
            for name, value in arguments.items()
            if value is not None
        }
        return Settings(**values)

    def with_defaults(self, defaults: Mapping[str, Any]) -> Self:
        """Return a copy in which the settings that are None have their values from `defaults`."""
        return dataclasses.replace(
            self, **{name: value for name, value in defaults.items() if getattr(self, name) is None}
        )

    @property
    def metrics(self) -> list[Any]:
        """`metric` as a list, which is empty if it is not set."""
        if isinstance(self.metric, list):
            return self.metric
        return [self.metric] if self.metric else []

    @property
    def learns_features(self) -> bool:
        """Whether training may derive features from the unbinned values of numeric columns."""
        return self.n_estimators == "auto" or bool(self.combinations)

    @property
    def allows_interaction_features(self) -> bool:
        """Whether training may build features from several columns."""
        is_additive_model = self.max_depth == 1
        if self.combinations is False or is_additive_model or self.export_format == LIGHTGBM_FORMAT:
            return False
        return self.learns_features and self.effort != LOW_EFFORT

    def get_non_default_values(self) -> dict[str, Any]:
        """Return the settings that differ from their defaults, by name."""
        return {
            name: getattr(self, name)
            for name in SETTING_SPECS
            if getattr(self, name) != getattr(Settings, name)
        }


SETTING_SPECS: dict[str, SettingSpec] = {
    field.name: field.metadata["spec"] for field in dataclasses.fields(Settings)
}


def get_setting_names(*groups: SettingGroup) -> list[str]:
    """Return the names of the settings in `groups`, in declaration order."""
    return [name for name, spec in SETTING_SPECS.items() if spec.group in groups]


def find_closest_setting(name: str) -> str | None:
    """Return the parameter that a typo or another library's parameter `name` refers to, if any."""
    parameter_by_name = {
        other_name: parameter
        for parameter, other_names in _OTHER_LIBRARY_NAMES.items()
        for other_name in other_names.split()
    }
    for parameter in (*SETTING_SPECS, *_OTHER_LIBRARY_NAMES, *METADATA_COLUMN_SPECS):
        parameter_by_name[parameter] = parameter
    match = find_closest_match(name, parameter_by_name, _MIN_SUGGESTION_SIMILARITY)
    return None if match is None else parameter_by_name[match]


def validate_setting_names(
    names: Iterable[str], allowed_names: Iterable[str] = SETTING_SPECS
) -> None:
    """Raise an `InputError`, with a suggestion, if one of `names` is not in `allowed_names`."""
    unknown_names = set(names) - set(allowed_names)
    if not unknown_names:
        return
    name = min(unknown_names)
    suggestion = find_closest_setting(name)
    if suggestion == name:
        raise InputError(f"`{name}` does not apply to this call")
    suffix = f"; did you mean `{suggestion}`?" if suggestion else ""
    raise InputError(f"unknown setting `{name}`{suffix}")
