"""The search space and the budgets of each `effort` level."""

from typing import NamedTuple

from gbdt_fast.settings import HIGH_EFFORT, LOW_EFFORT, MEDIUM_EFFORT


class BoosterVariant(NamedTuple):
    """A candidate ensemble member, as changes to the tuned baseline trial.

    A change does not apply if the user set that setting.
    """

    random_thresholds: bool
    use_interactions: bool = False
    """Whether to add interaction features."""
    max_leaves_factor: float = 1.0
    min_samples_leaf: int | None = None
    """None keeps the baseline's value."""
    max_features: float | None = None
    """None keeps the baseline's value."""
    force_single_output_trees: bool = False
    """Whether to grow one tree per output, even if the baseline has multi-output trees."""


class EffortPreset(NamedTuple):
    """What one `effort` level tries, and how much computation it may use."""

    single_output_variants: tuple[BoosterVariant, ...]
    """The first is the baseline, with which the pipeline and `max_leaves` are tuned.

    Of the baseline, only `random_thresholds` is used.
    """
    multi_output_variants: tuple[BoosterVariant, ...]
    """The same, for a task with more than one output."""
    max_outputs_for_single_output_trees: int
    """With more outputs, a dataset that is too large for tuning trials gets multi-output trees."""
    max_outputs_for_search: int
    """With more outputs, only the baseline is tried. A trial's cost is quadratic in the outputs."""
    n_pair_columns: int
    """The number of top columns by gain from which pairwise interaction features are generated."""
    max_interaction_features: int
    target_holdout_rows: int
    """A small dataset gets more holdouts, until they have about this many rows in total."""
    n_selection_steps: int
    """The steps of greedy ensemble selection. Weights are multiples of its reciprocal."""
    round_factor: int
    """A member's number of rounds, divided by the square root of its cumulative learning rate."""
    max_member_cost: float
    """The limit on a member's rounds times rows times features."""
    large_table_learning_rate: float
    """The learning rate of the single booster that is trained without tuning trials."""


EFFORT_PRESETS = {
    LOW_EFFORT: EffortPreset(
        single_output_variants=(BoosterVariant(random_thresholds=False),),
        multi_output_variants=(BoosterVariant(random_thresholds=True),),
        max_outputs_for_single_output_trees=0,
        max_outputs_for_search=0,
        n_pair_columns=0,
        max_interaction_features=0,
        target_holdout_rows=200,
        n_selection_steps=1,
        round_factor=40,
        max_member_cost=1e8,
        large_table_learning_rate=0.2,
    ),
    MEDIUM_EFFORT: EffortPreset(
        single_output_variants=(
            BoosterVariant(random_thresholds=False),
            BoosterVariant(random_thresholds=True, use_interactions=True),
            BoosterVariant(random_thresholds=True),
        ),
        multi_output_variants=(
            BoosterVariant(random_thresholds=True),
            BoosterVariant(random_thresholds=True, use_interactions=True, max_leaves_factor=3),
            BoosterVariant(
                random_thresholds=True, use_interactions=True, force_single_output_trees=True
            ),
        ),
        max_outputs_for_single_output_trees=12,
        max_outputs_for_search=128,
        n_pair_columns=7,
        max_interaction_features=16,
        target_holdout_rows=2000,
        n_selection_steps=4,
        round_factor=90,
        max_member_cost=1e9,
        large_table_learning_rate=0.1,
    ),
    HIGH_EFFORT: EffortPreset(
        single_output_variants=(
            BoosterVariant(random_thresholds=False),
            BoosterVariant(random_thresholds=True),
            BoosterVariant(random_thresholds=False, use_interactions=True),
            BoosterVariant(random_thresholds=True, use_interactions=True),
            BoosterVariant(
                random_thresholds=True,
                use_interactions=True,
                max_leaves_factor=3,
                min_samples_leaf=2,
            ),
            BoosterVariant(
                random_thresholds=False, max_leaves_factor=3, min_samples_leaf=2, max_features=0.2
            ),
            BoosterVariant(
                random_thresholds=True,
                use_interactions=True,
                max_leaves_factor=1 / 3,
                max_features=1.0,
            ),
        ),
        multi_output_variants=(
            BoosterVariant(random_thresholds=True),
            BoosterVariant(random_thresholds=False, use_interactions=True),
            BoosterVariant(
                random_thresholds=True,
                use_interactions=True,
                max_leaves_factor=3,
                min_samples_leaf=2,
            ),
            BoosterVariant(
                random_thresholds=True, use_interactions=True, force_single_output_trees=True
            ),
            BoosterVariant(
                random_thresholds=True, max_leaves_factor=1 / 3, force_single_output_trees=True
            ),
        ),
        max_outputs_for_single_output_trees=30,
        max_outputs_for_search=2048,
        n_pair_columns=10,
        max_interaction_features=40,
        target_holdout_rows=10_000,
        n_selection_steps=8,
        round_factor=200,
        max_member_cost=4e9,
        large_table_learning_rate=0.05,
    ),
}
