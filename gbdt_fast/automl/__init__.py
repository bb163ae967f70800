"""AutoML: the hyperparameter tuning and ensembling that `n_estimators="auto"` selects."""
