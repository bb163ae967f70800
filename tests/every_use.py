"""Exercise every feature, and fail if anything compiles or if a kernel is never called.

It is written from the manual and shares no code with `gbdt-fast warmup`, whose coverage it checks.
As a script it runs on whichever gbdt-fast is installed, and prints a digest of each use case's
results. To add a use case, add an entry to `TRAINING_CASES`, `INPUT_CASES` or `OTHER_CASES`.
"""

import gc
import hashlib
import importlib
import logging.handlers
import pkgutil
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import scipy.sparse
from numba.core import event

import gbdt_fast as gf
from gbdt_fast.cli.main import run_command
from gbdt_fast.engine.jit.dispatchers import EntryPointDispatcher
from gbdt_fast.objectives.losses import LOSSES
from gbdt_fast.objectives.metrics import METRICS

N_ROWS = 1500
TEMP_DIRECTORY = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)

rng = np.random.default_rng(7)
X = np.where(rng.random((N_ROWS, 14)) < 0.3, 0, rng.random((N_ROWS, 14)) * 100)
LARGE_X = rng.random((300_000, 3), np.float32)
Y = 1 + X[:, 0] / 10 + X[:, 1] * X[:, 2] / 1000 + rng.random(N_ROWS)
IS_HIGH, GRADE, WEIGHT = Y > 6, np.digitize(Y, [3, 6, 9]), 0.5 + rng.random(N_ROWS)
ROW_INDEX = np.arange(N_ROWS)
FRAME = pl.DataFrame(
    {
        "amount": np.where(ROW_INDEX % 9, X[:, 0], np.nan),
        "count": X[:, 1].astype(np.int32),
        "flag": X[:, 2] > 50,
        "kind": [f"kind {value // 25:.0f}" for value in X[:, 3]],
        "town": [f"town {value * 4:.0f}" for value in X[:, 0]],
        "note": [
            f"order {row} was {'late' if Y[row] > 6 else 'on time'} today" for row in ROW_INDEX
        ],
        "day": np.datetime64("2024-01-01") + X[:, 4].astype(int) * 7,
    }
)
METADATA_BY_LOSS = {
    "lambdarank": {"target": GRADE, "query": ROW_INDEX // 10},
    "log_loss": {"target": IS_HIGH},
    "cox": {"event": X[:, 5] < 70},
    "aft": {"event": X[:, 5] < 70},
}


def make_read_only(array):
    array = np.array(array)
    array.flags.writeable = False
    return array


def write_temp_file(name, write):
    write(path := Path(TEMP_DIRECTORY.name, name))
    return path


def collect_predictions(model, data, **metadata):
    """Call every prediction method that the model supports."""
    arguments = {name: metadata[name] for name in metadata.keys() & {"offset", "exposure"}}
    results = [model.predict_raw(data, **arguments), model.predict_leaves(data, **arguments)]
    results += [model.predict(data, **arguments), model.shap_values(data, **arguments)[0]]
    if model.classes is not None:
        results.append(model.predict_proba(data, **arguments))
    if model.task == "survival":
        results.append(model.predict_survival(data, [2, 5]))
    if model.settings.get("intervals"):
        results.append(model.predict_interval(data))
    return results


def train_and_predict(data=X, target=Y, **arguments):
    """Train, save and load a model. Return its predictions and its metrics."""
    model = gf.train(data, target, **{"n_estimators": 3} | arguments)
    model = gf.load(write_temp_file("model.gbdt", model.save))
    names = arguments.keys() & {"weight", "query", "event", "offset", "exposure"}
    metadata = {name: arguments[name] for name in names}
    if isinstance(data, np.ndarray) and not metadata.keys() & {"offset", "exposure"}:
        collect_predictions(model, data[:1])
    return [*collect_predictions(model, data, **metadata), model.evaluate(data, target, **metadata)]


def explain_model(target):
    model, rows = gf.train(FRAME, target, n_estimators=5), FRAME[:200]
    model.report(rows, target=target[:200])
    return [
        model.shap_interactions(rows),
        model.strongest_pairs(rows),
        model.reasons(rows).rows(),
        model.shap_values(rows, background=FRAME[:20])[0],
        model.importance("shap", rows),
        model.partial_dependence(rows, "amount")[1],
        model.drift(rows).has_drifted,
        model.trees_frame().rows(),
        model.predict_raw(FRAME.row(0, named=True)),
        model.predict_raw(rows, rounds=2),
    ]


def export_import_and_continue():
    model = gf.train(X, Y, n_estimators=3)
    write_temp_file("model.onnx", model.to_onnx)
    write_temp_file("model.json", model.to_json)
    path = write_temp_file("model.txt", model.to_lightgbm)
    return collect_predictions(gf.import_model(path), X) + train_and_predict(
        init_model=gf.import_model(path)
    )


def run_cli_commands():
    table = write_temp_file("table.csv", FRAME.with_columns(y=IS_HIGH).write_csv)
    model, scores = table.with_name("command.gbdt"), table.with_name("scores.csv")
    for line in (
        ("train", table, "--target", "y", "--output", model),
        ("predict", model, table, "--reasons", 2, "--output", scores),
        ("evaluate", model, table),
    ):
        assert run_command(list(map(str, line))) == 0
    return [scores.read_text("utf-8")]


def train_on_cluster():
    import dask.array
    from distributed import Client

    import gbdt_fast.dask

    data, target = dask.array.from_array(X, (500, -1)), dask.array.from_array(Y, 500)
    with Client(processes=False, n_workers=2, dashboard_address=None):
        model = gbdt_fast.dask.train(data, target, n_estimators=3, split_search="screened")
        return [gbdt_fast.dask.predict(model, data).compute()]


AUTOML = {"n_estimators": "auto"}
TRAINING_CASES = {
    **{loss: {"loss": loss} | METADATA_BY_LOSS.get(loss, {}) for loss in LOSSES},
    **{
        f"{loss}, weighted and stopped early": METADATA_BY_LOSS.get(loss, {})
        | {"loss": loss, "weight": make_read_only(WEIGHT), "early_stopping_rounds": 1}
        for loss in LOSSES
    },
    "AutoML for regression": AUTOML,
    "AutoML for binary classes": AUTOML | {"data": FRAME, "target": IS_HIGH},
    "AutoML for multiclass": AUTOML | {"data": FRAME, "target": GRADE.astype(str)},
    "AutoML for several targets": AUTOML
    | {"target": X[:, :2] + WEIGHT[:, None], "data": X[:, 1:5]},
    "low effort": AUTOML | {"effort": "low", "data": FRAME},
    "high effort, with interaction features": AUTOML
    | {"effort": "high", "data": X[:, :4].astype("f4"), "target": X[:, 0] > X[:, 1]},
    "AutoML on sparse data": AUTOML | {"data": scipy.sparse.csr_array(X[:, :4])},
    "free text": {"data": FRAME, "target": GRADE.astype(str), "text_features": "note"},
    "intervals": AUTOML | {"data": X[:, :3], "intervals": True},
    "several quantiles": {"loss": "quantile", "quantile": [0.1, 0.9]},
    "several labels": {"target": X[:, :3] > 50, "shared_trees": True},
    "fractions": {"target": Y / Y.max(), "loss": "log_loss"},
    "balanced classes": {"target": GRADE.astype(str), "class_weight": "balanced"},
    "a float32 target": {"target": make_read_only(Y.astype("f4")), "weight": WEIGHT.astype("f4")},
    "an offset": {
        "offset": make_read_only(WEIGHT),
        "valid": {"data": X, "target": Y, "offset": WEIGHT},
    },
    "exposure": {"loss": "poisson", "exposure": WEIGHT},
    "groups": {"groups": ROW_INDEX // 5, "early_stopping_rounds": 1},
    "time": {"time": ROW_INDEX, "early_stopping_rounds": 1},
    "constraints": {"monotone_constraints": {0: 1}, "interaction_constraints": [[0, 1]]},
    "sampling": {"subsample": 0.5, "max_features": 0.5, "random_thresholds": True},
    "uniform sampling": {"subsample": 0.5, "sampling": "uniform", "l1_regularization": 1},
    "an exact search": {"split_search": "exact", "max_depth": 3, "max_bins": 15},
    "an outlier": {"target": np.where(ROW_INDEX, Y, 1e12)},
    "huge trees": {"max_leaves": 700, "min_samples_leaf": 1},
    "huge multi-output trees": {
        "target": X[:, :2],
        "shared_trees": True,
        "max_leaves": 700,
        "min_samples_leaf": 1,
    },
    "a large table": {"data": LARGE_X, "target": LARGE_X[:, 0], "n_estimators": 1},
    "a custom loss": {"loss": lambda target, scores: (scores - target, np.ones(len(scores)))},
    "every classification metric": {
        "target": IS_HIGH,
        "valid": (X, IS_HIGH),
        "metric": [name for name, metric in METRICS.items() if "classification" in metric.tasks],
    },
}

INPUT_CASES = {
    **{dtype: lambda dtype=dtype: X.astype(dtype) for dtype in ("f2", "f4", "i2", "u8", "bool")},
    "a read-only array": lambda: make_read_only(X),
    "a read-only float32 array": lambda: make_read_only(X.astype("f4")),
    "a Fortran-ordered array": lambda: np.asfortranarray(X),
    "a strided array": lambda: X[::-1, ::2],
    "a list of rows": X.tolist,
    "a dict of columns": lambda: {"a": make_read_only(X[:, 0]), "b": FRAME["kind"].to_list()},
    "a Polars frame": lambda: FRAME,
    "a pandas frame": lambda: FRAME.to_pandas().astype({"kind": "category", "amount": "f4"}),
    "an Arrow table": FRAME.to_arrow,
    "sparse rows": lambda: scipy.sparse.csr_array(X),
    "sparse float32 columns": lambda: scipy.sparse.csc_matrix(X.astype("f4")),
    "sparse flags": lambda: scipy.sparse.coo_array(X > 80),
    "a CSV file": lambda: write_temp_file("rows.csv", FRAME.write_csv),
    "a Parquet file": lambda: write_temp_file("rows.parquet", FRAME.write_parquet),
    "a workbook": lambda: write_temp_file("rows.xlsx", FRAME.fill_nan(None).write_excel),
}

OTHER_CASES = {
    "explaining a regressor": lambda: explain_model(Y),
    "explaining a classifier": lambda: explain_model(GRADE.astype(str)),
    "cross-validation": lambda: [gf.cross_validate(FRAME, IS_HIGH, n_estimators=3).probabilities],
    "a prepared dataset": lambda: collect_predictions(
        gf.train(gf.prepare(X, Y), n_estimators=3), X
    ),
    "an estimator": lambda: [gf.GBDTClassifier(n_estimators=3).fit(X, GRADE).predict_proba(X)],
    "an imported model": export_import_and_continue,
    "the command": run_cli_commands,
    "a cluster": train_on_cluster,
}

USES = {
    **{
        name: lambda arguments=arguments: train_and_predict(**arguments)
        for name, arguments in TRAINING_CASES.items()
    },
    **{
        name: lambda make_data=make_data: train_and_predict(make_data(), early_stopping_rounds=2)
        for name, make_data in INPUT_CASES.items()
    },
    **OTHER_CASES,
}


def compute_digest(results):
    lists = [part.tolist() if isinstance(part, np.ndarray) else part for part in results]
    return hashlib.sha256(repr(lists).encode()).hexdigest()[:16]


def list_entry_points():
    """Return every kernel that is compiled to machine code."""
    for module in pkgutil.walk_packages(gf.__path__, "gbdt_fast."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)
    return [value for value in gc.get_objects() if isinstance(value, EntryPointDispatcher)]


def find_errors(use_cases=USES):
    """Yield a message for each unexpected compilation and each kernel that is never called."""
    # Numba's events miss a background process, but its compilation is always logged.
    log_handler = logging.handlers.BufferingHandler(capacity=sys.maxsize)
    logging.getLogger("gbdt_fast").addHandler(log_handler)
    warnings.simplefilter("ignore", gf.DataWarning)
    for name, use in use_cases.items():
        with event.install_recorder("numba:compile") as recorder:
            print(f"digest of {name}: {compute_digest(use())}")
        if recorder.buffer:
            yield f"{name} compiled {recorder.buffer[0][1].data['dispatcher'].__name__}"
        elif any("compiling" in record.getMessage() for record in log_handler.buffer):
            yield f"{name} compiled in another process"
        log_handler.flush()
    yield from (
        f"no use case calls {kernel.__name__}"
        for kernel in list_entry_points()
        if not kernel.signatures
    )


if __name__ == "__main__":
    sys.exit(next(find_errors(), None))
