"""Rows that belong together stay together, and rows that agree by chance do not."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import gbdt_fast as gf
from gbdt_fast.boosting.data_splits import make_holdout_splits
from gbdt_fast.dataset import duplicates
from gbdt_fast.dataset.task import infer_task
from gbdt_fast.feature_engineering.target_encoding import compute_deduplication_weights

pytestmark = pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")


def encode_dataset(features, target):
    dataset = gf.prepare(features, target, n_jobs=1)
    return infer_task(dataset, dataset.settings).encode_dataset(dataset)


def find_group_ids(features, target):
    metadata = duplicates.with_duplicate_groups(encode_dataset(features, target)).metadata
    return metadata.auxiliary_columns.get("duplicates", np.arange(len(target)))


def assert_entities_are_grouped(group_ids, entities, min_fraction=0.97):
    """Check that few of `entities` are divided, and that few are merged with another."""
    table = pd.DataFrame({"group": group_ids, "entity": entities})
    is_whole = table.groupby("entity").group.transform("nunique") == 1
    assert is_whole[table.entity.duplicated(keep=False)].mean() >= min_fraction
    assert table.group.nunique() > 0.8 * table.entity.nunique()


def compute_repeat_fraction(group_ids):
    return 1 - len(np.unique(group_ids)) / len(group_ids)


@pytest.mark.parametrize(
    ("n_entities", "multiplicity"), [(2000, 0.3), (2000, 5), (300, 12), (40, 100), (20_000, 2)]
)
@pytest.mark.parametrize("flip_rate", [0, 0.04])
def test_resampled_rows_are_grouped(n_entities, multiplicity, flip_rate, rng):
    entities = rng.integers(n_entities, size=int(n_entities * multiplicity))
    target = (rng.random(n_entities) < 0.5)[entities] ^ (rng.random(len(entities)) < flip_rate)
    group_ids = find_group_ids(rng.normal(size=(n_entities, 5))[entities], target)
    assert_entities_are_grouped(group_ids, entities, min_fraction=1)


def test_resampled_discrete_rows_are_grouped(rng):
    entities = rng.integers(1000, size=5000)
    features = rng.integers(4, size=(1000, 6))[entities]
    assert_entities_are_grouped(
        find_group_ids(features, rng.random(1000)[entities] < 0.5), entities
    )


def test_copies_in_a_filled_grid_are_grouped_by_their_continuous_target(rng):
    entities = rng.integers(1000, size=4000)
    features = rng.integers(6, size=(1000, 3))[entities]
    assert_entities_are_grouped(find_group_ids(features, rng.random(1000)[entities]), entities)


@pytest.mark.parametrize(
    ("n_entities", "n_snapshots", "n_constant", "n_varying"),
    [
        (2000, 2, 2, 1),
        (500, 12, 3, 2),
        (100, 36, 4, 4),
        (1000, 3, 4, 20),
        (300, 4, 150, 3),
        (60_000, 2, 5, 3),
    ],
)
def test_snapshots_are_grouped(n_entities, n_snapshots, n_constant, n_varying, rng):
    entities = rng.permutation(n_entities * n_snapshots) % n_entities
    constant = rng.normal(size=(n_entities, n_constant))[entities]
    features = np.hstack([constant, rng.normal(size=(len(entities), n_varying))])
    target = rng.normal(size=n_entities)[entities] + rng.normal(size=len(entities))
    assert_entities_are_grouped(find_group_ids(rng.permutation(features.T).T, target), entities)


def test_varying_column_that_sometimes_agrees_is_not_part_of_the_key(rng):
    entities = np.tile(np.arange(500), 12)
    constant = np.column_stack([rng.normal(size=(500, 3)), rng.integers(5, size=500)])
    balance = rng.normal(size=500)[entities] + rng.normal(size=6000)
    features = np.column_stack([constant[entities], balance, np.arange(6000) // 500])
    assert_entities_are_grouped(find_group_ids(features, rng.random(500)[entities]), entities)


def test_snapshots_of_unequal_duration_are_grouped(rng):
    durations = rng.integers(1, 37, size=300)
    entities = np.arange(300).repeat(durations)
    table = pd.DataFrame(
        {
            "customer": [f"C{entity}" for entity in entities],
            "age": rng.integers(18, 80, 300)[entities],
            "income": rng.lognormal(size=300)[entities],
            "plan": rng.choice(["basic", "plus", "premium"], 300)[entities],
            "is_active": ~((entities % 7 == 0) & (rng.random(len(entities)) < 0.3)),
            "month": np.concatenate([np.arange(duration) for duration in durations]),
            "balance": rng.normal(size=len(entities)),
        }
    )
    target = rng.normal(size=300)[entities] + rng.normal(size=len(entities))
    assert_entities_are_grouped(find_group_ids(table, target), entities)


@pytest.mark.parametrize("to_container", [np.asarray, scipy.sparse.csr_array])
def test_copies_that_differ_in_any_one_column_are_grouped(to_container, rng):
    entities = np.tile(np.arange(1500), 2)
    features = np.maximum(rng.normal(0.7, 1, size=(1500, 12)), 0)[entities]
    features[np.arange(1500), rng.integers(12, size=1500)] = rng.random(1500)
    group_ids = find_group_ids(to_container(features), rng.random(1500)[entities])
    assert_entities_are_grouped(group_ids, entities, min_fraction=0.95)


def test_few_near_duplicates_are_grouped(rng):
    entities = np.append(np.arange(5000), np.arange(100))
    features = np.column_stack([rng.normal(size=(5000, 6))[entities], rng.random(5100)])
    assert_entities_are_grouped(find_group_ids(features, rng.random(5000)[entities]), entities)


def make_grid(rng):
    return rng.integers(4, size=(3000, 5))


def make_sparse_grid(rng):
    return rng.integers(80, size=(3000, 2))


def make_skewed_grid(rng):
    return np.minimum(rng.zipf(1.6, size=(3000, 3)), 40)


def make_one_hot_grid(rng):
    return pd.get_dummies(pd.DataFrame(rng.integers(10, size=(3000, 3)).astype(str)))


def make_correlated_columns(rng):
    x = rng.normal(size=(3000, 1))
    return np.hstack([x, np.exp(x), -x, x + 0.1 * rng.normal(size=(3000, 4))])


def make_stores_with_attributes(rng):
    stores = rng.integers(120, size=3000)
    table = pd.DataFrame(rng.normal(size=(120, 4))[stores]).add_prefix("attribute_")
    return table.assign(store=[f"S{store}" for store in stores], price=rng.random(3000))


def make_small_stores_in_regions(rng):
    stores = rng.integers(600, size=3000)
    table = pd.DataFrame({"store": stores, "region": stores % 12}).map("S{}".format)
    return table.assign(price=rng.random(3000))


@pytest.mark.parametrize(
    "make_features",
    [
        make_grid,
        make_sparse_grid,
        make_skewed_grid,
        make_one_hot_grid,
        make_correlated_columns,
        make_stores_with_attributes,
        make_small_stores_in_regions,
    ],
)
def test_independent_rows_are_not_grouped(make_features, rng):
    features = make_features(rng)
    for target in (rng.normal(size=3000), rng.random(3000) < 0.3):
        assert compute_repeat_fraction(find_group_ids(features, target)) < 0.01


@pytest.mark.parametrize("n_copies", [1, 2])
def test_rows_that_differ_in_a_pooled_category_are_grouped_only_as_copies(n_copies, rng):
    employees = rng.integers(1500, size=3000)
    codes = np.column_stack([rng.integers(50, size=(1500, 3))[employees], rng.zipf(1.1, 3000)])
    entities = np.tile(np.arange(3000), n_copies)
    table = pd.DataFrame(codes[entities]).map("K{}".format)
    group_ids = find_group_ids(table, (rng.random(3000) < 0.5)[entities])
    assert compute_repeat_fraction(group_ids) == pytest.approx(
        1 - 1 / n_copies, abs=0.02 if n_copies == 1 else 0.15
    )


def test_two_text_keys_do_not_chain_all_rows(rng):
    words = np.array([f"word{letter}{other}" for letter in "abcdefgh" for other in "abcdefgh"])
    texts = np.array([" ".join(rng.choice(words, 10)) for _ in range(1000)])
    table = {"question": texts[rng.integers(500, size=2000)], "x": rng.random(2000)}
    table["answer"] = texts[rng.integers(500, 1000, size=2000)]
    group_ids = find_group_ids(table, rng.random(2000))
    assert compute_repeat_fraction(group_ids) > 0.7
    assert np.bincount(group_ids).max() <= 100


def test_near_duplicates_with_different_targets_all_count_in_target_encoding(rng):
    entities = np.tile(np.arange(500), 4)
    features = np.column_stack([rng.normal(size=(500, 5))[entities], rng.random(2000)])
    dataset = duplicates.with_duplicate_groups(
        encode_dataset(features, np.tile(rng.random(1000), 2))
    )
    assert_entities_are_grouped(dataset.metadata.group_ids, entities)
    assert compute_deduplication_weights(dataset.metadata).tolist() == [1] * 1000 + [0] * 1000


def test_dominant_duplicate_row_is_never_held_out(rng):
    entities = np.maximum(np.arange(-500, 1000), 0)
    dataset = encode_dataset(rng.normal(size=(1000, 8))[entities], rng.random(1000)[entities])
    metadata = duplicates.with_duplicate_groups(dataset).metadata
    splits = make_holdout_splits(metadata, infer_task(dataset, dataset.settings), 0.2, 5)
    assert sorted(np.concatenate([split.test for split in splits])) == list(range(501, 1500))


@pytest.mark.parametrize(("stride", "n_varying"), [(1, 0), (7, 0), (1, 2), (3, 2)])
def test_partitions_agree_on_the_position_of_duplicates(stride, n_varying, rng):
    entities = rng.integers(2000, size=9000)
    features = np.hstack([rng.normal(size=(2000, 5))[entities], rng.random((9000, n_varying))])
    dataset = encode_dataset(features, rng.random(2000)[entities])
    partitions = [dataset.take(rows) for rows in np.split(np.arange(9000), 3)]
    samples = [duplicates.RowSample.from_dataset(partition, stride) for partition in partitions]
    keys = duplicates.find_duplicate_keys(samples, stride)
    positions = np.concatenate(
        [
            duplicates.compute_group_positions(keys, partition, rng.random(3000), seed=0)
            for partition in partitions
        ]
    )
    assert_entities_are_grouped(positions, entities, min_fraction=0.99)
    assert (positions < 0.2).mean() == pytest.approx(0.2, abs=0.04)


def test_repeated_entities_warn_and_can_be_split_at_random(rng):
    shop = np.arange(1600) // 8
    X = rng.normal(size=(200, 4))[shop]
    X = np.c_[X, rng.normal(size=1600)]
    y = rng.normal(size=200)[shop] + rng.normal(0, 0.2, 1600)
    settings = {"n_estimators": 60, "early_stopping_rounds": 5}
    with pytest.warns(gf.DataWarning, match="repeat entities"):
        gf.train(X, y, **settings)
    assert gf.train(X, y, groups=np.arange(1600), **settings).evaluate(X, y)["r2"] > 0.8
