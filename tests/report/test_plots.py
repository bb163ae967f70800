import numpy as np
import pytest
from matplotlib import pyplot

import gbdt_fast as gf
from gbdt_fast import plots
from tests.report.tables import MARKUP_NAME, MARKUP_TABLE
from tests.tables import make_customers

pytestmark = pytest.mark.filterwarnings("ignore:Glyph")


@pytest.fixture(scope="module")
def model():
    return gf.train(MARKUP_TABLE, "spend", drop=["status"], n_estimators=20, valid=MARKUP_TABLE)


@pytest.fixture
def ax():
    """Yield axes, and render them after the test."""
    figure, ax = pyplot.subplots()
    yield ax
    figure.canvas.draw()  # This raises if a label is parsed as mathtext.
    pyplot.close(figure)


def test_learning_curve_plots_validation_history(model, ax):
    assert plots.learning_curve(model, ax=ax) is ax
    assert ax.lines[1].get_ydata().tolist() == model.history["valid_rmse"]


def test_importance_bars_match_feature_importance(model, ax):
    assert plots.importance(model, ax=ax) is ax
    assert [bar.get_width() for bar in ax.patches] == list(model.importance().values())


def test_shap_summary_has_one_scatter_per_column(model, ax):
    assert plots.shap_summary(model, MARKUP_TABLE, ax=ax) is ax
    assert len(ax.collections) == 6


def test_explanation_bars_sum_to_shap_values(model, ax):
    assert plots.explanation(model, MARKUP_TABLE[:1], top=3, ax=ax) is ax
    shap_values, _ = model.shap_values(MARKUP_TABLE[:1])
    assert sum(bar.get_width() for bar in ax.patches) == pytest.approx(shap_values.sum())


def test_partial_dependence_line_matches_predictions(model, ax):
    assert plots.partial_dependence(model, MARKUP_TABLE, MARKUP_NAME, ax=ax) is ax
    expected = model.partial_dependence(MARKUP_TABLE, MARKUP_NAME).predictions
    assert np.array_equal(ax.lines[0].get_ydata(), expected)


def test_two_column_partial_dependence_labels_both_axes():
    table = make_customers()
    model = gf.train(table, "status", drop=["spend"], n_estimators=30)
    ax = plots.partial_dependence(model, table[:50], ["plan", "age"])
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("plan", "age")
    pyplot.close(ax.figure)


def test_tree_plot_stops_at_max_depth(model, ax):
    assert plots.tree(model, max_depth=2, ax=ax) is ax
    assert len(ax.texts) == 7
