"""The defaults on adversarial synthetic tables, beside the defaults of LightGBM and CatBoost.

    python -m bench.adversarial [--cases TEXT ...] [--max-rows N] [--seed N] [--peers FILE]

The loss is RMSE or log loss on test rows. A case fails on a loss more than 5% above the better
peer's, on one above a constant's beyond noise, or on a reported score that is further from the
test loss than three standard errors.
"""

import argparse
import json
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import gbdt_fast as gf
from bench.accuracy import LIBRARIES, convert_categories
from bench.adversarial_tables import CASES, AdversarialCase, Tables, generate_tables
from bench.suite import Split

PEERS = ("lightgbm", "catboost")
MARGIN, STANDARD_ERRORS = 1.05, 3


def compute_row_losses(y, predictions):
    if predictions.ndim == 1:
        return np.square(y - predictions)
    return -np.log(np.maximum(predictions[np.arange(len(y)), y], 1e-15))


def to_loss(mean, case: AdversarialCase) -> float:
    return float(mean if case.noise is None else np.sqrt(mean))


def compute_peer_loss(library: str, case: AdversarialCase, tables: Tables) -> float:
    train, test = tables.train.drop(columns="y"), tables.test.drop(columns="y")
    categories = list(train.select_dtypes(exclude="number"))
    split = convert_categories(library, Split(train, test, tables.train["y"], None), categories)
    model = LIBRARIES[library](case.noise is not None, categories).fit(split.X_train, split.y_train)
    predict = model.predict_proba if case.noise is None else model.predict
    return to_loss(
        compute_row_losses(tables.test["y"].to_numpy(), predict(split.X_test)).mean(), case
    )


def measure_defaults(case: AdversarialCase, tables: Tables) -> dict:
    """Train with the defaults. Return the losses, and their differences in standard errors."""
    is_classification, y = case.noise is None, tables.test["y"].to_numpy()
    start = time.perf_counter()
    model = gf.train(
        tables.train,
        "y",
        time=case.time,
        task="classification" if is_classification else "regression",
    )
    seconds = time.perf_counter() - start
    predict = model.predict_proba if is_classification else model.predict
    ours, constant = (
        compute_row_losses(y, predict(tables.test, rounds=rounds)) for rounds in (None, 0)
    )
    reported = model.validation["metrics"]["log_loss" if is_classification else "rmse"]
    n_held_out = model.validation["rows"] * min(1, case.n_rows / len(tables.train))
    error = ours.std() * np.sqrt(1 / n_held_out + 1 / len(y))
    return {
        "best": to_loss(compute_row_losses(y, tables.truth).mean(), case),
        "constant": to_loss(constant.mean(), case),
        "ours": to_loss(ours.mean(), case),
        "reported": reported,
        "report error": ((reported if is_classification else reported**2) - ours.mean()) / error,
        # The noise of a constant that is learned from as many rows.
        "over constant": (ours - constant).mean() / (constant.std() / np.sqrt(case.n_rows)),
        "seconds": seconds,
    }


def list_failed_checks(row: dict) -> str:
    checks = {
        "peers": row["ours"] > MARGIN * min(row[peer] for peer in PEERS),
        "constant": row["over constant"] > 1,
        "report": abs(row["report error"]) > STANDARD_ERRORS,
    }
    return " ".join(name for name, is_failed in checks.items() if is_failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=[""], help="substrings of their names")
    parser.add_argument("--max-rows", type=int, default=sys.maxsize)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--peers", type=Path, help="keeps the peers' losses between runs")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    peer_losses = (
        json.loads(options.peers.read_text()) if options.peers and options.peers.exists() else {}
    )
    rows = {}
    for name, case in CASES.items():
        if case.n_rows <= options.max_rows and any(
            substring in name for substring in options.cases
        ):
            tables, key = generate_tables(case, options.seed), f"{name}, seed {options.seed}"
            if key not in peer_losses:
                peer_losses[key] = {peer: compute_peer_loss(peer, case, tables) for peer in PEERS}
            if options.peers:
                options.peers.write_text(json.dumps(peer_losses))
            row = peer_losses[key] | measure_defaults(case, tables)
            rows[name] = row | {"failed": list_failed_checks(row)}
    print(pd.DataFrame.from_dict(rows, orient="index").to_string(float_format="{:.4g}".format))
    sys.exit(any(row["failed"] for row in rows.values()))


if __name__ == "__main__":
    main()
