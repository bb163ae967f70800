"""XGBoost's `DMatrix` and `Booster`."""

import base64
import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gbdt_fast.compat import data as tables
from gbdt_fast.compat import models
from gbdt_fast.compat.data import EncodedRows, FeatureEncoder, to_query_ids, to_row_values
from gbdt_fast.compat.xgboost.parameters import normalize_parameters
from gbdt_fast.engine.arrays import Array
from gbdt_fast.errors import InputError
from gbdt_fast.model import Model, load
from gbdt_fast.serialization.atomic_write import write_bytes_atomically
from gbdt_fast.setting_types import make_choice_type

_FILE_MARKER = "gbdt_fast_booster"
"""The key of a saved booster's model, which distinguishes the file from XGBoost's."""


class DMatrix:
    """Features with their labels and other per-row data.

    Args:
        data: A pandas, Polars or Arrow frame, a 2-D array or a SciPy sparse matrix.
        label: The target of each row.
        weight: The sample weight of each row or, for ranking, of each query.
        base_margin: Each row's initial raw score, which replaces the model's base score.
        missing: The value that means missing, in addition to NaN.
        feature_names: The feature names. By default the column names.
        feature_types: A type per feature, of which "c" means category codes.
        nthread: Not used.
        group: For ranking, the sizes of the consecutive queries.
        qid: For ranking, the query ID of each row.
        enable_categorical: Whether columns may have a categorical dtype.

    Raises:
        InputError: If `data` is not a table, or has a categorical dtype that is not enabled.
    """

    def __init__(
        self,
        data: Any,
        label: Any = None,
        *,
        weight: Any = None,
        base_margin: Any = None,
        missing: float | None = None,
        feature_names: Sequence[str] | None = None,
        feature_types: Sequence[str] | None = None,
        nthread: int | None = None,
        group: Any = None,
        qid: Any = None,
        enable_categorical: bool = True,
    ) -> None:
        self.data = tables.to_table(data)
        if not enable_categorical and tables.read_categorical_columns(self.data):
            raise InputError("a column with a categorical dtype needs `enable_categorical`=True")
        row_count = self.num_row()
        self.missing = math.nan if missing is None else missing
        self.feature_names = tables.get_column_names(self.data)
        if feature_names is not None:
            self.feature_names = list(feature_names)
        self.feature_types = feature_types
        self._query = to_query_ids(group, row_count)
        if qid is not None:
            self._query = np.unique(qid, return_inverse=True)[1].ravel()
        self._label = to_row_values("label", label, row_count)
        self._base_margin = to_row_values("base_margin", base_margin, row_count)
        weight_count = row_count if self._query is None else int(self._query.max()) + 1
        self._weight = to_row_values("weight", weight, weight_count)

    def num_row(self) -> int:
        """Return the number of rows."""
        return int(self.data.shape[0])

    def num_col(self) -> int:
        """Return the number of features."""
        return int(self.data.shape[1])

    def get_label(self) -> Array:
        """Return the labels, or an empty array."""
        return np.empty(0) if self._label is None else self._label

    def set_label(self, label: Any) -> None:
        """Replace the labels."""
        self._label = to_row_values("label", label, self.num_row())

    def get_weight(self) -> Array:
        """Return the weights, or an empty array."""
        return np.empty(0) if self._weight is None else self._weight

    def get_base_margin(self) -> Array:
        """Return the initial raw scores, or an empty array."""
        return np.empty(0) if self._base_margin is None else self._base_margin

    def create_encoder(self) -> FeatureEncoder:
        """Return the encoder for training on these rows."""
        indices = list(tables.read_categorical_columns(self.data))
        if self.feature_types is not None:
            indices = [index for index, kind in enumerate(self.feature_types) if kind == "c"]
        return FeatureEncoder.from_table(self.data, self.feature_names, indices)

    def encode(self, encoder: FeatureEncoder) -> EncodedRows:
        """Convert a training or validation set. Its `offset` is the whole `base_margin`."""
        if self._label is None:
            raise InputError("the `DMatrix` has no `label`")
        encoder.validate_names(self.feature_names)
        weight = self._weight
        if weight is not None and self._query is not None:
            weight = (weight / weight.mean())[self._query]
        matrix = encoder.encode(self.data, self.missing)
        return EncodedRows(matrix, self._label, weight, self._query, self._base_margin)


class Booster:
    """A trained model. `train` returns one, and the constructor loads one.

    Args:
        params: Stored as `params`.
        model_file: A file from this class's `save_model`.

    Attributes:
        best_iteration: The zero-based best round. It exists only after early stopping.
        best_score: The metric in that round.
        model: The underlying `gbdt_fast.Model`, which takes a matrix with category codes.

    Raises:
        InputError: If `model_file` is not such a file.
    """

    best_iteration: int
    best_score: float

    def __init__(
        self, params: Any = None, *, model_file: str | os.PathLike[str] | None = None
    ) -> None:
        self.params = normalize_parameters(params)
        self.model: Model | None = None
        self.encoder = FeatureEncoder(0, None, [], [])
        if model_file is not None:
            self.load_model(model_file)

    def predict(
        self,
        data: DMatrix,
        *,
        output_margin: bool = False,
        pred_leaf: bool = False,
        pred_contribs: bool = False,
        validate_features: bool = True,
        iteration_range: tuple[int, int] = (0, 0),
    ) -> Array:
        """Predict values, probabilities, raw scores, leaf indices or SHAP values.

        Args:
            data: The rows.
            output_margin: Return raw scores.
            pred_leaf: Return the node index of each row's leaf in each tree.
            pred_contribs: Return, per class, the SHAP value of each feature and the base value.
            validate_features: Require the feature names of the training data.
            iteration_range: The first round to use and the end. An end of 0 is the last round.

        Returns:
            An array with one row per input row.

        Raises:
            InputError: If `data` does not match the model.
        """
        if validate_features:
            self.encoder.validate_names(data.feature_names)
        start, stop = iteration_range
        model = models.require_model(self.model)
        model = models.take_rounds(model, start, stop or model.n_rounds)
        matrix = self.encoder.encode(data.data, data.missing)
        options: dict[str, Any] = (
            {"on_unknown": "ignore"} if self.encoder.categorical_indices else {}
        )
        if pred_leaf:
            return model.predict_leaves(matrix, **options)
        if len(base_margin := data.get_base_margin()):
            options["offset"] = to_offset(base_margin, models.get_base_score(model))
        if pred_contribs:
            contributions = models.compute_contributions(model, matrix, **options)
            return contributions[:, 0] if contributions.shape[1] == 1 else contributions
        objective = self.params.get("objective")
        if output_margin or objective == "binary:logitraw":
            return model.predict_raw(matrix, **options)
        values = models.predict_values(model, matrix, **options)
        return values.argmax(axis=1).astype(float) if objective == "multi:softmax" else values

    def get_score(self, *, importance_type: str = "weight") -> dict[str, float]:
        """Return, by used feature, its split count ("weight"), mean "gain" or "total_gain"."""
        kinds = make_choice_type("weight", "gain", "total_gain")
        counts, gains = models.sum_splits_by_feature(models.require_model(self.model))
        scores = {"weight": counts, "gain": gains / np.maximum(counts, 1), "total_gain": gains}[
            kinds.validate("importance_type", importance_type)
        ]
        names = self.list_feature_names()
        return {names[index]: float(scores[index]) for index in np.flatnonzero(counts)}

    def get_fscore(self) -> dict[str, float]:
        """Return the number of splits on each used feature."""
        return self.get_score()

    @property
    def feature_names(self) -> list[str] | None:
        """The feature names, or None if the training data had none."""
        return self.encoder.names

    def list_feature_names(self) -> list[str]:
        """Return `feature_names`, or else the default names "f0", "f1" and so on."""
        return self.encoder.names or [f"f{index}" for index in range(self.num_features())]

    def num_features(self) -> int:
        """Return the number of features."""
        return self.encoder.feature_count

    def num_boosted_rounds(self) -> int:
        """Return the number of rounds. During training, it excludes those of the current call."""
        return self.model.n_rounds if self.model else 0

    def set_param(self, params: Mapping[str, Any] | str, value: Any = None) -> None:
        """Change one parameter or several. During training, they apply from the next round."""
        self.params.update(
            normalize_parameters({params: value} if isinstance(params, str) else params)
        )

    def save_model(self, fname: str | os.PathLike[str]) -> None:
        """Write a JSON file for `load_model`. XGBoost cannot read it."""
        content = models.write_to_bytes(models.require_model(self.model).save)
        document = {
            _FILE_MARKER: base64.b64encode(content).decode(),
            "encoder": dataclasses.asdict(self.encoder),
            "objective": self.params.get("objective"),
            "best_iteration": getattr(self, "best_iteration", None),
            "best_score": getattr(self, "best_score", None),
        }
        write_bytes_atomically(fname, json.dumps(document).encode())

    def load_model(self, fname: str | os.PathLike[str]) -> None:
        """Replace the model with one that `save_model` wrote."""
        try:
            document = json.loads(Path(fname).read_bytes())
            content = base64.b64decode(document[_FILE_MARKER])
            encoder = FeatureEncoder(**document["encoder"])
            objective = document["objective"]
            best_round = {name: document[name] for name in ("best_iteration", "best_score")}
        except ValueError, KeyError, TypeError:
            raise InputError(
                f"{fname} is not from this module's `save_model`; read a file of XGBoost's with "
                "`gbdt_fast.import_model`"
            ) from None
        self.model, self.encoder = models.read_from_bytes(load, content), encoder
        self.set_param("objective", objective)
        for name, value in best_round.items():
            vars(self).pop(name, None)
            if value is not None:
                setattr(self, name, value)


def to_offset(base_margin: Array, base_score: Array) -> Array:
    """Return the offset that makes the raw scores start at `base_margin`, not at `base_score`."""
    if len(base_score) > 1:
        raise InputError("`base_margin` is not supported by gbdt-fast for several classes")
    return base_margin - base_score[0]
