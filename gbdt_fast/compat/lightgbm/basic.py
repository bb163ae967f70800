"""LightGBM's `Dataset` and `Booster`."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from gbdt_fast.compat import data as tables
from gbdt_fast.compat import models
from gbdt_fast.compat.data import EncodedRows, FeatureEncoder, to_query_ids, to_row_values
from gbdt_fast.compat.lightgbm import model_text
from gbdt_fast.compat.lightgbm.parameters import normalize_parameters
from gbdt_fast.compat.parameters import make_unsupported_error, parse_list, validate_supported
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.errors import InputError as LightGBMError
from gbdt_fast.model import Model
from gbdt_fast.serialization.atomic_write import write_bytes_atomically
from gbdt_fast.setting_types import make_choice_type

__all__ = ["Booster", "Dataset", "LightGBMError"]


class Dataset:
    """Features with their labels and other per-row data. `train` bins them.

    Args:
        data: A pandas, Polars or Arrow frame, a 2-D array or a SciPy sparse matrix.
        label: The target of each row.
        reference: Not needed: a validation set always takes the training set's categories.
        weight: The sample weight of each row.
        group: For ranking, the sizes of the consecutive queries.
        init_score: An offset that is added to each row's raw score in training and evaluation.
        feature_name: The feature names, or "auto" for the column names.
        categorical_feature: The names or indices of the features with category codes, or "auto"
            for the columns with an unordered categorical dtype.
        params: Parameters, which those of `train` override.
        free_raw_data: Not used: the data is always kept.
        position: Unsupported.

    Raises:
        InputError: If `data` is not a table, or `position` is passed.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        reference: Dataset | None = None,
        weight: Any = None,
        group: Any = None,
        init_score: Any = None,
        feature_name: Sequence[str] | str = "auto",
        categorical_feature: Sequence[str | int] | str = "auto",
        params: Mapping[str, Any] | None = None,
        free_raw_data: bool = True,
        position: Any = None,
    ) -> None:
        if position is not None:
            raise InputError("`position` is not supported by gbdt-fast")
        self.data = tables.to_table(data)
        self.label = label
        self.reference = reference
        self.weight = weight
        self.group = group
        self.init_score = init_score
        self.feature_name = feature_name
        self.categorical_feature = categorical_feature
        self.params = dict(params or {})
        self.free_raw_data = free_raw_data

    def construct(self) -> Self:
        """Return the dataset. Binning happens in training."""
        return self

    def create_valid(self, data: Any, label: Any = None, *args: Any, **kwargs: Any) -> Dataset:
        """Return a validation set. The arguments after `label` start at `weight`."""
        return Dataset(data, label, self, *args, **kwargs)

    def subset(self, used_indices: Any, params: Mapping[str, Any] | None = None) -> Self:
        """Return the rows at `used_indices`, in their original order."""
        rows = np.sort(np.asarray(used_indices, np.int64))
        result = copy.copy(self)
        result.data = tables.take_rows(self.data, rows)
        result.params = dict(params or self.params)
        for name in ("label", "weight", "init_score"):
            if (values := self.get_field(name)) is not None:
                setattr(result, name, values[rows])
        if (query_ids := to_query_ids(self.group, self.num_data())) is not None:
            result.group = np.unique(query_ids[rows], return_counts=True)[1]
        return result

    def num_data(self) -> int:
        """Return the number of rows."""
        return int(self.data.shape[0])

    def num_feature(self) -> int:
        """Return the number of features."""
        return int(self.data.shape[1])

    def get_field(self, field_name: str) -> Any:
        """Return "label", "weight" or "init_score" as an array, or None if it is not set."""
        name = make_choice_type("label", "weight", "init_score").validate("field_name", field_name)
        return to_row_values(name, getattr(self, name), self.num_data())

    def get_data(self) -> Any:
        return self.data

    def get_label(self) -> Any:
        return self.get_field("label")

    def get_weight(self) -> Any:
        return self.get_field("weight")

    def get_init_score(self) -> Any:
        return self.get_field("init_score")

    def get_group(self) -> Array | None:
        return None if self.group is None else np.asarray(self.group, np.int32)

    def get_feature_name(self) -> list[str]:
        return model_text.get_feature_names(create_encoder(self, {}))

    def set_label(self, label: Any) -> Self:
        self.label = label
        return self

    def set_weight(self, weight: Any) -> Self:
        self.weight = weight
        return self

    def set_init_score(self, init_score: Any) -> Self:
        self.init_score = init_score
        return self

    def set_group(self, group: Any) -> Self:
        self.group = group
        return self

    def set_feature_name(self, feature_name: Sequence[str] | str) -> Self:
        self.feature_name = feature_name
        return self

    def set_categorical_feature(self, categorical_feature: Sequence[str | int] | str) -> Self:
        self.categorical_feature = categorical_feature
        return self

    def set_reference(self, reference: Dataset) -> Self:
        self.reference = reference
        return self


def create_encoder(dataset: Dataset, parameters: Mapping[str, Any]) -> FeatureEncoder:
    """Return the encoder of a training set, whose categorical features `parameters` may name."""
    names = None if isinstance(dataset.feature_name, str) else list(dataset.feature_name)
    references = dataset.categorical_feature
    if isinstance(references, str) and dataset.reference is not None:
        references = dataset.reference.categorical_feature
    if isinstance(references, str):
        columns = tables.read_categorical_columns(dataset.data)
        references = [index for index, column in columns.items() if not column.is_ordered]
        references = references or _parse_references(parameters.get("categorical_feature", ()))
    known_names = names or tables.get_column_names(dataset.data) or []
    for reference in references:
        if isinstance(reference, str) and reference not in known_names:
            raise InputError(f"`categorical_feature` has {reference!r}, which is not a feature")
    indices = [known_names.index(item) if isinstance(item, str) else item for item in references]
    return FeatureEncoder.from_table(dataset.data, names, list(map(int, indices)))


def _parse_references(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("name:"):
        return value.removeprefix("name:").split(",")
    return parse_list(value)


def encode_dataset(dataset: Dataset, encoder: FeatureEncoder) -> EncodedRows:
    """Convert a training or validation set."""
    if dataset.label is None:
        raise InputError("the `Dataset` has no `label`")
    return EncodedRows(
        encoder.encode(dataset.data),
        dataset.get_label(),
        dataset.get_weight(),
        to_query_ids(dataset.group, dataset.num_data()),
        dataset.get_init_score(),
    )


class Booster:
    """A trained model. `train` returns one, and the constructor loads one.

    Args:
        params: Stored as `params`.
        train_set: Unsupported: call `train`.
        model_file: A file from `save_model`, of this class or of LightGBM.
        model_str: The content of such a file.

    Attributes:
        best_iteration: The round count that early stopping chose. It is not positive without one.
        best_score: The metrics of that round, or of the last, by set and by name.
        model: The underlying `gbdt_fast.Model`, which takes a matrix with category codes.

    Raises:
        InputError: If the model is malformed or unsupported, or `train_set` is passed.
    """

    def __init__(
        self,
        params: Mapping[str, Any] | None = None,
        train_set: Dataset | None = None,
        model_file: str | os.PathLike[str] | None = None,
        model_str: str | None = None,
    ) -> None:
        if train_set is not None:
            raise InputError("`Booster(train_set=...)` is not supported by gbdt-fast; call `train`")
        self.params = normalize_parameters(params)
        self.best_iteration = -1
        self.best_score: dict[str, dict[str, float]] = {}
        self.model: Model | None = None
        self.encoder = FeatureEncoder(0, None, [], [])
        self.predicts_raw_scores = False
        self.training_set_name = "training"
        if model_file is not None:
            model_str = Path(model_file).read_text(encoding="utf-8", errors="replace")
        if model_str is not None:
            self.model_from_string(model_str)

    def predict(
        self,
        data: Any,
        start_iteration: int = 0,
        num_iteration: int | None = None,
        raw_score: bool = False,
        pred_leaf: bool = False,
        pred_contrib: bool = False,
        data_has_header: bool = False,
        validate_features: bool = False,
        **kwargs: Any,
    ) -> Array:
        """Predict values, probabilities, raw scores, leaf indices or SHAP values.

        Args:
            data: The features, which are matched by position.
            start_iteration: The first round to use.
            num_iteration: The number of rounds. None is `best_iteration`, and 0 or less is all.
            raw_score: Return raw scores.
            pred_leaf: Return each row's leaf index in each tree.
            pred_contrib: Return, per class, the SHAP value of each feature and then the base value.
            data_has_header: Not used: it concerns files.
            validate_features: Require the column names of the training data.
            **kwargs: Parameters, of which only the number of threads has an effect.

        Returns:
            An array with one row per input row.

        Raises:
            InputError: If `data` does not match the model.
        """
        parameters = normalize_parameters(kwargs)
        validate_supported(parameters, {"pred_early_stop": (False,)})
        if validate_features:
            self.encoder.validate_names(tables.get_column_names(tables.to_table(data)))
        model = self._select_rounds(start_iteration, num_iteration)
        matrix = self.encoder.encode(data)
        options = {"on_unknown": "ignore"} if self.encoder.categorical_indices else {}
        if (thread_count := parameters.get("num_threads", 0)) > 0:
            options["n_jobs"] = thread_count
        if pred_leaf:
            leaf_ranks = models.to_leaf_ranks(model, model.predict_leaves(matrix, **options))
            return leaf_ranks.astype(np.int32)
        if pred_contrib:
            contributions = models.compute_contributions(model, matrix, **options)
            return contributions.reshape(len(contributions), -1)
        if raw_score or self.predicts_raw_scores:
            return model.predict_raw(matrix, **options)
        return models.predict_values(model, matrix, **options)

    def _select_rounds(self, start: int, round_count: int | None) -> Model:
        """Return a slice of the model. As in LightGBM, the base score is part of round 0."""
        model = models.require_model(self.model)
        start = max(0, start)
        if round_count is None:
            round_count = 0 if start else self.best_iteration
        model = models.take_rounds(
            model, start, start + round_count if round_count > 0 else model.n_rounds
        )
        return models.with_base_score(model, 0.0) if start else model

    def feature_importance(
        self, importance_type: str = "split", iteration: int | None = None
    ) -> Array:
        """Return each feature's number of splits ("split") or their total gain ("gain")."""
        make_choice_type("split", "gain").validate("importance_type", importance_type)
        counts, gains = models.sum_splits_by_feature(self._select_rounds(0, iteration))
        return counts.astype(np.int32) if importance_type == "split" else gains

    def model_to_string(
        self,
        num_iteration: int | None = None,
        start_iteration: int = 0,
        importance_type: str = "split",
    ) -> str:
        """Return the model in LightGBM's text format. The rounds are selected as in `predict`."""
        model = self._select_rounds(start_iteration, num_iteration)
        return model_text.format_model(model, self.encoder, self.predicts_raw_scores)

    def model_from_string(self, model_str: str) -> Self:
        """Replace the model with one in LightGBM's text format."""
        self.model, self.encoder, self.predicts_raw_scores = model_text.parse_model(model_str)
        return self

    def save_model(self, filename: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Self:
        """Write the result of `model_to_string`, which takes the other arguments, to a file."""
        write_bytes_atomically(filename, self.model_to_string(*args, **kwargs).encode())
        return self

    def reset_parameter(self, params: Mapping[str, Any]) -> Self:
        """Change parameters. During training, they apply from the next round."""
        changes = normalize_parameters(params)
        for name in changes.keys() & {"objective", "num_class", "metric", "max_bin"}:
            if changes[name] != self.params.get(name):
                raise make_unsupported_error(name, changes[name], "it cannot be reset")
        self.params.update(changes)
        return self

    def feature_name(self) -> list[str]:
        """Return the feature names."""
        return model_text.get_feature_names(self.encoder)

    def num_feature(self) -> int:
        """Return the number of features."""
        return self.encoder.feature_count

    def current_iteration(self) -> int:
        """Return the number of rounds."""
        return models.require_model(self.model).n_rounds

    def num_model_per_iteration(self) -> int:
        """Return the number of trees in a round."""
        return len(models.get_base_score(models.require_model(self.model)))

    def num_trees(self) -> int:
        """Return the number of trees."""
        return self.current_iteration() * self.num_model_per_iteration()

    def free_dataset(self) -> Self:
        """Return the booster, which holds no dataset."""
        return self

    @property
    def pandas_categorical(self) -> list[list[Any]]:
        """The categories of each training column that had a categorical dtype."""
        return self.encoder.category_lists
