"""Lazy prediction on a Dask collection."""

from collections.abc import Callable
from typing import Any, NamedTuple

import dask
import dask.array
import numpy as np

from gbdt_fast.dask.inputs import PartitionInput, create_partition_inputs
from gbdt_fast.dataset.task import Task, squeeze_outputs
from gbdt_fast.engine.arrays import Array
from gbdt_fast.model import Model
from gbdt_fast.prediction import OFFSET_METADATA_NAMES
from gbdt_fast.setting_types import make_choice_type


class _PredictionMethod(NamedTuple):
    predict: Callable[..., Array]
    convert_raw_scores: Callable[[Task, Array], Array]
    """Gives the same dtype and trailing shape as `predict`, without needing any data."""


_METHODS = {
    "predict": _PredictionMethod(Model.predict, Task.to_predictions),
    "predict_proba": _PredictionMethod(Model.predict_proba, Task.to_probabilities),
    "predict_raw": _PredictionMethod(Model.predict_raw, lambda _, scores: squeeze_outputs(scores)),
}


def predict(model: Model, data: Any, method: str = "predict", **options: Any) -> Any:
    """Predict each partition of a Dask collection lazily.

    Args:
        model: Any trained `Model`. It need not have been trained on a cluster.
        data: A Dask DataFrame or array, or paths or a glob pattern of files that every worker can
            read. Each file is one partition.
        method: The `Model` method to apply: `"predict"`, `"predict_proba"` or `"predict_raw"`.
        **options: The options of that method. `offset` and `exposure` may be column names, numbers,
            or Dask collections with the same partitions as `data`.

    Returns:
        A lazy Dask array with one chunk per partition. Its chunk sizes are unknown unless `data`
        is an array.

    Raises:
        InputError: `method` is unknown or does not apply to the model's task, or `data`, `offset`
            or `exposure` has an unsupported type. Errors in the rows are raised on `compute`.
    """
    prediction_method = _METHODS[make_choice_type(*_METHODS).validate("method", method)]
    empty_output = prediction_method.convert_raw_scores(
        model.predictor.task, np.zeros((0, len(model.forest.base_score)))
    )
    metadata_arguments = {name: options.pop(name, None) for name in OFFSET_METADATA_NAMES}
    inputs = create_partition_inputs(data, metadata_arguments)
    delayed_model = dask.delayed(model, traverse=False)
    row_counts = data.chunks[0] if isinstance(data, dask.array.Array) else [np.nan] * len(inputs)
    blocks = [
        dask.array.from_delayed(
            dask.delayed(_predict_partition)(
                delayed_model, partition_input, prediction_method.predict, options
            ),
            (row_count, *empty_output.shape[1:]),
            meta=empty_output,
        )
        for partition_input, row_count in zip(inputs, row_counts, strict=True)
    ]
    return dask.array.concatenate(blocks, allow_unknown_chunksizes=True)


def _predict_partition(
    model: Model,
    partition_input: PartitionInput,
    method: Callable[..., Array],
    options: dict[str, Any],
) -> Array:
    return method(model, partition_input.data, **partition_input.metadata_arguments, **options)
