"""The interfaces of LightGBM and XGBoost, translated to `gbdt_fast.train` and `Model`.

`lightgbm` and `xgboost` hold each library's names, defaults and conventions. They share the rest:

    data          the rows of a set, and their conversion to a numeric matrix
    parameters    reading aliased parameters, and converting their units to settings
    metrics       evaluation metrics as those libraries define them
    session       the calls to `train`, with each round's validation predictions
    models        predictions, importances and slices of a trained `Model`
    estimator     the scikit-learn base class
"""
