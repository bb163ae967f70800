"""Evaluate a tree as a list of *steps*, each of which moves a block of rows between two leaves.

A step is branch-free and reads one column of uint8 bins, so one SIMD instruction handles 32 or 64
rows. All rows start in leaf 0. A split moves the rows of its right child to a new leaf index:

    x0 > 5 ?                        step 0: in leaf 0 with x0 > 5  ->  leaf 1
      no:  A                        step 1: in leaf 1 with x1 > 2  ->  leaf 2
      yes: x1 > 2 ? C : B           leaves 0, 1, 2 are A, B, C

Applying every step to every row is too slow for a tree of more than 256 leaves. Its steps are
therefore *linked*, so that a row can skip to the next step that applies to it.
"""

import numpy as np

from gbdt_fast.engine.arrays import Array, Record, make_record_dtype
from gbdt_fast.engine.binning.bins import BIN_LIMIT, MAX_EDGES, MISSING_BIN, Bins, get_column_slice
from gbdt_fast.engine.jit.compiler import entry_point, inline, kernel
from gbdt_fast.engine.jit.numerics import fill

STEP_DTYPE = make_record_dtype(
    column=np.int32,
    source_leaf=np.uint16,
    target_leaf=np.uint16,
    first_bin=np.uint8,
    bin_span=np.uint8,
    next_if_miss=np.uint16,
    next_if_hit=np.uint16,  # `_advance_rows` requires this to directly follow `next_if_miss`.
    height=np.uint16,
)
"""Moves a row from `source_leaf` to `target_leaf` if its bin in `column` is a *hit*.

The hits are the bins from `first_bin` to `first_bin + bin_span`, inclusive and modulo 256. In a
linked tree, `next_if_miss` and `next_if_hit` are the index of a row's next step, and `height` is
the maximum number of steps that a row can take from this one on. In other trees `height` is 0.
"""

MAX_LEAVES = 1 << 16
"""Leaf indices are uint16, so a larger tree must be evaluated by traversal."""

_MAX_UINT8_LEAVES = 256
_LINK_COST_IN_STEPS = 40
"""Following one link for every row costs about as much as this many vectorized steps."""
_LINK_BLOCK_ROWS = 256
"""Following links reads bins in random order, so this many rows' bins should fit in L1 cache."""
_LAST_BIN = BIN_LIMIT - 1

# The offset of `next_if_miss` and the size of a step, in units of uint16.
_LINK_OFFSET = STEP_DTYPE.fields["next_if_miss"][1] // 2  # type: ignore[index]
_LINK_STRIDE = STEP_DTYPE.itemsize // 2


def select_leaf_dtype(n_leaves: int) -> type[np.unsignedinteger]:
    """Return the narrowest dtype that can index `n_leaves` leaves."""
    return np.uint8 if n_leaves <= _MAX_UINT8_LEAVES else np.uint16


def compute_max_steps(n_nodes: int, n_thresholds: int) -> int:
    """Return an upper bound on the number of steps that `write_steps` writes."""
    return n_nodes + n_thresholds


@entry_point
def write_steps(
    nodes: Array, bin_thresholds: Array, first_columns: Array, steps: Array, node_to_leaf: Array
) -> int:
    """Convert one tree to `steps`, write its leaf indices to `node_to_leaf`, and return `n_steps`.

    `bin_thresholds` has each threshold's index among its feature's bin edges. A feature with more
    than `MAX_EDGES` edges spans several columns of bins, starting at `first_columns[feature]`.
    """
    n_steps, n_leaves = 0, 1
    node_to_leaf[0] = 0
    for index in range(len(nodes)):
        node = nodes[index]
        if node.left > 0:
            left_leaf, right_leaf = node_to_leaf[index], n_leaves
            node_to_leaf[node.left], node_to_leaf[node.left + 1] = left_leaf, right_leaf
            n_leaves += 1
            edge_indices = bin_thresholds[
                node.first_threshold : node.first_threshold + node.n_thresholds
            ]
            column = first_columns[node.feature]
            n_steps += _write_split_steps(
                edge_indices, node.missing_right, column, left_leaf, right_leaf, steps[n_steps:]
            )
    return _link_steps(steps, n_steps, n_leaves) if n_leaves > _MAX_UINT8_LEAVES else n_steps


@inline
def _link_steps(steps: Array, n_steps: int, n_leaves: int) -> int:
    """Link a tree's steps if their indices fit in uint16, and return the new step count.

    This appends a terminal step for each leaf, which links to itself. During linking, its `column`
    holds the index of the earliest step so far that applies to that leaf. The `height` of the last
    terminal step stores the result of `_choose_pointer_traversal_height`.
    """
    if n_steps + n_leaves >= MAX_LEAVES:
        return n_steps
    terminals = steps[n_steps : n_steps + n_leaves]
    for leaf in range(n_leaves):
        _set_step(terminals[leaf], n_steps + leaf, leaf, leaf, 0, 0)
        terminals[leaf].next_if_miss = terminals[leaf].next_if_hit = n_steps + leaf
    for index in range(n_steps - 1, -1, -1):
        step = steps[index]
        step.next_if_miss = terminals[step.source_leaf].column
        step.next_if_hit = terminals[step.target_leaf].column
        step.height = 1 + max(steps[step.next_if_miss].height, steps[step.next_if_hit].height)
        terminals[step.source_leaf].column = index
    for leaf in range(n_leaves):
        terminals[leaf].column = 0
    terminals[n_leaves - 1].height = _choose_pointer_traversal_height(steps[:n_steps])
    return n_steps + n_leaves


@inline
def _choose_pointer_traversal_height(steps: Array) -> int:
    """Return the height up to which each level has so many steps that following links is faster."""
    height = -1
    n_level_steps = len(steps)
    while n_level_steps > _LINK_COST_IN_STEPS:
        height += 1
        n_level_steps = 0
        for step in steps:
            n_level_steps += step.height == height + 1
    return height


@inline
def _write_split_steps(
    edge_indices: Array,
    missing_right: bool,
    first_column: int,
    left_leaf: int,
    right_leaf: int,
    steps: Array,
) -> int:
    """Write the steps of one split, and return their number: at most `len(edge_indices) + 1`."""
    n_steps = 0
    for index in range(len(edge_indices)):
        column = first_column + edge_indices[index] // MAX_EDGES
        first_bin = edge_indices[index] % MAX_EDGES + 2  # The first bin above this edge.
        if index % 2 == 1 and steps[n_steps - 1].column == column:
            steps[n_steps - 1].bin_span = first_bin - 1 - steps[n_steps - 1].first_bin
        else:
            source, target = (right_leaf, left_leaf) if index % 2 else (left_leaf, right_leaf)
            _set_step(steps[n_steps], column, source, target, first_bin, _LAST_BIN)
            n_steps += 1
    if missing_right and len(edge_indices) % 2 == 1:
        steps[n_steps - 1].bin_span += 1  # The range wraps from `_LAST_BIN` to `MISSING_BIN`.
    elif missing_right:
        _set_step(steps[n_steps], first_column, left_leaf, right_leaf, MISSING_BIN, MISSING_BIN)
        n_steps += 1
    return n_steps


@inline
def _set_step(
    step: Record, column: int, source_leaf: int, target_leaf: int, first_bin: int, last_bin: int
) -> None:
    step.column = column
    step.source_leaf, step.target_leaf = source_leaf, target_leaf
    step.first_bin, step.bin_span = first_bin, last_bin - first_bin
    step.height = 0


@kernel
def find_leaves(bins: Bins, first_row: int, steps: Array, leaves: Array, scratch: Array) -> None:
    """Fill `leaves` with the leaf indices of consecutive rows, starting at `first_row`.

    `scratch` is a uint8 buffer of at least the same length, for sparse `bins`.
    """
    fill(leaves, 0)
    if len(steps) and steps[0].height and not bins.is_sparse:
        _find_leaves_by_links(bins.dense, first_row, steps, leaves)
        return
    for step in steps:
        if step.source_leaf == step.target_leaf:  # Only terminal steps remain.
            break
        column = get_column_slice(bins, step.column, first_row, first_row + len(leaves), scratch)
        # Compare in the narrow dtype of `leaves`, to fit as many rows as possible in a vector.
        source, target = leaves.dtype.type(step.source_leaf), leaves.dtype.type(step.target_leaf)
        first_bin, bin_span = step.first_bin, step.bin_span
        for row in range(len(leaves)):
            leaf = leaves[row]
            is_hit = np.uint8(column[row] - first_bin) <= bin_span
            leaves[row] = target if (leaf == source) & is_hit else leaf


@inline
def _find_leaves_by_links(dense: Array, first_row: int, steps: Array, positions: Array) -> None:
    """Apply the few steps near the root to all rows, and then follow each row's links.

    `positions` holds each row's current step index, and finally its leaf index.
    """
    last_terminal = steps[len(steps) - 1]
    link_height = last_terminal.height
    first_terminal = len(steps) - 1 - last_terminal.source_leaf
    for index in range(first_terminal):
        step = steps[index]
        if step.height > link_height:
            column = dense[step.column, first_row:]
            step_index = np.uint16(index)
            first_bin, bin_span = step.first_bin, step.bin_span
            if_hit, if_miss = step.next_if_hit, step.next_if_miss
            for row in range(len(positions)):
                next_step = if_hit if np.uint8(column[row] - first_bin) <= bin_span else if_miss
                positions[row] = next_step if positions[row] == step_index else positions[row]
    for start in range(0, len(positions), _LINK_BLOCK_ROWS):
        for _ in range(link_height):
            _advance_rows(
                dense, first_row + start, steps, positions[start : start + _LINK_BLOCK_ROWS]
            )
    for row in range(len(positions)):
        positions[row] -= first_terminal


@inline
def _advance_rows(dense: Array, first_row: int, steps: Array, positions: Array) -> None:
    """Follow one link for every row. Indexing by `is_hit` avoids an unpredictable branch."""
    links = steps.view(np.uint16)[_LINK_OFFSET:]
    for row in range(len(positions)):
        position = np.uint64(positions[row])
        step = steps[position]
        bin_index = dense[np.uint32(step.column), np.uint64(first_row + row)]
        is_hit = np.uint8(bin_index - step.first_bin) <= step.bin_span
        positions[row] = links[np.uint64(_LINK_STRIDE * position + is_hit)]


@inline
def add_leaf_values(raw_scores: Array, leaves: Array, leaf_values: Array) -> None:
    """Compute `raw_scores += leaf_values[leaves]`."""
    for row in range(len(raw_scores)):
        raw_scores[row] += leaf_values[leaves[row]]
