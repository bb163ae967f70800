"""Multi-output regression and multilabel classification: one output per target column."""

import copy
import dataclasses
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.objectives.base import LOSS_METRIC, Loss
from gbdt_fast.objectives.line_search import LeafResiduals
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.settings import CLASSIFICATION

_PLACEHOLDER_TARGET = 1.0
"""Replaces a missing target. It is in the domain of every loss, and its row gets weight 0."""


class ObservedTarget(NamedTuple):
    """The rows in which one target column is present and has a nonzero weight."""

    output_index: int
    rows: Array | slice
    metadata: Metadata
    """Single-output metadata for `rows`."""


def split_targets(metadata: Metadata) -> list[Metadata]:
    """Return single-output metadata for each target column. Missing targets get weight 0."""
    output_metadata = []
    for target in metadata.target.T:
        is_observed = ~np.isnan(target)
        weight = metadata.weight
        if not is_observed.all():
            target = np.where(is_observed, target, _PLACEHOLDER_TARGET)
            weight = metadata.row_weights * is_observed
        output_metadata.append(
            dataclasses.replace(
                metadata, target=np.ascontiguousarray(target), weight=weight, initial_scores=None
            )
        )
    return output_metadata


def find_observed_targets(metadata: Metadata) -> list[ObservedTarget]:
    """Return the observed rows of each target column, skipping columns that have none."""
    observed = []
    for index, output_metadata in enumerate(metadata.get_cached(split_targets)):
        rows = np.flatnonzero(output_metadata.row_weights)
        if len(rows) == output_metadata.n_rows:
            observed.append(ObservedTarget(index, slice(None), output_metadata))
        elif len(rows):
            observed.append(ObservedTarget(index, rows, output_metadata.take(rows)))
    return observed


class MultiOutputLoss(Loss):
    """Applies a copy of one single-output loss to each target column.

    The mean loss averages each output's loss divided by its entry in `scales`, so that it does
    not depend on the unit of any target.
    """

    def __init__(self, loss: Loss, target_names: list[str]) -> None:
        self.output_losses = [copy.copy(loss) for _ in target_names]
        self.target_names = target_names
        self.n_outputs = len(target_names)
        self.name = loss.name
        self.task = loss.task
        self.link = loss.link
        self.has_hessian = loss.has_hessian
        self.default_metric = loss.default_metric if loss.task == CLASSIFICATION else LOSS_METRIC

    def __copy__(self) -> MultiOutputLoss:
        """Copy `output_losses` too, because a loss can have mutable state (Huber's `delta`)."""
        clone = MultiOutputLoss(self.output_losses[0], self.target_names)
        clone.scales = self.scales
        return clone

    def find_invalid_targets(self, target: Array) -> tuple[Array, str]:
        is_invalid, description = self.output_losses[0].find_invalid_targets(target.ravel())
        return np.asarray(is_invalid.reshape(target.shape).any(axis=1)), description

    def estimate_scales(self, metadata: Metadata) -> Array:
        """Return each regression target's mean loss at its base score, or ones for labels."""
        scales = np.ones(self.n_outputs)
        if self.task == CLASSIFICATION:
            return scales
        base_score = self.compute_base_score(metadata)
        for index, _, output_metadata in metadata.get_cached(find_observed_targets):
            raw_scores = output_metadata.build_raw_scores(base_score[index, None, None])
            mean_loss = self.output_losses[index].compute_mean_loss(output_metadata, raw_scores, 1)
            scales[index] = mean_loss or 1
        return scales

    def compute_base_score(self, metadata: Metadata) -> Array:
        base_score = np.zeros(self.n_outputs)
        for index, _, output_metadata in metadata.get_cached(find_observed_targets):
            base_score[index] = self.output_losses[index].compute_base_score(output_metadata)[0]
        return base_score

    def compute_gradients(
        self,
        metadata: Metadata,
        raw_scores: Array,
        gradients: Array,
        hessians: Array,
        n_threads: int,
    ) -> None:
        for index, output_metadata in enumerate(metadata.get_cached(split_targets)):
            loss = self.output_losses[index]
            output = slice(index, index + 1)
            loss.compute_gradients(
                output_metadata, raw_scores[output], gradients[output], hessians[output], n_threads
            )
            # Normalize, because all outputs use one `l2_regularization` and may share one tree.
            hessian_scale = output_metadata.get_cached(loss.compute_hessian_scale)
            if hessian_scale != 1:
                gradients[output] /= hessian_scale
                hessians[output] /= hessian_scale

    def compute_mean_loss(self, metadata: Metadata, raw_scores: Array, n_threads: int) -> float:
        scaled_losses = []
        for index, rows, output_metadata in metadata.get_cached(find_observed_targets):
            loss = self.output_losses[index]
            output_scores = raw_scores[index : index + 1, rows].copy()
            mean_loss = loss.compute_mean_loss(output_metadata, output_scores, n_threads)
            scaled_losses.append(mean_loss / self.scales[index])
        return float(np.mean(scaled_losses)) if scaled_losses else 0.0

    def get_output_metadata(self, metadata: Metadata, output_index: int) -> Metadata:
        return metadata.get_cached(split_targets)[output_index]

    def compute_leaf_values(
        self, leaf_residuals: LeafResiduals, output_index: int, n_threads: int
    ) -> Array:
        return self.output_losses[output_index].compute_leaf_values(leaf_residuals, 0, n_threads)
