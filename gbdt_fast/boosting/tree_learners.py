"""The steps of the boosting loop that differ between single-output and multi-output trees."""

import abc
from collections.abc import Callable
from typing import override

import numpy as np

from gbdt_fast.boosting.backend import TrainingState
from gbdt_fast.boosting.hyperparameters import Hyperparameters
from gbdt_fast.dataset.task import Task
from gbdt_fast.engine.arrays import Array, create_rng, derive_seed
from gbdt_fast.engine.grower.leaf_assignment import LeafSums
from gbdt_fast.engine.grower.node_values import enforce_monotone_constraints, set_node_values
from gbdt_fast.engine.grower.tree_grower import Tree

DIRECTION_MOMENTUM = 0.6
"""The weight of the previous tree's leaf gradients in a multi-output tree's projection."""

type TreeFitter = Callable[[TrainingState, int], Tree]


class TreeLearner(abc.ABC):
    """Fits the trees of one booster. Methods take the state because each thread has its own."""

    hyperparameters: Hyperparameters

    @abc.abstractmethod
    def map_trees(self, state: TrainingState, fit_tree: TreeFitter) -> list[Tree]:
        """Call `fit_tree(state, output)` once for each tree of a round."""

    @abc.abstractmethod
    def grow_tree(
        self, state: TrainingState, round_index: int, output: int
    ) -> tuple[Tree, LeafSums]:
        """Return a tree without leaf values, and the gradient and hessian sums of its leaves."""

    @abc.abstractmethod
    def compute_leaf_values(
        self, state: TrainingState, tree: Tree, sums: LeafSums, output: int
    ) -> Array:
        """Return the leaf values before shrinkage by the learning rate."""

    @abc.abstractmethod
    def apply_tree(
        self, state: TrainingState, tree: Tree, leaf_values: Array, sums: LeafSums, output: int
    ) -> Tree:
        """Add `leaf_values` to the raw scores, and return the tree with its node values set."""


def create_tree_learner(
    task: Task, hyperparameters: Hyperparameters, first_round: int
) -> TreeLearner:
    """Return the learner for the kind of tree that `hyperparameters` selects."""
    max_step = task.settings.max_delta_step or task.loss.link.max_step
    if hyperparameters.has_multi_output_trees(task.loss.n_outputs):
        return MultiOutputTreeLearner(hyperparameters, max_step, task.loss.n_outputs, first_round)
    has_monotone_constraints = bool(task.settings.monotone_constraints)
    return SingleOutputTreeLearner(hyperparameters, max_step, has_monotone_constraints)


class SingleOutputTreeLearner(TreeLearner):
    """Fits one tree per output in each round."""

    def __init__(
        self, hyperparameters: Hyperparameters, max_step: float, has_monotone_constraints: bool
    ) -> None:
        self._max_step = max_step
        self.hyperparameters = hyperparameters
        self._has_monotone_constraints = has_monotone_constraints

    @override
    def map_trees(self, state: TrainingState, fit_tree: TreeFitter) -> list[Tree]:
        return state.map_outputs(fit_tree)

    @override
    def grow_tree(
        self, state: TrainingState, round_index: int, output: int
    ) -> tuple[Tree, LeafSums]:
        seed = derive_seed(self.hyperparameters.random_state, round_index, output)
        tree = state.grow_tree(output, self._max_step, seed)
        return tree, state.sum_leaves(tree, output)

    @override
    def compute_leaf_values(
        self, state: TrainingState, tree: Tree, sums: LeafSums, output: int
    ) -> Array:
        if state.loss.has_hessian:
            leaf_values = compute_newton_steps(sums, self.hyperparameters, self._max_step)
        else:
            leaf_values = state.search_leaf_values(output) * (sums.hessians > 0)
        if self._has_monotone_constraints:
            return enforce_monotone_constraints(tree, leaf_values, sums, state.monotone_constraints)
        return leaf_values

    @override
    def apply_tree(
        self, state: TrainingState, tree: Tree, leaf_values: Array, sums: LeafSums, output: int
    ) -> Tree:
        state.add_to_raw_scores(leaf_values, output)
        return set_node_values(tree, leaf_values, sums)


class MultiOutputTreeLearner(TreeLearner):
    """Fits one tree per round, whose leaves hold a value for every output.

    The tree is grown on the gradients projected onto one direction in output space. The direction
    mixes a random sign vector with the direction in which the previous tree's leaves differed,
    where further gain is most likely. The `output` arguments are ignored.
    """

    def __init__(
        self, hyperparameters: Hyperparameters, max_step: float, n_outputs: int, first_round: int
    ) -> None:
        self._max_step = max_step
        self.hyperparameters = hyperparameters
        self._n_outputs = n_outputs
        self._rng = create_rng(hyperparameters.random_state, f"directions from round {first_round}")
        self._previous_direction = np.zeros(n_outputs)

    @override
    def map_trees(self, state: TrainingState, fit_tree: TreeFitter) -> list[Tree]:
        return [fit_tree(state, 0)]

    @override
    def grow_tree(
        self, state: TrainingState, round_index: int, output: int
    ) -> tuple[Tree, LeafSums]:
        random_direction = _normalize_vector(self._draw_signs(self._n_outputs))
        direction = _normalize_vector(
            DIRECTION_MOMENTUM * self._previous_direction
            + (1 - DIRECTION_MOMENTUM) * random_direction
        )
        seed = derive_seed(self.hyperparameters.random_state, round_index)
        tree = state.grow_projected_tree(direction, seed)
        sums = state.sum_leaves_by_output(tree)
        leaf_gradients = (
            sums.gradients / state.gradient_scales[:, None] / np.sqrt(sums.hessians + 1)
        )
        signed_gradients = leaf_gradients * self._draw_signs(tree.n_leaves)
        self._previous_direction = _normalize_vector(signed_gradients.sum(axis=1))
        return tree, sums

    @override
    def compute_leaf_values(
        self, state: TrainingState, tree: Tree, sums: LeafSums, output: int
    ) -> Array:
        if state.loss.has_hessian:
            leaf_values = compute_newton_steps(sums, self.hyperparameters, self._max_step)
        else:
            leaf_values = np.array(list(map(state.search_leaf_values, range(self._n_outputs))))
        return leaf_values * (sums.hessians > 0)

    @override
    def apply_tree(
        self, state: TrainingState, tree: Tree, leaf_values: Array, sums: LeafSums, output: int
    ) -> Tree:
        leaf_values = np.ascontiguousarray(leaf_values)
        state.add_vectors_to_raw_scores(leaf_values)
        # The nodes get only row counts and weights. `set_node_values` is compiled for 1-D sums.
        scalar_sums = sums._replace(gradients=sums.counts, hessians=sums.counts)
        tree = set_node_values(tree, np.zeros(tree.n_leaves), scalar_sums)
        return tree._replace(values=leaf_values)

    def _draw_signs(self, size: int) -> Array:
        return self._rng.choice([-1.0, 1.0], size)


def _normalize_vector(vector: Array) -> Array:
    """Scale `vector` to unit length, unless it is zero."""
    return vector / (np.sqrt(np.square(vector).sum()) or 1.0)


def compute_newton_steps(
    sums: LeafSums, hyperparameters: Hyperparameters, max_step: float
) -> Array:
    """Return `-G / (H + l2)` per leaf, with `G` soft-thresholded by `l1`, within ±`max_step`."""
    gradients = sums.gradients
    if l1_regularization := hyperparameters.l1_regularization:
        gradients = np.sign(gradients) * np.maximum(np.abs(gradients) - l1_regularization, 0)
    denominators = sums.hessians + hyperparameters.l2_regularization
    if max_step < np.inf:
        denominators = np.maximum(denominators, np.abs(gradients) / max_step)
    if not hyperparameters.l2_regularization:
        denominators[denominators <= 0] = np.inf
    return np.asarray(gradients / -denominators)
