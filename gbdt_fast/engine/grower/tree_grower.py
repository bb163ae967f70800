"""`TreeGrower`, the Python driver of the grower's kernels, with its settings and its result.

`grow_tree` runs four steps, which distributed training calls separately:

    measure_gradients       on each worker
    choose_scale            on the client
    quantize_gradients      on each worker
    grow_from_histograms    on the client, which calls `build_histograms` on each worker
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine import background_compilation, grower
from gbdt_fast.engine.arrays import Array
from gbdt_fast.engine.binning import value_summary
from gbdt_fast.engine.binning.bins import Bins, allocate_dense_bins
from gbdt_fast.engine.binning.tiles import build_tiles, describe_columns_as_tiles
from gbdt_fast.engine.grower import histogram_requests, quantization, screening
from gbdt_fast.engine.grower.buffers import NODES_PER_LEAF, GrowerBuffers, allocate_buffers
from gbdt_fast.engine.grower.histogram_requests import HistogramRequestBatch
from gbdt_fast.engine.grower.partition import Shards, allocate_shards
from gbdt_fast.engine.grower.phases import GrowerJob, execute_task
from gbdt_fast.engine.grower.planner import plan_next_phase
from gbdt_fast.engine.grower.quantization import QuantizationScale, Quantizer
from gbdt_fast.engine.grower.sampling import (
    count_sampled_features,
    make_row_sampler,
    sample_tree_features,
)
from gbdt_fast.engine.grower.state import FeatureConstraints, GrowerState, SplitParameters
from gbdt_fast.engine.parallel.scheduler import TaskLauncher
from gbdt_fast.engine.predictor.forest import NODE_DTYPE, concatenate_nodes
from gbdt_fast.engine.predictor.steps import STEP_DTYPE, compute_max_steps, write_steps

_MIN_L2 = 1e-3
"""In quantized units. It only prevents 0 / 0 in the score of an empty child."""
_MIN_CHILD_WEIGHT_FACTOR = 1 - 1e-12
"""Keeps floating-point error from rejecting a child whose hessians sum to `min_child_weight`."""
_MAX_DEPTH = 62
"""Caps the exponent of `2**max_depth`, the number of leaves that a depth allows."""
_ROOT_SEED_SALT = 0x5BD1E995
"""Separates the nodes' random stream from that of stochastic rounding."""


class TreeSettings(NamedTuple):
    """The hyperparameters of one tree, in the units of the public settings of the same names."""

    max_leaves: int
    max_depth: int | None = None
    min_samples_leaf: int = 20
    min_child_weight: float = 0.0
    l1_regularization: float = 0.0
    l2_regularization: float = 1.0
    min_split_gain: float = 0.0
    subsample: float = 1.0
    sampling: str = "gradient"
    max_features: float = 1.0
    max_features_per_tree: float = 1.0
    random_thresholds: bool = False
    split_search: str | None = None
    negligible_gain: float = 0.0
    """For a dimensionless loss, the error in a gain that gradient quantization may cause."""
    has_missing_targets: bool = False
    """Some rows lack one of several targets, and have zero weight in that target's trees."""


class Tree(NamedTuple):
    """A grown tree, whose thresholds still refer to the bins of the training data."""

    nodes: Array
    bin_thresholds: Array
    """The thresholds of all splits, as indices into their features' bin edges."""
    steps: Array
    """The tree in the form that `predictor.steps` evaluates on binned rows."""
    node_to_leaf: Array
    """For each leaf node, the leaf index that `steps` assigns to its rows."""
    values: Array = np.empty(0)
    """The leaf values by leaf index. Empty until `set_node_values` is called."""

    @property
    def n_leaves(self) -> int:
        return (len(self.nodes) + 1) // 2


class _OutputHistory(NamedTuple):
    """What the screening check needs to know about one output's previous trees."""

    n_trees: int
    last_tree_nodes: Array


_EMPTY_HISTORY = _OutputHistory(0, np.empty(0, NODE_DTYPE))


class TreeGrower:
    """Grows trees on one binned dataset, and reuses its buffers between them."""

    def __init__(
        self,
        bins: Bins,
        n_bins: Array,
        constraints: FeatureConstraints,
        settings: TreeSettings,
        n_threads: int,
        total_rows: int | None = None,
    ) -> None:
        """Create a grower. `n_bins` has each feature's number of bins, including the missing bin.

        Passing `total_rows` selects distributed training, where `bins` holds only one worker's
        rows, or none on the client.
        """
        self._bins = bins
        self._n_bins = n_bins
        self._constraints = constraints
        self._settings = settings
        self._n_threads = n_threads
        self._is_distributed = total_rows is not None
        self._n_rows = total_rows or bins.n_rows
        self._feature_indices = np.arange(len(n_bins))
        self.monotone_constraints = constraints.monotone_constraints
        self.max_leaves = _compute_max_leaves(settings, self._n_rows)
        self._shards = allocate_shards(bins.n_rows, NODES_PER_LEAF * self.max_leaves, n_threads)
        self._quantized_words = np.empty((2, bins.n_rows), np.int64)
        self._quantizer = Quantizer(self._quantized_words, self._shards, n_threads)
        self._is_coarse = screening.select_coarse_features(
            n_bins, constraints, settings.split_search, self._is_distributed
        )
        self._launch_growth = TaskLauncher(execute_task, n_threads, plan_next_phase)
        self._buffers: GrowerBuffers | None = None
        self._history_by_output: dict[int, _OutputHistory] = {}

    @property
    def is_screening_check_due(self) -> bool:
        """Whether the next round may change which features use coarse bins."""
        return self._is_check_due(self._history_by_output.get(0, _EMPTY_HISTORY))

    def copy_screening_state(self, source: TreeGrower) -> None:
        """Adopt the coarse features of `source`, and share its history.

        Until the next screening check, both growers then produce the same tree for any output.
        """
        self._history_by_output = source._history_by_output
        self._set_coarse_features(source._is_coarse)

    def grow_tree(
        self, gradients: Array, hessians: Array, max_step: float, seed: int, output: int = 0
    ) -> Tree:
        """Grow a tree for one output's gradients and hessians.

        `max_step` limits the absolute leaf values with which splits are scored. `seed` determines
        row sampling, stochastic rounding, feature sampling and random thresholds.
        """
        scale = self.choose_scale(self.measure_gradients(gradients, hessians, seed))
        shard_totals = self.quantize_gradients(scale, seed)
        return self.grow_from_histograms(
            self.build_histograms, scale, shard_totals, max_step, seed, output
        )

    def measure_gradients(self, gradients: Array, hessians: Array, seed: int) -> Array:
        """Sample the rows, and return their magnitude statistics per shard for `choose_scale`."""
        settings = self._settings
        sampler = make_row_sampler(
            gradients,
            hessians,
            fraction=settings.subsample,
            is_gradient_based=settings.sampling == "gradient",
            seed=~seed,
            has_missing_targets=settings.has_missing_targets,
        )
        return self._quantizer.measure_gradients(gradients, hessians, sampler)

    def choose_scale(self, magnitude_stats: Array) -> QuantizationScale:
        """Choose the quantization steps from the statistics of all shards."""
        # An error `e` in a sum of gradients can create a gain of at most `e**2 / l2`.
        tolerance = self._settings.negligible_gain * self._settings.l2_regularization
        return quantization.choose_scale(magnitude_stats, self._n_rows, tolerance)

    def quantize_gradients(self, scale: QuantizationScale, seed: int) -> Array:
        """Quantize the measured gradients, and return totals that can be summed along axis 0."""
        self._scale = scale
        self._shard_totals = self._quantizer.quantize_gradients(scale, seed)
        return self._shard_totals

    def build_histograms(self, batch: HistogramRequestBatch | None) -> Array:
        """Build the histograms that `grow_from_histograms` requests, from the local rows.

        If `batch` is None, build the fine-bin histograms for the screening check.
        """
        if batch is None:
            words = self._get_quantized_words(self._scale)
            return screening.build_fine_histograms(
                self._bins, self._is_coarse, words, self._n_threads
            )
        self._set_coarse_features(batch.is_coarse)
        params = self._make_split_parameters(self._scale, self._shard_totals, math.inf, 0)
        job = self._prepare_job(self._scale, self._shard_totals, params, self._constraints)
        return histogram_requests.build_histograms(job, batch, self._n_threads)

    def grow_from_histograms(
        self,
        fetch_histograms: Callable[[HistogramRequestBatch | None], Array],
        scale: QuantizationScale,
        shard_totals: Array,
        max_step: float,
        seed: int,
        output: int = 0,
    ) -> Tree:
        """Grow a tree from gradients that are already quantized.

        `fetch_histograms` must return the sum of `build_histograms` over all growers that hold
        rows. In local training, only the screening check calls it.
        """
        history = self._history_by_output.get(output, _EMPTY_HISTORY)
        params = self._make_split_parameters(scale, shard_totals, max_step, seed)
        if self._is_check_due(history):
            self._run_screening_check(fetch_histograms(None), shard_totals, history, params)
        constraints = sample_tree_features(
            self._constraints, self._settings.max_features_per_tree, seed
        )
        job = self._prepare_job(scale, shard_totals, params, constraints)
        self._launch_growth(job, 0)
        while self._is_distributed and (batch := histogram_requests.get_pending_requests(job)):
            histogram_requests.store_histograms(job, batch, fetch_histograms(batch))
            self._launch_growth(job, 0)
        tree = self._extract_tree(job.state)
        self._history_by_output[output] = _OutputHistory(history.n_trees + 1, tree.nodes)
        return tree

    def _is_check_due(self, history: _OutputHistory) -> bool:
        return screening.is_check_due(history.n_trees) and bool(self._is_coarse.any())

    def _run_screening_check(
        self,
        fine_histograms: Array,
        shard_totals: Array,
        history: _OutputHistory,
        params: SplitParameters,
    ) -> None:
        """Switch the features whose coarse bins hide a useful threshold to fine bins."""
        n_bins = self._n_bins[self._is_coarse]
        needs_fine_bins = screening.find_features_needing_fine_bins(
            fine_histograms, n_bins, shard_totals, history.last_tree_nodes, params
        )
        is_coarse = self._is_coarse.copy()
        is_coarse[self._is_coarse] = ~needs_fine_bins
        self._set_coarse_features(is_coarse)

    def _set_coarse_features(self, is_coarse: Array) -> None:
        """Set which features use coarse bins. A change invalidates the tiles and the buffers."""
        if (is_coarse != self._is_coarse).any():
            self._is_coarse = is_coarse
            self._buffers = None

    def _get_quantized_words(self, scale: QuantizationScale) -> Array:
        return self._quantized_words[: 2 if scale.is_wide else 1]

    def _prepare_job(
        self,
        scale: QuantizationScale,
        shard_totals: Array,
        params: SplitParameters,
        constraints: FeatureConstraints,
    ) -> GrowerJob:
        """Return the job for one tree, after building the tiles and buffers if necessary."""
        if self._buffers is None:
            self._buffers = allocate_buffers(
                build_tiles(self._bins, self._n_bins, self._is_coarse, self._n_threads),
                describe_columns_as_tiles(self._n_bins),
                self._constraints,
                self._shards,
                self._n_threads,
                self._is_distributed,
            )
        words = self._get_quantized_words(scale)
        return _make_job(
            self._bins, constraints, self._shards, self._buffers, words, shard_totals, params
        )

    def _extract_tree(self, state: GrowerState) -> Tree:
        """Copy the accepted tree out of the reusable buffers, and compute its steps."""
        n_splits = state.counters["n_splits"].item()
        n_thresholds = state.counters["n_thresholds"].item()
        nodes = concatenate_nodes([state.tree_nodes[: 2 * n_splits + 1]])
        bin_thresholds = state.bin_thresholds[:n_thresholds].copy()
        steps = np.empty(compute_max_steps(len(nodes), n_thresholds), STEP_DTYPE)
        node_to_leaf = np.empty(len(nodes), np.int64)
        n_steps = write_steps(nodes, bin_thresholds, self._feature_indices, steps, node_to_leaf)
        return Tree(nodes, bin_thresholds, steps[:n_steps], node_to_leaf)

    def _make_split_parameters(
        self, scale: QuantizationScale, shard_totals: Array, max_step: float, seed: int
    ) -> SplitParameters:
        """Convert the settings to the quantized units of one tree."""
        settings = self._settings
        value_scale = scale.gradient_step / scale.hessian_step
        return SplitParameters(
            max_splits=self.max_leaves - 1,
            max_depth=min(settings.max_depth or self.max_leaves, self.max_leaves - 1),
            min_samples_leaf=settings.min_samples_leaf,
            min_sum_hessians=(
                settings.min_child_weight / scale.hessian_step * _MIN_CHILD_WEIGHT_FACTOR
            ),
            n_sampled_features=count_sampled_features(settings.max_features, len(self._n_bins)),
            random_thresholds=settings.random_thresholds,
            is_distributed=self._is_distributed,
            seed=seed ^ _ROOT_SEED_SALT,
            l1=settings.l1_regularization / scale.gradient_step,
            l2=max(settings.l2_regularization / scale.hessian_step, _MIN_L2),
            inverse_max_step=value_scale / max_step,
            min_split_gain=settings.min_split_gain / scale.gradient_step / value_scale,
            random_split_gain=quantization.estimate_random_split_gain(scale, shard_totals),
            gain_scale=scale.gradient_step * value_scale,
        )


def _compute_max_leaves(settings: TreeSettings, n_rows: int) -> int:
    """Return the number of leaves that `max_leaves`, `min_samples_leaf` and `max_depth` allow."""
    max_leaves_by_rows = n_rows // settings.min_samples_leaf
    max_leaves_by_depth = 1 << min(settings.max_depth or _MAX_DEPTH, _MAX_DEPTH)
    return max(1, min(settings.max_leaves, max_leaves_by_rows, max_leaves_by_depth))


def _make_job(
    bins: Bins,
    constraints: FeatureConstraints,
    shards: Shards,
    buffers: GrowerBuffers,
    quantized_words: Array,
    shard_totals: Array,
    params: SplitParameters,
) -> GrowerJob:
    return GrowerJob(
        bins=bins,
        tiles=buffers.tiles,
        fine_tiles=buffers.fine_tiles,
        constraints=constraints,
        shards=shards,
        state=buffers.state,
        candidates=buffers.candidates,
        scratch=buffers.scratch,
        histogram_pool=buffers.histogram_pool,
        tasks=buffers.tasks,
        quantized_words=quantized_words,
        shard_totals=shard_totals,
        params=params,
    )


def make_example_job() -> GrowerJob:
    """Return a job without rows that has the Numba type of every real job. It runs no kernel."""
    tiles = describe_columns_as_tiles(np.ones(1, np.int64))
    shards = allocate_shards(n_rows=0, max_nodes=NODES_PER_LEAF, n_threads=1)
    constraints = FeatureConstraints(
        is_categorical=np.zeros(1, bool),
        monotone_constraints=np.zeros(1, np.int64),
        interaction_groups=np.zeros((0, 1), bool),
    )
    params = SplitParameters(
        max_splits=0,
        max_depth=0,
        min_samples_leaf=0,
        min_sum_hessians=0.0,
        n_sampled_features=0,
        random_thresholds=False,
        is_distributed=False,
        seed=0,
        l1=0.0,
        l2=0.0,
        inverse_max_step=0.0,
        min_split_gain=0.0,
        random_split_gain=0.0,
        gain_scale=0.0,
    )
    return _make_job(
        bins=allocate_dense_bins(1, 0),
        constraints=constraints,
        shards=shards,
        buffers=allocate_buffers(
            tiles, tiles, constraints, shards, n_threads=1, is_distributed=False
        ),
        quantized_words=np.empty((1, 0), np.int64),
        shard_totals=np.empty((1, 1, 1), np.int64),
        params=params,
    )


# Training starts with the kernels of these modules, and nothing else runs them. So a cache miss in
# one of them starts the background compilation of the grower's two largest kernels.
_TRAINING_MODULES = (value_summary.__name__, grower.__name__)
background_compilation.register_task(execute_task, make_example_job, _TRAINING_MODULES)
background_compilation.register_task(plan_next_phase, make_example_job, _TRAINING_MODULES)
