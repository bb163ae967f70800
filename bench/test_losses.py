"""Each loss, constraints and validation against LightGBM doing the same, and the defaults."""

import bisect
import functools

import lightgbm
import numpy as np
import pytest

import gbdt_fast as gf
from bench import data, libraries
from bench.libraries import (
    OURS,
    ModelSize,
    compute_test_loss,
    make_lightgbm_settings,
    make_our_settings,
)
from bench.suite import read_frame, read_index

QUERY_ROWS = 50
LOSSES = {
    "absolute_error": ({}, {"objective": "l1"}),
    "huber": ({}, {"objective": "huber"}),
    "quantile": ({"quantile": 0.9}, {"objective": "quantile", "alpha": 0.9}),
    "poisson": ({}, {"objective": "poisson"}),
    "gamma": ({}, {"objective": "gamma"}),
    "tweedie": ({}, {"objective": "tweedie"}),
    "lambdarank": ({}, {"objective": "lambdarank"}),
}


def time_fit(timer, case, library, loss, train, test, quantile=None):
    """Time one library. `train` and `test` are dicts of X, y and any exposure or query."""
    ours, lightgbm_overrides = LOSSES[loss]
    if quantile:
        ours, lightgbm_overrides = {"quantile": quantile}, lightgbm_overrides | {"alpha": quantile}
    metadata = [
        {argument: rows[argument] for argument in ("exposure", "query") if argument in rows}
        for rows in (train, test)
    ]

    def fit_ours(rounds=100):
        return gf.train(
            train["X"],
            train["y"],
            **metadata[0],
            **make_our_settings(ModelSize(rounds=rounds), loss=loss, **ours),
        )

    def fit_lightgbm():
        group = np.unique(train["query"], return_counts=True)[1] if "query" in train else None
        init_score = np.log(train["exposure"] * rate) if "exposure" in train else None
        return lightgbm.train(
            make_lightgbm_settings(**lightgbm_overrides),
            lightgbm.Dataset(train["X"], train["y"], group=group, init_score=init_score),
        )

    rate = train["y"].sum() / train["exposure"].sum() if "exposure" in train else 1.0
    model, result = timer.time_function(
        case, library, fit_ours if library == OURS else fit_lightgbm
    )
    options = {"on_unknown": "ignore"}
    if (
        library != OURS
    ):  # Its raw scores are evaluated by the same code, as the offset of an empty model.
        scores, model = model.predict(test["X"], raw_score=True) + np.log(rate), fit_ours(0)
        options["offset"] = scores - model.forest.base_score
    result.comment, result.loss = next(
        iter(model.evaluate(test["X"], test["y"], **metadata[1], **options).items())
    )


@pytest.mark.parametrize("library", [OURS, "LightGBM"])
@pytest.mark.parametrize("loss", LOSSES)
def test_losses(timer, loss, library):
    table, rng = data.make_dense_table(1_000_000, 28, 0), np.random.default_rng(0)
    make_target = {
        "poisson": lambda y: rng.poisson(np.exp(y / 2)),
        "tweedie": lambda y: rng.gamma(rng.poisson(np.exp(y / 2 - 1))),
        "gamma": lambda y: np.exp(y / 2),
        "lambdarank": lambda y: np.digitize(y, [0, 0.8, 1.5, 2.2]),
    }.get(loss, np.asarray)
    train, test = (
        {"X": X, "y": make_target(y)}
        | ({"query": np.arange(len(y)) // QUERY_ROWS} if loss == "lambdarank" else {})
        for X, y in ((table.X, table.y), (table.X_test, table.y_test))
    )
    time_fit(timer, f"Fit 1M x 28, {loss}", library, loss, train, test)


@pytest.mark.parametrize("library", [OURS, "LightGBM"])
@pytest.mark.parametrize(
    ("name", "loss", "quantile"),
    [
        ("insurance_claims", "poisson", None),
        *(("king_county_houses", "quantile", level) for level in (0.1, 0.9)),
        ("king_county_houses", "gamma", None),
        ("king_county_houses", "absolute_error", None),
        ("ranking_sample", "lambdarank", None),
    ],
)
def test_losses_on_public_tables(timer, suite, name, loss, quantile, library):
    entry = read_index(suite)[name]
    X = read_frame(suite, entry).astype(
        dict.fromkeys([*entry["string_columns"], *entry["categorical"]], "category")
    )
    metadata = {
        "y": entry["target"],
        "exposure": entry.get("exposure"),
        "query": entry.get("group"),
    }
    columns = {
        argument: X.pop(column).to_numpy() for argument, column in metadata.items() if column
    } | {"X": X}
    group_ids = columns.get("query", np.arange(len(X)))
    is_test = (np.random.default_rng(0).random(group_ids.max() + 1) < 0.25)[group_ids]
    train, test = (
        {argument: values[rows] for argument, values in columns.items()}
        for rows in (~is_test, is_test)
    )
    time_fit(
        timer,
        f"Fit {name}, {loss} {quantile or ''}".strip(),
        library,
        loss,
        train,
        test,
        quantile,
    )


@pytest.mark.parametrize("library", [OURS, "LightGBM"])
@pytest.mark.parametrize(
    "feature", ["monotone constraints", "interaction constraints", "a validation set"]
)
def test_features(timer, feature, library):
    table, groups = data.make_dense_table(1_000_000, 28), [list(range(14)), list(range(14, 28))]
    ours, lightgbm_overrides = {
        "monotone constraints": (
            {"monotone_constraints": dict.fromkeys(range(4), 1)},
            {"monotone_constraints": [1] * 4 + [0] * 24},
        ),
        "interaction constraints": ({"interaction_constraints": groups},) * 2,
        "a validation set": ({"valid": (table.X_test, table.y_test)}, {}),
    }[feature]

    def fit_lightgbm():
        training = lightgbm.Dataset(table.X, table.y)
        valid = [training.create_valid(table.X_test, table.y_test)] if "valid" in ours else []
        return lightgbm.train(
            make_lightgbm_settings(objective="binary", **lightgbm_overrides),
            training,
            valid_sets=valid,
        ).predict

    fit = (
        fit_lightgbm
        if library != OURS
        else lambda: libraries.fit_gbdt_fast(table, ModelSize(), **ours).predict
    )
    predict, result = timer.time_function(f"Fit 1M x 28, {feature}", library, fit)
    result.loss = compute_test_loss(table, predict(table.X_test))


@pytest.mark.parametrize("library", [OURS, "LightGBM"])
def test_defaults(timer, library):
    table = data.make_dense_table(1_000_000, 28)
    estimator = gf.GBDTClassifier() if library == OURS else lightgbm.LGBMClassifier(verbose=-1)
    _, result = timer.time_function(
        "Fit 1M x 28, default settings", library, lambda: estimator.fit(table.X, table.y)
    )
    result.loss = compute_test_loss(table, estimator.predict_proba(table.X_test))


FAST_CONFIGURATIONS = {
    OURS: (libraries.fit_gbdt_fast, {"learning_rate": 0.3, "subsample": 0.3}),
    "LightGBM": (libraries.fit_lightgbm, {"learning_rate": 0.3}),
    "LightGBM quantized": (
        libraries.fit_lightgbm,
        {"learning_rate": 0.3, "use_quantized_grad": True},
    ),
    "LightGBM GOSS": (
        libraries.fit_lightgbm,
        {"learning_rate": 0.3, "data_sample_strategy": "goss"},
    ),
    "XGBoost": (libraries.fit_xgboost, {"eta": 0.3}),
    "XGBoost sampled": (libraries.fit_xgboost, {"eta": 0.3, "subsample": 0.3}),
    "XGBoost sampled by gradient": (
        libraries.fit_xgboost,
        {"eta": 0.3, "subsample": 0.3, "sampling_method": "gradient_based"},
    ),
    "hessboost": (libraries.fit_hessboost, {"eta": 0.3}),
    "hessboost sampled": (libraries.fit_hessboost, {"eta": 0.3, "subsample": 0.3}),
    "CatBoost": (libraries.fit_catboost, {"learning_rate": 0.6}),
    "CatBoost sampled by gradient": (
        libraries.fit_catboost,
        {"learning_rate": 0.6, "bootstrap_type": "MVS", "subsample": 0.3},
    ),
}
TRUNCATION_ARGUMENTS = {
    libraries.fit_gbdt_fast: lambda rounds: {"rounds": rounds},
    libraries.fit_lightgbm: lambda rounds: {"num_iteration": rounds},
    libraries.fit_xgboost: lambda rounds: {"iteration_range": (0, rounds)},
    libraries.fit_hessboost: lambda rounds: {"iteration_range": (0, rounds)},
    libraries.fit_catboost: lambda rounds: {"ntree_end": rounds},
}


@pytest.mark.parametrize("library", FAST_CONFIGURATIONS)
def test_time_to_loss(timer, library):
    """Every library may use a higher rate and its own way to sample rows."""
    table, target_loss = data.make_dense_table(1_000_000, 28), compute_target_loss()
    train, overrides = FAST_CONFIGURATIONS[library]
    fit = functools.partial(train, table, **overrides)
    full_model = fit(ModelSize(127, rounds=120))

    def compute_loss_after(rounds):
        return compute_test_loss(
            table, full_model.predict(table.X_test, **TRUNCATION_ARGUMENTS[train](rounds))
        )

    if compute_loss_after(120) > target_loss:
        pytest.skip("it does not reach the loss")
    rounds = bisect.bisect(
        range(120), False, lo=1, key=lambda count: compute_loss_after(count) <= target_loss
    )
    _, result = timer.time_function(
        "Time to the loss of 255-leaf LightGBM, 1M x 28",
        library,
        lambda: fit(ModelSize(127, rounds=rounds)),
    )
    result.loss, result.comment = compute_loss_after(rounds), f"{rounds} rounds"


@functools.cache
def compute_target_loss():
    table = data.make_dense_table(1_000_000, 28)
    return compute_test_loss(
        table, libraries.fit_lightgbm(table, ModelSize(255)).predict(table.X_test)
    )
