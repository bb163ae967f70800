"""Training on two worker processes of one thread each."""

import os
from unittest import mock

import dask.array
import distributed
import lightgbm
import pytest
import xgboost.dask

import gbdt_fast.dask
from bench import data
from bench.libraries import (
    OURS,
    compute_test_loss,
    make_lightgbm_settings,
    make_our_settings,
    make_xgboost_settings,
)
from gbdt_fast.dask.cluster import Cluster

N_ROWS = 4_000_000


def fit_gbdt_fast(client, X, y):
    return gbdt_fast.dask.train(X, y, client=client, **make_our_settings(n_jobs=1)).predict_proba


def fit_lightgbm(client, X, y):
    model = lightgbm.DaskLGBMClassifier(client=client, **make_lightgbm_settings(num_threads=1))
    return model.fit(X, y).booster_.predict


def fit_xgboost(client, X, y):
    matrix = xgboost.dask.DaskQuantileDMatrix(client, X, y, max_bin=255)
    return xgboost.dask.train(client, make_xgboost_settings(2) | {"nthread": 1}, matrix, 100)[
        "booster"
    ].inplace_predict


@pytest.mark.parametrize(
    ("library", "fit"),
    [(OURS, fit_gbdt_fast), ("LightGBM", fit_lightgbm), ("XGBoost", fit_xgboost)],
)
def test_cluster(timer, monkeypatch, library, fit):
    table, closed_clusters, close = data.make_dense_table(N_ROWS, 28), [], Cluster.close
    monkeypatch.setattr(
        Cluster, "close", lambda cluster: closed_clusters.append(cluster) or close(cluster)
    )
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    with (
        mock.patch.dict(os.environ),  # A cluster sets OMP_NUM_THREADS in this process too.
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        workers = sorted(client.nthreads())

        def scatter_rows(array):
            halves = zip(workers, (array[: N_ROWS // 2], array[N_ROWS // 2 :]), strict=True)
            return dask.array.concatenate(
                [
                    dask.array.from_delayed(
                        client.scatter(half, workers=[worker]), half.shape, half.dtype
                    )
                    for worker, half in halves
                ]
            )

        X, y = scatter_rows(table.X), scatter_rows(table.y)
        client.run(
            lambda: (
                __import__("gbdt_fast.dask")
                and __import__("lightgbm")
                and __import__("xgboost")
                and None
            )
        )
        predict, result = timer.time_function(
            "Fit 4M x 28 on two Dask workers", library, lambda: fit(client, X, y)
        )
    result.loss = compute_test_loss(table, predict(table.X_test))
    if closed_clusters:
        result.comment = (
            f"{closed_clusters[0].n_round_trips / 100:.1f} round trips and "
            f"{closed_clusters[0].bytes_received / 200e6:.2f} MB from each worker, a tree"
        )
