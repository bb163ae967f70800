"""Distributed training and prediction on a Dask cluster. Requires the `dask` extra."""

from gbdt_fast.errors import ClusterError, require_extra

with require_extra("dask"):
    from gbdt_fast.dask.prediction import predict
    from gbdt_fast.dask.training import train

__all__ = ["ClusterError", "predict", "train"]
