"""Columns are matched by name and categories by value, for every input format."""

import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import dump_svmlight_file

import gbdt_fast as gf
from tests.tables import SINGLE_TREE_SETTINGS, make_customers, make_regression_data

pytestmark = pytest.mark.filterwarnings("ignore:the target .*distinct integer values")

TABLE = make_customers().drop("status")


@pytest.fixture(scope="module")
def model():
    return gf.train(TABLE, "spend", n_estimators=20)


def write_csv(directory):
    TABLE.write_csv(path := directory / "t.csv")
    return path


def write_parquet(directory):
    TABLE.write_parquet(path := directory / "t.parquet")
    return path


def write_csv_partitions(directory):
    TABLE[:700].write_csv(directory / "part 1.csv")
    TABLE[700:].select(reversed(TABLE.columns)).write_csv(directory / "part 2.csv", separator=";")
    return str(directory / "part *.csv")


TABLE_FACTORIES = {
    "pandas": lambda _: TABLE.to_pandas(),
    "pandas nullable": lambda _: TABLE.to_pandas().convert_dtypes(),
    "pandas arrow": lambda _: TABLE.to_pandas(use_pyarrow_extension_array=True),
    "pandas objects": lambda _: TABLE.to_pandas().astype(object),
    "pandas categories": lambda _: TABLE.to_pandas().astype(
        {"plan": "category", "town": "category"}
    ),
    "pandas zoned": lambda _: TABLE.to_pandas().assign(
        joined=lambda frame: frame.joined.dt.tz_localize("Asia/Tokyo")
    ),
    "polars types": lambda _: TABLE.cast(
        {
            "plan": pl.Categorical,
            "town": pl.Enum(TABLE["town"].unique().sort()),
            "age": pl.UInt8,
            "bill": pl.Decimal(12, 2),
        }
    ),
    "polars strings": lambda _: TABLE.cast(pl.String),
    "polars lazy": lambda _: TABLE.lazy(),
    "arrow": lambda _: TABLE.to_arrow(),
    "dicts": lambda _: TABLE.to_dicts(),
    "dict of lists": lambda _: TABLE.to_dict(as_series=False),
    "csv": write_csv,
    "parquet": write_parquet,
    "glob": write_csv_partitions,
}


@pytest.mark.parametrize("input_format", TABLE_FACTORIES)
def test_all_table_formats_give_same_model_and_predictions(model, input_format, tmp_path):
    data = TABLE_FACTORIES[input_format](tmp_path)
    expected = model.predict(TABLE)
    assert_array_equal(model.predict(data), expected)
    assert_array_equal(gf.train(data, "spend", n_estimators=20).predict(TABLE), expected)


def make_read_only_copy(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "convert",
    [
        np.asfortranarray,
        make_read_only_copy,
        np.ndarray.tolist,
        lambda X: X.repeat(2, axis=1)[:, ::2],
        lambda X: X[::-1].copy()[::-1],
        *(
            lambda X, dtype=dtype: X.astype(dtype)
            for dtype in ("f2", "f4", ">f8", "i1", "u8", object, str, np.longdouble)
        ),
        *(
            getattr(scipy.sparse, name)
            for name in ("csr_matrix", "csc_array", "coo_array", "lil_matrix")
        ),
    ],
)
def test_array_layout_and_dtype_do_not_affect_predictions(convert, rng):
    X = rng.integers(9, size=(500, 4)).astype(float)
    y = X[:, 0] * X[:, 1] + rng.normal(size=500)
    dense = gf.train(X, y, n_estimators=5)
    assert_array_equal(gf.train(convert(X), y, n_estimators=5).predict(X), dense.predict(X))
    assert_array_equal(dense.predict(convert(X)), dense.predict(X))
    assert_array_equal(dense.predict(convert(X[:2])), dense.predict(X)[:2])


def test_wide_sparse_data_stays_sparse(rng):
    X = scipy.sparse.random_array((20_000, 3000), density=0.004, format="csr", random_state=rng)
    y = 5 * X[:, [7]].toarray()[:, 0] - 5 * X[:, [2900]].toarray()[:, 0]
    dataset = gf.prepare(X, y, drop=[0])
    assert dataset.bins.dense.size == 0
    model = gf.train(
        dataset,
        n_estimators=30,
        learning_rate=0.5,
        max_leaves=6,
        min_samples_leaf=3,
        early_stopping_rounds=30,
    )
    assert set(list(model.importance())[:2]) == {"x7", "x2900"}
    assert model.evaluate(X, y)["r2"] > 0.97


def test_libsvm_file_is_equivalent_to_matrix(tmp_path):
    X, y = make_regression_data(400, distinct=4)
    dump_svmlight_file(X, y, str(tmp_path / "train.txt"))
    model = gf.train(tmp_path / "train.txt", "label", n_estimators=5)
    assert_allclose(model.predict(X), gf.train(X, y, n_estimators=5).predict(X))
    (tmp_path / "new.txt").write_text("0 1:1\n0 0:-1 2:1\n")
    assert_array_equal(
        model.predict(tmp_path / "new.txt"),
        model.predict(np.array([[0, 1, 0, 0, 0], [-1, 0, 1, 0, 0.0]])),
    )


def test_columns_are_matched_by_name(model):
    shuffled = TABLE.select(reversed(TABLE.columns)).with_columns(extra=pl.lit([1, 2]))
    assert_array_equal(model.predict(shuffled), model.predict(TABLE))
    validated_model = gf.train(TABLE, "spend", valid=shuffled, n_estimators=20)
    assert validated_model.validation["metrics"] == pytest.approx(model.evaluate(TABLE))
    for data in (
        TABLE.rename({"bill": "bills"}),
        TABLE.rename({"bill": "bills"}).row(0, named=True),
    ):
        with pytest.raises(gf.InputError, match="lacks 1 column.*'bill'; did you mean 'bills'"):
            model.predict(data)
    with pytest.raises(gf.InputError, match="in the validation data.*'town'"):
        gf.train(TABLE, "spend", valid=TABLE.drop("town"))


def test_single_row_prediction_is_same_in_all_formats(model, tmp_path):
    model.save(tmp_path / "m.gbdt")
    row = TABLE[3:4]
    expected = model.predict(TABLE)[3]
    row.write_csv(tmp_path / "row.csv")
    categorical_row = row.to_pandas().astype({"plan": "category", "town": "category"})
    for data in (
        row,
        categorical_row,
        row.row(0, named=True),
        row.to_dicts(),
        tmp_path / "row.csv",
        row.drop("spend").rows(),
    ):
        assert gf.load(tmp_path / "m.gbdt").predict(data).tolist() == [expected]
    assert model.predict(TABLE[:0]).shape == (0,)


def test_schema_determines_column_parsing(tmp_path):
    table = {
        "code": ["007", "7", "A"] * 30,
        "size": [1, 2] * 45,
        "y": [10, 21, 30, 11, 20, 31] * 15,
    }
    model = gf.train(
        table, "y", categorical_features=["size"], min_samples_leaf=1, **SINGLE_TREE_SETTINGS
    )
    (tmp_path / "new.csv").write_text("code,size\n007,1.0\n7,2.0\n007,2\n")
    assert_allclose(model.predict(tmp_path / "new.csv"), [10, 21, 11])
    floats = pd.DataFrame({"code": "A", "size": [1.0, 2.0, np.nan] * 10})
    assert_allclose(model.predict(floats)[:2], [30, 31])
    assert model.predict(floats)[2] == model.predict({"code": "A", "size": None})
    with pytest.raises(gf.InputError, match="'bill'.*'cheap'"):
        gf.train(TABLE, "spend", n_estimators=1).predict(TABLE.with_columns(bill=pl.lit("cheap")))


@pytest.mark.parametrize(("n_categories", "rows_per_category"), [(30, 40), (255, 110), (300, 40)])
def test_every_category_is_routed_as_in_training(n_categories, rows_per_category):
    categories = [
        "NA",
        "None",
        "EU",
        "US",
        *(f"level {code:03}" for code in range(4, n_categories)),
    ]
    signal = np.isin(np.arange(n_categories), [0, 2, 28, 31, 32, 63, 64, 254, 255, 256]) * 1.0
    model = gf.train(
        {"x": categories * rows_per_category},
        np.tile(signal, rows_per_category),
        loss="squared_error",
        n_estimators=3,
        learning_rate=1.0,
    )
    assert_allclose(model.predict({"x": categories}), signal, atol=0.01)
    assert model.predict({"x": "new"}, on_unknown="ignore") == model.predict({"x": None})


@pytest.mark.filterwarnings("ignore:column 'noise'")
@pytest.mark.parametrize("n_estimators", [60, "auto"])
@pytest.mark.parametrize("n_categories", [None, 5000])
def test_id_or_high_cardinality_noise_does_not_reduce_accuracy(n_categories, n_estimators, rng):
    X, y = make_regression_data(12_000)
    codes = rng.integers(n_categories, size=len(y)) if n_categories else np.arange(len(y))
    table = pl.DataFrame(X).with_columns(y=y, noise=pl.Series([f"c{code}" for code in codes]))
    noisy_model = gf.train(table[:9000], "y", drop=[], n_estimators=n_estimators)
    clean_model = gf.train(table[:9000], "y", drop=["noise"], n_estimators=n_estimators)
    noisy_rmse = noisy_model.evaluate(table[9000:])["rmse"]
    clean_rmse = clean_model.evaluate(table[9000:])["rmse"]
    assert noisy_rmse == pytest.approx(clean_rmse, rel=0.02 if n_categories else 0)


def test_high_cardinality_column_is_learned_without_leakage(rng):
    codes = rng.integers(4000, size=24_000)
    effects = rng.normal(size=4000)
    table = pl.DataFrame({"shop": codes, "y": effects[codes] + rng.normal(size=len(codes))})
    model = gf.train(table[:20_000], "y", categorical_features=["shop"])
    # With five rows per category, the posterior variance of a category's effect is 1/6.
    assert model.evaluate(table[20_000:], on_unknown="ignore")["rmse"] < 1.03 * np.sqrt(1 + 1 / 5)


def test_large_integer_ids_are_not_merged():
    ids = [2**60, 2**60 + 1, None] * 30
    for table in (pl.DataFrame({"id": ids}), pd.DataFrame({"id": pd.array(ids, "Int64")})):
        model = gf.train(
            table, [1.0, 2.0, 3.0] * 30, categorical_features=["id"], **SINGLE_TREE_SETTINGS
        )
        assert_allclose(model.predict(table)[:3], [1, 2, 3])


@pytest.mark.parametrize("n_keys", [4, 600])
@pytest.mark.parametrize("input_format", ["frame", "csv", "parquet"])
def test_integers_beyond_float64_precision_become_categories(n_keys, input_format, rng, tmp_path):
    keys = rng.integers(n_keys, size=12_000)
    timestamps = 1_700_000_000 * 10**9 + keys // 2 * 10**9
    data = table = pl.DataFrame(
        {"key": 1234567890123456000 + keys, "at": timestamps, "y": keys % 2 + 0.5}
    )
    if input_format != "frame":
        getattr(table, f"write_{input_format}")(data := tmp_path / "table")
    model = gf.train(data, "y", task="regression", n_estimators=60)
    assert [column.kind for column in model.schema.columns] == ["category", "number"]
    assert_allclose(model.predict(data), table["y"], atol=0.05)
    assert_array_equal(model.predict(table.row(1, named=True)), model.predict(data)[1:2])


def test_date_part_importance_is_attributed_to_date_column(rng):
    times = np.datetime64("2023-01-01T00:00") + rng.integers(2 * 525_600, size=8000)
    dates = pd.DatetimeIndex(times)
    y = (
        1.0 * (dates.day_of_week == 5)
        + 2 * (dates.month == 3)
        + 4 * (dates.hour >= 18)
        + 8 * (dates.day == 1)
    )
    model = gf.train({"when": times}, y, n_estimators=60, learning_rate=0.5, max_leaves=2)
    future = [datetime.datetime(2025, 3, 1, 20), datetime.datetime(2025, 7, 8, 9)]
    assert_allclose(model.predict({"when": future}), [15, 0], atol=0.5)
    assert model.importance() == {"when": pytest.approx(1)}


def test_schema_violations_are_reported_at_prediction(model):
    rows = TABLE[:200].with_columns(pl.col("plan").replace("Month-to-month", "Month to month"))
    fraction = (rows["plan"] == "Month to month").mean()
    expected_message = (
        f"'plan'.*{fraction:.1%}.*'Month to month'.*closest known category is 'Month-to-month'"
    )
    with pytest.warns(gf.DataWarning, match=expected_message) as caught:
        scores = model.predict(rows)
    assert caught[0].filename == __file__
    assert_array_equal(model.predict(rows, on_unknown="ignore"), scores)
    with pytest.raises(gf.InputError, match="'plan'"):
        model.predict(rows.row(0, named=True) | {"plan": "Weekly"}, on_unknown="error")
    for name in ("bill", "plan", "joined"):
        with pytest.warns(gf.DataWarning, match=f"'{name}' is missing in all 200 rows"):
            model.predict(TABLE[:200].with_columns(pl.lit(None).alias(name)))


def test_special_characters_in_column_names_round_trip(tmp_path):
    names = [
        "a,b",
        "x[0]",
        "p<q",
        "a b",
        "a_b",
        "价格",
        'say "hi"',
        "<script>",
        "[red]",
        "^.*$",
        "*",
    ]
    X, y = make_regression_data(300, len(names))
    table = pd.DataFrame(X, columns=names).assign(y=y)
    table.to_csv(tmp_path / "odd.csv", index=False)
    gf.train(tmp_path / "odd.csv", "y", n_estimators=5, monotone_constraints={"a,b": 1}).save(
        tmp_path / "m.gbdt"
    )
    model = gf.load(tmp_path / "m.gbdt")
    assert model.columns == names
    assert_array_equal(model.predict(pl.from_pandas(table[names[::-1]])), model.predict(X))


def test_inputs_are_never_modified(rng):
    X, y = make_regression_data(500, missing=0.1)
    weight = rng.random(500)
    unsorted = scipy.sparse.csr_array(
        ([1.0, 2.0, 3.0] * 500, [2, 0, 2] * 500, np.arange(501) * 3), (500, 3)
    )
    arrays = (X, y, weight, unsorted.data, unsorted.indices)
    copies = [array.copy() for array in arrays]
    for data in (X, unsorted):
        gf.train(data, y, weight=weight, offset=weight, loss="huber", intervals=True).predict(
            data, offset=weight
        )
    for array, copy in zip(arrays, copies, strict=True):
        assert_array_equal(array, copy)


@pytest.mark.parametrize(
    ("data", "expected_message"),
    [
        (np.zeros(5), "2-D"),
        (np.zeros((4, 2)), "target has 5 values, but the data has 4 rows"),
        (np.zeros((6, 2)), "target has 5 values, but the data has 6 rows"),
        ([[1, 2], [3]], "same number"),
        (pl.DataFrame({"tags": [[1]] * 5}), "column 'tags'"),
        ({"price": [decimal.Decimal(1)] * 5, "z": [1j] * 4}, "same length"),
        ("nowhere.csv", "no such file"),
        (object(), "cannot read a table"),
    ],
)
def test_invalid_table_raises_descriptive_error(data, expected_message):
    with pytest.raises(gf.InputError, match=expected_message):
        gf.train(data, np.arange(5.0))


def test_positional_matching_never_uses_metadata_column_as_feature(rng):
    table = rng.uniform(1, 2, (300, 4))
    model = gf.train(table, 0, exposure=2, n_estimators=5)
    with pytest.raises(
        gf.InputError, match="columns are matched by position|trained with an exposure"
    ):
        model.predict(table[:, 1:])
    model = gf.train(table, 3, n_estimators=5)
    assert model.evaluate(table[:, [3, 0, 1, 2]], 0) == model.evaluate(table)


def test_unparsed_training_strings_are_accepted_at_prediction():
    table = {"x": ["unknown", "unknown", "1.5", "unknown", "2"] * 20, "y": np.arange(100.0)}
    with pytest.warns(gf.DataWarning, match="60 cells"):
        scores = gf.train(table, "y", numeric_features=["x"], n_estimators=1).predict(table)
    assert len(scores) == 100


@pytest.mark.parametrize("sparse_type", [scipy.sparse.coo_array, scipy.sparse.csr_matrix])
@pytest.mark.parametrize("n_rows", [0, 1, 200])
def test_duplicate_sparse_entries_are_summed(sparse_type, n_rows, rng):
    model = gf.train(*make_regression_data(1000, 4), n_estimators=5)
    entries = rng.normal(size=3 * n_rows), rng.integers(4, size=3 * n_rows)
    repeated = scipy.sparse.csr_array((*entries, 3 * np.arange(n_rows + 1)), (n_rows, 4))
    matrix = sparse_type(repeated)
    assert_array_equal(model.predict(matrix), model.predict(repeated.toarray()))
    assert matrix.nnz == 3 * n_rows


@pytest.mark.filterwarnings("error::DeprecationWarning")
@pytest.mark.parametrize("n_rows", [1, 50])
def test_all_timedelta_types_convert_to_seconds(n_rows):
    model = gf.train({"wait": np.arange(200).astype("m8[s]")}, np.arange(200.0), n_estimators=5)
    expected = model.predict([{"wait": 96.0}] * n_rows)
    wait = np.timedelta64(96, "s")
    for value in (wait, wait.astype("m8[ns]"), wait.item(), pd.Timedelta(wait)):
        assert_array_equal(model.predict([{"wait": value}] * n_rows), expected)
    masked = np.ma.masked_array(np.full(n_rows + 1, wait, "m8[ns]"), np.arange(n_rows + 1) == 0)
    assert_array_equal(model.predict({"wait": masked}), [*model.predict({"wait": None}), *expected])


def test_overflowing_integer_and_dataframe_row_are_scored():
    frame = pd.DataFrame(make_regression_data(200, 2)[0], columns=["a", "b"])
    model = gf.train(frame, frame.a, n_estimators=5)
    assert model.predict({"a": 10**400, "b": 0}) == model.predict({"a": np.inf, "b": 0})
    assert model.predict(frame.iloc[3]) == model.predict(frame)[3]
    with pytest.raises(gf.InputError, match="did you mean `rounds`"):
        model.predict(frame, round=2)


def test_empty_column_is_rejected_only_if_improbable():
    X, y = make_regression_data(5000, missing=0.03)
    model = gf.train(X, y, n_estimators=1)
    X[:20, 0] = np.nan
    assert len(model.predict(X[:3], on_unknown="error")) == 3
    with pytest.raises(gf.InputError, match="missing in all 20 rows"):
        model.predict(X[:20], on_unknown="error")
