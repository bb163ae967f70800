import numpy as np
import polars as pl
import pytest

import gbdt_fast as gf
from gbdt_fast.report import statistics
from tests.tables import make_customers

TABLE = make_customers()
AGES = TABLE["age"].cast(float).to_numpy()


@pytest.fixture(scope="module")
def model():
    return gf.train(TABLE, "spend", drop=["status"], n_estimators=9)


def test_segment_statistics_match_filtered_rows(model):
    scored = model.predictor.score_labeled_data(TABLE)
    table = TABLE.with_columns(prediction=model.predict(TABLE))
    age_index = model.columns.index("age")
    segments = statistics.evaluate_segments(model.predictor, scored, AGES, age_index)
    assert sum(segment.n_rows for segment in segments) == len(TABLE)

    min_age, max_age = map(int, segments[0].name.split(" to "))
    youngest = table.filter(pl.col("age").is_between(min_age, max_age))
    expected_means = [youngest["spend"].mean(), youngest["prediction"].mean()]
    assert segments[0].means == pytest.approx(expected_means)

    missing_age = table.filter(np.isnan(AGES))
    residuals = (missing_age["spend"] - missing_age["prediction"]).to_numpy()
    assert segments[-1].metric_value == pytest.approx(np.sqrt(np.mean(residuals**2)))


def test_period_means_match_group_by(model):
    scored = model.predictor.score_labeled_data(TABLE)
    (values,) = statistics.pair_predictions_with_targets(
        model.predictor, scored.raw_scores.T, scored.metadata.target
    )
    _, means = statistics.compute_period_means(AGES // 10, values, np.ones(len(AGES)))
    expected = TABLE.group_by(pl.col("age") // 10).agg(pl.mean("spend")).drop_nulls().sort("age")
    assert means.actual == pytest.approx(expected["spend"].to_numpy())
