"""Compare rows on a key, which is a subset of the columns, and test its repeats against chance.

The null hypothesis is that rows are independent draws from independent columns. Rows are divided
into strata by the log probability of their key. A stratum has duplicates if its rows repeat much
more often than the null hypothesis predicts.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np

from gbdt_fast.dataset.column import CATEGORY
from gbdt_fast.dataset.dataset import Dataset
from gbdt_fast.dataset.tokenization import TokenizedColumn
from gbdt_fast.engine.arrays import Array, ceil_div
from gbdt_fast.engine.binning.bins import BIN_LIMIT, Bins

SAMPLE_ROWS = 1 << 13
"""Frequencies and dependencies between columns are estimated from about this many rows."""

_MIN_EXCESS_RATIO = 2.0
"""Repeats are duplicates if they are this many times as frequent as chance predicts."""
_MIN_Z_SCORE = 3.0
_MIN_LOG_PROBABILITY = -50
"""The lowest stratum. It includes all less probable rows."""
_MIN_GRID_OCCUPANCY = 0.5
"""Discrete columns form a filled grid if this fraction of their combinations occurs."""
_NATS_PER_WORD = 4.0
"""The assumed information content of each word of free text beyond `_MAX_LABEL_WORDS`."""
_MAX_LABEL_WORDS = 4
"""Free text of up to this many words may recur by chance, as a category does."""
_SPARSE_BUCKET_COUNT = 64
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


class CodedColumn(NamedTuple):
    """A column of unsigned integer codes: bins, categories or distinct texts."""

    codes: Array
    n_codes: int = BIN_LIMIT
    is_categorical: bool = False
    is_derived: bool = False
    """Whether it is computed from another column, as a date part is."""
    has_pooled_code: bool = False
    """Whether rare categories share a code, so that equal codes may be different values."""
    text_information: Array | None = None
    """For free text, the information in nats of each code, in addition to its frequency's."""

    def take(self, rows: Array | slice) -> Self:
        """Select `rows`."""
        return self._replace(codes=self.codes[rows])


class KeyGroups(NamedTuple):
    """A partition of rows into groups with equal hashes."""

    group_indices: Array
    first_rows: Array
    sizes: Array

    @classmethod
    def from_hashes(cls, hashes: Array) -> Self:
        """Group the rows by `hashes`, which must not be empty."""
        order = np.argsort(hashes)
        sorted_hashes = hashes[order]
        starts = np.flatnonzero(np.append(True, sorted_hashes[1:] != sorted_hashes[:-1]))
        sizes = np.diff(starts, append=len(order))
        group_indices = np.empty(len(order), np.int64)
        group_indices[order] = np.arange(len(starts)).repeat(sizes)
        return cls(group_indices, np.minimum.reduceat(order, starts), sizes)


class ChanceModel(NamedTuple):
    """The probability of a row's key under the null hypothesis."""

    log_frequencies: dict[int, Array]
    """The log frequency of each code, by column index. Redundant columns are omitted."""

    def compute_log_probabilities(self, columns: Sequence[CodedColumn], rows: Array) -> Array:
        """Return the log probability of each of `rows`."""
        total = np.zeros(len(rows))
        for index, table in self.log_frequencies.items():
            total += table.take(columns[index].codes.take(rows))
        return total

    def compute_strata(self, columns: Sequence[CodedColumn], rows: Array) -> Array:
        """Return the stratum of each of `rows`."""
        return _to_strata(self.compute_log_probabilities(columns, rows))

    def find_excess_strata(
        self, columns: Sequence[CodedColumn], groups: KeyGroups, n_rows: int
    ) -> Array:
        """Return a mask of the strata in which `groups` are too large for `n_rows` random rows."""
        stride = ceil_div(len(groups.sizes), 4 * SAMPLE_ROWS)
        log_probabilities = self.compute_log_probabilities(columns, groups.first_rows[::stride])
        strata = _to_strata(log_probabilities)
        rates = n_rows * np.exp(log_probabilities.clip(min=_MIN_LOG_PROBABILITY))
        # A group's size has a zero-truncated Poisson distribution.
        chance_repeats = np.maximum(rates / -np.expm1(-rates) - 1, 0)
        stratum_count = 1 - _MIN_LOG_PROBABILITY
        expected = np.bincount(strata, chance_repeats, stratum_count)
        observed = np.bincount(strata, groups.sizes[::stride] - 1, stratum_count)
        is_negligible = n_rows * np.exp(-np.arange(stratum_count)) < 1 / (4 * SAMPLE_ROWS)
        return np.asarray(is_excessive(observed, expected) | is_negligible)


def is_excessive(observed: Array | float, expected: Array | float) -> Array:
    """Return whether the count `observed` is far above a Poisson mean of `expected`."""
    return np.asarray(observed > _MIN_EXCESS_RATIO * expected + _MIN_Z_SCORE * np.sqrt(expected))


def _to_strata(log_probabilities: Array) -> Array:
    return np.minimum(-log_probabilities, -_MIN_LOG_PROBABILITY).astype(np.int64)


def hash_rows(code_arrays: Iterable[Array], n_rows: int) -> Array:
    """Return a uint64 hash of each row of the unsigned `code_arrays`."""
    hashes = np.zeros(n_rows, np.uint64)
    for codes in code_arrays:
        hashes += codes
        hashes *= _HASH_MULTIPLIER
    hashes ^= hashes >> np.uint64(32)
    hashes *= _HASH_MULTIPLIER
    return hashes


def count_distinct(values: Array) -> int:
    """Return the number of distinct `values`, which must not be empty."""
    sorted_values = np.sort(values)
    return 1 + int(np.count_nonzero(sorted_values[1:] != sorted_values[:-1]))


def sample_rows(n_rows: int) -> Array:
    """Return up to `SAMPLE_ROWS` row indices, with a spacing that no periodic column matches."""
    if n_rows <= SAMPLE_ROWS:
        return np.arange(n_rows)
    return np.sort(np.random.default_rng(0).choice(n_rows, SAMPLE_ROWS, replace=False))


def fit_chance_model(
    columns: Sequence[CodedColumn], key: Sequence[int], groups: KeyGroups
) -> ChanceModel:
    """Estimate the frequencies of the columns in `key`, by which the rows form `groups`.

    The attributes of a category agree whenever the category does. So a categorical column that
    alone determines the groups is no evidence, and nor is a function of coarser columns.
    """
    n_groups = len(groups.sizes)
    distinct_rows = groups.first_rows[sample_rows(n_groups)]
    tables = _estimate_log_frequencies(columns, key)
    codes = {index: columns[index].codes[distinct_rows] for index in key}
    cardinalities = {index: np.count_nonzero(np.bincount(codes[index])) for index in key}
    log_frequencies = {}
    prefix_hashes = np.zeros(len(distinct_rows), np.uint64)
    log_occupancies = np.full(len(distinct_rows), np.log(n_groups))
    prefix_count = 1
    for index in sorted(key, key=cardinalities.__getitem__):
        if columns[index].is_categorical and cardinalities[index] == len(distinct_rows):
            continue
        if prefix_count < len(distinct_rows):
            prefix_hashes = hash_rows([prefix_hashes, codes[index]], len(distinct_rows))
            previous_count, prefix_count = prefix_count, count_distinct(prefix_hashes)
            if prefix_count == previous_count <= len(distinct_rows) / 2:
                continue
        log_frequencies[index] = tables[index]
        log_occupancies += tables[index][codes[index]]
        is_grid = prefix_count == len(distinct_rows) >= 2 * cardinalities[index]
        if is_grid and np.exp(log_occupancies).mean() >= _MIN_GRID_OCCUPANCY:
            break
    return ChanceModel(log_frequencies)


def _estimate_log_frequencies(
    columns: Sequence[CodedColumn], key: Sequence[int]
) -> dict[int, Array]:
    """Return the log frequency of each code, for each column in `key`.

    Adjacent indicator columns that are mutually exclusive are a one-hot encoding. Only the
    indicator that is set counts, since it implies the others.
    """
    rows = sample_rows(len(columns[0].codes))
    tables = {}
    run_modes: dict[int, int] = {}
    is_set_in_run = np.zeros(len(rows), bool)
    for index in sorted(key):
        column = columns[index]
        codes = column.codes[rows]
        counts = np.bincount(codes, minlength=column.n_codes)
        tables[index] = np.log(np.maximum(counts, 1) / len(rows))
        if column.text_information is not None:
            tables[index] -= column.text_information
        is_indicator = np.count_nonzero(counts) <= 2
        # Bin 1 has the zeros of an indicator, even if most of its rows are set.
        unset_code = 1 if counts[1:2].any() else int(counts.argmax())
        is_set = codes != unset_code
        if not is_indicator or (is_set & is_set_in_run).any():
            run_modes, is_set_in_run = {}, np.zeros(len(rows), bool)
        if is_indicator:
            run_modes[index] = unset_code
            is_set_in_run |= is_set
        if len(run_modes) > 1:
            for run_index in list(run_modes)[-2:]:
                tables[run_index][run_modes[run_index]] = 0
    return tables


def collect_coded_columns(dataset: Dataset) -> list[CodedColumn]:
    """Return the columns by which the rows of `dataset` are compared."""
    schema_columns = dataset.schema.columns
    columns = _fold_sparse_bins(dataset.bins) if dataset.bins.is_sparse else []
    for bins, feature in zip(dataset.bins.dense, dataset.bin_mapper.features, strict=False):
        if not dataset.bins.is_sparse and feature not in dataset.tokenized_columns:
            is_derived = feature >= len(schema_columns)
            is_categorical = not is_derived and schema_columns[feature].kind == CATEGORY
            columns.append(
                CodedColumn(bins[: dataset.n_rows], BIN_LIMIT, is_categorical, is_derived)
            )
    for index, codes in dataset.category_codes.items():
        if index not in dataset.tokenized_columns:
            n_codes = schema_columns[index].n_codes + 1  # Code 0 is for missing values.
            unsigned_codes = np.add(codes, 1, dtype=np.int32).view(np.uint32)
            columns.append(
                CodedColumn(
                    unsigned_codes,
                    n_codes,
                    is_categorical=True,
                    has_pooled_code=schema_columns[index].has_pooled_code,
                )
            )
    return columns + [_encode_text(text) for text in dataset.tokenized_columns.values()]


def _encode_text(text: TokenizedColumn) -> CodedColumn:
    """Number the distinct texts. A sentence is improbable, whatever its observed frequency."""
    groups = KeyGroups.from_hashes(text.checksums)
    extra_words = np.maximum(text.n_words[groups.first_rows], _MAX_LABEL_WORDS) - _MAX_LABEL_WORDS
    codes = groups.group_indices.astype(np.uint32)
    return CodedColumn(codes, len(groups.sizes), text_information=_NATS_PER_WORD * extra_words)


def _fold_sparse_bins(bins: Bins) -> list[CodedColumn]:
    """Hash the sparse features into a few dense columns. A row without entries has the code 1."""
    n_features = len(bins.zero_bins)
    codes = np.ones((min(n_features, _SPARSE_BUCKET_COUNT), bins.n_rows), np.uint8)
    features = np.arange(n_features).repeat(np.diff(bins.entry_starts))
    # An odd multiplier maps distinct bins to distinct codes.
    multipliers = (2 * (np.arange(n_features) // len(codes)) + 1).astype(np.uint8)
    offsets = (bins.entry_bins - bins.zero_bins[features]) * multipliers[features]
    np.add.at(codes.ravel(), features % len(codes) * bins.n_rows + bins.entry_rows, offsets)
    return [CodedColumn(bucket_codes) for bucket_codes in codes]
