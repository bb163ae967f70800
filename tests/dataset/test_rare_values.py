"""No artifact holds a string that fewer than three training rows have."""

import io
import json
import pickle
import warnings
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from tests.serialization.test_onnx_export import export_and_check, run_onnx
from tests.tables import get_model_bytes

pytestmark = pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")

ALPHABETS = ["bcdfghjklmnpqrstvwxz", "бвгджзклмнпрстфхцчшщ", "山川田中村井林森石原", "βγδζθκλμνξπρ"]
TEMPLATES = ["{}", "{}@example.org", 'O\'Neil said "{}"', "please call {} about the late invoice"]
SETTINGS = {"n_estimators": 8, "min_samples_leaf": 1, "n_jobs": 1}


def make_tokens(rng, count, alphabet=ALPHABETS[0]):
    return ["".join(letters) for letters in rng.choice(list(alphabet), (count, 10))]


def make_private_table(seed):
    """Return columns by name, the tokens in under three rows, and a token in many rows."""
    rng = np.random.default_rng(seed)
    alphabet = ALPHABETS[seed % len(ALPHABETS)]
    row_count = 600
    columns, rare_tokens = {}, []
    [frequent_token] = make_tokens(rng, 1, alphabet)
    fillers = {
        "few": [frequent_token, "b", "c"],
        "many": [f"shop{index}" for index in range(rng.integers(30, 60))],
        "sparse": [None],
        "amount": [f"{index / 4}" for index in range(400)] + [None] * 9 + ["unknown"] * 20,
        "day": np.arange(18_000, 18_900).astype("datetime64[D]").astype(str).tolist(),
    }
    for name, choices in fillers.items():
        max_token_count = 20 if name in ("amount", "day") else 130
        tokens = make_tokens(rng, rng.integers(1, max_token_count), alphabet)
        template = rng.choice(TEMPLATES)
        cells = [template.format(token) for token in tokens for _ in range(rng.integers(1, 3))]
        cells += [choices[index] for index in rng.integers(len(choices), size=row_count)]
        columns[name] = [cells[index] for index in rng.permutation(row_count)]
        rare_tokens += tokens
    is_frequent = np.array(columns["few"]) == frequent_token
    columns["y"] = (rng.normal(size=row_count) + 3 * is_frequent).tolist()
    return columns, rare_tokens, frequent_token


def decode_artifact(content):
    """Return the text of `content` and of any archive in it."""
    parts = [content]
    if zipfile.is_zipfile(io.BytesIO(content)):
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            parts += map(archive.read, archive.namelist())
    return b"\n".join(parts).decode(errors="ignore")


def find_tokens(content, tokens):
    text = decode_artifact(content)
    return [token for token in tokens if token in text or json.dumps(token)[1:-1] in text]


def write_file(columns, path):
    frame = pl.DataFrame(columns)
    frame.write_csv(path) if path.suffix == ".csv" else frame.write_parquet(path)
    return path


def to_polars_enums(columns, _):
    frame = pl.DataFrame(columns)
    return frame.cast({name: pl.Enum(frame[name].drop_nulls().unique().sort()) for name in LABELS})


LABELS = ["few", "many", "sparse"]
CONTAINERS = {
    "pandas": lambda columns, _: pd.DataFrame(columns),
    "category": lambda columns, _: pd.DataFrame(columns).astype(dict.fromkeys(LABELS, "category")),
    "ordered": lambda columns, _: pd.DataFrame(columns).astype(
        dict.fromkeys(LABELS, pd.CategoricalDtype(ordered=True))
    ),
    "polars": lambda columns, _: pl.DataFrame(columns).cast(dict.fromkeys(LABELS, pl.Categorical)),
    "enum": to_polars_enums,
    "records": lambda columns, _: pl.DataFrame(columns).to_dicts(),
    "csv": lambda columns, directory: write_file(columns, directory / "table.csv"),
    "parquet": lambda columns, directory: write_file(columns, directory / "table.parquet"),
}


@pytest.mark.parametrize("container", CONTAINERS)
def test_model_files_and_exports_hold_no_rare_string(container, tmp_path):
    for seed in 3 * list(CONTAINERS).index(container) + np.arange(3):
        columns, rare_tokens, frequent_token = make_private_table(seed)
        data = CONTAINERS[container](columns, tmp_path)
        settings = dict(SETTINGS)
        if container in ("ordered", "enum"):
            settings["monotone_constraints"] = {"few": 1, "sparse": 1}
        model = gf.train(data, "y", **settings)
        exportable = gf.train(data, "y", text_features=[], features=["few", "many"], **SETTINGS)
        artifacts = [get_model_bytes(model, tmp_path), pickle.dumps(model)]
        for export in (model.to_json, exportable.to_lightgbm, exportable.to_onnx):
            export(tmp_path / "export")
            artifacts.append((tmp_path / "export").read_bytes())
        for content in artifacts:
            assert find_tokens(content, [frequent_token, *rare_tokens]) == [frequent_token]
        assert_array_equal(pickle.loads(artifacts[1]).predict(data), model.predict(data))


def test_report_estimator_and_fold_models_hold_no_rare_string():
    columns, rare_tokens, frequent_token = make_private_table(1)
    frame = pd.DataFrame(columns)
    result = gf.cross_validate(frame, "y", folds=2, **SETTINGS)
    estimator = gf.GBDTRegressor(**SETTINGS).fit(frame.drop(columns="y"), frame.y)
    stump = gf.train(frame, "y", n_estimators=1, max_leaves=2, n_jobs=1)
    artifacts = [*map(pickle.dumps, [*result.models, estimator]), stump.report(frame).html.encode()]
    for content in artifacts:
        assert find_tokens(content, [frequent_token, *rare_tokens]) == [frequent_token]


def test_continued_training_adds_no_rare_string():
    columns, rare_tokens, frequent_token = make_private_table(0)
    frame = pd.DataFrame(columns)
    first_frame = frame.assign(few=np.resize(["b", "c"], len(frame)), sparse=None, amount=1.0)
    model = gf.train(frame, init_model=gf.train(first_frame, "y", **SETTINGS), **SETTINGS)
    assert find_tokens(pickle.dumps(model), [frequent_token, *rare_tokens]) == [frequent_token]


def test_rows_are_counted_across_dask_partitions(tmp_path):
    import dask.dataframe
    import distributed

    import gbdt_fast.dask

    columns, rare_tokens, frequent_token = make_private_table(2)
    frame = pd.DataFrame(columns)
    frame.loc[[0, 300, 599], ["few", "amount"]] = "onceperpartition"
    with distributed.Client(
        processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None
    ) as client:
        partitioned = dask.dataframe.from_pandas(frame, npartitions=3)
        model = gbdt_fast.dask.train(partitioned, "y", client=client, n_estimators=2)
    content = get_model_bytes(model, tmp_path)
    assert find_tokens(content, [frequent_token, *rare_tokens]) == [frequent_token]
    column_by_name = {column.name: column for column in model.schema.columns}
    assert "onceperpartition" in column_by_name["few"].categories
    assert "onceperpartition" in column_by_name["amount"].format.sentinels


def test_dropped_rows_and_unused_levels_do_not_count(rng, tmp_path):
    kept, weightless, declared, target_remark = tokens = make_tokens(rng, 4)
    frame = pd.DataFrame({"grade": rng.choice(["a", "b"], 300), "w": 1.0})
    frame["y"] = frame["x"] = rng.normal(size=300).astype(str)
    frame.loc[:2, ["grade", "x"]] = kept
    frame.loc[3:9, ["grade", "x"]] = weightless
    frame.loc[5:9, "w"] = 0
    frame.loc[10, "y"] = target_remark
    frame.to_csv(tmp_path / "table.csv", index=False)
    with pytest.warns(gf.DataWarning, match=target_remark):
        model = gf.train(tmp_path / "table.csv", "y", weight="w", **SETTINGS)
    assert find_tokens(pickle.dumps(model), tokens) == [kept]
    assert any("column 'y'" in note for note in model.predictor.training_summary.warnings)

    frame["grade"] = pd.Categorical(frame.grade, ["a", declared, "b", kept, weightless], True)
    settings = {"weight": "w", "monotone_constraints": {"grade": 1}, **SETTINGS}
    model = gf.train(frame[["grade", "w"]], rng.normal(size=300), **settings)
    assert model.schema.columns[0].categories == ("a", "b", kept)
    assert model.predict([{"grade": declared}]) == model.predict([{"grade": None}])


@pytest.mark.parametrize(
    ("first_code", "dtype", "is_stored"),
    [(900_000, None, True), (900_000, "category", False), (5_550_100_000, None, False)],
)
def test_only_short_numbers_are_exempt(first_code, dtype, is_stored, rng):
    codes = first_code + np.append(rng.integers(5, size=300), 77)
    frame = pd.DataFrame({"code": codes.astype(str) if dtype else codes}, dtype=dtype)
    model = gf.train(frame, rng.normal(size=301), categorical_features=["code"], **SETTINGS)
    assert bool(find_tokens(pickle.dumps(model), [str(codes[-1])])) == is_stored


@pytest.mark.parametrize(("positive_count", "shop_count"), [(25, 0), (25, 3), (90, 3), (90, 40)])
def test_oversampled_ids_are_pooled_and_do_not_leak(positive_count, shop_count, rng):
    tokens = make_tokens(rng, 400)
    shops = [f"shop{index}" for index in range(shop_count)] * 10
    frame = pd.DataFrame(rng.normal(size=(400 + len(shops), 3)), columns=["a", "b", "c"])
    frame = frame.assign(customer=tokens + shops, y=frame.index < positive_count)
    frame.loc[400 :: 400 // positive_count, "y"] = True
    oversampled = pd.concat([frame, *[frame[frame.y]] * 5], ignore_index=True)
    model = gf.train(oversampled, "y", **SETTINGS)
    [fold_model, _] = gf.cross_validate(oversampled, "y", folds=2, **SETTINGS).models
    for trained in (model, fold_model):
        assert not find_tokens(pickle.dumps(trained), tokens)
        renamed = frame.assign(customer=make_tokens(rng, 400) + shops)
        assert_array_equal(trained.predict_proba(renamed), trained.predict_proba(frame))
    assert not model.drift(oversampled).has_drifted
    assert model.predictor.training_summary.row_filters is None


def make_pooled_table(rng, frequent_values, row_count=1200, rare_count=240):
    """Return a table whose target is 5 for a rare value, -5 for a missing one, and otherwise 0."""
    cells = make_tokens(rng, rare_count) + [None] * 200
    cells += rng.choice(frequent_values, row_count - len(cells)).tolist()
    target = np.repeat([5.0, -5.0, 0.0], [rare_count, 200, row_count - rare_count - 200])
    return pl.DataFrame({"x": cells, "y": target})


@pytest.mark.parametrize("category_count", [1, 5, 32, 33, 60])
def test_pooled_values_are_learned_and_cause_no_warning_or_drift(category_count, rng):
    categories = [f"c{index}" for index in range(category_count)]
    table, fresh = (make_pooled_table(rng, categories) for _ in range(2))
    model = gf.train(table, "y", n_estimators=30, learning_rate=0.3, n_jobs=1)
    with warnings.catch_warnings(action="error"):
        assert_allclose(model.predict(fresh), fresh["y"], atol=0.05)
        model.predict(table)
    assert not model.drift(make_pooled_table(rng, categories, rare_count=190)).has_drifted
    shifted = make_pooled_table(rng, categories, rare_count=900)
    assert model.drift(shifted).has_drifted
    with pytest.warns(gf.DataWarning, match="rare or unseen in training"):
        model.predict(shifted)
    for rows in (table, table.head(1).to_dicts(), fresh):
        with pytest.raises(gf.InputError, match="rare or unseen in training"):
            model.predict(rows, on_unknown="error")


def test_pooled_sentinels_differ_from_missing_values(rng, tmp_path):
    numbers = [f"{index / 4}" for index in range(2000)]
    table, fresh = (make_pooled_table(rng, numbers, rare_count=40) for _ in range(2))
    model = gf.train(table, "y", n_estimators=30, learning_rate=0.3, n_jobs=1)
    predictions = model.predict(fresh)
    assert_allclose(predictions, fresh["y"], atol=0.05)
    values = fresh["x"].cast(pl.Float64, strict=False)
    inputs = {"x": values, "x (mark)": fresh["x"].set(values.is_not_null(), None)}
    outputs = run_onnx(export_and_check(model, tmp_path), inputs)
    assert_allclose(outputs["raw"].ravel(), predictions)


@pytest.mark.parametrize("variant_count", [1, 3, 99])
@pytest.mark.parametrize(
    ("category", "variant"),
    [("Paris", "PARIS"), ("Straße", "STRASSE"), ("Москва", "москва"), ("McLean 2", "MCLEAN  2")],
)
def test_variant_spelling_trains_the_same_model(category, variant, variant_count, rng):
    cells = [category] * 200 + ["Lyon", "Nice"] * 50
    target = rng.normal(size=300)
    expected = gf.train(pl.DataFrame({"city": cells}), target, **SETTINGS)
    table = pl.DataFrame({"city": [variant] * variant_count + cells[variant_count:]})
    model = gf.train(table, target, **SETTINGS)
    assert model.schema.columns[0].categories == (category, "Lyon", "Nice")
    assert_array_equal(model.predict(table, on_unknown="error"), expected.predict(table))


@pytest.mark.parametrize(
    "codes",
    [("mW", "MW"), ("AA", "Aa", "aa"), ("AaBb", "AABb", "aabb"), ("1.1", "1.10"), ("x7Kq", "x7kq")],
)
def test_frequent_case_sensitive_codes_stay_distinct(codes):
    target = np.arange(300) % len(codes) + 0.5
    table = pl.DataFrame({"code": np.resize(codes, 300)})
    settings = {"n_estimators": 20, "learning_rate": 0.5, "task": "regression", "n_jobs": 1}
    model = gf.train(table, target, categorical_features=["code"], **settings)
    assert_allclose(model.predict(table), target, atol=0.01)


def test_exports_handle_merged_spellings(tmp_path):
    table = pl.DataFrame({"city": ["Paris", "Paris", "PARIS", "Lyon"] * 50})
    model = gf.train(table, np.resize([1.0, 1.1, 1.2, 9.0], 200), **SETTINGS)
    model = pickle.loads(pickle.dumps(model))
    with pytest.warns(gf.DataWarning, match="merged spellings of 'city'"):
        model.to_lightgbm(tmp_path / "model.txt")
    outputs = run_onnx(export_and_check(model, tmp_path), table)
    assert_allclose(outputs["raw"].ravel(), model.predict(table))


@pytest.mark.parametrize("word_count", [2, 5, 9])
def test_categorical_dtype_does_not_change_text_detection(word_count, rng):
    vocabulary = np.array(make_tokens(rng, 30))
    words = rng.integers(30, size=(900, word_count))
    frame = pd.DataFrame({"comment": list(map(" ".join, vocabulary[words]))})
    target = (words < 4).any(axis=1)
    expected = gf.train(frame[:600], target[:600], **SETTINGS).predict_proba(frame[600:])
    model = gf.train(frame[:600].astype("category"), target[:600], **SETTINGS)
    assert_array_equal(model.predict_proba(frame[600:].astype("category")), expected)
    assert np.mean(model.predict(frame[600:]) == target[600:]) > 0.9
