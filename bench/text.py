"""Default settings on tables with free text, with and without it, beside CatBoost's text features.

python -m bench.text DIRECTORY
"""

import sys
import time
import warnings
from pathlib import Path

from catboost import CatBoostRegressor
from sklearn.metrics import root_mean_squared_error

import gbdt_fast as gf
from bench.suite import read_index, split_table

EXCLUDED_COLUMNS = ["date_first_hired"]  # CatBoost reads no dates, and the year is another column.


def make_models(table, text_columns):
    categories = [
        name for name in table.select_dtypes(exclude="number") if name not in text_columns
    ]
    yield "gbdt-fast", gf.GBDTRegressor()
    yield "without text", gf.GBDTRegressor(text_features=[])
    quiet = {"verbose": False, "allow_writing_files": False}
    yield (
        "CatBoost",
        CatBoostRegressor(text_features=text_columns, cat_features=categories, **quiet),
    )


def convert_for_catboost(table):
    """Give a date as a number, and no missing text. This is not timed."""
    table = table.fillna(dict.fromkeys(table.select_dtypes(exclude="number"), ""))
    if "release_date" in table:
        table["release_date"] = table["release_date"].str.replace("-", "").replace("", "0").map(int)
    return table


def main(directory):
    for name, entry in read_index(directory).items():
        if "text" not in entry:
            continue
        split = split_table(directory, entry, seed=0)
        tables = [table.drop(columns=EXCLUDED_COLUMNS, errors="ignore") for table in split[:2]]
        gf.train(tables[0][:1000], split.y_train[:1000])  # Loads the kernels.
        for library, model in make_models(convert_for_catboost(tables[0]), entry["text"]):
            train, test = map(convert_for_catboost, tables) if library == "CatBoost" else tables
            start = time.perf_counter()
            model.fit(train, split.y_train)
            seconds = time.perf_counter() - start
            error = root_mean_squared_error(split.y_test, model.predict(test))
            print(f"{name}, {library}: RMSE {error:.5g} in {seconds:.2f} s", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(Path(sys.argv[1]))
