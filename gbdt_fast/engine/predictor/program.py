"""Many trees as one list of steps, and the kernel that adds their leaf values to raw scores."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from gbdt_fast.engine.arrays import Array, allocate_aligned_zeros, ceil_div, compute_offsets
from gbdt_fast.engine.binning.bins import Bins
from gbdt_fast.engine.jit.compiler import entry_point, inline, inline_view, task
from gbdt_fast.engine.parallel.scheduler import TaskLauncher
from gbdt_fast.engine.predictor.forest import ALL_OUTPUTS, Forest
from gbdt_fast.engine.predictor.steps import (
    STEP_DTYPE,
    add_leaf_values,
    compute_max_steps,
    find_leaves,
    select_leaf_dtype,
    write_steps,
)

BLOCK_ROWS = 2048
"""The minimum number of rows per task."""

_TREE_GROUP_SIZE = 4
"""The number of trees that `_add_tree_group` adds in one pass over the raw scores."""


class StepProgram(NamedTuple):
    """The concatenated steps and leaf values of a sequence of trees."""

    steps: Array
    step_starts: Array
    """The start of each tree in `steps`, and then the step count."""
    leaf_values: Array
    """A multi-output tree's values are flattened from the shape (n_outputs, n_leaves)."""
    value_starts: Array
    """The start of each tree in `leaf_values`, and then the value count."""
    tree_outputs: Array
    max_leaves: int

    @classmethod
    def from_trees(
        cls, steps: Sequence[Array], leaf_values: Sequence[Array], tree_outputs: Sequence[int]
    ) -> StepProgram:
        """Concatenate trees. A tree with 2-D `leaf_values` is multi-output."""
        outputs = [
            output if values.ndim == 1 else ALL_OUTPUTS
            for output, values in zip(tree_outputs, leaf_values, strict=True)
        ]
        step_bytes = bytearray().join(tree_steps.view(np.uint8).data for tree_steps in steps)
        return cls(
            steps=np.frombuffer(step_bytes, STEP_DTYPE),
            step_starts=_accumulate_sizes(steps),
            leaf_values=np.concatenate(leaf_values, axis=None),
            value_starts=_accumulate_sizes(leaf_values),
            tree_outputs=np.array(outputs),
            max_leaves=max(values.shape[-1] for values in leaf_values),
        )


def _accumulate_sizes(arrays: Sequence[Array]) -> Array:
    """Return `compute_offsets` of the arrays' sizes, with less overhead for a round's few trees."""
    return np.array([*accumulate((array.size for array in arrays), initial=0)])


def compile_forest(forest: Forest, bin_thresholds: Array, first_columns: Array) -> StepProgram:
    """Convert `forest` to steps. See `write_steps` for `bin_thresholds` and `first_columns`."""
    # Grouping trees by output lets `_add_tree_group` apply. Each output must receive its values in
    # the forest's order, so trees cannot be regrouped if any is multi-output.
    if len(forest.leaf_vectors):
        order = np.arange(forest.n_trees)
    else:
        order = np.argsort(forest.tree_outputs, kind="stable")
    starts, stops = forest.tree_starts[order], forest.tree_starts[order + 1]
    tree_outputs = forest.tree_outputs[order]
    leaf_counts = (stops - starts + 1) // 2
    output_counts = np.where(tree_outputs == ALL_OUTPUTS, len(forest.base_score), 1)
    value_starts = compute_offsets(leaf_counts * output_counts)
    program = StepProgram(
        steps=np.zeros(compute_max_steps(len(forest.nodes), len(forest.thresholds)), STEP_DTYPE),
        step_starts=np.zeros(forest.n_trees + 1, np.int64),
        leaf_values=np.empty(value_starts[-1]),
        value_starts=value_starts,
        tree_outputs=tree_outputs,
        max_leaves=forest.max_leaves,
    )
    node_to_leaf = np.empty(2 * program.max_leaves, np.int64)
    _write_program(
        forest.nodes,
        forest.leaf_vectors,
        (starts, stops),
        bin_thresholds,
        first_columns,
        program,
        node_to_leaf,
    )
    return program


@entry_point
def _write_program(
    all_nodes: Array,
    leaf_vectors: Array,
    tree_bounds: tuple[Array, Array],
    bin_thresholds: Array,
    first_columns: Array,
    program: StepProgram,
    node_to_leaf: Array,
) -> None:
    """Fill the `steps`, `step_starts` and `leaf_values` of `program`."""
    vector_index = 0
    for tree in range(len(program.tree_outputs)):
        nodes = all_nodes[tree_bounds[0][tree] : tree_bounds[1][tree]]
        first_step = program.step_starts[tree]
        steps = program.steps[first_step:]
        n_steps = write_steps(nodes, bin_thresholds, first_columns, steps, node_to_leaf)
        program.step_starts[tree + 1] = first_step + n_steps
        values = program.leaf_values[program.value_starts[tree] :]
        for index in range(len(nodes)):
            if nodes[index].left == 0 and program.tree_outputs[tree] != ALL_OUTPUTS:
                values[node_to_leaf[index]] = nodes[index].value
            elif nodes[index].left == 0:
                for output, value in enumerate(leaf_vectors[vector_index]):
                    values[output * (len(nodes) + 1) // 2 + node_to_leaf[index]] = value
                vector_index += 1


class _ScoringJob(NamedTuple):
    bins: Bins
    program: StepProgram
    raw_scores: Array
    first_row: int
    leaf_buffers: Array
    """Shape (n_threads, _TREE_GROUP_SIZE, block_size)."""
    column_buffers: Array
    """Shape (n_threads, block_size)."""


class ScoreUpdater:
    """Adds trees of at most `max_leaves` leaves to the raw scores of the rows in `bins`."""

    def __init__(self, bins: Bins, max_leaves: int, n_threads: int) -> None:
        leaf_dtype = select_leaf_dtype(max_leaves)
        # Sparse columns and linked trees (uint16 leaves) use larger blocks, to amortize overhead.
        block_size = BLOCK_ROWS * (4 if bins.is_sparse else np.dtype(leaf_dtype).itemsize)
        self._bins = bins
        self._n_blocks = ceil_div(bins.n_rows, block_size)
        self._leaf_buffers = allocate_aligned_zeros(
            (n_threads, _TREE_GROUP_SIZE, block_size), leaf_dtype
        )
        self._column_buffers = np.empty((n_threads, block_size), np.uint8)
        self._launcher = TaskLauncher(_score_block, n_threads)

    def add_trees(self, program: StepProgram, raw_scores: Array, first_row: int = 0) -> None:
        """Add the leaf values of `program` to `raw_scores[:, first_row:]`, indexed by output."""
        job = _ScoringJob(
            self._bins, program, raw_scores, first_row, self._leaf_buffers, self._column_buffers
        )
        self._launcher(job, self._n_blocks)


@task
def _score_block(job: _ScoringJob, block: int, worker: int) -> None:
    program = job.program
    tree_outputs = program.tree_outputs
    leaves = job.leaf_buffers[worker]
    start = block * leaves.shape[1]
    n_rows = min(leaves.shape[1], job.bins.n_rows - start)
    score_start = job.first_row + start
    tree = 0
    while tree < len(tree_outputs):
        n_same_output = 0
        for output in tree_outputs[tree : tree + _TREE_GROUP_SIZE]:
            n_same_output += output == tree_outputs[tree]
        n_trees = _TREE_GROUP_SIZE if n_same_output == _TREE_GROUP_SIZE else 1
        for index in range(n_trees):
            step_starts = program.step_starts[tree + index :]
            steps = program.steps[step_starts[0] : step_starts[1]]
            find_leaves(job.bins, start, steps, leaves[index, :n_rows], job.column_buffers[worker])
        values, value_starts = program.leaf_values, program.value_starts[tree:]
        is_multi_output = tree_outputs[tree] == ALL_OUTPUTS
        vector_size = len(job.raw_scores) if is_multi_output else 1
        for component in range(vector_size):
            score_output = component if is_multi_output else tree_outputs[tree]
            raw_scores = job.raw_scores[score_output, score_start : score_start + n_rows]
            if n_trees == 1:
                tree_values = _get_leaf_values(values, value_starts, component, vector_size)
                add_leaf_values(raw_scores, leaves[0], tree_values)
            else:
                _add_tree_group(raw_scores, leaves, values, value_starts, component, vector_size)
        tree += n_trees


@inline_view
def _get_leaf_values(values: Array, value_starts: Array, component: int, vector_size: int) -> Array:
    """Return one `component` of each leaf's value, for the tree at `value_starts[0]`."""
    n_leaves = (value_starts[1] - value_starts[0]) // vector_size
    return values[value_starts[0] + component * n_leaves :]


@inline
def _add_tree_group(
    raw_scores: Array,
    leaves: Array,
    values: Array,
    value_starts: Array,
    component: int,
    vector_size: int,
) -> None:
    """Add four consecutive trees in order, with one load and one store per raw score."""
    values_0 = _get_leaf_values(values, value_starts, component, vector_size)
    values_1 = _get_leaf_values(values, value_starts[1:], component, vector_size)
    values_2 = _get_leaf_values(values, value_starts[2:], component, vector_size)
    values_3 = _get_leaf_values(values, value_starts[3:], component, vector_size)
    leaves_0, leaves_1, leaves_2, leaves_3 = leaves[0], leaves[1], leaves[2], leaves[3]
    for row in range(len(raw_scores)):
        raw_scores[row] = (
            raw_scores[row]
            + values_0[leaves_0[row]]
            + values_1[leaves_1[row]]
            + values_2[leaves_2[row]]
            + values_3[leaves_3[row]]
        )
