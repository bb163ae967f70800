"""Interaction features of numeric columns, which replace the many splits of an oblique boundary."""

import itertools
from collections.abc import Container, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gbdt_fast.dataset.column import CATEGORY, DATE, Column
from gbdt_fast.dataset.derived_features import BatchTransform, DerivedFeature
from gbdt_fast.engine.arrays import Array, ceil_div, compute_offsets
from gbdt_fast.engine.binning.feature_matrix import ColumnViews, Matrix, load_float, view_columns
from gbdt_fast.engine.jit.compiler import inline, task
from gbdt_fast.engine.jit.numerics import clip
from gbdt_fast.engine.parallel.scheduler import run_tasks

# The values of `InteractionFeature.kind`, which model files store.
DIFFERENCE = "difference"
RATIO = "ratio"
PRODUCT = "product"
PROJECTION = "projection"
KINDS = (DIFFERENCE, RATIO, PRODUCT, PROJECTION)

MAX_Z_SCORE = 3.0
"""A projection clips each standardized input to this many standard deviations from the mean."""

# The kernel identifies a kind by its index in `KINDS`.
_DIFFERENCE_CODE = KINDS.index(DIFFERENCE)
_RATIO_CODE = KINDS.index(RATIO)
_PRODUCT_CODE = KINDS.index(PRODUCT)
_PROJECTION_CODE = KINDS.index(PROJECTION)

_BLOCK_ROWS = 1024
_MAX_PRINCIPAL_COMPONENTS = 4
_MAX_RIDGE_PROJECTIONS = 8
_RIDGE_PENALTY = 10.0
_MIN_PROJECTION_WEIGHT = 0.1
"""A projection drops the columns whose weight is below this fraction of its largest weight."""


class InteractionFeature(DerivedFeature):
    """The difference, ratio or product of two columns, or a projection of standardized columns.

    `table` has a (mean, inverse standard deviation, weight) triple per source, which only a
    projection needs to compute its values. A projection imputes a missing input with the mean. The
    other kinds are missing if an input is missing, or if the denominator of a ratio is 0.
    """

    LABELS: ClassVar = {kind: kind for kind in KINDS}

    @property
    def label(self) -> str:
        if self.kind != PROJECTION:
            return self.kind
        return "projection by " + ", ".join(f"{weight:.2g}" for weight in self._weights)

    @property
    def source_fractions(self) -> Array:
        magnitudes = np.abs(self._weights, dtype=np.float64)
        return np.asarray(magnitudes / magnitudes.sum())

    @property
    def _weights(self) -> Array:
        return self.table[2::3]

    def compute_values(self, columns: Sequence[Column], values: Sequence[Array]) -> Array:
        values_by_column = dict(zip(self.sources, values, strict=True))
        return np.asarray(InteractionTransformer([self]).transform(values_by_column)[0])

    @classmethod
    def create_batch_transform(cls, features: Sequence[DerivedFeature]) -> BatchTransform:
        return InteractionTransformer(features).transform

    def is_compatible(self, columns: Sequence[Column]) -> bool:
        if self.kind != PROJECTION and len(columns) != 2:
            return False
        if any(column.kind == CATEGORY for column in columns):
            return False
        if len(self.table) != 3 * len(columns):
            return False
        return bool(np.isfinite(self.table).all() and self._weights.any())

    def to_onnx(self, columns: Sequence[Column], values: Sequence[Any]) -> Any:
        if self.kind == PROJECTION:
            return self._build_onnx_projection(values)
        left, right = values
        if self.kind == RATIO:
            is_undefined = right.apply_operator("Equal", 0.0)
            return left.graph.add_node("Where", is_undefined, np.nan, left / right)
        return left - right if self.kind == DIFFERENCE else left * right

    def _build_onnx_projection(self, values: Sequence[Any]) -> Any:
        terms = []
        parameters = self.table.reshape(-1, 3).tolist()
        for tensor, (mean, inverse_std, weight) in zip(values, parameters, strict=True):
            is_missing = tensor.apply_operator("IsNaN")
            z_score = (tensor - mean) * inverse_std
            clipped = z_score.apply_operator("Clip", -MAX_Z_SCORE, MAX_Z_SCORE)
            terms.append(tensor.graph.add_node("Where", is_missing, 0.0, clipped * weight))
        return sum(terms[1:], terms[0])

    def describe_export_error(self, columns: Sequence[Column]) -> str:
        return "interaction features: train with `combinations`=False"


class _PackedInteractions(NamedTuple):
    """Interaction features as flat arrays for the kernel. A term is one source of one feature."""

    kind_codes: Array
    term_offsets: Array
    """Feature `i` has the terms `term_offsets[i]:term_offsets[i + 1]`."""
    term_columns: Array
    """Each term's index in the job's `ColumnViews`."""
    term_parameters: Array
    """Shape (n_terms, 3): the triples of `InteractionFeature.table`."""


class InteractionTransformer:
    """Computes a list of interaction features in one pass over the rows."""

    def __init__(self, features: Sequence[DerivedFeature]) -> None:
        term_sources = [source for feature in features for source in feature.sources]
        self._sources, term_columns = np.unique(term_sources, return_inverse=True)
        parameters = np.concatenate([feature.table for feature in features], dtype=np.float64)
        self._interactions = _PackedInteractions(
            kind_codes=np.array([KINDS.index(feature.kind) for feature in features]),
            term_offsets=compute_offsets([len(feature.sources) for feature in features]),
            term_columns=term_columns,
            term_parameters=parameters.reshape(-1, 3),
        )

    def transform(self, values: Matrix | Mapping[int, Array], n_threads: int = 1) -> Array:
        """Return the feature values, of shape (n_features, n_rows).

        `values` is a matrix of all the columns, or maps each source's index to its values.
        """
        if isinstance(values, Mapping):
            values = [values.get(index) for index in range(self._sources[-1] + 1)]
        columns = view_columns(values, self._sources)
        out = np.empty((len(self._interactions.kind_codes), columns.n_rows))
        job = (columns, self._interactions, out)
        run_tasks(_compute_interaction_block, job, ceil_div(columns.n_rows, _BLOCK_ROWS), n_threads)
        return out


@task
def _compute_interaction_block(
    job: tuple[ColumnViews, _PackedInteractions, Array], block: int, _worker: int
) -> None:
    columns, interactions, feature_values = job
    for feature, kind_code in enumerate(interactions.kind_codes):
        out = feature_values[feature, block * _BLOCK_ROWS : (block + 1) * _BLOCK_ROWS]
        first_term = interactions.term_offsets[feature]
        for term in range(first_term, interactions.term_offsets[feature + 1]):
            column = interactions.term_columns[term]
            mean, inverse_std, weight = interactions.term_parameters[term]
            stride, item_size = columns.strides[column], columns.item_sizes[column]
            address = columns.addresses[column] + block * _BLOCK_ROWS * stride
            for row in range(len(out)):
                value = load_float(address + row * stride, item_size)
                if kind_code == _PROJECTION_CODE:
                    z_score = clip((value - mean) * inverse_std, -MAX_Z_SCORE, MAX_Z_SCORE)
                    value = 0.0 if np.isnan(value) else z_score * weight
                out[row] = (
                    value if term == first_term else _combine_terms(kind_code, out[row], value)
                )


@inline
def _combine_terms(kind_code: int, left: float, right: float) -> float:
    if kind_code == _RATIO_CODE:
        return left / right if right != 0 else np.nan
    if kind_code == _PRODUCT_CODE:
        return left * right
    return left - right if kind_code == _DIFFERENCE_CODE else left + right


class InteractionGenerator:
    """Generates candidate interaction features.

    `values` maps the index of each numeric or date column to its values, most important first.
    """

    def __init__(self, columns: Sequence[Column], values: Mapping[int, Array]) -> None:
        self._values = values
        self._date_columns: list[int] = []
        self._standardizations: dict[int, tuple[float, float]] = {}
        for index, column_values in values.items():
            if columns[index].kind == DATE:
                self._date_columns.append(index)
            elif standardization := _fit_standardization(column_values):
                self._standardizations[index] = standardization

    def generate_pairs(
        self, eligible_columns: Container[int], max_columns: int
    ) -> list[InteractionFeature]:
        """Return the differences of the top dates, and every kind for each pair of top numbers.

        Each of the two sets has at most `max_columns` columns. `eligible_columns` restricts the
        numeric ones.
        """
        features = [
            self._create_feature(DIFFERENCE, pair, (1, 1))
            for pair in itertools.combinations(self._date_columns[:max_columns], 2)
        ]
        numeric_columns = [index for index in self._standardizations if index in eligible_columns]
        for pair in itertools.combinations(numeric_columns[:max_columns], 2):
            for kind in (DIFFERENCE, RATIO, PRODUCT):
                features.append(self._create_feature(kind, pair, (1, 1)))
            for sign in (1, -1):
                features.append(self._create_feature(PROJECTION, pair, (1, sign)))
        return features

    def generate_projections(self, max_columns: int, gradients: Array) -> list[InteractionFeature]:
        """Return projections of the top `max_columns` numeric columns.

        They are the ridge regressions of the best-explained outputs of `gradients`, which has
        shape (n_outputs, n_rows), followed by the leading principal components.
        """
        sources = list(self._standardizations)[:max_columns]
        if len(sources) < 3:
            return []
        features = []
        for direction in self._fit_directions(sources, gradients):
            # Round, so that the solver's last bits, which vary by CPU, do not change the model.
            largest_weight = direction[np.abs(direction).round(9).argmax()]
            weights = np.round(direction / (largest_weight or 1), 2)
            kept_indices = np.flatnonzero(np.abs(weights) >= _MIN_PROJECTION_WEIGHT)
            if len(kept_indices) > 1:
                kept_sources = [sources[index] for index in kept_indices]
                features.append(
                    self._create_feature(PROJECTION, kept_sources, weights[kept_indices])
                )
        return features

    def _fit_directions(self, sources: list[int], gradients: Array) -> list[Array]:
        """Return ridge coefficients and principal components of the standardized `sources`."""
        standardizers = [self._create_feature(PROJECTION, [source], [1]) for source in sources]
        z_scores = InteractionTransformer(standardizers).transform(self._values)
        # `einsum` avoids BLAS, whose spinning threads would compete with the engine's.
        gram = np.einsum("ar,br->ab", z_scores, z_scores)
        cross_products = np.einsum("ar,br->ab", z_scores, gradients)
        coefficients = np.linalg.solve(gram + _RIDGE_PENALTY * np.eye(len(gram)), cross_products).T
        gains = (coefficients * cross_products.T).sum(axis=1)
        best_outputs = np.argsort(-gains, kind="stable")[:_MAX_RIDGE_PROJECTIONS]
        components = np.linalg.eigh(gram).eigenvectors.T[::-1][:_MAX_PRINCIPAL_COMPONENTS]
        return [*coefficients[best_outputs], *components]

    def _create_feature(
        self, kind: str, sources: Sequence[int], weights: Any
    ) -> InteractionFeature:
        standardizations = [
            self._standardizations[source] if kind == PROJECTION else (0, 1) for source in sources
        ]
        table = np.column_stack([standardizations, weights]).astype(np.float32).ravel()
        return InteractionFeature(kind, tuple(sources), table=table)


def _fit_standardization(values: Array) -> tuple[float, float] | None:
    """Return the mean and inverse standard deviation of the finite values, as float32.

    Returns None if the column is empty or constant, or if float32 cannot represent the result.
    """
    finite_values = values[np.isfinite(values)].astype(np.float64)
    if not len(finite_values):
        return None
    with np.errstate(all="ignore"):
        parameters = np.array([finite_values.mean(), 1 / finite_values.std()], np.float32)
    mean, inverse_std = parameters
    return (mean, inverse_std) if np.isfinite(parameters).all() and inverse_std else None
