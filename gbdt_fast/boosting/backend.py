"""The interface between training and the owner of the rows: this process or a Dask cluster.

Every backend implements the abstract methods. The methods that raise `NotImplementedError` are
optional, and each names the capability flag or the input check that guards it.
"""

import abc
import enum
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.drift_profile import DriftHistogram
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.grower.leaf_assignment import LeafSums
from gbdt_fast.engine.grower.tree_grower import Tree
from gbdt_fast.engine.predictor.forest import Forest
from gbdt_fast.feature_engineering.pipeline import FeaturePipeline
from gbdt_fast.objectives.base import Loss
from gbdt_fast.objectives.metadata import Metadata
from gbdt_fast.settings import NameOrFunction

DEFAULT_VALIDATION_SET_NAME = "valid"

type PipelineChange = Callable[[Backend], FeaturePipeline]
"""Derives a new feature pipeline from a backend's current one, using only its training rows."""


class ScoredModel(enum.Enum):
    """The model that validation metrics were computed for."""

    FINAL = enum.auto()
    BEFORE_REFIT = enum.auto()
    TUNING_TRIALS = enum.auto()


class ValidationSource(NamedTuple):
    """The origin of validation rows: a set that the user passed, or holdouts."""

    set_name: str = DEFAULT_VALIDATION_SET_NAME
    """The prefix of the set's keys in the history."""
    holdout_strategy: str | None = None
    """How the holdouts were drawn, for display. None for a set that the user passed."""
    n_holdouts: int = 1
    scored_model: ScoredModel = ScoredModel.FINAL
    holdout_fraction: float | None = None
    """The `fraction` of `make_holdouts`. None for a set that the user passed."""

    def describe(self) -> str:
        """Return the text of `Model.validation["split"]`."""
        if self.holdout_strategy is None:
            return describe_validation_set(self.set_name)
        count = "a holdout" if self.n_holdouts == 1 else f"{self.n_holdouts} holdouts"
        holdouts = f"{count} ({self.holdout_strategy})"
        match self.scored_model:
            case ScoredModel.FINAL:
                return holdouts
            case ScoredModel.BEFORE_REFIT:
                return f"{holdouts}, scored before the refit on all rows"
            case ScoredModel.TUNING_TRIALS:
                return f"{holdouts}, scored by the tuning trials before the refit on all rows"


def describe_validation_set(name: str) -> str:
    """Return the phrase by which messages refer to a set in `valid`."""
    if name == DEFAULT_VALIDATION_SET_NAME:
        return "the validation data"
    return f"the validation data {name!r}"


class TrainingState(abc.ABC):
    """The training rows with one booster's raw scores, gradients and hessians.

    Methods return only trees and per-leaf aggregates, so the rows may be remote.
    """

    loss: Loss
    monotone_constraints: Array
    """1, -1 or 0 for each feature."""

    @abc.abstractmethod
    def update_gradients(self) -> None:
        """Compute the gradients and hessians at the current raw scores."""

    def map_outputs(self, fit_tree: Callable[[TrainingState, int], Tree]) -> list[Tree]:
        """Call `fit_tree` for each output. The calls are independent, and may run concurrently."""
        return [fit_tree(self, output) for output in range(self.loss.n_outputs)]

    @abc.abstractmethod
    def grow_tree(self, output: int, max_step: float, seed: int) -> Tree:
        """Grow the structure of a tree on one output's gradients."""

    @abc.abstractmethod
    def sum_leaves(self, tree: Tree, output: int) -> LeafSums:
        """Assign every row to a leaf of `tree`, and return each leaf's sums for one output."""

    @abc.abstractmethod
    def add_to_raw_scores(self, leaf_values: Array, output: int) -> None:
        """Add to each row's raw score the value of its leaf in the latest tree."""

    @abc.abstractmethod
    def compute_training_metric(self, metric: NameOrFunction) -> float:
        """Return `metric` on a fixed sample of the training rows."""

    def search_leaf_values(self, output: int) -> Array:
        """Return the value that minimizes the loss in each leaf of the latest tree.

        Only losses without a hessian need this line search. Distributed training rejects them.
        """
        raise NotImplementedError

    # The remaining members require `Backend.supports_multi_output_trees`.

    @property
    def gradient_scales(self) -> Array:
        """Each output's `sqrt(sum(gradient ** 2) / sum(hessian))` in the first round."""
        raise NotImplementedError

    def grow_projected_tree(self, direction: Array, seed: int) -> Tree:
        """Grow a tree on the gradients projected onto `direction`, of shape (n_outputs,)."""
        raise NotImplementedError

    def sum_leaves_by_output(self, tree: Tree) -> LeafSums:
        """Like `sum_leaves`, with gradients and hessians of shape (n_outputs, n_leaves)."""
        raise NotImplementedError

    def add_vectors_to_raw_scores(self, leaf_values: Array) -> None:
        """Like `add_to_raw_scores`, for `leaf_values` of shape (n_outputs, n_leaves)."""
        raise NotImplementedError


class ValidationEvaluator(abc.ABC):
    """A set of evaluation rows with one booster's raw scores."""

    greater_is_better: bool
    """The direction of the task's first metric."""

    @abc.abstractmethod
    def evaluate_round(self, trees: Sequence[Tree]) -> list[float]:
        """Add one round's trees to the raw scores, and return the metrics.

        The list has a value for each of `task.metrics`, and then the loss's default metric with
        class weights applied.
        """


class Backend(abc.ABC):
    """Owns the training rows and any validation rows."""

    supports_tuning: ClassVar[bool] = False
    """Whether AutoML may run tuning trials, which need several holdouts and pipelines at once."""
    supports_multi_output_trees: ClassVar[bool] = False
    supports_output_workers: ClassVar[bool] = False
    """Whether the trees of one round can be grown concurrently."""
    is_usable_after_interrupt: ClassVar[bool] = False
    """Whether the backend still answers calls after an exception aborted one."""

    task: Task
    dataset: Dataset
    """The training rows before the feature pipeline. On a cluster it has a schema but no rows."""
    metadata: Metadata
    """The encoded targets and weights. On a cluster, a weighted summary of the distinct targets."""
    n_rows: int
    n_validation_rows: int
    validation_source: ValidationSource
    pipeline_changes: tuple[PipelineChange, ...] = ()
    """The changes that produced `pipeline`, in order."""

    @property
    @abc.abstractmethod
    def pipeline(self) -> FeaturePipeline:
        """The feature pipeline, fitted on the training rows only."""

    @functools.cached_property
    def training_metadata(self) -> Metadata:
        """`metadata` with class weights applied and the weights normalized."""
        return self.task.with_training_weights(self.metadata)

    @property
    def secondary_sets(self) -> Mapping[str, Backend]:
        """A backend for each validation set after the first. They do not affect early stopping."""
        return {}

    @abc.abstractmethod
    def make_holdouts(self, fraction: float, max_count: int = 1) -> Sequence[Backend]:
        """Return up to `max_count` backends that validate on disjoint fractions of the rows."""

    @abc.abstractmethod
    def merge_holdout(self, forest: Forest) -> Backend:
        """Return a backend that trains on a holdout's training and validation rows together.

        It keeps this backend's features, and its initial scores are the raw scores of `forest`.
        """

    @abc.abstractmethod
    def compute_base_score(self) -> Array:
        """Return the constant raw score that minimizes the loss, for each output."""

    @abc.abstractmethod
    def create_training_state(
        self,
        task: Task,
        hyperparameters: Hyperparameters,
        base_score: Array,
        n_output_workers: int = 1,
    ) -> TrainingState:
        """Start a booster at `base_score`. It may grow `n_output_workers` trees concurrently."""

    @abc.abstractmethod
    def create_evaluator(self, task: Task, base_score: Array) -> ValidationEvaluator:
        """Return an evaluator of the validation rows, starting at `base_score`."""

    def create_secondary_evaluators(
        self, task: Task, base_score: Array
    ) -> dict[str, ValidationEvaluator]:
        """Return an evaluator for each of `secondary_sets`."""
        return {
            name: backend.create_evaluator(task, base_score)
            for name, backend in self.secondary_sets.items()
        }

    @abc.abstractmethod
    def evaluate_forest(self, forest: Forest) -> dict[str, float]:
        """Return every applicable metric of `forest` on the validation rows."""

    @abc.abstractmethod
    def compute_drift_histogram(self, pipeline: FeaturePipeline, forest: Forest) -> DriftHistogram:
        """Return the bin counts and the prediction sums of a sample of the training rows."""

    def take_training_rows(self, rows: Array) -> Backend:
        """Return a backend that trains on the row indices `rows` only.

        Only prediction intervals need this. Distributed training rejects them.
        """
        raise NotImplementedError

    # The remaining members require `supports_tuning`.

    @property
    def validation_dataset(self) -> Dataset:
        """The validation rows, transformed by `pipeline`."""
        raise NotImplementedError

    def with_pipeline_change(self, change: PipelineChange) -> Backend:
        """Return a backend with the same rows and the pipeline that `change` derives."""
        raise NotImplementedError

    def create_training_evaluator(self, task: Task, base_score: Array) -> ValidationEvaluator:
        """Return an evaluator of a sample of the training rows, starting at `base_score`."""
        raise NotImplementedError
