"""Sets of nearly dependent columns.

Their small residual direction can explain the response although no proper subset of them does, as the start
and end of an event explain its duration. A sampler that changes one candidate at a time can miss such a set.
"""

from typing import NamedTuple

import numpy as np

# The largest squared length of a unit column's residual at which it counts as nearly dependent.
_MAX_RESIDUAL_SQUARE = 0.05
_RIDGE = 1e-11
_MAX_INVERTED_COLUMNS = 2000
_MAX_COMPARED_COLUMNS = 12_000
_NEIGHBOR_COUNT, _MAX_SET_SIZE = 8, 64
_BLOCK_SIZE = 256


class DependentSet(NamedTuple):
    """Columns of which the last is nearly a combination of the others, and its residual on them."""

    columns: np.ndarray
    residual: np.ndarray


def find_dependent_sets(
    columns: np.ndarray, tolerances: np.ndarray, gram: np.ndarray | None
) -> list[DependentSet]:
    """Find the nearly, but not exactly, dependent sets among the rows of `columns`, of length 1 or 0.

    `tolerances` are the rows' rounding errors, and `gram` their cross-products if those are available.
    """
    column_count, row_count = columns.shape
    if gram is None and column_count <= _MAX_COMPARED_COLUMNS:
        gram = columns @ columns.T
    if gram is None:
        predictors = _match_by_projection(columns)
    elif column_count <= min(row_count - 3, _MAX_INVERTED_COLUMNS):
        predictors = _match_by_inverse(gram) + _match_by_correlation(gram, row_count)
    else:
        predictors = _match_by_correlation(gram, row_count)
    sets = (_reduce_set(columns, tolerances, indices) for indices in predictors)
    return list({frozenset(member.columns): member for member in sets if member is not None}.values())


def _match_by_inverse(gram: np.ndarray) -> list[np.ndarray]:
    """For columns with a high variance inflation: the others by their coefficient, and then the column."""
    precision = np.linalg.inv(gram + _RIDGE * np.eye(len(gram)))
    inflation = np.diagonal(precision)
    targets = np.argsort(-inflation)[: min(np.sum(inflation * _MAX_RESIDUAL_SQUARE > 1), _BLOCK_SIZE)]
    orders = np.argsort(-np.abs(precision[targets]), 1)
    return [
        np.append(order[order != j][: _MAX_SET_SIZE - 1], j) for j, order in zip(targets, orders, strict=True)
    ]


def _match_by_correlation(gram: np.ndarray, row_count: int) -> list[np.ndarray]:
    """For columns that their most correlated ones explain: those, and then the column."""
    predictor_count, matches = min(_NEIGHBOR_COUNT, len(gram) - 1, row_count // 4), []
    for start in range(0, len(gram) if predictor_count else 0, _BLOCK_SIZE):
        targets = np.arange(start, min(start + _BLOCK_SIZE, len(gram)))[:, None]
        distances = -np.abs(gram[start : start + _BLOCK_SIZE])
        np.put_along_axis(distances, targets, 1, 1)
        neighbors = np.argpartition(distances, predictor_count - 1, 1)[:, :predictor_count]
        products = gram[targets, neighbors]
        matrices = gram[neighbors[..., None], neighbors[:, None]] + _RIDGE * np.eye(predictor_count)
        slopes = np.linalg.solve(matrices, products[..., None])[..., 0]
        neighbors = np.take_along_axis(neighbors, np.argsort(-np.abs(slopes), 1), 1)
        matches.extend(
            np.hstack([neighbors, targets])[1 - np.sum(slopes * products, 1) < _MAX_RESIDUAL_SQUARE]
        )
    return matches


def _match_by_projection(columns: np.ndarray) -> list[np.ndarray]:
    """Find nearly equal or opposite pairs, which are adjacent when sorted by a random projection."""
    projections = np.abs(columns @ np.random.default_rng(0).normal(size=(columns.shape[1], 4)))
    pairs = np.vstack([np.column_stack([order[:-1], order[1:]]) for order in np.argsort(projections.T)])
    return [pair for pair in pairs if 1 - (columns[pair[0]] @ columns[pair[1]]) ** 2 < _MAX_RESIDUAL_SQUARE]


def _reduce_set(columns: np.ndarray, tolerances: np.ndarray, indices: np.ndarray) -> DependentSet | None:
    """Keep the fewest leading `indices` that explain the last one almost as well as all do."""
    squares = np.linalg.qr(columns[indices].T, mode="r")[:, -1] ** 2
    remaining = np.cumsum(squares[::-1])[::-1]
    # Dividing by the degrees of freedom discounts what unrelated columns explain by chance.
    variances = remaining / np.maximum(columns.shape[1] - 1 - np.arange(len(remaining)), 1)
    predictor_count = np.argmax(remaining <= tolerances[indices[-1]] ** 2) or np.argmax(
        variances <= 4 * variances[-1]
    )
    predictors, target = indices[:predictor_count], indices[-1]
    slopes = np.linalg.lstsq(columns[predictors].T, columns[target], rcond=1e-14)[0]
    residual = columns[target] - slopes @ columns[predictors]
    rounding = tolerances[target] ** 2 + slopes**2 @ tolerances[predictors] ** 2
    if predictor_count and residual @ residual <= rounding:
        # No model has all of an exact dependence, but a part of it may be a near one.
        return _reduce_set(columns, tolerances, np.delete(indices, predictor_count - 1))
    if not predictor_count or residual @ residual > 4 * _MAX_RESIDUAL_SQUARE:
        return None
    return DependentSet(np.append(predictors, target), residual)
