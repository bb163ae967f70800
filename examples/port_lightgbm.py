"""A LightGBM script, ported by changing its import. It cross-validates, trains, saves and explains.

The original line was `import lightgbm as lgb`.
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split

import gbdt_fast.compat.lightgbm as lgb

PARAMS = {
    "objective": "binary",
    "metric": "auc",
    "learning_rate": 0.1,
    "num_leaves": 15,
    "feature_fraction": 0.8,
    "bagging_fraction": 0.8,
    "bagging_freq": 1,
    "lambda_l2": 1.0,
    "verbose": -1,
}


def generate_customers(row_count: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return features with a category and missing values, and whether each customer churned."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(
        {
            "months": rng.integers(1, 72, row_count),
            "monthly_bill": rng.gamma(6, 10, row_count),
            "support_calls": rng.poisson(1.5, row_count),
            "plan": pd.Categorical(rng.choice(["basic", "family", "premium"], row_count)),
        }
    )
    log_odds = 0.6 * X["support_calls"] - 0.05 * X["months"] + 0.02 * X["monthly_bill"] - 1.5
    log_odds += 1.2 * (X["plan"] == "basic")
    X.loc[rng.random(row_count) < 0.05, "monthly_bill"] = np.nan
    return X, (rng.logistic(size=row_count) < log_odds).to_numpy(int)


def main() -> None:
    X, y = generate_customers(4000)
    X_train, X_test, y_train, y_test = train_test_split(X, y, random_state=0)

    train_set = lgb.Dataset(X_train, y_train)
    stopper = lgb.early_stopping(10, verbose=False)
    curves = lgb.cv(PARAMS, train_set, num_boost_round=300, nfold=3, callbacks=[stopper])
    mean_aucs = curves["valid auc-mean"]
    print(f"Cross-validation: AUC {mean_aucs[-1]:.3f} after {len(mean_aucs)} rounds")

    booster = lgb.train(PARAMS, train_set, num_boost_round=len(mean_aucs))
    with tempfile.TemporaryDirectory() as directory:
        model_path = Path(directory, "churn.txt")  # LightGBM can load this file too.
        booster.save_model(model_path)
        loaded_booster = lgb.Booster(model_file=model_path)
    print(f"Loaded booster: test AUC {roc_auc_score(y_test, loaded_booster.predict(X_test)):.3f}")

    X_fit, X_valid, y_fit, y_valid = train_test_split(X_train, y_train, random_state=0)
    classifier = lgb.LGBMClassifier(n_estimators=300, num_leaves=15, importance_type="gain")
    classifier.fit(X_fit, y_fit, eval_set=[(X_valid, y_valid)], callbacks=[stopper])
    test_auc = roc_auc_score(y_test, classifier.predict_proba(X_test)[:, 1])
    print(f"Classifier: test AUC {test_auc:.3f} after {classifier.best_iteration_} rounds")

    contributions = classifier.predict(X_test, pred_contrib=True)[:, :-1]
    summary = {"gain": classifier.feature_importances_, "mean |SHAP|": abs(contributions).mean(0)}
    print(pd.DataFrame(summary, index=classifier.feature_name_).round(2))


if __name__ == "__main__":
    main()
