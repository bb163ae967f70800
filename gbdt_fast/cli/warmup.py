"""`gbdt-fast warmup`: call every kernel once, so that all are compiled and cached for this CPU."""

import time
from typing import Any

import numpy as np
import scipy.sparse

from gbdt_fast.cli.console import print_lines
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning.value_summary import MAX_SAMPLE_ROWS
from gbdt_fast.engine.jit import cache
from gbdt_fast.errors import InputError
from gbdt_fast.metadata_columns import split_metadata_arguments
from gbdt_fast.objectives.losses import LOSSES
from gbdt_fast.training import train

_SMALL_ROW_COUNT = 2000
_SURVIVAL_LOSSES = ("cox", "aft")


def run_warmup() -> None:
    """Compile all kernels for this exact CPU, bypassing a wheel's portable kernels."""
    start_time = time.perf_counter()
    cache_directory = cache.find_writable_directory()
    if cache_directory is None:
        raise InputError(
            "no kernel cache directory is writable; set NUMBA_CACHE_DIR to one that is"
        )
    cache.portable_kernels_enabled = False
    compile_all_kernels()
    seconds = time.perf_counter() - start_time
    print_lines(f"Compiled all kernels for this CPU into {cache_directory} in {seconds:.0f} s")


def compile_all_kernels() -> None:
    """Train and apply small models that together call every kernel."""
    rng = np.random.default_rng(0)
    X_large = rng.random((MAX_SAMPLE_ROWS + 1, 2))
    X = X_large[:_SMALL_ROW_COUNT]
    targets = (X + rng.random(X.shape)) / 2  # With noise, so that no feature is a target leak.
    labels = 1 + (3 * targets[:, 0]).astype(np.int64)
    query_ids = np.arange(len(X)) // 10

    train(X, targets[:, 0], n_estimators=2, early_stopping_rounds=1)  # The holdout split.
    _compile_feature_engineering_kernels(X, labels, query_ids)
    for loss in LOSSES:
        if loss not in _SURVIVAL_LOSSES:
            _train_and_apply(
                X, labels, loss=loss, query=query_ids if loss == "lambdarank" else None
            )
    for loss in _SURVIVAL_LOSSES:
        _train_and_apply(X, labels, loss=loss, event=X[:, 1] < 0.7)
    _train_and_apply(X, targets, shared_trees=True)
    _train_and_apply(X, targets, shared_trees=True, max_leaves=300, min_samples_leaf=1)
    _train_and_apply(
        X, labels > 1, subsample=0.5, split_search="screened", monotone_constraints={0: 1}
    )
    _train_and_apply(X_large, X_large[:, 0] + X_large[:, 1], loss="absolute_error", max_leaves=300)
    _train_and_apply(X, rng.random(len(X)), max_leaves=300, min_samples_leaf=1)
    _train_and_apply(scipy.sparse.csr_array(X), targets[:, 0])


def _compile_feature_engineering_kernels(X: Array, labels: Array, query_ids: Array) -> None:
    """Run AutoML on a table with a text column, so that it derives features."""
    texts = [
        f"grade {label} in query {query_id} and row {row}"
        for row, (label, query_id) in enumerate(zip(labels, query_ids, strict=True))
    ]
    table = {"first": X[:, 0], "second": X[:, 1], "note": texts}
    train(table, labels + X[:, 1], text_features="note").predict(table)


def _train_and_apply(data: Any, target: Array, **arguments: Any) -> None:
    """Train two rounds with a validation set, and call each prediction method."""
    metadata_arguments, _ = split_metadata_arguments(arguments)
    valid = {"data": data, "target": target} | metadata_arguments
    model = train(data, target, valid=valid, n_estimators=2, **arguments)
    model.predict(data[:1])
    if model.classes is not None:
        model.predict_proba(data[:1])
    model.predict_leaves(data[:1])
    model.shap_values(data[:1])
    model.shap_values(data[:1], background=data[:1])
    model.evaluate(data, target, **metadata_arguments)
