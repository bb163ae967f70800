"""Distributed training and prediction on a local cluster of worker processes."""

import os
import signal
from unittest import mock

import dask.array
import dask.dataframe
import distributed
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
import gbdt_fast.dask
from tests.tables import get_model_bytes, make_customers, make_regression_data

TABLE = (
    make_customers(24_000)
    .drop("town")
    .to_pandas()
    .assign(weight=np.linspace(0, 3, 24_000), years=np.linspace(1, 2, 24_000))
)
TABLE["claims"] = np.random.default_rng(1).poisson(TABLE.years * np.exp(TABLE.spend / 4))
TRAINING_TABLE = TABLE.iloc[1::2]
TEST_TABLE = TABLE.iloc[::2]
FEATURES = ["plan", "age", "bill", "joined", "member"]
DASK_FRAME = dask.dataframe.from_pandas(TRAINING_TABLE, npartitions=5)


@pytest.fixture(scope="module", autouse=True)
def _restore_environment():
    with mock.patch.dict(os.environ):  # A cluster sets OMP_NUM_THREADS in this process too.
        yield


def start_cluster(n_workers, threads_per_worker=1):
    return distributed.LocalCluster(
        n_workers=n_workers,
        threads_per_worker=threads_per_worker,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        silence_logs=50,
    )


@pytest.fixture(scope="module")
def client():
    with start_cluster(2) as cluster, distributed.Client(cluster) as client:
        assert len(client.nthreads()) == 2
        yield client


@pytest.mark.parametrize(
    ("target", "extra_arguments"),
    [
        (
            "spend",
            {"monotone_constraints": {"age": -1}, "interaction_constraints": [["age", "bill"]]},
        ),
        ("status", {"weight": "weight", "offset": "years", "class_weight": "balanced"}),
        ("spend", {"min_child_weight": 1500, "max_features_per_tree": 0.5}),
        ("claims", {"exposure": "years"}),
        ("claims", {"loss": "tweedie"}),
        ("years", {"loss": "gamma"}),
        ("claims", {"loss": "log_loss", "max_leaves": 4}),
        ("spend", {"loss": lambda target, raw_scores: (raw_scores - target, 1.0)}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(value),
)
def test_distributed_loss_matches_local_training(client, target, extra_arguments):
    arguments = {"features": FEATURES, "n_estimators": 8, "learning_rate": 0.3, "max_leaves": 12}
    arguments |= extra_arguments
    cluster_model = gf.dask.train(DASK_FRAME, target, client=client, **arguments)
    local_model = gf.train(DASK_FRAME.compute(), target, **arguments)
    assert_allclose(cluster_model.forest.base_score, local_model.forest.base_score, atol=1e-7)
    cluster_loss, local_loss = (
        next(iter(model.evaluate(TEST_TABLE).values())) for model in (cluster_model, local_model)
    )
    assert cluster_loss == pytest.approx(local_loss, rel=0.003)


def test_model_is_identical_across_worker_counts(client, tmp_path):
    X, y = make_regression_data(300_000, 4, missing=0.05)
    X[:, 2] = np.arange(len(y)) % 100_000 == 5
    chunks = ((100_000, 0, 150_000, 30, 49_970), 2)
    settings = {
        "n_estimators": 4,
        "subsample": 0.5,
        "max_features": 0.7,
        "early_stopping_rounds": 2,
    }

    def train_and_serialize(client):
        model = gf.dask.train(
            dask.array.from_array(X, chunks), dask.array.from_array(y), client=client, **settings
        )
        assert model.predictor.training_summary.row_count == len(y)
        assert not model.schema.columns[2].unused_reason
        return get_model_bytes(model, tmp_path)

    expected = train_and_serialize(client)
    for n_workers, threads_per_worker in ((1, 2), (3, 1)):
        with (
            start_cluster(n_workers, threads_per_worker) as cluster,
            distributed.Client(cluster, set_as_default=False) as other_client,
        ):
            assert train_and_serialize(other_client) == expected


def test_model_records_history_and_drift_profile(client):
    X, y = make_regression_data(12_000)
    data = dask.array.from_array(X, (4000, -1))
    target = dask.array.from_array(y + 9, 4000)
    settings = {"n_estimators": 3, "metric": "rmsle", "early_stopping_rounds": 2}
    model = gbdt_fast.dask.train(data, target, client=client, **settings)
    assert model.history["train_rmsle"] == pytest.approx(model.history["valid_rmsle"], rel=0.2)
    assert not model.drift(make_regression_data(3000, seed=1)[0]).has_drifted
    assert model.drift(X * [1, 100, 1, 1, 1]).columns[0].name == "x1"


def test_early_stopping_with_single_class_and_empty_partitions(client):
    frame = dask.dataframe.from_pandas(
        TRAINING_TABLE.sort_values("status", ignore_index=True), npartitions=8
    )
    frame = frame.map_partitions(lambda rows: rows[(rows.index < 3000) | (rows.index >= 6000)])
    valid = dask.dataframe.from_pandas(TEST_TABLE, npartitions=3)
    settings = {
        "features": FEATURES,
        "learning_rate": 0.5,
        "early_stopping_rounds": 3,
        "metric": ["log_loss", "accuracy"],
    }
    model = gf.dask.train(frame, "status", client=client, valid=valid, **settings)
    history = model.history["valid_log_loss"]
    assert model.n_rounds == np.argmin(history) + 1 == len(history) - 3
    assert model.evaluate(TEST_TABLE)["log_loss"] == pytest.approx(min(history))


def test_duplicates_in_different_partitions_do_not_inflate_validation_score(client, rng):
    features = rng.normal(size=(1000, 5))
    entities = rng.integers(1000, size=5000)
    model = gf.dask.train(
        dask.array.from_array(features[entities], chunks=(1700, 5)),
        dask.array.from_array(rng.normal(size=1000)[entities], chunks=1700),
        client=client,
        n_estimators=10,
        learning_rate=0.5,
        early_stopping_rounds=2,
    )
    assert "duplicates grouped" in model.validation["split"]
    assert model.validation["metrics"]["rmse"] > 0.85  # The target is noise of scale 1.


def test_partition_may_contain_only_a_zero_weight_class(client):
    table = TRAINING_TABLE.sort_values("claims", ignore_index=True).query("claims < 3")
    frame = dask.dataframe.from_pandas(table, npartitions=8)
    assert set(frame.partitions[0].compute().claims) == {0}
    settings = {"features": FEATURES, "n_estimators": 4, "class_weight": {0: 0.0}}
    cluster_model = gf.dask.train(frame, "claims", client=client, valid=frame, **settings)
    local_model = gf.train(table, "claims", valid=table, **settings)
    for key, expected in local_model.history.items():
        assert_allclose(cluster_model.history[key], expected, rtol=0.01)
    with pytest.raises(gf.InputError, match="every row a weight of zero"):
        gf.dask.train(frame, "claims", client=client, valid=frame.partitions[0], **settings)


def test_predict_returns_lazy_array_with_one_chunk_per_partition(client):
    model = gf.train(TABLE, "status", features=FEATURES, n_estimators=3)
    for method in ("predict", "predict_proba", "predict_raw"):
        predictions = gf.dask.predict(model, DASK_FRAME, method)
        assert predictions.npartitions == 5
        expected = getattr(model, method)(DASK_FRAME.compute())
        assert_array_equal(client.compute(predictions).result(), expected)


def test_cli_trains_on_files_with_scheduler(client, run_cli):
    for index in range(3):
        TABLE.iloc[index::3].to_csv(f"part-{index}.csv", index=False)
    arguments = ["train", "part-*.csv", "--target", "spend", "--n-estimators", "30"]
    output = run_cli(*arguments, "--scheduler", client.scheduler.address)
    assert "Read 24,000 rows" in output
    assert gf.load("model.gbdt").evaluate(TABLE)["r2"] > 0.75


@pytest.mark.parametrize(
    ("arguments", "expected_text"),
    [
        ({"loss": "huber"}, "huber"),
        ({"metric": "r2"}, "r2"),
        ({"time": "joined"}, "time"),
        ({"categorical_features": ["joined"]}, "700 categories"),
    ],
)
def test_unsupported_option_is_named_in_error(client, arguments, expected_text):
    with pytest.raises(gf.InputError, match=f"{expected_text}.*not supported on a cluster"):
        gf.dask.train(DASK_FRAME, "spend", client=client, **arguments)


def test_data_error_names_its_partition(client):
    with pytest.raises(gf.InputError, match="in partition .*'age' is missing"):
        gf.dask.train(DASK_FRAME, "age", client=client)


def test_lost_worker_raises_cluster_error_with_completed_rounds(client):
    settings = {"features": FEATURES, "max_leaves": 8}
    with (
        start_cluster(2) as cluster,
        distributed.Client(cluster, set_as_default=False) as failing_client,
    ):
        worker_pid = min(failing_client.run(os.getpid).values())

        def kill_worker(progress):
            if progress.round == 4:
                os.kill(worker_pid, signal.SIGKILL)

        with pytest.raises(gf.dask.ClusterError) as exception_info:
            gf.dask.train(
                DASK_FRAME,
                "spend",
                client=failing_client,
                n_estimators=50,
                callbacks=[kill_worker],
                **settings,
            )
    partial_model = exception_info.value.model
    assert partial_model.n_rounds == 4
    continued = gf.dask.train(
        DASK_FRAME, "spend", client=client, n_estimators=6, init_model=partial_model
    )
    uninterrupted = gf.dask.train(DASK_FRAME, "spend", client=client, n_estimators=10, **settings)
    assert_allclose(continued.predict(TEST_TABLE), uninterrupted.predict(TEST_TABLE), atol=1e-9)


def test_column_formats_are_inferred_across_all_partitions(client, tmp_path):
    """The first partition has ambiguous dates and numbers, and an all-missing string column."""
    table = TABLE[:2000].sort_values("joined", key=lambda days: days.dt.day)
    table = table[["joined", "plan", "spend"]].assign(
        joined=table.joined.dt.strftime("%m/%d/%Y"), size=["1,250", "2,500"] * 500 + ["3,5"] * 1000
    )
    table.iloc[:500, 1] = None
    paths = [tmp_path / f"{index}.csv" for index in range(4)]
    for index, path in enumerate(paths):
        table[500 * index : 500 * (index + 1)].to_csv(path, index=False)
    expected = gf.train(table, "spend", n_estimators=5).predict(table)
    for data in (paths, dask.dataframe.from_pandas(table.reset_index(drop=True), npartitions=4)):
        model = gf.dask.train(data, "spend", client=client, n_estimators=5)
        assert_allclose(model.predict(table), expected, atol=0.01)
