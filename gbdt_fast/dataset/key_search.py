"""Search for keys that near-duplicate rows share, such as a customer's constant attributes.

Each trial adds columns to a key until rows are unlikely to agree on it by chance. If many pairs of
rows still agree, the columns that those pairs share are a candidate. A trial reads a block of rows
with similar values in the key's first columns. Unlike a random sample, a block contains both rows
of a pair, however large the table is.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gbdt_fast.dataset.row_keys import (
    SAMPLE_ROWS,
    CodedColumn,
    KeyGroups,
    count_distinct,
    hash_rows,
    is_excessive,
    sample_rows,
)
from gbdt_fast.engine.arrays import Array, ceil_div, create_rng

_MIN_REPEAT_FRACTION = 0.002
"""Fewer near-duplicates than this fraction of the rows change a score by less than its noise."""

_MAX_TRIALS = 32
_MAX_SEARCH_COLUMNS = 128
"""A wider table is searched in a random sample of its columns."""
_MAX_PAIRS = 1024
_MIN_AGREEMENT_RATE = 0.8
"""A column can join a candidate key if this fraction of the pairs agree on it."""
_TARGET_CHANCE_RATE = 1e-4
"""A key needs no more columns once a row has this few matches by chance."""
_MIN_UNIFORM_MARGIN = 0.3
"""Pairs are all of one kind if each column's agreement rate is this far from a half."""
_MIN_GREEDY_Z_SCORE = 5.0
_MAX_CORRELATION = 0.995
"""A column whose bins correlate this much with another's is a monotone function of it."""
_MAX_CHANCE_FRACTION = 0.25
"""The most chance matches that a key may have, relative to its repeats or its groups."""
_MAX_MERGED_FRACTION = 0.03
"""A column is redundant if removing it merges fewer groups than this, on the same scale."""
_MAX_CHANGED_FRACTION = 0.35
"""The same limit, where the other columns make a chance match improbable."""


class KeyCandidate(NamedTuple):
    """The column indices of a key, and a block of rows on which to test it."""

    key: tuple[int, ...]
    rows: Array


class KeySearch:
    """A seeded, randomized search. Its cost is a few passes over one column per trial."""

    def __init__(self, columns: Sequence[CodedColumn]) -> None:
        self._columns = columns
        self._n_rows = len(columns[0].codes)
        self._rng = create_rng(0, "near-duplicates")
        indices = [index for index, column in enumerate(columns) if not column.is_derived]
        indices = self._rng.permutation(indices)[:_MAX_SEARCH_COLUMNS].tolist()
        rows = sample_rows(self._n_rows)
        samples = {index: columns[index].codes[rows] for index in indices}
        self._indices = np.array(_select_distinct_columns(samples), np.int64)
        self._collision_rates = np.array(
            [estimate_collision_rate(samples[index]) for index in self._indices]
        )

    def iter_candidates(self, group_ids: Array) -> Iterator[KeyCandidate]:
        """Yield keys that join rows with different `group_ids`, which the caller may update."""
        if len(self._indices) < 2:
            return
        information = -np.log(self._collision_rates)
        for trial in range(min(_MAX_TRIALS, 2 * len(self._indices) + 4)):
            order = self._rng.permutation(len(self._indices)).tolist()
            if trial % 4 == 3:
                # The columns that vary within a group tend to have the most distinct values.
                order = np.argsort(information * self._rng.uniform(1, 2, len(order))).tolist()
            elif trial % 2 == 0:  # Each greedy trial starts from a different column.
                order.insert(0, order.pop(order.index(trial // 2 % len(order))))
            if candidate := self._run_trial(order, group_ids, is_greedy=trial % 2 == 0):
                yield candidate

    def _run_trial(
        self, order: list[int], group_ids: Array, *, is_greedy: bool
    ) -> KeyCandidate | None:
        """Grow a key in `order`. If `is_greedy`, prefer a column that its pairs agree on."""
        rows = None
        positions: list[int] = []
        chance_rate = float(self._n_rows)
        while chance_rate > 1:
            if not order:
                return None
            if is_greedy and rows is not None and len(rows) <= 2 * SAMPLE_ROWS:
                self._prioritize_column(order, self._find_pairs(positions, rows, group_ids))
            positions.append(order.pop(0))
            rows = self._narrow_block(rows, self._columns[self._indices[positions[-1]]])
            chance_rate *= self._collision_rates[positions[-1]]
        assert rows is not None
        rows = rows[: 2 * SAMPLE_ROWS]
        # One row stands for each group that is already known.
        first_rows = rows[group_ids[rows] == rows]
        chance_rate *= len(first_rows) / len(rows)
        pairs = self._find_pairs(positions, first_rows, group_ids)
        shared_positions = self._find_shared_columns(pairs, positions, len(first_rows), chance_rate)
        if shared_positions is None:
            return None
        return KeyCandidate(tuple(sorted(self._indices[shared_positions].tolist())), rows)

    def _narrow_block(self, rows: Array | None, column: CodedColumn) -> Array:
        """Select about `SAMPLE_ROWS` of `rows`, or of all rows, by a range of `column`'s codes."""
        codes = column.codes if rows is None else column.codes[rows]
        if len(codes) <= 2 * SAMPLE_ROWS:
            return np.arange(len(codes)) if rows is None else rows
        sample = np.sort(codes[self._rng.integers(len(codes), size=_MAX_PAIRS)])
        width = _MAX_PAIRS * SAMPLE_ROWS // len(codes)
        start = self._rng.integers(_MAX_PAIRS - width)
        selection = np.flatnonzero((sample[start] <= codes) & (codes <= sample[start + width]))
        return selection if rows is None else rows[selection]

    def _find_pairs(self, positions: list[int], rows: Array, group_ids: Array) -> Array:
        """Return pairs of `rows`, shape (2, n_pairs), with equal keys and different `group_ids`."""
        key_codes = (self._columns[index].codes[rows] for index in self._indices[positions])
        hashes = hash_rows(key_codes, len(rows))
        order = np.argsort(hashes)
        starts = np.flatnonzero(np.diff(hashes[order]) == 0)
        pairs = rows[np.stack([order[starts], order[starts + 1]])]
        return np.asarray(pairs[:, group_ids[pairs[0]] != group_ids[pairs[1]]])

    def _compare_pairs(self, pairs: Array) -> Array:
        """Return whether a sample of `pairs` agree, with shape (n_columns, n_sampled_pairs)."""
        pairs = pairs[:, :: ceil_div(pairs.shape[1], _MAX_PAIRS) or 1]
        return np.array([np.equal(*self._columns[i].codes.take(pairs)) for i in self._indices])

    def _prioritize_column(self, order: list[int], pairs: Array) -> None:
        """Move to the front of `order` the column on which `pairs` agree most significantly."""
        agreements = self._compare_pairs(pairs)[order]
        expected = self._collision_rates[order] * agreements.shape[1]
        z_scores = (agreements.sum(axis=1) - expected) / np.sqrt(expected + 1)
        if z_scores.max() > _MIN_GREEDY_Z_SCORE:
            order.insert(0, order.pop(int(z_scores.argmax())))

    def _find_shared_columns(
        self, pairs: Array, positions: list[int], n_block_rows: int, chance_rate: float
    ) -> Array | None:
        """Return a mask of the columns that the related `pairs` share, or None if there are few.

        `pairs` agree on `positions`, as each row does with `chance_rate` others by chance.
        """
        n_pairs = pairs.shape[1]
        if n_pairs < max(3, _MIN_REPEAT_FRACTION * n_block_rows):
            return None
        agreements = self._compare_pairs(pairs)
        information = -np.log(self._collision_rates)
        information[positions] = 0
        scores = ((agreements - self._collision_rates[:, None]) * information[:, None]).sum(axis=0)
        # Chance pairs seldom agree on this much more, in whichever of the other columns.
        is_related = scores > math.log(_MAX_PAIRS * len(information))
        has_related = (
            is_related.sum() >= 3
            and is_related.mean() * n_pairs >= _MIN_REPEAT_FRACTION * n_block_rows
        )
        is_uniform = (np.abs(agreements.mean(axis=1) - 0.5) > _MIN_UNIFORM_MARGIN).all()
        if (is_uniform or not has_related) and is_excessive(
            n_pairs, n_block_rows * chance_rate / 2
        ):
            is_related[:] = True
        elif not has_related:
            return None
        return self._select_key_columns(agreements[:, is_related].mean(axis=1))

    def _select_key_columns(self, agreement_rates: Array) -> Array:
        """Return a mask of the columns that always agree, and others while the key needs them."""
        order = np.argsort(-agreement_rates, kind="stable")
        rates = self._collision_rates[order]
        is_needed = np.empty(len(order), bool)
        is_needed[order] = self._n_rows * np.cumprod(np.append(1, rates[:-1])) > _TARGET_CHANCE_RATE
        is_usable = agreement_rates >= _MIN_AGREEMENT_RATE
        return np.asarray((agreement_rates == 1) | (is_needed & is_usable))


def estimate_collision_rate(codes: Array) -> float:
    """Return the probability that two rows have equal `codes`, counting at least one pair."""
    return max(_count_pairs(np.bincount(codes)), 1) / max(math.comb(len(codes), 2), 1)


def _count_pairs(sizes: Array) -> int:
    return int((sizes * (sizes - 1)).sum()) // 2


def _select_distinct_columns(samples: dict[int, Array]) -> list[int]:
    """Return the keys of `samples` that are not constant, unique or monotone in an earlier one."""
    indices = [
        index for index, codes in samples.items() if 1 < np.bincount(codes).max() < len(codes)
    ]
    if len(indices) < 2:
        return indices
    correlations = np.corrcoef([samples[index] for index in indices])
    is_redundant = np.tril(np.abs(correlations) > _MAX_CORRELATION, -1).any(axis=1)
    return [index for index, skip in zip(indices, is_redundant, strict=True) if not skip]


def is_selective(key_columns: Sequence[CodedColumn], *, allow_changes: bool) -> bool:
    """Return whether chance explains few of the repeats of a key, even with dependent columns.

    Redundant columns are left out. The chance matches on the rest are estimated from near misses:
    pairs of groups that differ in one column. See `_drop_redundant_columns` for `allow_changes`.
    """
    n_rows = len(key_columns[0].codes)
    groups = KeyGroups.from_hashes(hash_rows((column.codes for column in key_columns), n_rows))
    n_groups = len(groups.sizes)
    n_repeats = min(n_groups, n_rows - n_groups)
    key_columns = [column.take(groups.first_rows) for column in key_columns]
    key_columns.sort(key=lambda column: estimate_collision_rate(column.codes))
    rates = np.array([estimate_collision_rate(column.codes) for column in key_columns])
    # A row's hash is the sum of its terms, so that a column can be subtracted.
    multipliers = create_rng(0, "near misses").integers(1 << 63, size=len(rates), dtype=np.uint64)
    terms = np.array([column.codes for column in key_columns]) * multipliers[:, None]
    positions = _drop_redundant_columns(terms, rates, n_repeats, allow_changes=allow_changes)
    if len(positions) <= 1:
        # There are so few groups that one column suffices. It must not be the only one that does.
        sufficient = key_columns[: max(positions, default=0) + 1]
        has_number = not all(column.is_categorical for column in sufficient)
        return len(key_columns) > 2 and len(sufficient) > 1 and has_number
    hashes, rows = np.unique(terms[positions].sum(axis=0), return_index=True)
    for position in positions:
        column = key_columns[position].take(rows)
        other_hashes = hashes - terms[position, rows]
        near_misses = 2 * _count_pairs(np.unique_counts(other_hashes).counts)
        # If near misses are more frequent than with independent columns, so are chance matches.
        dependence = near_misses * rates[position] / (len(rows) ** 2 * rates[positions].prod())
        chance_matches = near_misses * min(1, rates[position] * max(1, dependence))
        if not column.is_categorical:
            chance_matches = max(chance_matches, _count_adjacent_rows(other_hashes, column.codes))
        if chance_matches > _MAX_CHANCE_FRACTION * n_repeats:
            return False
    return True


def _drop_redundant_columns(
    terms: Array, collision_rates: Array, n_repeats: int, *, allow_changes: bool
) -> list[int]:
    """Return the positions in `terms` of the columns that distinguish the groups.

    A column is redundant if few groups merge without it. With `allow_changes`, more may if chance
    would not merge them: then the column changes within some groups, as a customer's plan does.
    """
    positions = list(range(len(terms)))
    hashes = terms.sum(axis=0)
    n_groups = len(hashes)
    for position in range(len(terms)):
        other_positions = [other for other in positions if other != position]
        n_merged = n_groups - count_distinct(hashes - terms[position])
        is_improbable = 2 * n_groups**2 * collision_rates[other_positions].prod() < n_merged
        max_fraction = (
            _MAX_CHANGED_FRACTION if allow_changes and is_improbable else _MAX_MERGED_FRACTION
        )
        if n_merged < max_fraction * n_repeats:
            positions = other_positions
            hashes -= terms[position]
            n_groups -= n_merged
    return positions


def _count_adjacent_rows(hashes: Array, bins: Array) -> int:
    """Count the rows that have another with the same of `hashes` in the next of `bins`.

    With a smooth density, that is as likely as the same bin. Much rarer bins between are skipped.
    """
    order = np.lexsort((bins, hashes))
    is_pair = np.diff(hashes[order]) == 0
    lower, upper = bins[order[:-1][is_pair]], bins[order[1:][is_pair]]
    counts = np.bincount(bins)
    ends = counts.cumsum()
    rows_between = ends[upper] - counts[upper] - ends[lower]
    return int(np.count_nonzero((lower != upper) & (rows_between < counts[lower])))
