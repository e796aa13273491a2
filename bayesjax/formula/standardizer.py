"""The linear map from a design's coefficients to coordinates in which their prior is independent.

A categorical factor is recoded with orthogonal sum-to-zero contrasts of equal length. Permuting its levels
then rotates the coordinates of each term, which leaves a spherical normal prior unchanged.

Reference: Rouder, Morey, Speckman and Province (2012), Default Bayes factors for ANOVA designs, Journal of
Mathematical Psychology 56.
"""

import functools
import itertools
import math
from collections.abc import Collection
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from scipy.linalg import helmert

from bayesjax.formula.design import Block, Design
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import NumericArray, Real

# A product of basis columns, each given by its component's name and its index; the empty set is the constant.
type Monomial = frozenset[tuple[str, int]]


@frozen
class Standardizer:
    """The bijection from standardised coordinates to the coefficients of the columns as given.

    Attributes:
        column_means: Zero for the intercept, and for all columns if there is none or `matrix` is set.
        scale: The size of each coordinate that changes the linear predictor by one unit of the family.
        matrix: Maps coefficients to unscaled coordinates; None where subtracting `column_means` does that.
        inverse: The inverse of `matrix`.
        log_det: The log absolute determinant of `matrix`.
    """

    column_means: NumericArray
    scale: NumericArray
    matrix: NumericArray | None = None
    inverse: NumericArray | None = None
    log_det: Real = 0.0

    def compute_coordinates(self, beta: NumericArray) -> NumericArray:
        """Return the unscaled coordinates of `beta`."""
        if self.matrix is not None:
            return beta @ self.matrix.T
        return beta + (beta @ self.column_means)[..., None] * (np.arange(len(self.column_means)) == 0)

    def compute_beta(self, coordinates: NumericArray) -> NumericArray:
        """The inverse of `compute_coordinates`."""
        if self.inverse is not None:
            return coordinates @ self.inverse.T
        return 2 * coordinates - self.compute_coordinates(coordinates)

    def recode_columns(self, X: NumericArray) -> NumericArray:
        """Return the columns that multiply the unscaled coordinates."""
        return X - self.column_means if self.inverse is None else X @ self.inverse

    def __call__(self, free: NumericArray) -> NumericArray:
        return self.compute_beta(free * self.scale)

    def inv(self, beta: NumericArray) -> NumericArray:
        """The inverse of the call."""
        return self.compute_coordinates(beta) / self.scale

    def log_abs_det_jacobian(self, free: Array, beta: Array) -> Array:
        """A term for each coefficient."""
        return jnp.broadcast_to(jnp.log(self.scale) - self.log_det / len(self.scale), free.shape)


class _Basis(NamedTuple):
    """Coordinates ``matrix @ beta``, the scale of each one's column, and which one is the constant's."""

    matrix: np.ndarray
    column_scales: np.ndarray
    constant_index: int | None


def build_standardizer(
    design: Design, unit: float, explicit_indices: Collection[int] = ()
) -> tuple[Standardizer, np.ndarray]:
    """Return the standardizer, and a mask of the coordinates that carry the response's location.

    Args:
        design: The design.
        unit: The scale of the linear predictor.
        explicit_indices: The columns with an explicit prior. Their blocks are not recoded.
    """
    X, column_count = design.training_matrix, len(design.columns)
    is_location = (np.arange(column_count) == 0) & design.has_intercept
    column_means = X.mean(0) * design.has_intercept * ~is_location
    column_scales = _compute_column_scales(X, design.has_intercept)
    components = [component for block in design.blocks for component in block.components]
    if all(len(block.components) < 2 for block in design.blocks) and not any(
        component.is_categorical for component in components
    ):
        return Standardizer(column_means, unit / column_scales), is_location

    basis, identity = _build_basis(design), np.eye(column_count)
    matrix, basis_scales = basis.matrix, basis.column_scales
    if basis.constant_index is not None:
        matrix[basis.constant_index] = X.mean(0)
        is_location = np.arange(column_count) == basis.constant_index
    for block in design.blocks:
        is_intercept = design.has_intercept and block.indices == [0]
        if not is_intercept and not set(block.indices).isdisjoint(explicit_indices):
            matrix[block.indices], basis_scales[block.indices] = (
                identity[block.indices],
                column_scales[block.indices],
            )
            is_location[block.indices] = is_location[block.indices].any()
    if np.allclose(matrix, identity + np.outer(identity[0], column_means), rtol=1e-14, atol=0):
        return Standardizer(column_means, unit / basis_scales), is_location
    inverse, log_det = np.linalg.inv(matrix), np.linalg.slogdet(matrix)[1]
    return Standardizer(np.zeros(column_count), unit / basis_scales, matrix, inverse, log_det), is_location


def _compute_column_scales(X: np.ndarray, is_centered: bool) -> np.ndarray:
    """The root mean square of each column, about its mean if `is_centered`; half the range of two values."""
    low, high = X.min(0), X.max(0)
    # A rare dummy has a small sd, but no larger an effect than a common one.
    is_binary = _find_binary_columns(X) & (is_centered | (low * high <= 0))
    column_scales = np.where(
        is_binary, (high - low) / 2, np.sqrt(np.mean((X - X.mean(0) * is_centered) ** 2, 0))
    )
    column_scales = np.where(low == high, np.abs(high), column_scales)
    return np.where(column_scales > 0, column_scales, 1)


def _find_binary_columns(X: np.ndarray) -> np.ndarray:
    low, high = X.min(0), X.max(0)
    return ((low == X) | (high == X)).all(0) & (low < high)


def _build_basis(design: Design) -> _Basis:
    """Write the columns in terms of monomials, then center numeric columns that interact with factors."""
    X, column_count = design.training_matrix, len(design.columns)
    expansion, column_scales = np.eye(column_count), np.ones(column_count)
    index_of: dict[Monomial, int] = {}
    irregular_indices = []
    for block in design.blocks:
        monomials, coefficients = _expand_block(block)
        if design.has_intercept and block.indices == [0]:
            monomials = [frozenset()]
        new_monomials = [monomial for monomial in monomials if monomial not in index_of]
        if len(new_monomials) != len(block.indices):
            # The block repeats or lacks a lower-order term, as with C(g, spans_intercept=False).
            irregular_indices += block.indices
        elif block.indices:
            index_of.update(zip(new_monomials, block.indices, strict=True))
            expansion[np.ix_([index_of[monomial] for monomial in monomials], block.indices)] = coefficients
    constant_index = index_of.get(frozenset())
    column_scales[irregular_indices] = _compute_column_scales(
        X[:, irregular_indices], constant_index is not None
    )

    numeric_columns = {
        (component.name, index): column
        for block in design.blocks
        for component in block.components
        if not component.is_categorical
        for index, column in enumerate(component.values.T)
    }
    binary_keys = {key for key, column in numeric_columns.items() if _find_binary_columns(column)}
    centering = np.eye(column_count)
    for monomial, index in index_of.items():
        numeric_keys = monomial & numeric_columns.keys()
        # Centering a column adds lower-order monomials, so it needs them to be in the model.
        centered_keys = {key for key in numeric_keys if monomial - {key} in index_of}
        if not all(monomial - subset in index_of for subset in _list_subsets(centered_keys)):
            centered_keys = set()
        if numeric_keys == monomial and (len(monomial) < 2 or not centered_keys & binary_keys):
            product = math.prod((numeric_columns[key] for key in monomial), start=np.ones(len(X)))
            column_scales[index] = _compute_column_scales(product, constant_index is not None)
            continue
        # A difference between two levels gets a scale of 1/2, like a column of zeros and ones.
        column_scales[index], centers = 0.5, {}
        for key in numeric_keys:
            column, is_centered = numeric_columns[key], key in centered_keys
            is_factor = is_centered and key in binary_keys
            centers[key] = (column.min() + column.max()) / 2 if is_factor else column.mean() * is_centered
            column_scale = np.ptp(column) if is_factor else np.sqrt(np.mean((column - centers[key]) ** 2))
            column_scales[index] *= column_scale if np.ptp(column) > 0 else abs(column[0]) or 1
        for subset in _list_subsets(centered_keys):
            centering[index_of[monomial - subset], index] = math.prod(-centers[key] for key in subset)
    return _Basis(np.linalg.solve(centering, expansion), column_scales, constant_index)


def _expand_block(block: Block) -> tuple[list[Monomial], np.ndarray]:
    """Return monomials, and the coefficient of each in each column of the block."""
    factors, matrices = [], []
    for name, values, is_categorical in reversed(block.components):
        if is_categorical:
            # With contrasts of squared length 1/2, any difference of two levels has unit variance.
            contrasts = -helmert(len(values)) / np.sqrt(2)
            factors.append([(), *(((name, index),) for index in range(len(contrasts)))])
            matrices.append(np.vstack([values.mean(0), 2 * contrasts @ values]))
        else:
            factors.append([((name, index),) for index in range(values.shape[1])])
            matrices.append(np.eye(values.shape[1]))
    monomials = [frozenset(itertools.chain(*keys)) for keys in itertools.product(*factors)]
    return monomials, functools.reduce(np.kron, matrices, np.full((1, 1), float(block.multiplier)))


def _list_subsets(keys: Collection[tuple[str, int]]) -> list[Monomial]:
    return [
        frozenset(subset) for size in range(len(keys) + 1) for subset in itertools.combinations(keys, size)
    ]
