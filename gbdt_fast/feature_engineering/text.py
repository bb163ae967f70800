"""Features of a free-text column: its length, counts of its frequent words, and linear scores.

A text score is a ridge regression of the loss's first Newton step on IDF-weighted token counts. As
in `target_encoding.py`, a training row is scored by a model fitted on the other folds or, if the
data has a `time` column, on the earlier time periods.
"""

import abc
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from gbdt_fast.dataset.column import Column
from gbdt_fast.dataset.derived_features import DerivedFeature
from gbdt_fast.dataset.tokenization import N_TOKENS, TOKENS_PER_WORD, TokenizedColumn, TokenWeights
from gbdt_fast.engine.arrays import Array, compute_offsets, create_rng
from gbdt_fast.errors import InputError
from gbdt_fast.feature_engineering.target_encoding import N_FOLDS, FittedFeature, TargetGradients

# The values of `TextFeature.kind`, which model files store.
TEXT_LENGTH = "length"
WORD_COUNT = "word"
TEXT_SCORE = "text"

MAX_WORD_COUNT_FEATURES = 50
MIN_WORD_ROWS = 10
"""A word gets a count feature only if at least this many rows have it, and as many lack it."""
MAX_TEXT_SCORES = 32
"""With more outputs than this, those with the largest mean absolute gradient get a text score."""
MAX_WEIGHTS_PER_SCORE = 1 << 15
MAX_WEIGHTS_PER_COLUMN = 1 << 17
"""Bounds the token weights of all the text scores of one column, and so the model's size."""
MAX_CORPUS_TOKENS = 1 << 23
"""A column with more tokens than this has its text scores fitted on a sample of the rows."""

_RIDGE_PENALTY = 1.0
_MAX_ITERATIONS = 20
_EARLY_STOPPING_ITERATIONS = 3
"""The solver stops after this many iterations without improvement; twice as many at gain 0."""
_MIN_IMPROVEMENT_RATIO = 1.001
_MAX_PERIODS_PER_FOLD = 4
_DROPPED_MANTISSA_BITS = 13
"""This many low bits of each float32 token weight are zeroed, so that the model file compresses."""


class TextFeature(DerivedFeature):
    """A feature that is computed from the tokens of one text column."""

    USES_TOKENS = True

    @abc.abstractmethod
    def compute_from_tokens(self, text_column: TokenizedColumn) -> Array:
        """Return the feature's value for each row."""

    def compute_values(self, columns: Sequence[Column], values: Sequence[Any]) -> Array:
        return self.compute_from_tokens(values[0])

    def is_compatible(self, columns: Sequence[Column]) -> bool:
        has_valid_tokens = bool(((self.keys >= 0) & (self.keys < N_TOKENS)).all())
        return has_valid_tokens and len(columns) == 1 and bool(columns[0].is_text)

    def to_onnx(self, columns: Sequence[Column], values: Sequence[Any]) -> Any:
        raise InputError(f"ONNX export does not support {self.describe_export_error(columns)}")

    def describe_export_error(self, columns: Sequence[Column]) -> str:
        return describe_text_export_error(columns[0])


def describe_text_export_error(column: Column) -> str:
    """Return the result of `describe_export_error` for any feature of a text column."""
    return (
        f"the free text in {column.name!r}: add the column to `categorical_features` or to `drop`"
    )


class TextLength(TextFeature):
    """The length of the text in characters."""

    LABELS: ClassVar = {TEXT_LENGTH: "length"}

    def compute_from_tokens(self, text_column: TokenizedColumn) -> Array:
        return text_column.lengths


class WordCount(TextFeature):
    """The number of occurrences of the word whose hash is `keys[0]`."""

    LABELS: ClassVar = {WORD_COUNT: "word"}

    @property
    def label(self) -> str:
        return f"word #{self.keys[0]:05x}"

    def compute_from_tokens(self, text_column: TokenizedColumn) -> Array:
        return text_column.count_word(self.keys[0])

    def is_compatible(self, columns: Sequence[Column]) -> bool:
        return len(self.keys) == 1 and super().is_compatible(columns)


class TextScore(TextFeature):
    """A linear model over tokens. `keys` has the sorted token hashes and `table` their weights."""

    LABELS: ClassVar = {TEXT_SCORE: "text score"}

    @functools.cached_property
    def _token_weights(self) -> TokenWeights:
        return TokenWeights.from_tokens(self.keys, self.table)

    def compute_from_tokens(self, text_column: TokenizedColumn) -> Array:
        return text_column.compute_scores(self._token_weights).astype(np.float32)

    def is_compatible(self, columns: Sequence[Column]) -> bool:
        is_sorted = bool((np.diff(self.keys) > 0).all())
        return is_sorted and len(self.keys) == len(self.table) and super().is_compatible(columns)


def fit_text_features(
    column_index: int, text_column: TokenizedColumn, target_gradients: TargetGradients
) -> list[FittedFeature]:
    """Return a text column's length feature, word counts, and text scores that have any weights."""
    corpus = Corpus(column_index, text_column, target_gradients)
    sources = (column_index,)
    unsupervised_features: list[TextFeature] = [TextLength(TEXT_LENGTH, sources)]
    for word in corpus.find_frequent_words():
        unsupervised_features.append(WordCount(WORD_COUNT, sources, keys=np.array([word])))
    top_outputs = np.argsort(-target_gradients.mean_abs_gradients, kind="stable")[:MAX_TEXT_SCORES]
    output_indices = sorted(top_outputs.tolist())
    text_scores = [corpus.fit_text_score(index, len(output_indices)) for index in output_indices]
    features = [
        FittedFeature(feature, feature.compute_from_tokens(text_column))
        for feature in unsupervised_features
    ]
    return features + [score for score in text_scores if len(score.derived.keys)]


class Corpus:
    """A sparse TF-IDF matrix of a sample of the training rows, on which text scores are fitted.

    Its vocabulary is the tokens that occur in at least two of the sampled rows.
    """

    def __init__(
        self, column_index: int, text_column: TokenizedColumn, target_gradients: TargetGradients
    ) -> None:
        self._column_index = column_index
        self._text_column = text_column
        self._target_gradients = target_gradients
        self._fold_ids, self._training_mask = _plan_folds(target_gradients)
        self._rows = _sample_rows(text_column, target_gradients.deduplication_weights)
        matrix, self._is_word = _build_term_matrix(text_column.take(self._rows))
        document_frequencies = np.bincount(matrix.indices, minlength=1)
        self._vocabulary = np.flatnonzero(document_frequencies > 1)
        self._document_frequencies = document_frequencies[self._vocabulary]
        self._idf = _compute_idf(self._document_frequencies, len(self._rows))
        self._matrix = matrix[:, self._vocabulary]
        self._matrix.data *= self._idf[self._matrix.indices]

    def find_frequent_words(self) -> Array:
        """Return the hashes of the words whose document frequency is closest to half the rows."""
        frequencies = self._document_frequencies
        minority_counts = np.minimum(frequencies, len(self._rows) - frequencies)
        minority_counts *= self._is_word[self._vocabulary]
        indices = np.argsort(-minority_counts, kind="stable")[:MAX_WORD_COUNT_FEATURES]
        return np.asarray(self._vocabulary[indices[minority_counts[indices] >= MIN_WORD_ROWS]])

    def fit_text_score(self, output_index: int, n_text_scores: int) -> FittedFeature:
        """Fit one output's token weights for new rows, and score the training rows out of fold.

        The column's `n_text_scores` scores get equal parts of `MAX_WEIGHTS_PER_COLUMN`.
        """
        max_weights = min(MAX_WEIGHTS_PER_SCORE, MAX_WEIGHTS_PER_COLUMN // n_text_scores)
        *fold_coefficients, final_coefficients = self._solve_ridge(output_index).T
        training_values = np.empty(len(self._fold_ids), np.float32)
        for fold, coefficients in enumerate(fold_coefficients):
            rows = np.flatnonzero(self._fold_ids == fold)
            fold_weights = TokenWeights.from_tokens(*self._prune_weights(coefficients, max_weights))
            training_values[rows] = self._text_column.take(rows).compute_scores(fold_weights)
        tokens, weights = self._prune_weights(final_coefficients, max_weights)
        feature = TextScore(TEXT_SCORE, (self._column_index,), output_index, tokens, weights)
        return FittedFeature(feature, training_values)

    def _prune_weights(self, coefficients: Array, max_weights: int) -> tuple[Array, Array]:
        """Return the tokens that contribute most to a score, and their weights including IDF."""
        importances = np.square(coefficients) * self._document_frequencies
        cutoff = 0
        if len(importances) > max_weights:
            cutoff = np.partition(importances, -max_weights)[-max_weights]
        indices = np.flatnonzero(importances > cutoff)
        weights = (coefficients[indices] * self._idf[indices]).astype(np.float32)
        weight_bits = weights.view(np.uint32) >> _DROPPED_MANTISSA_BITS << _DROPPED_MANTISSA_BITS
        return self._vocabulary[indices], weight_bits.view(np.float32)

    def _solve_ridge(self, output_index: int) -> Array:
        """Fit every fold's model and the final model together, by conjugate gradients.

        The first iterations fit the patterns that many rows share, so early stopping regularizes.
        Returns the coefficients, of shape (n_tokens, n_folds + 1), of the iteration with the
        highest out-of-fold gain, or zeros if no iteration has any gain.
        """
        matrix, rows = self._matrix, self._rows
        fold_ids = self._fold_ids[rows]
        negative_gradients, hessians = self._mask_derivatives(output_index)
        direction = residual = matrix.T @ negative_gradients
        best_coefficients = coefficients = np.zeros(residual.shape)
        out_of_fold_scores = np.zeros(len(rows))
        best_gain = 0.0
        n_iterations_no_change = 0
        for _ in range(_MAX_ITERATIONS):
            score_change = matrix @ direction
            squared_norm = np.square(residual).sum(axis=0) + 1e-300
            hessian_product = matrix.T @ (hessians * score_change) + _RIDGE_PENALTY * direction
            step = squared_norm / ((direction * hessian_product).sum(axis=0) + 1e-290)
            coefficients = coefficients + step * direction
            residual = residual - step * hessian_product
            direction = residual + np.square(residual).sum(axis=0) / squared_norm * direction
            out_of_fold_scores += step[fold_ids] * score_change[np.arange(len(rows)), fold_ids]
            gain = self._target_gradients.compute_gain(output_index, out_of_fold_scores, rows)
            if gain > _MIN_IMPROVEMENT_RATIO * best_gain:
                best_coefficients, best_gain = coefficients, gain
                n_iterations_no_change = 0
                continue
            n_iterations_no_change += 1
            if n_iterations_no_change >= _EARLY_STOPPING_ITERATIONS * (1 if best_gain else 2):
                break
        return best_coefficients

    def _mask_derivatives(self, output_index: int) -> tuple[Array, Array]:
        """Return the negative gradients and hessians that each model is fitted to.

        Both have shape (n_sampled_rows, n_folds + 1), with zeros for a model's held-out rows.
        """
        rows = self._rows
        mask = self._training_mask[self._fold_ids[rows]]
        negative_gradients = mask * -self._target_gradients.gradients[output_index, rows][:, None]
        hessians = mask * self._target_gradients.hessians[output_index, rows][:, None]
        # Center each model's targets. Their mean has the opposite sign to that of its held-out
        # fold, so fitting it would lower the out-of-fold gain and hide a weak signal.
        negative_gradients -= (
            hessians * negative_gradients.sum(axis=0) / (hessians.sum(axis=0) + 1e-100)
        )
        return negative_gradients, hessians


def _build_term_matrix(text_column: TokenizedColumn) -> tuple[Any, Array]:
    """Return a CSR matrix of length-normalized token counts, of shape (n_rows, N_TOKENS).

    Also returns a mask of the token hashes that occur as whole words, not only as stems or bigrams.
    """
    import scipy.sparse

    token_counts = text_column.stops - text_column.starts
    offsets = compute_offsets(token_counts)
    token_shifts = (text_column.starts - offsets[:-1]).repeat(token_counts)
    tokens = text_column.tokens[token_shifts + np.arange(offsets[-1])]
    # `sum_duplicates` may sort `tokens` in place, so find the words first.
    is_word = np.bincount(tokens[::TOKENS_PER_WORD], minlength=N_TOKENS) > 0
    values = text_column.length_norms.repeat(token_counts)
    matrix = scipy.sparse.csr_array((values, tokens, offsets), (len(token_counts), N_TOKENS))
    matrix.sum_duplicates()
    return matrix, is_word


def _compute_idf(document_frequencies: Array, n_rows: int) -> Array:
    """Return inverse document frequencies, scaled to a frequency-weighted root mean square of 1."""
    idf = 1 + np.log(n_rows / document_frequencies)
    if len(idf):
        idf /= np.sqrt(np.average(idf**2, weights=document_frequencies))
    return idf.astype(np.float32)


def _plan_folds(target_gradients: TargetGradients) -> tuple[Array, Array]:
    """Return each row's fold ID, and a 0/1 mask of shape (n_folds, n_folds + 1).

    `mask[fold, model]` is 1 if `model` is fitted on `fold`. Model `i` scores fold `i`, and the last
    model, which is fitted on every fold, scores new rows.
    """
    period_rows = target_gradients.period_rows
    if not period_rows:
        return target_gradients.fold_ids, 1 - np.eye(N_FOLDS, N_FOLDS + 1)
    periods_per_fold = min(_MAX_PERIODS_PER_FOLD, 1 + len(period_rows) // 8)
    fold_ids = np.empty_like(target_gradients.fold_ids)
    for period, rows in enumerate(period_rows):
        fold_ids[rows] = period // periods_per_fold
    n_folds = fold_ids.max() + 1
    return fold_ids, np.triu(np.ones((n_folds, n_folds + 1)), 1)


def _sample_rows(text_column: TokenizedColumn, deduplication_weights: Array | None) -> Array:
    """Return the sorted indices of random distinct rows with about `MAX_CORPUS_TOKENS` tokens."""
    if deduplication_weights is None:
        rows = np.arange(len(text_column.starts))
    else:
        rows = np.flatnonzero(deduplication_weights)
    rows = create_rng(0, "corpus").permutation(rows)
    cumulative_tokens = (text_column.stops - text_column.starts)[rows].cumsum()
    return np.sort(rows[: cumulative_tokens.searchsorted(MAX_CORPUS_TOKENS) + 1])
