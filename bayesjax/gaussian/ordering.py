"""The order in which a sequential sampler takes its coordinates, by greedy pivoted Cholesky factorisation."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from bayesjax.gaussian.box import Box
from bayesjax.numerics import truncated_normal

# Pivoting is a sequence of matrix-vector products, which above this size costs more than it saves.
_MAX_PIVOTED_SIZE = 1024


class _Elimination(NamedTuple):
    """The columns of the Cholesky factor so far, and the conditional moments of all coordinates."""

    columns: Array
    mean: Array
    variance: Array
    is_eliminated: Array


def _compute_pivot_order(
    matrix: Array, compute_scores: Callable[[Array, Array], tuple[Array, Array]]
) -> Array:
    """Eliminate the coordinate of lowest score at each step.

    `compute_scores` maps the conditional means and sds of all coordinates to their scores, and to the
    standardised values at which they would be fixed.
    """
    zeros = jnp.zeros_like(matrix[0])
    if len(matrix) > _MAX_PIVOTED_SIZE:
        return jnp.argsort(compute_scores(zeros, jnp.sqrt(jnp.diagonal(matrix)))[0])
    min_variance = jnp.finfo(matrix.dtype).eps * jnp.diagonal(matrix)

    def eliminate(state: _Elimination, step: Array) -> tuple[_Elimination, Array]:
        sd = jnp.sqrt(jnp.maximum(state.variance, min_variance))
        scores, values = compute_scores(state.mean, sd)
        index = jnp.argmin(jnp.where(state.is_eliminated, jnp.inf, jnp.nan_to_num(scores)))
        column = (matrix[index] - state.columns @ state.columns[index]) / sd[index]
        return _Elimination(
            state.columns.at[:, step].set(column),
            state.mean + column * values[index],
            state.variance - column**2,
            state.is_eliminated.at[index].set(True),
        ), index

    initial = _Elimination(jnp.zeros_like(matrix), zeros, jnp.diagonal(matrix), zeros > 0)
    return lax.scan(eliminate, initial, jnp.arange(len(matrix)))[1]


def order_by_probability(box: Box) -> Array:
    """Take the least probable interval first, given the means of those before it (Gibson et al. 1994)."""

    def compute_scores(mean: Array, sd: Array) -> tuple[Array, Array]:
        bounds = box.standardize_bounds(mean, sd)
        return truncated_normal.log_mass(*bounds), truncated_normal.moments(*bounds)[0]

    return _compute_pivot_order(box.correlation, compute_scores)


def order_by_weight_variance(precision: Array, variance: Array, site_precision: Array) -> Array:
    """Fill the order from its end, given the precision matrix and variances of the EP Gaussian.

    The variance that a coordinate adds to the weights grows with its site precision, and with the part of its
    variance that the preceding coordinates explain. Eliminating it from `precision` integrates it out.
    """

    def compute_scores(zeros: Array, root_precision: Array) -> tuple[Array, Array]:
        return site_precision * (variance - root_precision**-2), zeros

    return _compute_pivot_order(precision, compute_scores)[::-1]
