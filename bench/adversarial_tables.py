"""Synthetic tables on which a booster's defaults are likely to fail, each with a known best loss.

A `make_` function gets a generator and a number of rows. It returns the columns, and the true mean,
log-odds or class logits of each row. The first rows are for training, and the rest for testing.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

N_TEST_ROWS = 40_000


class AdversarialCase(NamedTuple):
    n_rows: int
    make: Callable
    noise: float | None = None
    """The standard deviation around the mean, or None for classes."""
    corrupt: Callable = lambda table: table
    """A transformation of the training table only."""
    time: str | None = None
    degrees_of_freedom: float | None = None
    """The degrees of freedom of Student's noise, where it is not normal."""
    n_test_rows: int = N_TEST_ROWS


class Tables(NamedTuple):
    train: pd.DataFrame
    test: pd.DataFrame
    truth: np.ndarray
    """The best prediction for the test rows: means, or the probability of each class."""


def generate_tables(case: AdversarialCase, seed: int = 0) -> Tables:
    """Draw a trap's tables, whose target is `y`."""
    rng = np.random.default_rng(seed)
    n_test_rows = case.n_rows // 10 if case.time else case.n_test_rows
    n_rows = case.n_rows + n_test_rows
    columns, truth = case.make(rng, n_rows)
    if case.noise is not None:
        errors = (
            rng.standard_t(case.degrees_of_freedom, n_rows)
            if case.degrees_of_freedom
            else rng.normal(size=n_rows)
        )
        y = truth + case.noise * errors
    else:
        truth = expit(np.column_stack([-truth, truth])) if truth.ndim == 1 else softmax(truth, 1)
        y = (truth.cumsum(axis=1)[:, :-1] < rng.random((n_rows, 1))).sum(axis=1)
    table = pd.DataFrame(columns).assign(y=y)
    train, test = case.corrupt(table[: case.n_rows]), table[case.n_rows :]
    if "id" in train:  # A new file numbers its own rows.
        test = test.assign(id=np.arange(n_test_rows))[train.columns]
    return Tables(train, test, truth[case.n_rows :])


def make_normal_columns(rng, n_rows, count):
    return {f"x{number}": rng.normal(size=n_rows) for number in range(count)}


def format_categories(codes):
    return pd.Categorical(codes).rename_categories(lambda code: f"level {code}").astype(object)


def make_smooth(rng, n_rows, count=8, scale=1.0, shift=0.0):
    x = make_normal_columns(rng, n_rows, count)
    return x, scale * (np.sin(2 * x["x0"]) + x["x1"] * x["x2"] / 2 + x["x3"] / 2) + shift


def make_linear(rng, n_rows, count=5):
    x = make_normal_columns(rng, n_rows, count)
    return x, sum(x.values()) / np.sqrt(count)


def make_noise(rng, n_rows):
    return make_normal_columns(rng, n_rows, 10), np.zeros(n_rows)


def make_high_frequency(rng, n_rows):
    x = make_normal_columns(rng, n_rows, 10)
    waves = (
        np.sin(2 * x[f"x{index}"] * x[f"x{index + 1}"] + x[f"x{index + 2}"]) for index in (0, 3, 6)
    )
    return x, sum(waves)


def make_parity(rng, n_rows, count):
    x = make_normal_columns(rng, n_rows, 8)
    return x, 2.5 * np.prod([np.sign(x[f"x{index}"]) for index in range(count)], axis=0)


def make_category_slopes(rng, n_rows, count, main=0.0):
    x, shop = make_normal_columns(rng, n_rows, 3), rng.integers(count, size=n_rows)
    intercept, slope = rng.normal(size=(2, count))[:, shop]
    return x | {"shop": format_categories(shop)}, main * intercept + slope * x["x0"]


def make_crossed_categories(rng, n_rows, count):
    shop, item = rng.integers(count, size=(2, n_rows))
    signs = rng.choice([-1.0, 1.0], (2, count))
    columns = make_normal_columns(rng, n_rows, 2) | {
        "shop": format_categories(shop),
        "item": format_categories(item),
    }
    return columns, signs[0, shop] * signs[1, item]


def make_category_effects(rng, n_rows, count, spread=1.0, is_skewed=False):
    x, signal = make_smooth(rng, n_rows, 4)
    frequencies = 1 / np.arange(1, count + 1) if is_skewed else np.ones(count)
    town = rng.choice(count, n_rows, p=frequencies / frequencies.sum())
    return x | {"town": format_categories(town)}, signal + spread * rng.normal(size=count)[town]


def make_irrelevant_categories(rng, n_rows):
    x, signal = make_smooth(rng, n_rows, 4)
    counts = (40, 100, 250, 1000)
    return x | {
        f"c{count}": format_categories(rng.integers(count, size=n_rows)) for count in counts
    }, signal


def make_product_classes(rng, n_rows, count, n_classes):
    product = rng.integers(count, size=n_rows)
    logits = 7.0 * np.eye(n_classes)[product % n_classes]
    return make_normal_columns(rng, n_rows, 2) | {"product": format_categories(product)}, logits


def make_multiclass(rng, n_rows, n_classes, rarity=0.0):
    x = make_normal_columns(rng, n_rows, 6)
    logits = np.column_stack(list(x.values())) @ rng.normal(size=(6, n_classes))
    return x, logits - rarity * np.arange(n_classes)


def make_discrete(rng, n_rows, count, n_values):
    x = rng.integers(n_values, size=(count, n_rows))
    cells = np.ravel_multi_index(x[:3], [n_values] * 3)
    return {f"x{index}": values for index, values in enumerate(x)}, rng.normal(size=n_values**3)[
        cells
    ]


def make_lookup_table(rng, n_rows):
    """Every column follows from the product, so rows repeat without being duplicates."""
    product = rng.integers(150, size=n_rows)
    attributes = rng.normal(size=(5, 150))[:, product]
    return {f"x{index}": values for index, values in enumerate(attributes[1:])}, 6 * np.sign(
        attributes[0]
    )


def make_ticket_ids(rng, n_rows, count):
    """A ticket is filled far more often for one class, and is drawn from `count` numbers."""
    x, signal = make_smooth(rng, n_rows, 4, 0.5)
    is_filled = rng.random(n_rows) < 0.4
    numbers = np.where(is_filled, format_categories(rng.integers(count, size=n_rows)), None)
    return x | {"ticket": numbers}, signal + 6 * is_filled - 3


def make_informative_missing(rng, n_rows, fraction):
    x, signal = make_smooth(rng, n_rows, 6, 0.5)
    is_missing = rng.random((2, n_rows)) < fraction
    for name, mask in zip(("x4", "x5"), is_missing, strict=True):
        x[name][mask] = np.nan
    return x, signal + 2.0 * (is_missing[0] != is_missing[1]) - 1


def make_customer_ids(rng, n_rows):
    x, signal = make_smooth(rng, n_rows, shift=-3.5)
    return x | {"customer": format_categories(np.arange(n_rows))}, signal


def make_heavy_tails(rng, n_rows):
    x = {name: np.exp(3 * values) for name, values in make_normal_columns(rng, n_rows, 5).items()}
    return x, np.log(x["x0"] / x["x1"]) / 3 + 4.0 * (x["x2"] > np.exp(7.5))


def make_trend(rng, n_rows):
    x, signal = make_smooth(rng, n_rows, 4)
    day = np.arange(n_rows) * 1000 // n_rows
    return x | {"day": day}, signal + np.minimum(day, 700) / 200


def make_drift(rng, n_rows, count):
    x, shop = make_normal_columns(rng, n_rows, 2), rng.integers(count, size=n_rows)
    day = np.arange(n_rows) * 200 // n_rows
    walks = rng.normal(0, 0.1, (200, count)).cumsum(axis=0)
    return x | {"day": day, "shop": format_categories(shop)}, x["x0"] + walks[day, shop]


def make_regime_change(rng, n_rows):
    x, day = make_normal_columns(rng, n_rows, 4), np.arange(n_rows) * 1000 // n_rows
    return x | {"day": day}, x["x1"] + x["x0"] * np.where(day < 500, 1, -1)


def make_row_duplicator(times):
    return lambda table: table.loc[table.index.repeat(times)].sample(frac=1, random_state=0)


def duplicate_a_third(table):
    return pd.concat([table, table[: len(table) // 3]])


def sort_by_target(table):
    return table.sort_values("y")


def sort_and_add_ids(table):
    return sort_by_target(table).assign(id=np.arange(len(table)))


CASES = {
    "30 rows": AdversarialCase(30, partial(make_linear, count=2), 0.3),
    "30 rows, 2 classes": AdversarialCase(30, partial(make_smooth, count=4, scale=2)),
    "100 rows of noise": AdversarialCase(100, make_noise, 1.0),
    "100 rows of noise, 2 classes": AdversarialCase(100, make_noise),
    "199 rows": AdversarialCase(199, make_smooth, 0.5),
    "201 rows": AdversarialCase(201, make_smooth, 0.5),
    "300 rows of 500 columns": AdversarialCase(
        300, partial(make_smooth, count=500), 0.5, n_test_rows=5000
    ),
    "20,000 rows of noise": AdversarialCase(20_000, make_noise),
    "linear": AdversarialCase(5000, partial(make_linear, count=20), 0.2),
    "parity of 2": AdversarialCase(5000, partial(make_parity, count=2)),
    "parity of 3": AdversarialCase(20_000, partial(make_parity, count=3)),
    "slopes of 32 shops": AdversarialCase(30_000, partial(make_category_slopes, count=32), 0.1),
    "slopes of 33 shops": AdversarialCase(30_000, partial(make_category_slopes, count=33), 0.1),
    "slopes of 33 shops, few rows": AdversarialCase(
        2000, partial(make_category_slopes, count=33), 0.1
    ),
    "slopes of 300 shops": AdversarialCase(30_000, partial(make_category_slopes, count=300), 0.3),
    "slopes of 1,000 shops": AdversarialCase(
        100_000, partial(make_category_slopes, count=1000), 0.3
    ),
    "crossed categories": AdversarialCase(20_000, partial(make_crossed_categories, count=60), 0.5),
    "categories of 3 rows": AdversarialCase(
        15_000, partial(make_category_effects, count=5000), 0.5
    ),
    "categories of 12 rows": AdversarialCase(
        5000, partial(make_category_effects, count=400, spread=0.4)
    ),
    "categories of 100 rows": AdversarialCase(
        20_000, partial(make_category_effects, count=200), 1.0
    ),
    "a long tail of categories": AdversarialCase(
        30_000, partial(make_category_effects, count=20_000, is_skewed=True)
    ),
    "irrelevant categories": AdversarialCase(4000, make_irrelevant_categories),
    "120 products, 30 classes": AdversarialCase(
        6000, partial(make_product_classes, count=120, n_classes=30)
    ),
    "3 classes": AdversarialCase(3000, partial(make_multiclass, n_classes=3)),
    "12 uneven classes": AdversarialCase(4000, partial(make_multiclass, n_classes=12, rarity=0.6)),
    "1% positives": AdversarialCase(5000, partial(make_smooth, shift=-5), n_test_rows=200_000),
    "0.01% positives": AdversarialCase(
        600_000, partial(make_smooth, scale=2, shift=-12), n_test_rows=2_000_000
    ),
    "heavy-tailed noise": AdversarialCase(5000, make_smooth, 0.5, degrees_of_freedom=2.5),
    "heavy-tailed columns": AdversarialCase(20_000, make_heavy_tails, 0.3),
    "informative missing values": AdversarialCase(
        5000, partial(make_informative_missing, fraction=0.4)
    ),
    "rare informative missing values": AdversarialCase(
        20_000, partial(make_informative_missing, fraction=0.01), 0.3
    ),
    "a ticket is filled": AdversarialCase(3000, partial(make_ticket_ids, count=10**9)),
    "a ticket is filled, some twice": AdversarialCase(3000, partial(make_ticket_ids, count=4000)),
    "each row twice": AdversarialCase(2000, make_smooth, corrupt=make_row_duplicator(2)),
    "each row five times": AdversarialCase(1000, make_smooth, 1.0, corrupt=make_row_duplicator(5)),
    "a third of the rows twice": AdversarialCase(3000, make_smooth, corrupt=duplicate_a_third),
    "each named row three times": AdversarialCase(
        3000, make_customer_ids, corrupt=make_row_duplicator(3)
    ),
    "repeats by chance": AdversarialCase(5000, partial(make_discrete, count=3, n_values=5)),
    "some repeats by chance": AdversarialCase(
        5000, partial(make_discrete, count=6, n_values=4), 0.5
    ),
    "repeats of a lookup table": AdversarialCase(3000, make_lookup_table),
    "sorted by class": AdversarialCase(3000, make_smooth, corrupt=sort_by_target),
    "sorted, with row numbers": AdversarialCase(3000, make_smooth, corrupt=sort_and_add_ids),
    "sorted by value, with row numbers": AdversarialCase(
        3000, make_smooth, 0.5, corrupt=sort_and_add_ids
    ),
    "a trend that ends": AdversarialCase(20_000, make_trend, 1.0, time="day"),
    "drifting categories": AdversarialCase(30_000, partial(make_drift, count=100), 0.7, time="day"),
    "a change of regime": AdversarialCase(20_000, make_regime_change, 0.5, time="day"),
    "500,000 rows": AdversarialCase(
        500_000, partial(make_category_slopes, count=100, main=1.0), 0.1
    ),
    "500,001 rows": AdversarialCase(
        500_001, partial(make_category_slopes, count=100, main=1.0), 0.1
    ),
    "500,001 rows in time": AdversarialCase(500_001, make_trend, 1.0, time="day"),
    "hard, 150,000 rows": AdversarialCase(150_000, make_high_frequency, 0.3),
    "hard, 600,000 rows": AdversarialCase(600_000, make_high_frequency, 0.3),
    "hard, 3M rows": AdversarialCase(3_000_000, make_high_frequency, 0.3),
}
