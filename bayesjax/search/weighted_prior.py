"""A density and its gradient with the log prior reweighted, from one compiled program."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.density import Density
from bayesjax.core.model import Model
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.compilation import quick_jit
from bayesjax.numerics.control import copy_to_host, is_tracing
from bayesjax.numerics.types import NumericArray, Real


class Scores(NamedTuple):
    """Values and gradients at some points, and the calls of the user's likelihood that they took."""

    values: NumericArray
    gradients: NumericArray
    evaluations: Real


def compute_scores(
    density: Density, points: NumericArray, block_size: int, prior_weights: NumericArray | None = None
) -> Scores:
    """Return ``log likelihood + prior_weights * log prior`` and its gradient at each row of `points`.

    `prior_weights` has one entry a row; None is 1. It is ignored if `density` is not a `Model`. Outside a
    trace the rows are evaluated `block_size` at a time, so that every caller shares one compilation.
    """
    if is_tracing():
        return _compute_block(density, points, prior_weights)
    weights = np.ones(len(points)) if prior_weights is None else prior_weights
    rows = (np.arange(-(-len(points) // block_size) * block_size) % len(points)).reshape(-1, block_size)
    blocks = copy_to_host([_compute_block(density, points[block], weights[block]) for block in rows])
    values, gradients, evaluations = zip(*blocks, strict=True)
    count = len(points)
    return Scores(np.concatenate(values)[:count], np.concatenate(gradients)[:count], sum(evaluations))


@quick_jit
def _compute_block(density: Density, points: NumericArray, prior_weights: NumericArray | None) -> Scores:
    values, gradients, evaluations = density.differentiate_and_count(points)
    if prior_weights is not None and isinstance(density, Model):
        excess = (prior_weights - 1).astype(values.dtype)

        def reweight(values: Array, gradients: Array) -> tuple[Array, Array]:
            compute_prior = jax.value_and_grad(density.free_log_prior)
            log_priors, prior_gradients = chunked_map(compute_prior, points, density.dim**2)
            values = jnp.where(values > -jnp.inf, values + excess * log_priors, values)
            return values, gradients + excess[:, None] * prior_gradients

        values, gradients = jax.lax.cond(jnp.any(excess != 0), reweight, lambda *old: old, values, gradients)
    return Scores(values, gradients, jnp.asarray(evaluations, float))
