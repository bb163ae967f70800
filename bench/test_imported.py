"""Scoring and SHAP values on the peers' own trees."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import pytest
import xgboost

import gbdt_fast as gf
from bench import data
from bench.libraries import FIT_FUNCTIONS, OURS, ModelSize


@functools.cache
def train_and_import(peer, leaves):
    peer_model = FIT_FUNCTIONS[peer](data.make_dense_table(200_000, 28), ModelSize(leaves))
    with tempfile.TemporaryDirectory() as directory:
        peer_model.model.save_model(path := Path(directory, "model.json"))
        return peer_model, gf.import_model(path)


def compute_peer_shap_values(peer, model, rows):
    if peer == "LightGBM":
        return model.predict(rows, pred_contrib=True)[:, :-1]
    return model.predict(xgboost.DMatrix(rows), pred_contribs=True)[:, :-1]


@pytest.mark.parametrize("is_ours", [True, False])
@pytest.mark.parametrize("work", ["Predict", "SHAP"])
@pytest.mark.parametrize("leaves", [31, 255])
@pytest.mark.parametrize("peer", ["LightGBM", "XGBoost"])
def test_imported(timer, peer, leaves, work, is_ours):
    peer_model, ours = train_and_import(peer, leaves)
    rows = data.make_dense_table(200_000, 28).X[: 200_000 if work == "Predict" else 1000]
    run_ours, run_peer = {
        "Predict": (lambda: ours.predict_proba(rows)[:, 1], lambda: peer_model.predict(rows)),
        "SHAP": (
            lambda: ours.shap_values(rows)[0],
            lambda: compute_peer_shap_values(peer, peer_model.model, rows),
        ),
    }[work]
    name = f"{peer} {xgboost.__version__}" if peer == "XGBoost" else peer
    case = f"{work} {len(rows):,} rows, {leaves}-leaf trees of {name}"
    values, result = timer.time_function(
        case, OURS if is_ours else peer, run_ours if is_ours else run_peer
    )
    if is_ours:
        result.comment = f"largest difference {np.abs(values - run_peer()).max():.0e}"
