"""LightGBM's `train` and `cv`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedKFold

from gbdt_fast.compat import models
from gbdt_fast.compat.data import to_query_ids
from gbdt_fast.compat.lightgbm import objectives
from gbdt_fast.compat.lightgbm.basic import Booster, Dataset, create_encoder, encode_dataset
from gbdt_fast.compat.lightgbm.callback import (
    Callback,
    CallbackEnv,
    EarlyStopException,
    EvalResult,
    early_stopping,
    record_evaluation,
)
from gbdt_fast.compat.lightgbm.parameters import (
    DEFAULTS,
    normalize_parameters,
    translate_tree_settings,
    warn_about_unknown_parameters,
)
from gbdt_fast.compat.parameters import TrainingPlan, make_training_plan, read_number
from gbdt_fast.compat.session import Session, run_in_lockstep, to_metric_rows
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.setting_types import make_integer_type

type InitModel = Booster | str | os.PathLike[str] | None


class _Trainer:
    """The session that trains one `Booster`, and the evaluation of its validation sets."""

    def __init__(
        self,
        parameters: Mapping[str, Any],
        train_set: Dataset,
        valid_sets: Mapping[str, Dataset],
        feval: Any,
        init_model: InitModel,
    ) -> None:
        if not all(isinstance(dataset, Dataset) for dataset in (train_set, *valid_sets.values())):
            raise InputError("`train_set` and each of `valid_sets` must be a `Dataset`")
        if isinstance(init_model, str | os.PathLike):
            init_model = Booster(model_file=init_model)
        self.booster = booster = Booster(parameters)
        booster.encoder = (
            init_model.encoder if init_model else create_encoder(train_set, parameters)
        )
        booster.predicts_raw_scores = callable(parameters.get("objective"))
        self._train_set = train_set
        self._valid_sets = valid_sets
        self._custom_metrics = [feval] if callable(feval) else list(feval or ())
        rows = encode_dataset(train_set, booster.encoder)
        validation_rows = [
            rows if dataset is train_set else encode_dataset(dataset, booster.encoder)
            for dataset in valid_sets.values()
        ]
        self._metric_rows = list(map(to_metric_rows, validation_rows))
        self._metrics = objectives.create_metrics(DEFAULTS | booster.params) if valid_sets else []
        self.session = Session(
            booster.params,
            self._translate,
            rows,
            validation_rows,
            booster.encoder.categorical_indices,
            models.require_model(init_model.model) if init_model else None,
        )

    def _translate(self, given_parameters: Mapping[str, Any]) -> TrainingPlan:
        parameters = {**DEFAULTS, **given_parameters}
        rows = self.session.training_rows

        def compute_gradients(_label: Array, raw_scores: Array) -> tuple[Array, Array]:
            gradients, hessians = parameters["objective"](raw_scores, self._train_set)
            shape = raw_scores.shape  # A flat multiclass result is ordered by class.
            return np.reshape(gradients, shape, order="F"), np.reshape(hessians, shape, order="F")

        custom_loss = compute_gradients if self.booster.predicts_raw_scores else None
        settings = translate_tree_settings(parameters, self.booster.encoder, len(rows.label))
        objective = objectives.translate_objective(parameters, rows, custom_loss)
        return make_training_plan(objective, settings, rows)

    def evaluate(self, set_predictions: Sequence[Array]) -> list[EvalResult]:
        """Return the built-in and then the custom metrics of each set."""
        results = []
        for (set_name, dataset), rows, predictions in zip(
            self._valid_sets.items(), self._metric_rows, set_predictions, strict=True
        ):
            if self.booster.predicts_raw_scores and predictions.ndim == 2:
                predictions = np.log(np.maximum(predictions, np.finfo(float).tiny))
            for name, compute, maximize in self._metrics:
                results.append(EvalResult(set_name, name, compute(rows, predictions), maximize))
            for function in self._custom_metrics:
                output = function(predictions.copy(), dataset)
                for entry in output if isinstance(output, list) else [output]:
                    results.append(EvalResult(set_name, *entry))
        return results


class _CallbackRunner:
    """Calls LightGBM callbacks around each round, and keeps the best or the latest results."""

    def __init__(
        self, callbacks: Sequence[Callback] | None, model: Any, first_trainer: _Trainer
    ) -> None:
        self._model = model
        self._parameters = first_trainer.booster.params
        parameters = DEFAULTS | self._parameters
        self.callbacks = list(callbacks or ())
        if (stopping_rounds := int(parameters["early_stopping_round"])) > 0:
            is_verbose = int(parameters["verbosity"]) > 0
            options = parameters["first_metric_only"], is_verbose
            min_delta = parameters["early_stopping_min_delta"]
            self.callbacks.append(early_stopping(stopping_rounds, *options, min_delta))
        self.callbacks.sort(key=lambda callback: getattr(callback, "order", -1))
        init_model = first_trainer.session.model
        self._iteration = self._first_iteration = init_model.n_rounds if init_model else 0
        self.round_count = read_number(parameters, "num_iterations", make_integer_type(1))
        self._end_iteration = self._first_iteration + self.round_count
        self.best_iteration = 0
        self.best_results: list[EvalResult] = []
        self._call_callbacks(None)

    def finish_round(self, results: list[EvalResult]) -> bool:
        """Call the callbacks after this round and before the next. Return True to stop."""
        self.best_results = results
        try:
            self._call_callbacks(results)
        except EarlyStopException as stop:
            self.best_iteration = stop.best_iteration + 1
            self.best_results = stop.best_score
            return True
        self._iteration += 1
        if self._iteration < self._end_iteration:
            self._call_callbacks(None)
        return False

    def _call_callbacks(self, results: list[EvalResult] | None) -> None:
        iterations = self._iteration, self._first_iteration, self._end_iteration
        for callback in self.callbacks:
            if bool(getattr(callback, "before_iteration", False)) == (results is None):
                callback(CallbackEnv(self._model, self._parameters, *iterations, results))


_DATASET_PARAMETERS = frozenset(
    {
        "bin_construct_sample_cnt",
        "categorical_feature",
        "forcedbins_filename",
        "linear_tree",
        "max_bin",
        "max_bin_by_feature",
        "min_data_in_bin",
        "use_missing",
        "zero_as_missing",
    }
)
"""The parameters of a `Dataset` that affect the model. LightGBM ignores its training parameters."""


def _merge_parameters(
    params: Mapping[str, Any], train_set: Dataset, num_boost_round: int
) -> dict[str, Any]:
    dataset_parameters = {
        name: value
        for name, value in normalize_parameters(getattr(train_set, "params", None)).items()
        if name in _DATASET_PARAMETERS
    }
    parameters = normalize_parameters(
        {"num_iterations": num_boost_round}, dataset_parameters, params
    )
    warn_about_unknown_parameters(parameters)
    return parameters


def train(
    params: Mapping[str, Any],
    train_set: Dataset,
    num_boost_round: int = 100,
    valid_sets: Sequence[Dataset] | Dataset | None = None,
    valid_names: Sequence[str] | str | None = None,
    feval: Any = None,
    init_model: InitModel = None,
    keep_training_booster: bool = False,
    callbacks: Sequence[Callback] | None = None,
) -> Booster:
    """Train a booster.

    Args:
        params: LightGBM's parameters, under any of their aliases. `objective` may be a function
            `f(raw_scores, train_set) -> (gradients, hessians)`.
        train_set: The training rows.
        num_boost_round: The number of rounds, unless `params` has one.
        valid_sets: The sets to evaluate after each round.
        valid_names: Their names. By default "valid_INDEX", or "training" for `train_set`.
        feval: One or more functions `f(predictions, dataset) -> (name, value, maximize)`.
        init_model: A booster or a model file to continue from.
        keep_training_booster: Keep the rounds after the best one.
        callbacks: Functions that take a `CallbackEnv`, such as `early_stopping(10)`.

    Returns:
        The booster.

    Raises:
        InputError: If the data or a parameter is invalid or unsupported.
    """
    named_sets = _name_sets(train_set, valid_sets, valid_names)
    parameters = _merge_parameters(params, train_set, num_boost_round)
    trainer = _Trainer(parameters, train_set, named_sets, feval, init_model)
    booster = trainer.booster
    booster.training_set_name = next(
        (name for name, dataset in named_sets.items() if dataset is train_set), "training"
    )
    runner = _CallbackRunner(callbacks, booster, trainer)

    def finish_round(predictions: list[Array]) -> bool:
        return runner.finish_round(trainer.evaluate(predictions))

    has_listeners = named_sets or runner.callbacks
    model = trainer.session.run(runner.round_count, finish_round if has_listeners else None)
    booster.best_iteration = runner.best_iteration
    for set_name, metric_name, value, *_ in runner.best_results:
        booster.best_score.setdefault(set_name, {})[metric_name] = value
    is_truncated = runner.best_iteration and not keep_training_booster
    booster.model = models.take_rounds(model, 0, runner.best_iteration) if is_truncated else model
    return booster


def _name_sets(train_set: Dataset, valid_sets: Any, valid_names: Any) -> dict[str, Dataset]:
    """Return the validation sets by name. The training set, if it is one of them, comes first."""
    names = [valid_names] if isinstance(valid_names, str) else list(valid_names or ())
    datasets = [valid_sets] if isinstance(valid_sets, Dataset) else list(valid_sets or ())
    names += [
        "training" if datasets[index] is train_set else f"valid_{index}"
        for index in range(len(names), len(datasets))
    ]
    return dict(
        sorted(zip(names, datasets, strict=False), key=lambda item: item[1] is not train_set)
    )


class CVBooster:
    """The boosters of the folds. Calling a `Booster` method on it returns a list of results."""

    training_set_name = "train"

    def __init__(self) -> None:
        self.boosters: list[Booster] = []
        self.best_iteration = -1

    def __getattr__(self, name: str) -> Callable[..., list[Any]]:
        # Each booster's `save_model` would overwrite the same file.
        if name.startswith("_") or name == "save_model" or not hasattr(Booster, name):
            raise AttributeError(f"CVBooster has no attribute {name!r}; use its `boosters`")
        return lambda *args, **kwargs: [
            getattr(booster, name)(*args, **kwargs) for booster in self.boosters
        ]


def cv(
    params: Mapping[str, Any],
    train_set: Dataset,
    num_boost_round: int = 100,
    folds: Any = None,
    nfold: int = 5,
    stratified: bool = True,
    shuffle: bool = True,
    metrics: str | Sequence[str] | None = None,
    feval: Any = None,
    init_model: InitModel = None,
    fpreproc: Callable[..., tuple[Dataset, Dataset, dict[str, Any]]] | None = None,
    seed: int = 0,
    callbacks: Sequence[Callback] | None = None,
    eval_train_metric: bool = False,
    return_cvbooster: bool = False,
) -> dict[str, Any]:
    """Cross-validate. The folds advance together, so callbacks see each round's mean metrics.

    Args:
        params: As for `train`, as are `train_set`, `num_boost_round`, `feval`, `init_model` and
            `callbacks`.
        folds: A scikit-learn splitter, or pairs of training and validation row indices.
        nfold: The number of folds, if `folds` is None. A ranking objective keeps queries whole.
        stratified: Stratify those folds by label.
        shuffle: Shuffle the rows before dividing them.
        metrics: Replaces the `metric` of `params`.
        fpreproc: A function that transforms each fold's `(train_set, valid_set, params)`.
        seed: The seed of the shuffle.
        eval_train_metric: Also evaluate each fold's training rows, as the set "train".
        return_cvbooster: Also return a `CVBooster`, under the key "cvbooster".

    Returns:
        The curves up to the best round, under keys such as "valid l2-mean" and "valid l2-stdv".

    Raises:
        InputError: If the data or a parameter is invalid or unsupported.
    """
    parameters = _merge_parameters(params, train_set, num_boost_round)
    parameters |= normalize_parameters({"metric": metrics})
    if folds is None:
        folds = _create_folds(parameters, train_set, nfold, stratified, seed if shuffle else None)
    trainers = []
    for training_rows, validation_rows in _split_rows(folds, train_set):
        fold = train_set.subset(training_rows), train_set.subset(validation_rows), dict(parameters)
        fold_train, fold_valid, fold_parameters = fpreproc(*fold) if fpreproc else fold
        sets = ({"train": fold_train} if eval_train_metric else {}) | {"valid": fold_valid}
        fold_parameters = normalize_parameters(fold_parameters)
        trainers.append(_Trainer(fold_parameters, fold_train, sets, feval, init_model))
    curves, cv_booster = _train_folds(trainers, callbacks or ())
    return curves | ({"cvbooster": cv_booster} if return_cvbooster else {})


def _train_folds(
    trainers: Sequence[_Trainer], callbacks: Sequence[Callback]
) -> tuple[dict[str, Any], CVBooster]:
    cv_booster = CVBooster()
    cv_booster.boosters = [trainer.booster for trainer in trainers]
    history: dict[str, dict[str, list[float]]] = {}
    recorder: Any = record_evaluation(history)
    recorder.order = -np.inf  # Any later callback may end training.
    runner = _CallbackRunner([recorder, *callbacks], cv_booster, trainers[0])

    def finish_round(fold_predictions: list[list[Array]]) -> bool:
        fold_results = map(_Trainer.evaluate, trainers, fold_predictions, strict=True)
        return runner.finish_round(list(map(_average_folds, zip(*fold_results, strict=True))))

    init_model = trainers[0].session.model
    sessions = [trainer.session for trainer in trainers]
    fold_models = run_in_lockstep(sessions, runner.round_count, finish_round)
    cv_booster.best_iteration = runner.best_iteration or -1
    for booster, model in zip(cv_booster.boosters, fold_models, strict=True):
        booster.model = model
        booster.best_iteration = cv_booster.best_iteration
    first_round = init_model.n_rounds if init_model else 0
    length = runner.best_iteration - first_round if runner.best_iteration else None
    curves = {
        f"{set_name} {name}": curve[:length]
        for set_name, set_curves in history.items()
        for name, curve in set_curves.items()
    }
    return curves, cv_booster


def _average_folds(results: Sequence[EvalResult]) -> EvalResult:
    values = np.array([result.metric_value for result in results])
    return results[0]._replace(
        metric_value=float(values.mean()), metric_std_dev=float(values.std())
    )


def _create_folds(
    parameters: Mapping[str, Any],
    dataset: Dataset,
    fold_count: int,
    is_stratified: bool,
    seed: int | None,
) -> Any:
    """Return the folds that LightGBM makes from the same arguments. A None seed keeps the order."""
    fold_count = make_integer_type(2).validate("nfold", fold_count)
    if objectives.get_main_name(parameters.get("objective", "")) == "ndcg":
        return GroupKFold(fold_count)
    if is_stratified:
        return StratifiedKFold(fold_count, shuffle=seed is not None, random_state=seed)
    rows = np.arange(dataset.num_data())
    order = rows if seed is None else np.random.RandomState(seed).permutation(rows)
    return [(np.setdiff1d(rows, part), part) for part in np.array_split(order, fold_count)]


def _split_rows(folds: Any, dataset: Dataset) -> Iterable[tuple[Array, Array]]:
    if not hasattr(folds, "split"):
        return folds
    query_ids = to_query_ids(dataset.group, dataset.num_data())
    return folds.split(np.empty(dataset.num_data()), dataset.get_label(), query_ids)
