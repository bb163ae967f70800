"""The boosting loop: gradient boosting (Friedman, 2001) with Newton steps for the leaf values."""

import functools
import itertools
from collections.abc import Iterator

from gbdt_fast.boosting.backend import TrainingState
from gbdt_fast.boosting.tree_learners import TreeLearner
from gbdt_fast.engine.grower.tree_grower import Tree


def boost_rounds(
    state: TrainingState, learner: TreeLearner, first_round: int = 0
) -> Iterator[list[Tree]]:
    """Yield the trees of each round, until the caller stops iterating.

    The raw scores in `state` start at the base score. A round has one tree per output or one
    multi-output tree, depending on `learner`.
    """
    for round_index in itertools.count(first_round):
        state.update_gradients()
        yield learner.map_trees(state, functools.partial(_fit_tree, learner, round_index))


def _fit_tree(learner: TreeLearner, round_index: int, state: TrainingState, output: int) -> Tree:
    """Fit a tree to the gradients, shrink it by the learning rate, and add it to the raw scores."""
    tree, sums = learner.grow_tree(state, round_index, output)
    leaf_values = learner.compute_leaf_values(state, tree, sums, output)
    leaf_values = learner.hyperparameters.learning_rate * leaf_values
    return learner.apply_tree(state, tree, leaf_values, sums, output)
