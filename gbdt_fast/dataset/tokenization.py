"""Convert free text to hashed tokens, and distinguish it from identifiers and codes.

Each word gives three tokens: the word, its prefix as a stem, and its bigram with the previous word.
In scripts that do not use spaces, each character is a word, and the bigrams capture longer words.
"""

import collections
import functools
import heapq
import re
import struct
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from gbdt_fast.engine.arrays import Array, compute_offsets
from gbdt_fast.engine.jit.compiler import entry_point
from gbdt_fast.io.column_names import normalize_text
from gbdt_fast.io.column_values import DictionaryArray, to_canonical_string

TOKEN_BITS = 20
N_TOKENS = 1 << TOKEN_BITS
"""The size of the hash space."""
TOKENS_PER_WORD = 3

_STEM_LENGTH = 4
_WORD_AND_STEM_HASHES = struct.Struct("=II")
_HASH_MULTIPLIER = np.uint32(0x9E3779B1)
"""The multiplier of Fibonacci hashing: a prime near 2**32 divided by the golden ratio."""

_UNSPACED_SCRIPTS = (
    r"\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
)
_WORD_PATTERN = (
    # One character of a script without spaces, with its combining marks.
    rf"[{_UNSPACED_SCRIPTS}]\p{{M}}*"
    # A run of letters and digits of any other script.
    rf"|[\p{{L}}\p{{N}}--[{_UNSPACED_SCRIPTS}]][\p{{L}}\p{{M}}\p{{N}}--[{_UNSPACED_SCRIPTS}]]*"
    # An emoji, another symbol, or an exclamation or question mark.
    r"|[\p{Extended_Pictographic}\p{So}!?]"
)
_MULTIPLE_WORDS_PATTERN = re.compile(r"[\s,;|]|[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")
"""Matches a word separator, or a character of a script that does not use separators."""

# Parameters of free-text detection. A shared word is one that occurs in several sampled strings.
_SAMPLE_SIZE = 1000
_MIN_ASCII_WORD_LENGTH = 3
_MIN_SHARED_WORDS = 5
_MIN_SHARED_WORDS_PER_STRING = 0.5
_MAX_DOCUMENT_FREQUENCY = 0.95
"""A word in at least this fraction of the strings is part of a template, not a shared word."""


class TokenizedColumn(NamedTuple):
    """A free-text column. Row `i` has the tokens `tokens[starts[i]:stops[i]]`.

    Rows of a batch that have the same text share one range of `tokens`.
    """

    tokens: Array
    starts: Array
    stops: Array
    lengths: Array
    """The length of each row's text in characters, or NaN if it is missing."""
    checksums: Array
    """The CRC-32 of each row's text, or 0 if it is missing."""

    @classmethod
    def from_strings(cls, strings: DictionaryArray) -> Self:
        """Split each of `strings` into words, and hash their tokens."""
        texts = list(map(to_canonical_string, strings.dictionary))
        hash_words = functools.cache(_hash_words)  # Most whitespace-delimited substrings recur.
        packed = [b"".join(map(hash_words, _normalize_document(text).split())) for text in texts]
        words, stems = np.frombuffer(b"".join(packed), np.uint32).reshape(-1, 2).T
        offsets = compute_offsets(list(map(len, packed))) // _WORD_AND_STEM_HASHES.size
        previous_words = np.roll(words, 1)
        previous_words[offsets[offsets < len(words)]] = 0  # A bigram does not span two texts.
        bigrams = (previous_words + np.uint32(1)) * _HASH_MULTIPLIER + words
        hashes = np.column_stack([words, stems, bigrams]) * _HASH_MULTIPLIER
        offsets *= TOKENS_PER_WORD
        return cls(
            (hashes >> (32 - TOKEN_BITS)).ravel(),
            strings.decode(offsets[:-1], 0),
            strings.decode(offsets[1:], 0),
            strings.decode(np.fromiter(map(len, texts), np.float32), np.float32("nan")),
            strings.decode(np.fromiter(map(_compute_checksum, texts), np.uint32), np.uint32(0)),
        )

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        """Concatenate the `batches` of one column."""
        tokens, starts, stops, lengths, checksums = map(np.concatenate, zip(*batches, strict=True))
        batch_offsets = compute_offsets([len(batch.tokens) for batch in batches])[:-1]
        row_offsets = batch_offsets.repeat([len(batch.starts) for batch in batches])
        return cls(tokens, starts + row_offsets, stops + row_offsets, lengths, checksums)

    def take(self, rows: Array) -> Self:
        """Select `rows`, without copying `tokens`."""
        return type(self)(
            self.tokens,
            self.starts[rows],
            self.stops[rows],
            self.lengths[rows],
            self.checksums[rows],
        )

    @property
    def length_norms(self) -> Array:
        """Each row's `1 / sqrt(token count)`, so that long texts do not outweigh short ones."""
        return np.asarray(1 / np.sqrt(np.maximum(self.stops - self.starts, 1)))

    @property
    def n_words(self) -> Array:
        """The number of words in each row."""
        return np.asarray((self.stops - self.starts) // TOKENS_PER_WORD)

    def compute_scores(self, weights: TokenWeights) -> Array:
        """Return the sum of the `weights` of each row's tokens, multiplied by `length_norms`."""
        totals = np.empty(len(self.starts))
        _sum_token_weights(self.tokens, self.starts, self.stops, weights, totals)
        return np.asarray(totals * self.length_norms)

    def count_word(self, word_token: int) -> Array:
        """Return the number of occurrences in each row of the word that hashes to `word_token`."""
        counts = np.empty(len(self.starts), np.float32)
        _count_word(self.tokens, self.starts, self.stops, word_token, counts)
        return counts


class TokenWeights(NamedTuple):
    """A sparse map from tokens to weights.

    Tokens are uniformly distributed hashes, so they are bucketed by their top bits, with less than
    one token per bucket on average.
    """

    tokens: Array
    values: Array
    starts: Array
    """The index in `tokens` at which each bucket starts, followed by `len(tokens)`."""
    shift: int
    """The bucket of a token is `token >> shift`."""

    @classmethod
    def from_tokens(cls, tokens: Array, values: Array) -> Self:
        """Index `tokens`, which must be in ascending order, and their weights `values`."""
        shift = max(TOKEN_BITS - len(tokens).bit_length() - 1, 0)
        starts = tokens.searchsorted(np.arange(0, N_TOKENS + 1, 1 << shift)).astype(np.uint32)
        return cls(tokens.astype(np.uint32), values.astype(np.float32), starts, shift)


@entry_point
def _sum_token_weights(
    tokens: Array, starts: Array, stops: Array, weights: TokenWeights, totals: Array
) -> None:
    for row in range(len(totals)):
        total = 0.0
        for token in tokens[starts[row] : stops[row]]:
            bucket = token >> weights.shift
            for index in range(weights.starts[bucket], weights.starts[bucket + 1]):
                total += weights.values[index] if weights.tokens[index] == token else 0.0
        totals[row] = total


@entry_point
def _count_word(tokens: Array, starts: Array, stops: Array, word_token: int, counts: Array) -> None:
    for row in range(len(counts)):
        count = 0
        for index in range(starts[row], stops[row], TOKENS_PER_WORD):
            count += tokens[index] == word_token
        counts[row] = count


def _compute_checksum(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _normalize_document(text: str) -> str:
    """Normalize `text`, and remove soft hyphens and the dot left by case-folding a Turkish İ."""
    text = normalize_text(text).replace("\N{SOFT HYPHEN}", "")
    return text.replace("i\N{COMBINING DOT ABOVE}", "i")


@functools.cache
def _get_word_splitter() -> Callable[[str], list[str]]:
    import regex  # Unlike `re`, it supports Unicode script properties.

    return regex.compile(_WORD_PATTERN, regex.V1).findall


def _hash_words(text: str) -> bytes:
    """Return the packed word and stem hashes of each word in `text`."""
    return b"".join(
        _WORD_AND_STEM_HASHES.pack(
            _compute_checksum(word), _compute_checksum(f"{word[:_STEM_LENGTH]}-")
        )
        for word in _get_word_splitter()(text)
    )


def sample_distinct_strings(values: Iterable[Any]) -> list[str]:
    """Return the distinct strings among `values` that have the lowest checksums.

    The sample is mergeable: sampling several samples gives the sample of all their `values`.
    """
    texts = {value for value in values if isinstance(value, str)}
    return heapq.nsmallest(_SAMPLE_SIZE, texts, key=lambda text: (_compute_checksum(text), text))


def is_free_text(sample: list[str]) -> bool:
    """Return whether the distinct strings in `sample` share a vocabulary, unlike IDs and paths."""
    if sum(map(bool, map(_MULTIPLE_WORDS_PATTERN.search, sample))) <= len(sample) / 2:
        return False
    documents = [_get_word_splitter()(_normalize_document(text)) for text in sample]
    document_counts = collections.Counter(
        word
        for words in documents
        for word in set(words)
        if not word.isascii() or (word.isalpha() and len(word) >= _MIN_ASCII_WORD_LENGTH)
    )
    max_count = _MAX_DOCUMENT_FREQUENCY * len(sample)
    shared_counts = [count for count in document_counts.values() if 1 < count < max_count]
    return (
        len(shared_counts) >= _MIN_SHARED_WORDS
        and sum(map(len, documents)) >= 2 * len(sample)
        and sum(shared_counts) >= _MIN_SHARED_WORDS_PER_STRING * len(sample)
    )
