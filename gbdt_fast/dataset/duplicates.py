"""Find the rows that a split must keep together: duplicates and near-duplicates.

A model can memorize a row, so a copy of it in the holdout set leaks its target. Copies come from
oversampling or a faulty join. Near-duplicates share only some columns, as a customer's monthly
snapshots do, or only a text. Either kind is a group of rows that agree on a key far more often
than chance allows (`row_keys.py`). The keys are all the columns, each free-text column, and the
results of `key_search.py`.

The rows of one category, such as a store, also agree on its attributes, but new rows will have the
same categories. So a large group is kept together only if it does not look like random draws.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.key_search import KeySearch, estimate_collision_rate, is_selective
from gbdt_fast.dataset.row_keys import (
    SAMPLE_ROWS,
    ChanceModel,
    CodedColumn,
    KeyGroups,
    collect_coded_columns,
    count_distinct,
    fit_chance_model,
    hash_rows,
)
from gbdt_fast.engine.arrays import Array, derive_seed
from gbdt_fast.errors import WarningKind, emit_data_warnings

_MIN_GROUP_COUNT = 20
"""A key with fewer distinct values is a category: a holdout would have too few of them."""
_MIN_LARGE_GROUP_ROWS = 11
"""A group with fewer rows is kept together without further evidence."""
_MAX_RELATIVE_DISAGREEMENT = 1 / 3
"""The highest rate at which copies differ in their targets, relative to two random rows."""
_MAX_PANEL_DISPERSION = 0.2
"""The variance of a panel's group sizes is at most this fraction of a Poisson distribution's."""
_MIN_PANEL_RATIO = 10
"""A panel's period repeats within its groups this many times less often than by chance."""
_MIN_PANEL_FRACTION = 0.05
"""By chance, a panel's period would repeat within the groups in this fraction of the rows."""
_MAX_TARGET_COLLISION_RATE = 0.05
"""A target is continuous if at most this fraction of its values recur with other features."""
_MIN_MINORITY_FRACTION = 0.25
"""A target is noisy if this fraction of the rows disagree with most that have their features."""
_PRECHECK_COLUMN_COUNT = 8
"""If this many columns already distinguish all rows, the others are not hashed."""
_ENTITY_WARNING = (
    "the rows repeat entities, such as customers or stores, and each entity's rows are held out "
    "together, so the model is tuned for new entities. To predict the same ones, set `time`, or "
    "pass a distinct `groups` value for every row. Setting `groups` silences this warning"
)


class DuplicateKey(NamedTuple):
    """A rule by which rows belong together. It applies to any partition of the table."""

    column_indices: tuple[int, ...]
    chance_model: ChanceModel
    is_excess_stratum: Array
    category_hashes: Array
    """The hashes of the groups that are categories rather than duplicates."""
    n_grouped_rows: int


class DuplicateFinder:
    """Finds the keys of a table, and merges the groups of all of them."""

    def __init__(self, columns: Sequence[CodedColumn], target_hashes: Array) -> None:
        self._columns = columns
        self._target_hashes = target_hashes
        self._n_rows = len(target_hashes)
        self.keys: list[DuplicateKey] = []
        self.group_ids = np.arange(self._n_rows)
        """The index of the first row of each row's group."""

    def add_exact_duplicates(self, sampling_stride: int = 1) -> None:
        """Group equal rows. The table may be a sample of one in `sampling_stride` row hashes."""
        key = tuple(range(len(self._columns)))
        for indices in dict.fromkeys([key[:_PRECHECK_COLUMN_COUNT], key]):
            hashes = _hash_key(self._columns, indices)
            if count_distinct(hashes) == self._n_rows:
                return
        groups = KeyGroups.from_hashes(hashes)
        is_grouped = self._add_key(key, hashes, groups, sampling_stride)
        self._add_target_ties(hashes, groups, ~is_grouped & (groups.sizes > 1))

    def add_near_duplicates(self) -> None:
        """Group the rows that share a text, or a key that the search finds."""
        tested_keys = {tuple(range(len(self._columns)))}
        for index, column in enumerate(self._columns):
            if column.text_information is not None and column.n_codes < self._n_rows:
                self._add_partial_key((index,))
        for key, rows in KeySearch(self._columns).iter_candidates(self.group_ids):
            if key not in tested_keys:
                tested_keys.add(key)
                if self._is_entity_key(key, rows):
                    self._add_partial_key(key)

    def _is_entity_key(self, key: tuple[int, ...], rows: Array) -> bool:
        """Test `key` on a block of `rows`, which is cheaper than grouping the whole table."""
        first_rows = rows[self.group_ids[rows] == rows]
        key_columns = [self._columns[index].take(first_rows) for index in key]
        has_number = not all(column.is_categorical for column in key_columns)
        if has_number and is_selective(key_columns, allow_changes=False):
            min_size = _MIN_LARGE_GROUP_ROWS
        elif is_selective(key_columns, allow_changes=True):
            min_size = 2  # These may be nested categories, such as teams and their divisions.
        else:
            return False
        key_codes = (self._columns[index].codes[rows] for index in key)
        groups = KeyGroups.from_hashes(hash_rows(key_codes, len(rows)))
        sizes = groups.sizes
        is_category = self._find_categories(rows, groups, sizes > 1, min_size=min_size)
        return bool(2 * sizes[is_category].sum() <= sizes[sizes > 1].sum())

    def _add_partial_key(self, key: tuple[int, ...]) -> None:
        """Merge the groups of `key`, except where several keys would chain too many rows."""
        previous_ids = self.group_ids.copy()
        hashes = _hash_key(self._columns, key)
        self._add_key(key, hashes, KeyGroups.from_hashes(hashes))
        max_size = max(math.sqrt(self._n_rows), self._n_rows / _MIN_GROUP_COUNT)
        is_oversized = (np.bincount(self.group_ids) > max_size)[self.group_ids]
        self.group_ids[is_oversized] = previous_ids[is_oversized]

    def _add_key(
        self, key: tuple[int, ...], hashes: Array, groups: KeyGroups, sampling_stride: int = 1
    ) -> Array:
        """Merge the `groups` that are duplicates, and return a mask of them."""
        is_grouped = np.zeros(len(groups.sizes), bool)
        if len(groups.sizes) * sampling_stride < _MIN_GROUP_COUNT:
            return is_grouped
        columns = self._columns
        model = fit_chance_model(columns, key, groups)
        is_excess_stratum = model.find_excess_strata(
            columns, groups, self._n_rows * sampling_stride
        )
        repeated = np.flatnonzero(groups.sizes > 1)
        strata = model.compute_strata(columns, groups.first_rows[repeated])
        is_grouped[repeated] = is_excess_stratum[strata]
        is_exact = len(key) == len(columns)
        all_rows = np.arange(self._n_rows)
        is_category = self._find_categories(all_rows, groups, is_grouped, is_exact=is_exact)
        if is_exact:
            is_pooled = is_grouped & _find_pooled_groups(columns, groups)
            is_category |= self._find_categories(
                all_rows, groups, is_pooled, is_exact=True, min_size=2
            )
        is_grouped &= ~is_category
        rows = np.flatnonzero(is_grouped[groups.group_indices])
        if len(rows):
            category_hashes = hashes[groups.first_rows[is_category]]
            self.keys.append(
                DuplicateKey(key, model, is_excess_stratum, category_hashes, len(rows))
            )
            self._merge(rows, groups.first_rows[groups.group_indices[rows]])
        return is_grouped

    def _find_categories(
        self,
        rows: Array,
        groups: KeyGroups,
        is_candidate: Array,
        *,
        is_exact: bool = False,
        min_size: int = _MIN_LARGE_GROUP_ROWS,
    ) -> Array:
        """Return a mask of the candidate `groups` of `rows` that new rows are likely to be in."""
        is_large = is_candidate & (groups.sizes >= min_size)
        if not is_large.any():
            return is_large
        members = np.flatnonzero(is_large[groups.group_indices])
        members = members[np.argsort(groups.group_indices[members], kind="stable")]
        member_rows, member_groups = rows[members], groups.group_indices[members]
        has_shared_targets = self._has_shared_targets(member_rows, member_groups)
        if has_shared_targets and is_exact:
            return np.zeros_like(is_large)
        is_tail = 2 * len(members) <= groups.sizes[is_candidate].sum()
        sizes = groups.sizes[is_large]
        if has_shared_targets or is_tail or self._is_panel(member_rows, member_groups, sizes):
            # A category has more rows than there are categories.
            return is_large & (groups.sizes > math.sqrt(self._n_rows))
        return is_large

    def _has_shared_targets(self, rows: Array, group_indices: Array) -> bool:
        """Return whether the targets seldom differ within a group. `group_indices` are sorted."""
        targets = self._target_hashes[rows]
        disagreement = np.mean((targets[1:] != targets[:-1])[np.diff(group_indices) == 0])
        frequencies = np.unique_counts(self._target_hashes).counts / self._n_rows
        chance_disagreement = 1 - np.square(frequencies).sum()
        return bool(disagreement <= _MAX_RELATIVE_DISAGREEMENT * chance_disagreement)

    def _is_panel(self, rows: Array, group_indices: Array, sizes: Array) -> bool:
        """Return whether the groups are too regular for random draws.

        They are if their `sizes` hardly vary, or if a column, such as the month, does not repeat
        within them.
        """
        if sizes.var() < _MAX_PANEL_DISPERSION * (sizes.mean() - 2):
            return True
        rows, group_indices = rows[:SAMPLE_ROWS], group_indices[:SAMPLE_ROWS]
        group_sizes = np.unique_counts(group_indices).counts
        for column in self._columns:
            codes = column.codes[rows]
            repeats = len(rows) - count_distinct(group_indices * column.n_codes + codes)
            rate = estimate_collision_rate(codes)
            expected = (group_sizes - (1 - (1 - rate) ** group_sizes) / rate).sum()
            if expected > max(_MIN_PANEL_RATIO * (repeats + 1), _MIN_PANEL_FRACTION * len(rows)):
                return True
        return False

    def _add_target_ties(self, hashes: Array, groups: KeyGroups, is_chance_group: Array) -> None:
        """Group the copies among rows whose features repeat by chance, by a continuous target.

        Their target occurs with no other features, and most rows with their features have another.
        """
        rows = np.flatnonzero(is_chance_group[groups.group_indices])
        targets = self._target_hashes[rows]
        if len(rows) == 0 or not _MIN_GROUP_COUNT <= count_distinct(targets) < len(rows):
            return
        ties = KeyGroups.from_hashes(hashes[rows] + targets)
        if len(ties.sizes) > (1 + _MAX_TARGET_COLLISION_RATE) * count_distinct(targets):
            return
        first_rows = rows[ties.first_rows]
        is_minority = 2 * ties.sizes <= groups.sizes[groups.group_indices[first_rows]]
        if ties.sizes[is_minority].sum() > _MIN_MINORITY_FRACTION * len(rows):
            self._merge(rows, first_rows[ties.group_indices])

    def _merge(self, rows: Array, other_rows: Array) -> None:
        """Join the group of each of `rows` with that of its `other_rows`, by union-find."""
        parents = self.group_ids
        while (is_split := parents[rows] != parents[other_rows]).any():
            rows, other_rows = rows[is_split], other_rows[is_split]
            roots = parents[rows], parents[other_rows]
            np.minimum.at(parents, np.maximum(*roots), np.minimum(*roots))
            while ((grandparents := parents[parents]) != parents).any():
                parents[:] = grandparents


def _find_pooled_groups(columns: Sequence[CodedColumn], groups: KeyGroups) -> Array:
    """Return a mask of the `groups` whose rows may be equal only because rare values are pooled.

    That happens with nested categories. If most groups repeat, the table was copied instead.
    """
    is_pooled = np.zeros(len(groups.sizes), bool)
    if all(column.is_categorical for column in columns) and np.median(groups.sizes) == 1:
        for column in columns:
            if column.has_pooled_code:
                is_pooled |= column.codes[groups.first_rows] == column.n_codes - 1
    return is_pooled


def _hash_key(columns: Sequence[CodedColumn], key: Sequence[int]) -> Array:
    return hash_rows((columns[index].codes for index in key), len(columns[0].codes))


class RowSample(NamedTuple):
    """The rows of a partition that are sent to the client, to find the duplicate keys."""

    columns: list[CodedColumn]
    target_hashes: Array

    @classmethod
    def from_dataset(cls, dataset: Dataset, stride: int) -> RowSample:
        """Sample one row in `stride` by hash, so that equal rows are sampled together."""
        columns = collect_coded_columns(dataset)
        rows = np.flatnonzero(_hash_key(columns, range(len(columns))) % np.uint64(stride) == 0)
        return cls([column.take(rows) for column in columns], hash_targets(dataset)[rows])


def find_duplicate_keys(samples: Sequence[RowSample], stride: int) -> list[DuplicateKey]:
    """Return the keys of a partitioned table, from `samples` of one row in `stride`.

    The keys that group the most rows are last.
    """
    target_hashes = np.concatenate([sample.target_hashes for sample in samples])
    if len(target_hashes) == 0:
        return []
    columns = [
        parts[0]._replace(codes=np.concatenate([part.codes for part in parts]))
        for parts in zip(*(sample.columns for sample in samples), strict=True)
    ]
    finder = DuplicateFinder(columns, target_hashes)
    finder.add_exact_duplicates(stride)
    finder.add_near_duplicates()
    return sorted(finder.keys, key=lambda key: key.n_grouped_rows)


def compute_group_positions(
    keys: Sequence[DuplicateKey], dataset: Dataset, positions: Array, seed: int
) -> Array:
    """Replace the random `positions` in [0, 1) of a partition's grouped rows by a hash of the key.

    A row that several `keys` group follows the last. Equal rows get the same in every partition.
    """
    columns = collect_coded_columns(dataset) if keys else []
    rows = np.arange(dataset.n_rows)
    for key in keys:
        hashes = _hash_key(columns, key.column_indices)
        is_grouped = key.is_excess_stratum[key.chance_model.compute_strata(columns, rows)]
        is_grouped &= ~np.isin(hashes, key.category_hashes)
        seeded_hashes = hash_rows([hashes + np.uint64(derive_seed(seed))], len(rows))
        positions = np.where(is_grouped, seeded_hashes / 2.0**64, positions)
    return positions


def hash_targets(dataset: Dataset) -> Array:
    """Return a uint64 hash of each row's encoded target, which may have several columns."""
    targets = np.asarray(dataset.metadata.target, np.float64).reshape(dataset.n_rows, -1)
    bits = targets.T.view(np.uint64)
    return hash_rows(bits ^ (bits >> np.uint64(32)), dataset.n_rows)


def _is_entity_table(finder: DuplicateFinder, n_columns: int) -> bool:
    """Return whether nearly all rows are near-duplicates, in groups of three or more on average."""
    n_rows = len(finder.group_ids)
    return 3 * count_distinct(finder.group_ids) <= n_rows and any(
        len(key.column_indices) < n_columns and key.n_grouped_rows >= 0.9 * n_rows
        for key in finder.keys
    )


def with_duplicate_groups(dataset: Dataset) -> Dataset:
    """Add duplicate group IDs to a `dataset` whose target is encoded, if it has duplicates.

    The dataset is returned unchanged if a metadata column already determines how to split it.
    """
    auxiliary_columns = dataset.metadata.auxiliary_columns
    if auxiliary_columns.keys() & {"groups", "query", "time", "duplicates"}:
        return dataset
    columns = collect_coded_columns(dataset)
    target_hashes = hash_targets(dataset)
    finder = DuplicateFinder(columns, target_hashes)
    finder.add_exact_duplicates()
    finder.add_near_duplicates()
    group_ids = finder.group_ids
    if (group_ids == np.arange(dataset.n_rows)).all():
        return dataset
    if _is_entity_table(finder, len(columns)):
        emit_data_warnings([_ENTITY_WARNING], WarningKind.TRAINING)
    # Target encoding reads only these, so rows that agree on all of them are one observation.
    encoded_values = [column.codes for column in columns if column.codes.dtype != np.uint8]
    copy_ids = hash_rows(
        [group_ids.view(np.uint64), target_hashes, *encoded_values], len(group_ids)
    )
    return dataset.with_metadata(
        auxiliary_columns={
            **auxiliary_columns,
            "duplicates": group_ids,
            "exact_duplicates": copy_ids,
        }
    )
