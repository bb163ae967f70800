"""LightGBM tuned by Optuna on a holdout, and then refitted on all the rows."""

import lightgbm
import optuna
from sklearn.model_selection import train_test_split

N_TRIALS, MAX_ROUNDS, EARLY_STOPPING_ROUNDS = 50, 2000, 30


class TunedLightGBM:
    def __init__(self, is_regression: bool):
        self._is_regression = is_regression
        self._estimator_class = lightgbm.LGBMRegressor if is_regression else lightgbm.LGBMClassifier

    def fit(self, X, y):
        strata = None if self._is_regression else y
        X_fit, X_valid, y_fit, y_valid = train_test_split(
            X, y, test_size=0.2, random_state=0, stratify=strata
        )

        def compute_validation_loss(trial):
            model = self._make_model(_suggest_settings(trial), MAX_ROUNDS)
            stopping = lightgbm.early_stopping(EARLY_STOPPING_ROUNDS, verbose=False)
            model.fit(X_fit, y_fit, eval_set=[(X_valid, y_valid)], callbacks=[stopping])
            trial.set_user_attr("rounds", model.best_iteration_)
            return next(iter(model.best_score_["valid_0"].values()))

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        study.optimize(compute_validation_loss, N_TRIALS)
        best = self._make_model(study.best_params, study.best_trial.user_attrs["rounds"]).fit(X, y)
        self.predict, self.predict_proba = best.predict, getattr(best, "predict_proba", None)
        return self

    def _make_model(self, settings: dict, rounds: int):
        return self._estimator_class(
            n_estimators=rounds, subsample_freq=1, verbose=-1, n_jobs=1, **settings
        )


def _suggest_settings(trial) -> dict:
    return {
        "learning_rate": trial.suggest_float("learning_rate", 0.02, 0.2, log=True),
        "num_leaves": trial.suggest_int("num_leaves", 4, 255, log=True),
        "min_child_samples": trial.suggest_int("min_child_samples", 2, 100, log=True),
        "subsample": trial.suggest_float("subsample", 0.5, 1.0),
        "colsample_bytree": trial.suggest_float("colsample_bytree", 0.3, 1.0),
        "reg_lambda": trial.suggest_float("reg_lambda", 1e-3, 30, log=True),
        "extra_trees": trial.suggest_categorical("extra_trees", [False, True]),
    }
