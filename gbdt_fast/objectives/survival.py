"""Survival analysis with right-censoring: Cox proportional hazards and accelerated failure time.

The target is the duration. The metadata column `event` is 1 if the event was observed at the end
of it, and 0 if the row is right-censored.
"""

import copy
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.jit.compiler import entry_point, task
from gbdt_fast.engine.jit.numerics import exp, log
from gbdt_fast.engine.parallel.scheduler import plan_row_chunks, run_tasks
from gbdt_fast.objectives import kernels, pointwise
from gbdt_fast.objectives.base import LOSS_METRIC, Loss
from gbdt_fast.objectives.links import LOG
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.settings import SURVIVAL

MAX_BASELINE_KNOTS = 1000
"""The maximum number of time points at which a model stores its baseline hazard."""

_MAX_EVENT_FRACTION = 0.999
"""Caps the fraction of a risk set that fails at one time, so that the hazard stays finite."""
_PRIOR_EVENT_COUNT = 20
"""Pseudo-events that shrink the recalibration factor of a baseline hazard toward 1."""
_AFT_SCALE_BOUNDS = (0.01, 10.0)


class RiskSets(NamedTuple):
    """The risk sets of right-censored rows, one per distinct event time."""

    event_times: Array
    """Ascending."""
    event_weights: Array
    """The total weight of the events at each of `event_times`."""
    n_times_at_risk: Array
    """A row is in the risk sets of `event_times[:n_times_at_risk[row]]`."""

    @classmethod
    def from_metadata(cls, metadata: Metadata) -> RiskSets:
        """Build the risk sets from the durations, events and weights."""
        weighted_events = _get_events(metadata) * metadata.row_weights
        event_times = np.unique(metadata.target[weighted_events > 0])
        order = np.argsort(metadata.target)
        n_times_at_risk = np.empty(metadata.n_rows, np.uint32)
        n_times_at_risk[order] = event_times.searchsorted(metadata.target[order], side="right")
        event_weights = np.bincount(n_times_at_risk, weighted_events, len(event_times) + 1)[1:]
        return cls(event_times, event_weights, n_times_at_risk)


class SurvivalLoss(Loss):
    """A loss whose raw scores, with a baseline hazard, define each row's survival function."""

    default_metric = LOSS_METRIC
    task = SURVIVAL
    link = LOG
    is_proportional_hazards: bool
    """If True, `exp(raw_score)` scales the hazard, so a higher score means an earlier event.
    If False, it scales time, so a higher score means a later event."""

    def estimate_baseline_hazard(self, metadata: Metadata, raw_scores: Array) -> Array:
        """Return times and the cumulative hazard at each for a raw score of 0: (2, n_knots).

        If all scores are equal, the survival curve is the Kaplan-Meier estimate, even with ties.
        """
        if self.is_proportional_hazards:
            risks = LOG.inverse(raw_scores) * metadata.row_weights
        else:
            risks = metadata.row_weights
            metadata = Metadata(
                metadata.n_rows,
                _compute_midpoint_durations(metadata) / LOG.inverse(raw_scores),
                metadata.weight,
                auxiliary_columns=metadata.auxiliary_columns,
            )
        event_times, event_weights, n_times_at_risk = RiskSets.from_metadata(metadata)
        exit_risks, event_risks = (
            np.bincount(n_times_at_risk, row_risks, len(event_times) + 1)[1:]
            for row_risks in (risks, risks * _get_events(metadata))
        )
        risk_set_sums = exit_risks[::-1].cumsum()[::-1]
        event_fractions = np.minimum(event_risks / risk_set_sums, _MAX_EVENT_FRACTION)
        hazards = np.cumsum(-np.log1p(-event_fractions) * event_weights / event_risks)
        knot_positions = np.linspace(0, len(hazards) - 1, MAX_BASELINE_KNOTS)
        knots = np.unique(knot_positions.round().astype(np.int64))
        return np.array([event_times[knots], hazards[knots]])

    def recalibrate_baseline_hazard(
        self, baseline_hazard: Array, metadata: Metadata, raw_scores: Array
    ) -> Array:
        """Scale `baseline_hazard` by the ratio of observed to expected events in new rows.

        Estimating it again would truncate the curves if the new rows have a short follow-up.
        """
        hazards = self._compute_cumulative_hazards(baseline_hazard, raw_scores, metadata.target)
        expected_rate = metadata.compute_mean(hazards)
        observed_rate = metadata.compute_mean(_get_events(metadata))
        prior_rate = _PRIOR_EVENT_COUNT / metadata.n_rows
        factor = (observed_rate + prior_rate) / (expected_rate + prior_rate)
        return np.array([baseline_hazard[0], baseline_hazard[1] * factor])

    def compute_survival_curves(
        self, baseline_hazard: Array, raw_scores: Array, times: Array
    ) -> Array:
        """Return P(duration > time) as (n_rows, n_times), for `raw_scores` of shape (n_rows, 1)."""
        return np.exp(-self._compute_cumulative_hazards(baseline_hazard, raw_scores, times))

    def _compute_cumulative_hazards(
        self, baseline_hazard: Array, raw_scores: Array, times: Array
    ) -> Array:
        factors = LOG.inverse(raw_scores)
        if self.is_proportional_hazards:
            return _evaluate_baseline_hazard(baseline_hazard, times) * factors
        return _evaluate_baseline_hazard(baseline_hazard, times / factors)


def _get_events(metadata: Metadata) -> Array:
    return metadata.auxiliary_columns["event"]


def _evaluate_baseline_hazard(baseline_hazard: Array, times: Array) -> Array:
    """Evaluate the step function `baseline_hazard`, which is 0 before its first knot."""
    knot_times, knot_hazards = baseline_hazard[0], baseline_hazard[1]
    return np.append(0.0, knot_hazards)[knot_times.searchsorted(times, side="right")]


def _compute_midpoint_durations(metadata: Metadata) -> Array:
    """Move each event back halfway to the previous distinct time, to undo the usual rounding up.

    The interval is capped at the median interval. Censored durations do not change.
    """
    distinct_times, time_indices = np.unique(metadata.target, return_inverse=True)
    intervals = np.diff(distinct_times, prepend=0.0)
    row_intervals = np.minimum(intervals, np.median(intervals))[time_indices]
    return metadata.target - _get_events(metadata) * row_intervals / 2


class CoxLoss(SurvivalLoss):
    """Cox's partial likelihood with Breslow's method for ties. Raw scores are log hazard ratios."""

    name = "cox"
    is_proportional_hazards = True

    def find_invalid_targets(self, target: Array) -> tuple[Array, str]:
        return target < 0, "negative"

    def compute_base_score(self, metadata: Metadata) -> Array:
        return np.zeros(1)

    def compute_gradients(
        self,
        metadata: Metadata,
        raw_scores: Array,
        gradients: Array,
        hessians: Array,
        n_threads: int,
    ) -> None:
        risk_sets = metadata.get_cached(RiskSets.from_metadata)
        risks = hessians[0]  # `_compute_cox_gradient_chunk` overwrites the risks with hessians.
        risk_set_sums = _compute_risk_set_sums(metadata, raw_scores[0], risks, n_threads)
        hazards = np.empty((len(risk_set_sums), 2))
        _accumulate_hazards(risk_sets.event_weights, risk_set_sums, hazards)
        chunk_rows, n_chunks = plan_row_chunks(metadata.n_rows)
        events = _get_events(metadata)
        arrays = (risk_sets.n_times_at_risk, hazards, events, metadata.weight, gradients[0], risks)
        run_tasks(_compute_cox_gradient_chunk, (arrays, chunk_rows), n_chunks, n_threads)

    def compute_mean_loss(self, metadata: Metadata, raw_scores: Array, n_threads: int) -> float:
        """Return the mean loss minus that of the null model, which grows with the row count."""
        event_weights = metadata.get_cached(RiskSets.from_metadata).event_weights
        risks = np.empty(metadata.n_rows)
        risk_set_sums = _compute_risk_set_sums(metadata, raw_scores[0], risks, n_threads)
        null_sums = metadata.get_cached(_compute_null_risk_set_sums)
        risk_set_term = _sum_log_ratios(event_weights, risk_set_sums, null_sums)
        event_scores = _get_events(metadata) * (raw_scores[0] - raw_scores.max())
        event_term = metadata.compute_mean(event_scores)
        return risk_set_term / float(metadata.row_weights.sum()) - event_term


def _compute_null_risk_set_sums(metadata: Metadata) -> Array:
    """Return the risk set sums when all raw scores are 0, which are the sums of the weights."""
    return _compute_risk_set_sums(metadata, np.zeros(metadata.n_rows), np.empty(metadata.n_rows), 1)


def _compute_risk_set_sums(
    metadata: Metadata, raw_scores: Array, risks: Array, n_threads: int
) -> Array:
    """Write `weight * exp(raw_score - max_score)` into `risks`, and sum it over each risk set.

    The sum for `event_times[i]` is at index `i + 1` of the result.
    """
    risk_sets = metadata.get_cached(RiskSets.from_metadata)
    chunk_rows, n_chunks = plan_row_chunks(metadata.n_rows)
    job = (raw_scores, raw_scores.max(), metadata.weight, risks, chunk_rows)
    run_tasks(_compute_risk_chunk, job, n_chunks, n_threads)
    risk_set_sums = np.zeros(len(risk_sets.event_times) + 1)
    _accumulate_risks(risk_sets.n_times_at_risk, risks, risk_set_sums)
    return risk_set_sums


@task
def _compute_risk_chunk(
    job: tuple[Array, float, Array, Array, int], chunk: int, _worker: int
) -> None:
    raw_scores, max_score, weights, risks, chunk_rows = job
    start = chunk * chunk_rows
    raw_scores = raw_scores[start : start + chunk_rows]
    weights, risks = weights[start:], risks[start:]
    for row in range(len(raw_scores)):
        risk = exp(max(raw_scores[row] - max_score, -300.0))
        risks[row] = risk * (weights[row] if len(weights) else 1.0)


@entry_point
def _accumulate_risks(n_times_at_risk: Array, risks: Array, risk_set_sums: Array) -> None:
    for row in range(len(n_times_at_risk)):
        risk_set_sums[n_times_at_risk[row]] += risks[row]
    for index in range(len(risk_set_sums) - 1, 1, -1):
        risk_set_sums[index - 1] += risk_set_sums[index]


@entry_point
def _accumulate_hazards(event_weights: Array, risk_set_sums: Array, hazards: Array) -> None:
    """Write sums over the first `k` risk sets into `hazards[k]`.

    Column 0 sums `event_weight / risk_set_sum`, and column 1 `event_weight / risk_set_sum ** 2`.
    """
    cumulative_hazard = cumulative_variance = hazards[0, 0] = hazards[0, 1] = 0.0
    for index in range(1, len(risk_set_sums)):
        hazard = event_weights[index - 1] / risk_set_sums[index]
        cumulative_hazard += hazard
        cumulative_variance += hazard / risk_set_sums[index]
        hazards[index, 0], hazards[index, 1] = cumulative_hazard, cumulative_variance


@entry_point
def _sum_log_ratios(event_weights: Array, risk_set_sums: Array, null_sums: Array) -> float:
    total = 0.0
    for index in range(1, len(risk_set_sums)):
        total += event_weights[index - 1] * log(risk_set_sums[index] / null_sums[index])
    return total


@task
def _compute_cox_gradient_chunk(
    job: tuple[tuple[Array, ...], int], chunk: int, _worker: int
) -> None:
    """Write a chunk's gradients, and overwrite its `risks` with the hessians."""
    (n_times_at_risk, hazards, events, weights, gradients, risks), chunk_rows = job
    stop = min((chunk + 1) * chunk_rows, len(n_times_at_risk))
    for row in range(np.uint64(chunk * chunk_rows), np.uint64(stop)):
        risk, n_times = risks[row], n_times_at_risk[row]
        expected_events = risk * hazards[n_times, 0]
        gradients[row] = expected_events - events[row] * (weights[row] if len(weights) else 1.0)
        risks[row] = max(expected_events - risk * risk * hazards[n_times, 1], 0.0)


class AcceleratedFailureTimeLoss(SurvivalLoss):
    """A log-logistic model with the fixed scale `scales[0]`. Raw scores are log median times."""

    name = "aft"
    is_proportional_hazards = False

    def find_invalid_targets(self, target: Array) -> tuple[Array, str]:
        return target <= 0, "not positive"

    def estimate_scales(self, metadata: Metadata) -> Array:
        """Return the maximum-likelihood scale of a constant model, to two significant digits.

        The spread of the durations is no estimate of it, because censored ones are lower bounds.
        """
        from scipy.optimize import minimize_scalar

        candidate = copy.copy(self)
        event_fraction = metadata.compute_mean(_get_events(metadata))

        def compute_profile_loss(log_scale: float) -> float:
            candidate.scales = np.exp([log_scale])
            raw_scores = metadata.build_raw_scores(candidate.compute_base_score(metadata)[:, None])
            return candidate.compute_mean_loss(metadata, raw_scores, 1) + event_fraction * log_scale

        result = minimize_scalar(
            compute_profile_loss, bounds=np.log(_AFT_SCALE_BOUNDS), options={"xatol": 0.01}
        )
        return np.array([float(f"{np.exp(result.x):.2g}")])

    def compute_base_score(self, metadata: Metadata) -> Array:
        offset = 0.0 if metadata.offset is None else metadata.offset
        mean_log_duration = metadata.compute_mean(np.log(metadata.target) - offset)
        return self._optimize_base_score(metadata, np.array([round(mean_log_duration, 3)]))

    def compute_gradients(
        self,
        metadata: Metadata,
        raw_scores: Array,
        gradients: Array,
        hessians: Array,
        n_threads: int,
    ) -> None:
        signed_metadata = metadata.get_cached(_negate_censored_durations)
        kernels.compute_pointwise_gradients(
            self._formula, signed_metadata, raw_scores[0], gradients[0], hessians[0], n_threads
        )

    def compute_mean_loss(self, metadata: Metadata, raw_scores: Array, n_threads: int) -> float:
        signed_durations = metadata.get_cached(_negate_censored_durations).target
        row_losses = kernels.compute_pointwise_losses(
            self._formula, signed_durations, raw_scores[0], n_threads
        )
        return metadata.compute_mean(row_losses)

    @property
    def _formula(self) -> pointwise.LogLogistic:
        return pointwise.LogLogistic(float(self.scales[0]))


def _negate_censored_durations(metadata: Metadata) -> Metadata:
    """Encode `event` in the sign of the target, as `pointwise.LogLogistic` expects."""
    signs = 2 * _get_events(metadata) - 1
    return Metadata(metadata.n_rows, metadata.target * signs, metadata.weight)


def compute_concordance(metadata: Metadata, risks: Array) -> float:
    """Return the concordance index (Harrell, 1982), or NaN if no pair of rows is comparable.

    It is the weighted fraction of comparable pairs in which the earlier event has the higher risk.
    A row that is censored at the time of an event counts as surviving it. Tied risks count half.
    """
    events = _get_events(metadata)
    distinct_risks, risk_ranks = np.unique(risks, return_inverse=True)
    order = np.lexsort((events, -metadata.target))
    concordant_weight, comparable_weight = _count_concordant_pairs(
        metadata.target[order],
        events[order],
        risk_ranks[order],
        metadata.row_weights[order],
        np.zeros(len(distinct_risks) + 1),
    )
    return concordant_weight / comparable_weight if comparable_weight else np.nan


@entry_point
def _count_concordant_pairs(
    times: Array, events: Array, risk_ranks: Array, weights: Array, fenwick_tree: Array
) -> tuple[float, float]:
    """Return the total weight of the concordant pairs and of the comparable pairs.

    Rows are sorted by descending time, with censored rows first among ties. `fenwick_tree` starts
    as zeros and accumulates, by risk rank, the weights of the rows that survive the current row.
    """
    concordant_weight, comparable_weight, inserted_weight = 0.0, 0.0, 0.0
    n_inserted = 0
    for row in range(len(times)):
        while n_inserted < row and (times[n_inserted] > times[row] or not events[n_inserted]):
            index = risk_ranks[n_inserted] + 1
            while index < len(fenwick_tree):
                fenwick_tree[index] += weights[n_inserted]
                index += index & -index
            inserted_weight += weights[n_inserted]
            n_inserted += 1
        if events[row]:
            comparable_weight += weights[row] * inserted_weight
            # Average the prefix sums without and with this rank, so that tied risks count half.
            for index in (risk_ranks[row], risk_ranks[row] + 1):
                while index > 0:
                    concordant_weight += weights[row] * fenwick_tree[index] / 2
                    index -= index & -index
    return concordant_weight, comparable_weight
