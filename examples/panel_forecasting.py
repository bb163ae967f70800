"""Forecast weekly sales of many stores four weeks ahead, with lag features and a backtest."""

import numpy as np
import polars as pl

import gbdt_fast as gf

N_STORES = 20
N_WEEKS = 130
HORIZON_WEEKS = 4

rng = np.random.default_rng(0)
store, week = np.divmod(np.arange(N_STORES * N_WEEKS), N_WEEKS)
mean_sales = rng.uniform(50, 500, N_STORES)[store] * (1 + 0.3 * np.sin(2 * np.pi * week / 52))
sales = pl.DataFrame(
    {
        "store": [f"store {number}" for number in store],
        "date": np.datetime64("2024-01-01") + 7 * week,
        "units": rng.poisson(mean_sales),
    }
)

# A lag must be at least as long as the horizon, or it would be unknown at the time of a forecast.
known_units = pl.col("units").shift(HORIZON_WEEKS)
sales = sales.with_columns(
    latest_units=known_units.over("store"),
    recent_mean=known_units.rolling_mean(4).over("store"),
    last_year=pl.col("units").shift(52).over("store"),
)
is_future = week >= N_WEEKS - HORIZON_WEEKS
past, future = sales.filter(~is_future), sales.filter(is_future)

arguments = {"time": "date", "horizon": f"{HORIZON_WEEKS}w", "loss": "poisson", "effort": "low"}
backtest = gf.cross_validate(past, "units", folds=3, **arguments)
print(backtest.split, "WAPE by fold:", backtest.fold_scores["wape"])

model = gf.train(past, "units", **arguments)
print("WAPE of the forecast:", model.evaluate(future)["wape"])
print(future.select("store", "date", forecast=model.predict(future)))
