"""Public tables in a directory: `index.json` names each one's file, task, target and categories."""

import json
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from sklearn.model_selection import train_test_split


class Split(NamedTuple):
    X_train: pd.DataFrame
    X_test: pd.DataFrame
    y_train: pd.Series
    y_test: pd.Series


def read_index(directory: Path) -> dict[str, dict]:
    return {entry["name"]: entry for entry in json.loads((directory / "index.json").read_text())}


def read_frame(directory: Path, entry: dict) -> pd.DataFrame:
    return pd.read_csv(directory / entry["file"], keep_default_na=False, na_values=[""])


def split_table(directory: Path, entry: dict, seed: int) -> Split:
    """Hold out a quarter of the rows, stratified for classes, which are numbered from 0."""
    X = read_frame(directory, entry)
    y = X.pop(entry["target"])
    is_regression = entry["task"] == "regression"
    if not is_regression:
        y = pd.Series(pd.factorize(y, sort=True)[0])
    strata = None if is_regression else y
    return Split(*train_test_split(X, y, test_size=0.25, random_state=seed, stratify=strata))
