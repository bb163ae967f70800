"""The reported score is never better than the score on fresh rows, beyond its sampling error."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import polars as pl
import pytest

import gbdt_fast as gf

pytestmark = pytest.mark.filterwarnings("ignore::gbdt_fast.DataWarning")

WORDS = [first + second + "s" for first in "bcdfghklmnprst" for second in ("al", "en", "ig", "or")]
FRESH_ENTITY_COUNT = 2000
MAX_STANDARD_ERRORS = 3
SINGLE_BOOSTER = {"n_estimators": 60, "early_stopping_rounds": 8, "learning_rate": 0.2}


class Scenario(NamedTuple):
    """How the entities of a table are drawn, and how each becomes several rows."""

    multiplicity: str
    variation: str
    column_types: list[str]
    n_copies: int
    is_binary: bool


def make_column(rng, column_type, n_rows):
    match column_type:
        case "float":
            return rng.lognormal(size=n_rows)
        case "nullable":
            return np.where(rng.random(n_rows) < 0.2, np.nan, rng.random(n_rows))
        case "integer":
            return rng.integers(18, 80, n_rows)
        case "category":
            return rng.choice(WORDS[:8], n_rows)
        case "high_cardinality":
            return np.char.add("K", rng.integers(150, size=n_rows).astype(str))
        case "date":
            return np.datetime64("2020-01-01", "ms") + rng.integers(900, size=n_rows) * 86_400_000
    return [" ".join(words) for words in rng.choice(WORDS, (n_rows, 9))]


def draw_entities(rng, scenario, n_entities):
    """Return each row's entity, and the entities' features and targets."""
    table = pd.DataFrame({"x": rng.normal(size=n_entities), "z": rng.normal(size=n_entities)})
    for index, column_type in enumerate(scenario.column_types):
        table[f"column_{index}"] = make_column(rng, column_type, n_entities)
    score = 0.7 * table.x + rng.normal(size=n_entities)
    table["y"] = score > 0.4 if scenario.is_binary else score
    counts = {
        "constant": np.full(n_entities, scenario.n_copies),
        "bootstrap": rng.poisson(scenario.n_copies, n_entities),
        "by_class": np.where(score > 0.4, scenario.n_copies, 1),
        "partial": np.where(rng.random(n_entities) < 0.4, scenario.n_copies, 1),
    }[scenario.multiplicity]
    return np.arange(n_entities).repeat(counts), table


def make_table(rng, scenario, n_entities):
    """Return the rows, and the entity of each."""
    entities, table = draw_entities(rng, scenario, n_entities)
    table = table.iloc[entities].reset_index(drop=True)
    n_rows = len(table)
    if scenario.variation == "timestamp":
        table["loaded_at"] = make_column(rng, "date", n_rows)
    elif scenario.variation == "snapshot":
        table["month"] = table.groupby(entities).cumcount()
        table["balance"] = rng.normal(size=n_entities)[entities] + rng.normal(size=n_rows)
    elif scenario.variation == "label":
        is_changed = rng.random(n_rows) < 0.08
        table["y"] = np.where(is_changed, rng.permutation(table.y), table.y)
    elif scenario.variation == "text":
        table = table.apply(
            lambda column: column if column.name == "y" else rng.permutation(column)
        )
        table["comment"] = np.array(make_column(rng, "text", n_entities))[entities]
    order = [np.arange(n_rows), rng.permutation(n_rows), np.argsort(table.y)][rng.integers(3)]
    return table.iloc[order].reset_index(drop=True), entities[order]


def to_container(table, container, path):
    if container == "csv":
        table.to_csv(path, index=False)
        return path
    return pl.from_pandas(table) if container == "polars" else table


def draw_scenario(rng, seed):
    column_types = ["float", "nullable", "integer", "category", "high_cardinality", "date"]
    return Scenario(
        multiplicity=["constant", "bootstrap", "by_class", "partial"][seed % 4],
        variation=["none", "timestamp", "snapshot", "label", "text"][seed % 5],
        column_types=list(rng.choice(column_types, rng.integers(2, 6))),
        n_copies=int(rng.choice([2, 3, 5, 12])),
        is_binary=bool(rng.integers(2)),
    )


def compute_row_losses(model, table, is_binary):
    if not is_binary:
        return np.square(model.predict(table, on_unknown="ignore") - table.y)
    probabilities = model.predict_proba(table, on_unknown="ignore")
    return -np.log(probabilities[np.arange(len(table)), table.y.astype(int)])


def assert_score_is_not_optimistic(seed, settings, tmp_path):
    rng = np.random.default_rng(seed)
    scenario = draw_scenario(rng, seed)
    n_entities = int(rng.integers(300, 900))
    table, _ = make_table(rng, scenario, n_entities)
    counter_name = rng.choice(["id", "seq", "Beleg"])
    has_counter = seed % 7 < 3
    if has_counter:
        table[counter_name] = np.cumsum(1 + (rng.random(len(table)) < 0.02))
        table = table.sample(frac=1, random_state=seed) if rng.integers(2) else table
    table = table[rng.permutation(table.columns)]
    data = to_container(table, ["pandas", "polars", "csv"][seed % 3], tmp_path / "table.csv")
    model = gf.train(data, "y", n_jobs=1, **settings)
    metrics = model.validation["metrics"]
    reported_loss = metrics["log_loss"] if scenario.is_binary else metrics["rmse"] ** 2

    fresh_table, entities = make_table(rng, scenario, FRESH_ENTITY_COUNT)
    if has_counter:
        fresh_table[counter_name] = rng.choice(table[counter_name], len(fresh_table))
    losses = np.asarray(compute_row_losses(model, fresh_table, scenario.is_binary))
    # Entities are the independent units. The smallest holdout has a fifth of them.
    fresh_error = np.linalg.norm(np.bincount(entities, losses - losses.mean())) / len(losses)
    standard_error = fresh_error * np.sqrt(1 + FRESH_ENTITY_COUNT / (0.2 * n_entities))
    assert reported_loss > losses.mean() - MAX_STANDARD_ERRORS * standard_error, scenario


@pytest.mark.parametrize("seed", range(20))
def test_early_stopping_score_is_not_optimistic(seed, tmp_path):
    assert_score_is_not_optimistic(seed, SINGLE_BOOSTER | {"validation_fraction": 0.2}, tmp_path)


@pytest.mark.parametrize("seed", [21])
def test_default_score_is_not_optimistic(seed, tmp_path):
    assert_score_is_not_optimistic(seed, {}, tmp_path)
