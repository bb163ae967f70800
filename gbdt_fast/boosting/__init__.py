"""The boosting loop, early stopping and data splits, over a backend that owns the rows."""
