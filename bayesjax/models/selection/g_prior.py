"""Linear regression under Zellner's g-prior, reduced to orthonormal blocks of columns."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

from bayesjax.models.selection.candidates import Candidates

# Columns are collinear if a combination of them is within their rounding errors. A column's error is this
# fraction of its largest entry, kept within these limits relative to its standard deviation.
_RELATIVE_ROUNDING = 16 * np.finfo(float).eps
_MIN_TOLERANCE, _MAX_TOLERANCE = 1e-13, 1e-4


class ReducedRegression(NamedTuple):
    """The regression with the intercept and forced columns projected out, and the response of unit length.

    The g-prior depends only on the span of a model's columns, so each candidate gets an orthonormal basis.

    Attributes:
        basis: The candidates' bases, side by side.
        widths: The number of columns of `basis` in each candidate.
        tolerances: The length of the rounding error in each column of `basis`.
        residual: The response minus its projection on the forced columns.
        forced_fit: The response on an orthonormal basis of the forced columns.
        to_columns: Maps coefficients on `basis` to coefficients on the columns of X.
        forced_to_columns: The same for the basis of the forced columns.
    """

    basis: np.ndarray
    widths: np.ndarray
    tolerances: np.ndarray
    residual: np.ndarray
    forced_fit: np.ndarray
    to_columns: sparse.csr_array
    forced_to_columns: np.ndarray
    column_means: np.ndarray
    response_mean: float
    response_length: np.ndarray
    g: float

    @property
    def shrinkage(self) -> float:
        """The posterior mean of a coefficient over its least-squares estimate."""
        return self.g / (1 + self.g)

    @property
    def owners(self) -> np.ndarray:
        """The candidate of each column of `basis`."""
        return np.repeat(np.arange(len(self.widths)), self.widths)

    @property
    def max_width(self) -> int:
        """The most columns of `basis` that leave the residual a degree of freedom."""
        return len(self.residual) - 2 - len(self.forced_fit)

    def compute_log_bayes_factor(self, unexplained: np.ndarray, width: np.ndarray | int) -> np.ndarray:
        """Compare a model of `width` columns and 1 - R^2 = `unexplained` with the intercept-only model."""
        degrees_of_freedom = len(self.residual) - 1
        log_numerator = (degrees_of_freedom - len(self.forced_fit) - width) * np.log1p(self.g)
        return (log_numerator - degrees_of_freedom * np.log1p(self.g * np.maximum(unexplained, 0))) / 2

    def convert_coefficients(self, on_forced: np.ndarray, on_basis: np.ndarray) -> np.ndarray:
        """Convert coefficients on the bases to the units of X and y."""
        return self.response_length * (on_forced @ self.forced_to_columns + on_basis @ self.to_columns)

    def sample_parameters(self, generator: np.random.Generator, models: np.ndarray) -> dict[str, np.ndarray]:
        """Draw the parameters from their posterior once for each row of `models`."""
        row_count, shrinkage = len(self.residual), self.shrinkage
        on_basis = np.zeros((len(models), self.basis.shape[1]))
        sigma = generator.chisquare(row_count - 1, len(models)) ** -0.5
        rows_by_model: dict[bytes, list[int]] = {}
        for row, model in enumerate(models):
            rows_by_model.setdefault(model.tobytes(), []).append(row)
        for rows in rows_by_model.values():
            columns = np.flatnonzero(np.repeat(models[rows[0]], self.widths))
            factor = np.linalg.qr(np.column_stack([self.basis[:, columns], self.residual]), mode="r")
            inverse_factor, fit, unexplained = (
                np.linalg.inv(factor[:-1, :-1]).T,
                factor[:-1, -1],
                factor[-1, -1] ** 2,
            )
            sigma[rows] *= np.sqrt(1 / (1 + self.g) + shrinkage * unexplained)
            noise = sigma[rows, None] * generator.standard_normal((len(rows), len(columns)))
            on_basis[np.ix_(np.array(rows), columns)] = (
                shrinkage * fit + np.sqrt(shrinkage) * noise
            ) @ inverse_factor
        noise = sigma[:, None] * generator.standard_normal((len(models), len(self.forced_fit)))
        beta = self.convert_coefficients(shrinkage * self.forced_fit + np.sqrt(shrinkage) * noise, on_basis)
        sigma *= self.response_length
        centred_intercept = generator.normal(self.response_mean, sigma / np.sqrt(row_count))
        return {"intercept": centred_intercept - beta @ self.column_means, "beta": beta, "sigma": sigma}


def reduce_regression(X: np.ndarray, y: np.ndarray, candidates: Candidates, g: float) -> ReducedRegression:
    """Centre and scale the data, and project out what every model contains."""
    if np.ptp(y) == 0:
        raise ValueError("y is constant; it needs at least two distinct values")
    columns, lengths = normalize_columns(X)
    response, response_length = normalize_columns(y)

    tolerances = estimate_tolerances(X, lengths)

    forced = list(candidates.forced)
    forced_basis, rotation, _ = _orthonormalize_block(columns[:, forced], tolerances[forced])
    if len(y) < forced_basis.shape[1] + 3:
        raise ValueError(f"X needs at least {forced_basis.shape[1] + 3} rows to select from; got {len(y)}")
    forced_to_columns = np.zeros((rotation.shape[1], X.shape[1]))
    forced_to_columns[:, forced] = rotation.T / lengths[forced]
    forced_projections = forced_basis.T @ columns
    if forced:
        columns -= forced_basis @ forced_projections
        tolerances = np.sqrt(tolerances**2 + tolerances[forced] ** 2 @ (rotation @ forced_projections) ** 2)

    blocks = [
        _orthonormalize_block(columns[:, group], tolerances[group]) for group in map(list, candidates.groups)
    ]
    # A candidate inside the span of the forced columns keeps one zero column, which no model can include.
    blocks = [
        block
        if block.basis.size
        else _Block(np.zeros((len(y), 1)), np.zeros((len(block.transform), 1)), np.ones(1))
        for block in blocks
    ]
    widths = np.array([block.basis.shape[1] for block in blocks])
    source_columns = [
        group for group, width in zip(candidates.groups, widths, strict=True) for _ in range(width)
    ]
    entries = np.concatenate([block.transform.T.ravel() for block in blocks])
    starts = np.cumsum([0, *map(len, source_columns)])
    group_transform = sparse.csr_array(
        (entries, np.concatenate(source_columns), starts), (len(source_columns), X.shape[1])
    )
    to_columns = sparse.csr_array(group_transform * (1 / lengths))
    if forced:
        to_columns -= sparse.csr_array(group_transform @ forced_projections.T) @ sparse.csr_array(
            forced_to_columns
        )
    fit = response @ forced_basis
    return ReducedRegression(
        np.vstack([block.basis.T for block in blocks]).T,
        widths,
        np.concatenate([block.tolerances for block in blocks]),
        response - forced_basis @ fit,
        fit,
        to_columns,
        forced_to_columns,
        X.mean(0),
        y.mean(),
        response_length,
        g,
    )


def normalize_columns(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return centred columns of unit length, and their former lengths. A constant column becomes zero."""
    shifted = values - values[0]  # Leaves a constant column exactly zero.
    centred = shifted - shifted.mean(0)
    # A power of two keeps the squares in range, with no rounding.
    scale = np.ldexp(1.0, np.frexp(np.max(np.abs(centred), 0))[1])
    length = scale * np.linalg.norm(centred / scale, axis=0)
    length = np.where(length > 0, length, 1)[()]
    return centred / length, length


def estimate_tolerances(X: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Estimate the rounding error of each column of `X`, relative to its centred length."""
    magnitudes = np.max(np.abs(X), 0) / lengths * np.sqrt(len(X))
    return np.clip(_RELATIVE_ROUNDING * magnitudes, _MIN_TOLERANCE, _MAX_TOLERANCE)


class _Block(NamedTuple):
    """An orthonormal `basis` equal to some columns times `transform`, and each vector's rounding error."""

    basis: np.ndarray
    transform: np.ndarray
    tolerances: np.ndarray


def _orthonormalize_block(columns: np.ndarray, tolerances: np.ndarray) -> _Block:
    """Return a basis of `columns`, without the directions within their rounding errors `tolerances`."""
    if columns.shape[1] == 1 and (length := np.linalg.norm(columns)) > tolerances[0]:
        return _Block(columns / length, np.full((1, 1), 1 / length), tolerances / length)
    basis, triangle = np.linalg.qr(columns)
    left, singular_values, right = np.linalg.svd(triangle / tolerances, full_matrices=False)
    is_retained = singular_values > 1
    transform = right[is_retained].T / singular_values[is_retained] / tolerances[:, None]
    return _Block(basis @ left[:, is_retained], transform, 1 / singular_values[is_retained])
