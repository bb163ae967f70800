"""Free-text columns: detection, tokenization, leakage-free fitting and what a model stores."""

import io
import uuid
import zipfile
import zlib

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gbdt_fast as gf
from gbdt_fast.dataset.tokenization import TokenizedColumn
from gbdt_fast.feature_engineering import text
from gbdt_fast.io import delimited
from gbdt_fast.io.column_values import DictionaryArray
from tests.tables import get_model_bytes

SCRIPTS = {
    "latin": ("abcdefghijklmnoprstuvwyé", " "),
    "cyrillic": ("абвгдежзиклмнопрстуфхцчш", " "),
    "arabic": ("ابتثجحخدذرزسشصضطظعغفقكلم", " "),
    "devanagari": ([letter + sign for letter in "कखगघचजटडतदनप" for sign in "ाि"], " "),
    "chinese": ([chr(0x4E00 + 7 * number) for number in range(150)], ""),
    "thai": ("กขคงจฉชซญดตถทธนบปผพฟภมยรลวศษสหอฮ", ""),
}
"""The alphabet and the word separator of each writing system."""
SINGLE_BOOSTER = {"n_estimators": 60, "max_leaves": 6}


def make_reviews(n_rows=1500, seed=0, script="latin"):
    """Return 8-word reviews from a 400-word vocabulary, with `stars` additive in the words."""
    alphabet, separator = SCRIPTS[script]
    word_length = 5 if separator else 2
    vocabulary_rng = np.random.default_rng(99)
    vocabulary = np.array(
        ["".join(vocabulary_rng.choice(list(alphabet), word_length)) for _ in range(400)]
    )
    word_effects = vocabulary_rng.normal(size=400)
    rng = np.random.default_rng(seed)
    word_indices = rng.integers(400, size=(n_rows, 8))
    price = rng.normal(size=n_rows)
    stars = word_effects[word_indices].sum(axis=1) / 8**0.5 + price / 3
    reviews = [separator.join(words) for words in vocabulary[word_indices]]
    return pl.DataFrame({"review": reviews, "price": price, "stars": stars})


def tokenize_strings(*strings):
    return TokenizedColumn.from_strings(DictionaryArray(list(strings), np.arange(len(strings))))


TRAIN_TABLE = make_reviews()
TEST_TABLE = make_reviews(600, seed=1)


@pytest.fixture(scope="module")
def model():
    return gf.train(TRAIN_TABLE, "stars")


@pytest.mark.parametrize("script", SCRIPTS)
def test_text_features_generalize_in_every_script(script):
    model = gf.train(make_reviews(4000, script=script), "stars", **SINGLE_BOOSTER)
    assert model.evaluate(make_reviews(600, 1, script))["r2"] > 0.6


def test_validation_score_matches_test_score(model):
    test_r2 = model.evaluate(TEST_TABLE)["r2"]
    assert model.validation["metrics"]["r2"] == pytest.approx(test_r2, abs=0.12)


@pytest.mark.parametrize(
    "settings", [{}, SINGLE_BOOSTER, {**SINGLE_BOOSTER, "time": np.arange(1500)}], ids=len
)
def test_uninformative_text_does_not_leak_target(settings, rng):
    model = gf.train(TRAIN_TABLE.drop("stars"), rng.normal(size=1500), **settings)
    assert model.predict(TEST_TABLE).std() < 0.3
    assert model.predict(TRAIN_TABLE).std() < 0.4


def test_text_score_does_not_leak_target_within_group(rng):
    authors = np.arange(1500) // 5
    signed_reviews = [
        f"{review} by author{author}"
        for review, author in zip(TRAIN_TABLE["review"], authors, strict=True)
    ]
    stars = rng.normal(size=300)[authors]

    def compute_max_split_gain(**metadata_columns):
        model = gf.train({"review": signed_reviews}, stars, **SINGLE_BOOSTER, **metadata_columns)
        return model.forest.split_nodes["gain"].max()

    assert compute_max_split_gain() > 5 * compute_max_split_gain(groups=authors)


def test_continued_training_on_same_rows_matches_single_run():
    initial_model = gf.train(TRAIN_TABLE, "stars", n_estimators=3, max_leaves=6)
    continued_model = gf.train(TRAIN_TABLE, init_model=initial_model, n_estimators=57)
    expected = gf.train(TRAIN_TABLE, "stars", **SINGLE_BOOSTER).predict(TEST_TABLE)
    assert np.abs(continued_model.predict(TEST_TABLE) - expected).mean() < 0.06


def test_continued_training_on_subset_of_same_rows_does_not_overfit(model):
    continued_model = gf.train(TRAIN_TABLE[150:], init_model=model, n_estimators=100)
    assert continued_model.evaluate(TEST_TABLE)["rmse"] < 1.06 * model.evaluate(TEST_TABLE)["rmse"]


def test_multiclass_model_learns_class_specific_words(rng):
    topics = rng.integers(12, size=3000)
    notes = [
        f"{review} about{topic}x{rng.integers(20)}"
        for review, topic in zip(make_reviews(3000)["review"], topics, strict=True)
    ]
    model = gf.train({"note": notes[:2500]}, topics[:2500], task="classification", **SINGLE_BOOSTER)
    assert model.evaluate({"note": notes[2500:]}, topics[2500:])["accuracy"] > 0.9


def test_predictions_are_identical_across_input_formats_and_reload(model, tmp_path):
    reviews = pl.Series([None, "…", "42", *TEST_TABLE["review"][3:40]])
    table = TEST_TABLE.head(40).with_columns(review=reviews)
    table.write_csv(tmp_path / "rows.csv")
    model.save(tmp_path / "model.gbdt")
    expected = model.predict(table)
    for data in (table.to_pandas(), tmp_path / "rows.csv", table.to_dicts()):
        assert_array_equal(model.predict(data), expected)
    assert_array_equal([model.predict(row)[0] for row in table.to_dicts()], expected)
    assert_array_equal(gf.load(tmp_path / "model.gbdt").predict(table), expected)


def test_batched_csv_training_matches_in_memory_training(tmp_path, monkeypatch):
    TRAIN_TABLE.write_csv(tmp_path / "reviews.csv")
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 9000)
    csv_model = gf.train(tmp_path / "reviews.csv", "stars", **SINGLE_BOOSTER)
    in_memory_model = gf.train(TRAIN_TABLE, "stars", **SINGLE_BOOSTER)
    assert_array_equal(csv_model.predict(TEST_TABLE), in_memory_model.predict(TEST_TABLE))


def test_subsampled_corpus_scores_all_training_rows(monkeypatch):
    monkeypatch.setattr(text, "MAX_CORPUS_TOKENS", 50_000)
    model = gf.train(make_reviews(6000), "stars", **SINGLE_BOOSTER)
    assert model.evaluate(TEST_TABLE)["r2"] > 0.55


def test_tokens_ignore_case_and_unicode_form_but_not_word_order():
    column = tokenize_strings("Café ＧＯＯＤ!", "cafe\u0301, good !", "good café!")
    original, equivalent, reordered = np.split(column.tokens, column.starts[1:])
    assert_array_equal(original, equivalent)
    assert len(original) == len(reordered) == 9
    assert set(original) != set(reordered)


@pytest.mark.parametrize(
    "strings",
    [("İYİ", "iyi"), ("GROSS", "groß"), ("ΟΔΟΣ", "οδος"), ("re\N{SOFT HYPHEN}fund", "refund")],
)
def test_case_folding_handles_language_specific_forms(strings):
    column = tokenize_strings(*strings)
    assert_array_equal(*np.split(column.tokens, column.starts[1:]))


def test_symbols_are_tokenized_as_words():
    assert tokenize_strings("★★★ ✓").n_words == 4


def test_token_hashes_stay_compatible_with_saved_models():
    first, second, first_stem, second_stem = (
        zlib.crc32(string.encode()) for string in ("quickly", "好", "quic-", "好-")
    )
    multiplier = 0x9E3779B1
    first_bigram = multiplier + first
    second_bigram = (first + 1) * multiplier + second
    hashes = [first, first_stem, first_bigram, second, second_stem, second_bigram]
    expected = [value * multiplier % 2**32 >> 12 for value in hashes]
    assert tokenize_strings("Quickly 好").tokens.tolist() == expected


def test_model_file_has_no_plaintext_words_and_bounded_size(model, tmp_path):
    with zipfile.ZipFile(io.BytesIO(get_model_bytes(model, tmp_path))) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert not [word for word in TRAIN_TABLE["review"][0].split() if word.encode() in content]
    features = model.schema.derived_features
    assert sum(feature.keys.nbytes + feature.table.nbytes for feature in features) < 400_000


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
@pytest.mark.parametrize(("n_sentences", "n_repeats"), [(19, 1), (500, 3)])
def test_sentences_are_not_stored_as_categories(dtype, n_sentences, n_repeats):
    sentences = [
        f"{review} and that was {['bad', 'ok', 'good', 'fine', 'great'][index % 5]}ish"
        for index, review in enumerate(TRAIN_TABLE["review"])
    ]
    table = pl.DataFrame({"review": sentences[:n_sentences] * n_repeats}).cast(dtype)
    model = gf.train(table, np.arange(len(table)) % 7 / 3, n_estimators=1)
    assert model.schema.columns[0].categories == ("filled",)


def test_duplicate_rows_do_not_inflate_cross_validation_score(rng):
    table = TRAIN_TABLE[:600].select("review", liked=rng.random(600) < 0.5)
    result = gf.cross_validate(pl.concat([table] * 2), "liked", folds=3, **SINGLE_BOOSTER)
    assert result.scores["auc"] < 0.6


def test_frequent_multiword_categories_are_not_detected_as_text(rng):
    dishes = [
        f"{ingredient} {style}"
        for ingredient in ["chicken", "steak", "veggie", "pork", "tofu", "fish"]
        for style in ["bowl", "salad", "tacos", "wrap", "soup", "pie"]
    ]
    dataset = gf.prepare({"dish": rng.choice(dishes, 2000)}, rng.random(2000))
    assert not dataset.tokenized_columns


def test_job_title_column_is_both_categorical_and_text(rng):
    seniorities = ["Junior", "Senior", "Chief"]
    occupations = [f"{consonant}{vowel}ist" for consonant in "bcdfg" for vowel in "aeiou"]
    seniority_codes = rng.integers(3, size=600)
    occupation_codes = rng.integers(25, size=600)
    titles = [
        f"{seniorities[seniority]} {occupations[occupation]}"
        for seniority, occupation in zip(seniority_codes, occupation_codes, strict=True)
    ]
    titles[0] = "Chief of a rare and personal thing"
    target = 10.0 * seniority_codes + occupation_codes % 3 + rng.normal(size=600)
    model = gf.train({"title": titles}, target)
    assert len(model.schema.columns[0].categories) in range(70, 76)
    junior, chief = model.predict({"title": ["Junior Baker", "Chief Baker"]}, on_unknown="error")
    assert chief - junior > 5
    effects = dict(zip(*model.partial_dependence({"title": titles}, "title", 75), strict=True))
    assert effects["Chief baist"] - effects["Junior baist"] == pytest.approx(20, abs=1.5)


@pytest.mark.parametrize(
    "format_id",
    [
        lambda row: str(uuid.UUID(int=row * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128)),
        lambda row: f"customer {row}",
        lambda row: f"INV-{chr(65 + row % 26)}{chr(65 + row % 23)}-{row:06}",
        lambda row: f"u{row:x}",
        lambda row: f"{['WEB', 'SHOP', 'PHONE'][row % 3]} {row:06}",
        lambda row: f"images/{['cat', 'dog', 'owl', 'fox', 'hen'][row % 5]}/{row}.jpg",
    ],
)
def test_id_columns_are_not_detected_as_text(format_id):
    table = TRAIN_TABLE.with_columns(review=pl.Series([format_id(row) for row in range(1500)]))
    with pytest.warns(gf.DataWarning, match="'review' is excluded.*`text_features`"):
        assert not gf.train(table, "stars", n_estimators=1).schema.text_columns


@pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")
def test_settings_override_text_detection():
    table = TRAIN_TABLE.with_columns(code=pl.format("c{}", pl.int_range(1500)))

    def list_text_columns(**settings):
        return list(gf.prepare(table, "stars", **settings).schema.text_columns.values())

    assert list_text_columns() == ["review"]
    assert list_text_columns(text_features="code") == ["code"]
    assert list_text_columns(text_features=[]) == []
    assert list_text_columns(categorical_features="review") == []
    with pytest.raises(gf.InputError, match="text_features.*'reveiw'"):
        list_text_columns(text_features="reveiw")


def test_explanations_attribute_text_features_to_source_column(model, run_cli, tmp_path):
    shap_values, base_value = model.shap_values(TEST_TABLE)
    assert_allclose(shap_values.sum(axis=1) + base_value, model.predict(TEST_TABLE), atol=1e-9)
    assert list(model.importance()) == ["review", "price"]
    assert "review (text score) <=" in "".join(model.tree_rules(index) for index in range(3))
    assert TEST_TABLE["review"][0] in model.reasons(TEST_TABLE.head(1)).row(0)
    assert "review" in model.report(TEST_TABLE).html
    assert not model.drift(TEST_TABLE).has_drifted
    assert "characters" in model.drift(make_reviews(600, 1, "chinese")).columns[0].change
    with pytest.raises(gf.InputError, match="'review' is free text"):
        model.partial_dependence(TEST_TABLE, "review")
    model.save(tmp_path / "model.gbdt")
    assert "text" in run_cli("inspect", "model.gbdt").split("review")[1].splitlines()[0]


@pytest.mark.parametrize("method_name", ["to_onnx", "to_lightgbm"])
def test_export_with_text_features_raises_error_naming_column(model, method_name, tmp_path):
    with pytest.raises(gf.InputError, match="free text in 'review'.*`drop`"):
        getattr(model, method_name)(tmp_path / "model")
