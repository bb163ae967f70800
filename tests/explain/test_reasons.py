"""Per-row reason codes, and `shap.Explanation` objects."""

import io

import numpy as np
import polars as pl
import pytest
import scipy.sparse
import shap
from matplotlib import pyplot
from numpy.testing import assert_allclose

import gbdt_fast as gf
from tests.tables import make_customers, make_regression_data

TABLE = make_customers()


@pytest.fixture(scope="module")
def model():
    return gf.train(TABLE, "status", drop=["spend"], n_estimators=30)


def format_expected_value(value):
    match value:
        case None:
            return None
        case bool():
            return str(value).lower()
        case _:
            return str(value).removesuffix(".0")


def test_reasons_list_largest_shap_values_with_input_values(model):
    rows = TABLE[:60].with_columns(pl.col("plan").replace("One year", "=new"))
    reasons = model.reasons(rows, 3, on_unknown="ignore")
    shap_values = model.shap_values(rows, on_unknown="ignore")[0]
    for row, row_shap_values, row_reasons in zip(
        rows.to_dicts(), shap_values, reasons.rows(), strict=True
    ):
        for rank, index in enumerate(np.argsort(-abs(row_shap_values))[:3]):
            name = model.columns[index]
            expected = (name, format_expected_value(row[name]), row_shap_values[index])
            assert row_reasons[3 * rank : 3 * rank + 3] == expected


def test_direction_up_keeps_only_positive_shap_values(model):
    reason_values = model.reasons(TABLE[:60], 9, "up").select(pl.col("^.*shap$")).to_numpy()
    expected = model.shap_values(TABLE[:60])[0].clip(0).sum(axis=1)
    assert_allclose(np.nansum(reason_values, axis=1), expected)


def test_multiclass_reasons_select_output_and_accept_sparse_input():
    X, y = make_regression_data(500)
    X_sparse = scipy.sparse.csr_array(X)
    labels = np.array(list("abc"))[np.digitize(y, [-1, 1])]
    model = gf.train(X_sparse, labels, n_estimators=5)
    reasons = model.reasons(X_sparse, 1)
    assert reasons["reasons_for"].to_list() == model.predict(X).tolist()
    assert reasons.equals(model.reasons(X, 1))
    expected = abs(model.shap_values(X)[0][..., 2]).max(axis=1)
    assert_allclose(model.reasons(X, 1, output="c")["reason_1_shap"].abs(), expected)


def test_predict_command_writes_escaped_reasons_and_applies_threshold(run_cli, model):
    model.save("model.gbdt")
    TABLE[:40].with_columns(plan=pl.lit("=1+1")).write_csv("new.csv")
    flags = "--reasons", 6, "--threshold", 0.9, "--on-unknown", "ignore"
    csv_text = run_cli("predict", "model.gbdt", "new.csv", *flags)
    assert csv_text.count(",plan,'=1+1,") == 40
    output = pl.read_csv(io.StringIO(csv_text), infer_schema=False)
    exceeds_threshold = output["probability_Stayed"].cast(float) > 0.9
    assert (output["prediction"] == "Stayed").equals(exceeds_threshold)


def test_explanation_sums_to_raw_score_and_works_with_shap_plots(model):
    explanation = model.explain(TABLE[:50])
    raw_scores = explanation.values.sum(axis=1) + explanation.base_values
    assert_allclose(raw_scores, model.predict_raw(TABLE[:50]))
    shap.plots.waterfall(explanation[0], show=False)
    labels = " ".join(label.get_text() for label in pyplot.gcf().axes[0].get_yticklabels())
    assert f"{TABLE['plan'][0]} = plan" in labels
    shap.plots.beeswarm(explanation, show=False)
    shap.plots.scatter(explanation[:, "plan"], show=False)
    pyplot.close("all")


def test_multiclass_explanation_is_indexed_by_class_name():
    model = gf.train(TABLE, "plan", n_estimators=2)
    class_values = model.explain(TABLE[:9])[:, :, "One year"].values
    assert_allclose(class_values, model.shap_values(TABLE[:9])[0][..., 2])
