"""Likelihoods that are a sum over the rows of the data, which can be padded or subsampled."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.model import LogDensity, Model, Params
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.pytree import frozen, static
from bayesjax.numerics.types import Boolean, NumericArray, PyTree

_MAX_CHECKED_ROW_COUNT = 4096


@frozen
class Rows:
    """A log likelihood of the form ``constant(theta) + sum over rows i of term(theta, row_i)``.

    Attributes:
        log_likelihood: The model's log likelihood.
        is_row: For each array of the data, whether its leading axis indexes rows.
    """

    log_likelihood: LogDensity
    is_row: tuple[bool, ...] = static()

    def count(self, data: PyTree) -> int:
        """Return the number of rows."""
        return len(jax.tree.leaves(data)[self.is_row.index(True)])

    def take(self, data: PyTree, index: NumericArray) -> PyTree:
        """Return the rows of `data` at `index`."""
        leaves, structure = jax.tree.flatten(data)
        pairs = zip(leaves, self.is_row, strict=True)
        return jax.tree.unflatten(
            structure, [jnp.asarray(leaf)[index] if row else leaf for leaf, row in pairs]
        )

    def compute_first_term(self, params: Params, data: PyTree) -> tuple[Array, Array]:
        """Return the constant and the first row's term, from one copy of that row and from two."""
        once, twice = (self.log_likelihood(params, self.take(data, np.zeros(n, int))) for n in (1, 2))
        has_support = once != -jnp.inf
        return jnp.where(has_support, 2 * once - twice, 0), jnp.where(has_support, twice - once, 0)

    def evaluate_without_padding(self, padding_count: Array, params: Params, data: PyTree) -> Array:
        """Return the log likelihood without the `padding_count` copies of the first row that end `data`."""
        return self.log_likelihood(params, data) - padding_count * self.compute_first_term(params, data)[1]

    def scaled(self, factor: Array, params: Params, data: PyTree) -> Array:
        """Return the log likelihood with each row counted `factor` times."""
        constant = self.compute_first_term(params, data)[0]
        return factor * self.log_likelihood(params, data) - (factor - 1) * constant


def is_sum_over_rows(model: Model, is_row: tuple[bool, ...], points: Array) -> Boolean:
    """Whether, at `points`, the log likelihood is a sum over rows and the prior does not depend on them."""
    try:
        return _check_additivity(model, is_row, points)
    except TypeError, ValueError, IndexError:
        # The functions require a fixed row count.
        return np.False_


@jax.jit(static_argnums=1)
def _check_additivity(model: Model, is_row: tuple[bool, ...], points: Array) -> Array:
    rows = Rows(model.log_likelihood, is_row)
    index = jnp.arange(min(rows.count(model.data), _MAX_CHECKED_ROW_COUNT))

    def select_rows(index: Array) -> Model:
        return dataclasses.replace(model, data=rows.take(model.data, index))

    def compute_residual(point: Array) -> tuple[Array, Array]:
        # With one row a model's density is its prior, its constant and that row's term.
        row_log_densities = chunked_map(
            lambda row: select_rows(row[None]).log_density(point), index, model.footprint // len(index) + 1
        )
        likelihood_constant = rows.compute_first_term(model.constrain(point), model.data)[0]
        constant = model.free_log_prior(point) + likelihood_constant
        total = select_rows(index).log_density(point)
        magnitude = jnp.sum(jnp.abs(row_log_densities)) + len(index) * jnp.abs(constant) + 1
        residual = jnp.sum(row_log_densities - constant) + constant - total
        return jnp.isfinite(total), jnp.abs(residual) / magnitude

    is_finite, residuals = jax.lax.map(compute_residual, points)
    return is_finite.any() & jnp.all(~is_finite | (residuals < 64 * jnp.finfo(residuals.dtype).eps))
