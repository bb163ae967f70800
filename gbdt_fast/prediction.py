"""The prediction pipeline: encode new rows as features, and compute their raw scores."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gbdt_fast.dataset.scan import Chunk, TableScan, sample_chunk_rows, try_encode_directly
from gbdt_fast.dataset.schema import Schema
from gbdt_fast.dataset.target import Target
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.parallel.scheduler import resolve_thread_count
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.engine.predictor.scorer import Scorer
from gbdt_fast.errors import InputError, emit_data_warnings
from gbdt_fast.formatting import find_closest_match
from gbdt_fast.io.source import ReadOptions
from gbdt_fast.metadata_columns import (
    MISSING_TARGET_MESSAGE,
    MetadataUsage,
    get_metadata_names,
    split_metadata_arguments,
    to_metadata_argument,
)
from gbdt_fast.objectives import links
from gbdt_fast.objectives.metrics import ScoredRows
from gbdt_fast.objectives.survival import SurvivalLoss
from gbdt_fast.setting_types import (
    NON_NEGATIVE_FLOAT,
    OPEN_UNIT_INTERVAL,
    make_integer_type,
    make_scalar_or_list_type,
)
from gbdt_fast.settings import SettingGroup, Settings, find_closest_setting
from gbdt_fast.training_summary import TrainingSummary

OFFSET_METADATA_NAMES = get_metadata_names(MetadataUsage.PREDICTION)
"""The metadata columns that contribute to the raw score: `offset` and `exposure`."""

_OFFSET_METADATA_NAME_SET = frozenset(OFFSET_METADATA_NAMES)
_NO_ROWS_MESSAGE = "the data has no rows"


class IntervalCalibration(NamedTuple):
    """The state needed for normalized split-conformal prediction intervals."""

    scale_scorer: Scorer
    """Predicts the log of each row's residual scale."""
    normalized_residuals: Array
    """The calibration rows' residuals divided by their predicted scales, in ascending order."""
    cumulative_weights: Array
    """The fraction of the weight up to each residual. The total includes one new row."""

    def compute_bounds(self, coverage: float) -> Array:
        """Return the lower and upper normalized residuals of a central `coverage` interval."""
        tail_probability = (1 - coverage) / 2
        lower_index = self.cumulative_weights.searchsorted(tail_probability + 1e-12) - 1
        upper_index = self.cumulative_weights.searchsorted(1 - tail_probability - 1e-12)
        if lower_index < 0 or upper_index >= len(self.normalized_residuals):
            raise InputError(
                f"a `coverage` of {coverage} requires about {math.ceil(1 / tail_probability):,} "
                f"calibration rows, but the model has {len(self.normalized_residuals):,}"
            )
        return np.asarray(self.normalized_residuals[[lower_index, upper_index]])


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PredictionOptions:
    """The options of one prediction call that control how its input is read and processed."""

    read_options: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    on_unknown: str = Settings.on_unknown
    n_jobs: int | None = None
    metadata_columns: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The metadata arguments of the call, such as `offset`: column names or arrays."""

    @classmethod
    def from_settings(cls, settings: Settings) -> Self:
        """Return the defaults for a model that was trained with `settings`.

        Parsing options are not inherited: a new file may have a different format.
        """
        return cls(on_unknown=settings.on_unknown, n_jobs=settings.n_jobs)

    @property
    def n_threads(self) -> int:
        return resolve_thread_count(self.n_jobs)

    def with_arguments(
        self, arguments: Mapping[str, Any], metadata_columns: Mapping[str, Any]
    ) -> PredictionOptions:
        """Validate the parsing and runtime `arguments` of a call, and return its options."""
        for name in arguments:
            if find_closest_setting(name) == "n_estimators" or find_closest_match(name, ["rounds"]):
                raise InputError(f"`{name}` is not a prediction option; did you mean `rounds`?")
        settings = Settings.from_arguments(arguments, (SettingGroup.PARSING, SettingGroup.RUNTIME))
        return PredictionOptions(
            read_options=ReadOptions.from_settings(settings),
            on_unknown=settings.on_unknown if "on_unknown" in arguments else self.on_unknown,
            n_jobs=settings.n_jobs or self.n_jobs,
            metadata_columns=metadata_columns,
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Predictor:
    """The complete state of a `Model`, and the options of one prediction call."""

    schema: Schema
    task: Task
    scorer: Scorer
    metadata_columns: Mapping[str, list[str | None]]
    """The column names of each metadata argument in training. None stands for an array."""
    training_summary: TrainingSummary
    options: PredictionOptions
    calibration: IntervalCalibration | None = None

    @property
    def forest(self) -> Forest:
        return self.scorer.forest

    @property
    def target(self) -> Target:
        return self.task.target

    @property
    def settings(self) -> Settings:
        return self.task.settings

    def with_options(self, options: Mapping[str, Any], *usages: MetadataUsage) -> Self:
        """Validate the keyword `options` of a call, and return a predictor that applies them.

        `offset` and `exposure` are always allowed. `usages` allow further metadata arguments.
        """
        metadata_arguments, other_arguments = split_metadata_arguments(
            options, get_metadata_names(MetadataUsage.PREDICTION, *usages)
        )
        arguments = {name: value for name, value in other_arguments.items() if value is not None}
        scorer = self.scorer
        if "rounds" in arguments:
            n_rounds = make_integer_type(0).validate("rounds", arguments.pop("rounds"))
            scorer = Scorer(self.forest.take_first_rounds(n_rounds))
        task = self.task
        if "threshold" in arguments:
            threshold = OPEN_UNIT_INTERVAL.validate("threshold", arguments.pop("threshold"))
            task = task.with_threshold(threshold)
        adds_exposure = "exposure" in metadata_arguments and "exposure" not in self.metadata_columns
        if adds_exposure and task.loss.link != links.LOG:
            raise InputError(
                f"`exposure` requires a log link, which the {task.loss.name} loss does not have"
            )
        call_options = self.options.with_arguments(arguments, metadata_arguments)
        return dataclasses.replace(self, task=task, scorer=scorer, options=call_options)

    def open_scan(
        self,
        data: Any,
        *usages: MetadataUsage,
        passthrough_columns: Sequence[str] = (),
        needs_target: bool = True,
    ) -> TableScan:
        """Open `data` for reading in chunks, with the metadata columns that `usages` need.

        A metadata argument that the call did not pass defaults to its column name in training.
        """
        default_arguments = {
            name: argument
            for name in get_metadata_names(*usages)
            if (argument := to_metadata_argument(name, self.metadata_columns.get(name, [None])))
        }
        arguments = dict(self.options.metadata_columns)
        if needs_target and MetadataUsage.EVALUATION in usages:
            arguments.setdefault("target", default_arguments.get("target"))
            if arguments["target"] is None:
                raise InputError(MISSING_TARGET_MESSAGE)
        scan = TableScan(
            data,
            arguments,
            self.options.read_options,
            self.schema,
            default_arguments,
            passthrough_columns,
            on_unknown=self.options.on_unknown,
            n_jobs=self.options.n_jobs,
            event_value=self.settings.event_value,
        )
        if MetadataUsage.PREDICTION in usages:
            self.require_offsets(scan.metadata_reader.column_names)
        return scan

    def require_offsets(self, available_names: Collection[str]) -> None:
        """Raise if the model was trained with an offset or exposure not in `available_names`."""
        for name in OFFSET_METADATA_NAMES:
            if name in self.metadata_columns and name not in available_names:
                column_name = self.metadata_columns[name][0]
                remedy = f"add the column {column_name!r} or pass" if column_name else "pass"
                raise InputError(f"the model was trained with an {name}; {remedy} `{name}`")

    def map_chunks(
        self, function: Callable[[Chunk], Array], data: Any, needs_offset: bool = True
    ) -> Array:
        """Apply `function` to each chunk of `data`, and concatenate the results by row."""
        options = self.options
        # Low-latency path: without metadata columns, arrays and records need no table scan.
        if not options.metadata_columns and (
            not needs_offset or _OFFSET_METADATA_NAME_SET.isdisjoint(self.metadata_columns)
        ):
            features = try_encode_directly(self.schema, data, options.on_unknown, options.n_jobs)
            if features is not None:
                return function(Chunk(features, None, {}))
        scan = self._open_unlabeled_scan(data, needs_offset)
        results = list(map(function, scan))
        emit_data_warnings(scan.warnings)
        return results[0] if len(results) == 1 else np.concatenate(results)

    def sample_rows(self, data: Any, needs_offset: bool = True) -> Chunk:
        """Return a fixed-seed random sample of the rows of `data`, as one dense chunk."""
        sample, _ = sample_chunk_rows(self._open_unlabeled_scan(data, needs_offset))
        if len(sample.features) == 0:
            raise InputError(_NO_ROWS_MESSAGE)
        return sample

    def score_labeled_data(self, data: Any) -> ScoredRows:
        """Return the raw scores and the metadata of `data`, from which metrics are computed."""
        scan = self.open_scan(data, MetadataUsage.PREDICTION, MetadataUsage.EVALUATION)
        scored_rows, _ = self.score_and_consume(lambda chunks: sum(1 for _ in chunks), scan)
        return scored_rows

    def score_and_consume[T](
        self,
        consume: Callable[[Iterator[Chunk]], T],
        scan: TableScan,
        row_indices: Array | None = None,
    ) -> tuple[ScoredRows, T]:
        """Score the chunks of `scan` while `consume` iterates over them, in a single pass.

        `consume` must exhaust the iterator. Return the scored rows, restricted to `row_indices`
        if it is not None, and the result of `consume`.
        """
        chunk_scores: list[Array] = []

        def score_chunks() -> Iterator[Chunk]:
            for chunk in scan:
                chunk_scores.append(self.compute_raw_scores(chunk))
                yield chunk

        result = consume(score_chunks())
        metadata = scan.metadata
        if metadata.n_rows == 0:
            raise InputError(", ".join([_NO_ROWS_MESSAGE, *scan.metadata_reader.warnings]))
        emit_data_warnings(scan.warnings)
        raw_scores = np.concatenate(chunk_scores)
        if row_indices is not None:
            raw_scores = raw_scores[row_indices]
            metadata = metadata.take(row_indices)
        scored_rows = self.task.create_metric_input(
            self.task.encode_metadata(metadata),
            np.ascontiguousarray(raw_scores.T),
            self.options.n_threads,
        )
        return scored_rows, result

    def compute_raw_scores(self, chunk: Chunk) -> Array:
        """Return raw scores, including any offset, of shape (n_rows, n_outputs)."""
        raw_scores = self.scorer.predict_raw(chunk.features, self.options.n_jobs)
        return raw_scores if chunk.offset is None else raw_scores + chunk.offset[:, None]

    def compute_leaf_indices(self, chunk: Chunk) -> Array:
        """Return the node index of each row's leaf in each tree, of shape (n_rows, n_trees)."""
        return self.scorer.predict_leaves(chunk.features, self.options.n_threads)

    def make_survival_function(self, times: Any) -> Callable[[Chunk], Array]:
        """Return a function from a chunk to its survival probabilities at `times`."""
        loss = self.task.loss
        if not isinstance(loss, SurvivalLoss):
            raise InputError(
                f"a {self.target.task} model has no survival curves; train with `event`"
            )
        baseline = self.target.survival_baseline
        time_points = np.atleast_1d(
            make_scalar_or_list_type(NON_NEGATIVE_FLOAT).validate("times", times)
        )
        return lambda chunk: loss.compute_survival_curves(
            baseline, self.compute_raw_scores(chunk), time_points
        )

    def make_interval_function(self, coverage: float) -> Callable[[Chunk], Array]:
        """Return a function from a chunk to its prediction intervals, of shape (n_rows, 2)."""
        calibration = self.calibration
        if calibration is None:
            raise InputError("the model has no calibration rows; train it with `intervals`=True")
        link = self.task.loss.link
        bounds = calibration.compute_bounds(OPEN_UNIT_INTERVAL.validate("coverage", coverage))

        def compute_intervals(chunk: Chunk) -> Array:
            offset = compute_scale_offset(chunk.offset, link)
            log_scales = calibration.scale_scorer.predict_raw(chunk.features, self.options.n_jobs)
            scales = np.exp(log_scales if offset is None else log_scales + offset[:, None])
            predictions = link.inverse(self.compute_raw_scores(chunk))
            return np.clip(predictions + scales * bounds, *link.prediction_bounds)

        return compute_intervals

    def _open_unlabeled_scan(self, data: Any, needs_offset: bool) -> TableScan:
        if needs_offset:
            return self.open_scan(data, MetadataUsage.PREDICTION)
        return self.open_scan(data)


def compute_scale_offset(offset: Array | None, link: links.Link) -> Array | None:
    """Return the offset of the log residual scale, which grows as about sqrt(exposure)."""
    return offset / 2 if offset is not None and link == links.LOG else None
