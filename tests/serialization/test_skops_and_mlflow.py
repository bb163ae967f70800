import mlflow
import polars as pl
import skops.io
from numpy.testing import assert_array_equal

import gbdt_fast as gf
from tests.tables import make_customers


def test_model_round_trips_through_skops_and_mlflow_after_predicting(tmp_path, monkeypatch):
    table = make_customers().with_columns(
        town=pl.when(pl.int_range(1500) % 9 > 0).then("town"), floor=pl.int_range(1500) % 5 * 10
    )
    X = table.drop("joined", "spend", "status").rename({"bill": 'monthly "bill"'}).to_pandas()
    estimator = gf.GBDTClassifier(n_estimators=5).fit(X, table["status"].to_numpy())
    expected = estimator.predict_proba(X)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "runs").as_uri())
    for model in (estimator, estimator.model_):
        skops_model = skops.io.loads(skops.io.dumps(model), trusted=gf.SKOPS_TYPES)
        assert_array_equal(skops_model.predict_proba(X), expected)
        with mlflow.start_run():
            model_uri = mlflow.sklearn.log_model(
                model, name="model", skops_trusted_types=gf.SKOPS_TYPES, pip_requirements=[]
            ).model_uri
        assert_array_equal(mlflow.sklearn.load_model(model_uri).predict_proba(X), expected)
        assert_array_equal(mlflow.pyfunc.load_model(model_uri).predict(X), model.predict(X))
