import io
import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import gbdt_fast as gf
from tests.tables import get_model_bytes, make_customers

RELEASED_MODEL_DIRECTORY = Path(__file__).parents[1] / "models"
"""Never modify or regenerate these files. A new format version adds its own."""
RELEASED_MODELS_WITH_TRIAL_HISTORY = {"1-blend", "2-combinations", "2-ids", "2-trend"}
TABLE = make_customers(300)

for_each_released_model = pytest.mark.parametrize(
    "path", sorted(RELEASED_MODEL_DIRECTORY.glob("*.gbdt")), ids=lambda path: path.stem
)


@pytest.fixture(scope="module")
def file_content(tmp_path_factory):
    model = gf.train(make_customers(4000), "spend", n_estimators=3, intervals=True)
    return get_model_bytes(model, tmp_path_factory.mktemp("model"))


def read_members(file_content):
    with zipfile.ZipFile(io.BytesIO(file_content)) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def read_document(members):
    return json.loads(members["model.json"])


def load_from_members(members, directory):
    path = directory / "modified.gbdt"
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return gf.load(path)


def load_with_document(members, document, directory):
    return load_from_members(members | {"model.json": json.dumps(document)}, directory)


@for_each_released_model
def test_released_model_reproduces_stored_predictions(path):
    expected = json.loads(path.with_suffix(".json").read_text())
    rows = expected["rows"]
    model = gf.load(path)
    assert_allclose(model.predict_raw(rows), expected["raw"], rtol=1e-12)
    assert model.predict(rows).ravel().tolist() == pytest.approx(expected["predictions"])
    if "intervals" in expected:
        assert_allclose(model.predict_interval(rows), expected["intervals"])
    if "survival" in expected:
        assert_allclose(model.predict_survival(rows, [500, 2000]), expected["survival"])


@for_each_released_model
def test_released_model_infers_is_trial_history(path, tmp_path):
    expected = path.stem in RELEASED_MODELS_WITH_TRIAL_HISTORY
    model = gf.load(path)
    assert model.predictor.training_summary.is_trial_history is expected
    resaved_document = read_document(read_members(get_model_bytes(model, tmp_path)))
    assert resaved_document["training"]["is_trial_history"] is expected


@pytest.mark.parametrize(
    ("split", "expected"), [("scored by the pilots", True), ("the validation data", False)]
)
def test_version_2_derives_is_trial_history_from_the_split_text(split, expected, tmp_path):
    members = read_members((RELEASED_MODEL_DIRECTORY / "2-trend.gbdt").read_bytes())
    document = read_document(members)
    document["training"]["validation"]["split"] = split
    model = load_with_document(members, document, tmp_path)
    assert model.predictor.training_summary.is_trial_history is expected
    document = read_document(members := read_members(get_model_bytes(model, tmp_path)))
    document["training"]["validation"]["split"] = "any other text"
    resaved_model = load_with_document(members, document, tmp_path)
    assert resaved_model.predictor.training_summary.is_trial_history is expected


def test_version_1_parses_strings_with_table_locale(tmp_path):
    members = read_members((RELEASED_MODEL_DIRECTORY / "1-binary.gbdt").read_bytes())
    document = read_document(members)
    document["table"]["habits"] = {"number": ",", "date": "mdy"}
    model = load_with_document(members, document, tmp_path)
    assert read_document(read_members(get_model_bytes(model, tmp_path)))["version"] == 3
    resaved_model = gf.load(tmp_path / "model.gbdt")
    row = json.loads((RELEASED_MODEL_DIRECTORY / "1-binary.json").read_text())["rows"][0]
    for localized_values, canonical_values in [
        ({"bill": "1.500", "joined": "02/11/23"}, {"bill": 1500, "joined": "2023-02-11"}),
        ({"bill": "0:10", "joined": "01/01/69"}, {"bill": 600, "joined": "1969-01-01"}),
    ]:
        expected = model.predict_raw(row | canonical_values)
        assert model.predict_raw(row | localized_values) == expected
        assert resaved_model.predict_raw(row | localized_values) == expected


def test_save_and_load_round_trip_is_lossless(tmp_path):
    settings = {
        "class_weight": {"Churned": 2},
        "monotone_constraints": {2: 1},
        "early_stopping_rounds": 3,
        "metric": ["auc", "loss"],
    }
    model = gf.train(TABLE, "status", n_estimators=5, **settings)
    original_content = get_model_bytes(model, tmp_path)
    loaded = gf.load(tmp_path / "model.gbdt")
    for name in ("settings", "history", "validation", "columns", "positive_class"):
        assert getattr(loaded, name) == getattr(model, name)
    assert loaded.trees_frame().equals(model.trees_frame())
    assert get_model_bytes(loaded, tmp_path) == original_content


@pytest.mark.parametrize(
    ("member", "dtype", "index", "value", "message"),
    [
        ("trees/left", "<i4", 0, 10**6, "child index is out of range"),
        ("trees/left", "<i4", 0, -1, "child index is out of range"),
        ("trees/left", "<i4", 1, 1, "does not follow its parent"),
        ("trees/left", "<i4", 0, 3, "exactly one parent"),
        ("trees/feature", "<i4", 0, 99, "feature index is out of range"),
        ("interval_trees/outputs", "<i8", 0, 1, "output index is out of range"),
        ("trees/n_cuts", "<i4", 0, 2**31 - 1, "'trees/cuts' has length .*; expected"),
        ("trees/sizes", "<i8", 0, 2**62, "sum to the node count"),
        ("trees/value", "<f8", 0, np.nan, "not finite"),
        ("trees/cuts", "<f8", 0, np.nan, "thresholds contain NaN"),
    ],
)
def test_inconsistent_tree_arrays_are_rejected_on_load(
    file_content, tmp_path, member, dtype, index, value, message
):
    members = read_members(file_content)
    array = np.frombuffer(members[member], dtype).copy()
    array[index] = value
    with pytest.raises(gf.InputError, match=message):
        load_from_members(members | {member: array.tobytes()}, tmp_path)


def test_field_of_wrong_type_is_named_in_error(file_content, tmp_path):
    members = read_members(file_content)
    document = read_document(members)
    document["table"]["has_names"] = "yes"
    with pytest.raises(gf.InputError, match="'has_names' must have type bool; got str"):
        load_with_document(members, document, tmp_path)


def test_newer_format_version_is_rejected(file_content, tmp_path):
    members = read_members(file_content)
    with pytest.raises(gf.InputError, match="format version 4.*upgrade"):
        load_with_document(members, read_document(members) | {"version": 4}, tmp_path)


def test_excessive_uncompressed_size_is_rejected(file_content, tmp_path):
    members = read_members(file_content) | {"trees/left": bytes(1 << 26)}
    with pytest.raises(gf.InputError, match="uncompressed size .* exceeds the limit"):
        load_from_members(members, tmp_path)


def test_non_model_file_is_rejected(tmp_path):
    (tmp_path / "table.csv").write_text("a,b\n")
    with pytest.raises(gf.InputError, match="not a gbdt-fast model"):
        gf.load(tmp_path / "table.csv")


def test_truncated_or_bit_flipped_file_raises_or_loads_same_model(file_content, tmp_path, rng):
    path = tmp_path / "model.gbdt"
    path.write_bytes(file_content)
    expected = gf.load(path).predict(TABLE)
    n_rejected = 0
    for offset in rng.integers(len(file_content), size=200):
        bit_flipped = bytearray(file_content)
        bit_flipped[offset] ^= 16
        for corrupt_content in (file_content[:offset], bit_flipped):
            path.write_bytes(corrupt_content)
            try:
                assert_allclose(gf.load(path).predict(TABLE), expected)
            except gf.InputError:
                n_rejected += 1
    assert n_rejected > 300


def iter_key_paths(value, prefix=()):
    """Yield the path to every nested JSON value, visiting only three elements of each list."""
    match value:
        case dict():
            children = value.items()
        case list():
            children = enumerate(value[:3])
        case _:
            return
    for key, child in children:
        yield (*prefix, key)
        yield from iter_key_paths(child, (*prefix, key))


@pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")
def test_mutated_document_raises_or_loads_working_model(file_content, tmp_path, rng):
    members = read_members(file_content)
    replacements = [None, -1, 10**9, 1.5, "x", "", [], [[]], {}, True]
    n_rejected = 0
    for *parent_keys, key in iter_key_paths(read_document(members)):
        for replacement_index in rng.choice(len(replacements), 3, replace=False):
            document = container = read_document(members)
            for parent_key in parent_keys:
                container = container[parent_key]
            container[key] = replacements[replacement_index]
            try:
                model = load_with_document(members, document, tmp_path)
                assert model.predict(TABLE).shape == (300,)
                assert "gbdt-fast" in model._repr_html_()
            except gf.InputError:
                n_rejected += 1
    assert n_rejected > 200
