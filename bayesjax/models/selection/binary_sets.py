"""Nearly dependent columns in binary regression: which sets need a move, and the proposal for that move."""

from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve, solve_triangular

from bayesjax.models.selection.candidates import Candidates
from bayesjax.models.selection.dependent_sets import find_dependent_sets
from bayesjax.models.selection.g_prior import estimate_tolerances, normalize_columns
from bayesjax.models.selection.set_moves import MAX_SET_COUNT
from bayesjax.numerics.damped_newton import NewtonStep, ascend

MAX_NEWTON_STEPS = 10
_NEWTON_TOLERANCE = 1e-6
# Below this singular value of the unit-diagonal precision's root, its Cholesky factor has too few digits.
_MIN_SINGULAR_VALUE = 1e-7
# The sets with the highest scores get a move, and so does any other whose z-score is above the limit.
_MIN_SET_COUNT, _MIN_Z_SCORE = 4, 3.0


class LinkTerms(NamedTuple):
    """Each row's log likelihood, and its first and negated second derivative in the linear predictor."""

    log_likelihood: Array
    derivative: Array
    curvature: Array


# The argument is the linear predictor times +-1 for the response.
type Link = Callable[[Array], LinkTerms]


def select_sets(columns: np.ndarray, y: np.ndarray, candidates: Candidates) -> np.ndarray | None:
    """Return masks of the candidates to flip together. The coefficients have unit prior variance."""
    unit_columns, lengths = normalize_columns(columns)
    norms = np.hypot(np.linalg.norm(columns, axis=0), 1)
    owners = candidates.expand_to_columns(np.arange(len(candidates.groups)), -1)
    response, scored = normalize_columns(y)[0], []
    for indices, residual in find_dependent_sets(unit_columns.T, estimate_tolerances(columns, lengths), None):
        root = np.vstack([columns[:, indices], np.eye(len(indices))]) / norms[indices]
        if np.linalg.svdvals(root).min() < _MIN_SINGULAR_VALUE:
            raise ValueError(
                f"columns {[candidates.names[index] for index in sorted(indices)]} of X are too nearly "
                "collinear for a prior this wide; use standardize=True and a smaller prior_sd, or replace "
                "one of them by its difference from the others"
            )
        mask, length = np.isin(np.arange(len(candidates.groups)), owners[indices]), np.linalg.norm(residual)
        # Otherwise the prior keeps the residual direction from affecting the likelihood.
        if mask.sum() > 1 and length * lengths[indices[-1]] > 0.5:
            scored.append((abs(residual @ response) * np.sqrt(len(y)) / length, mask))
    scored.sort(key=itemgetter(0), reverse=True)
    masks = [
        mask for rank, (score, mask) in enumerate(scored) if rank < _MIN_SET_COUNT or score > _MIN_Z_SCORE
    ]
    return np.resize(masks, (MAX_SET_COUNT, len(candidates.groups))) if masks else None


class Laplace(NamedTuple):
    """The Gaussian at the posterior mode of one model's coefficients; `root` is its precision's factor."""

    columns: Array
    prior_means: Array
    mode: Array
    root: Array

    @staticmethod
    def fit_mode(link: Link, columns: Array, prior_means: Array) -> Laplace:
        """Start from zero, so that the result depends only on the model, as detailed balance requires."""

        def factorize_precision(terms: LinkTerms) -> Array:
            return lax.linalg.cholesky((columns * terms.curvature) @ columns.T + jnp.eye(len(columns)))

        def compute_step(beta: Array) -> NewtonStep:
            terms = link(beta @ columns)
            gradient = columns @ terms.derivative + prior_means - beta
            step = cho_solve((factorize_precision(terms), True), gradient)
            log_density = terms.log_likelihood.sum() - jnp.sum((beta - prior_means) ** 2) / 2
            return NewtonStep(log_density, step, step @ gradient)

        start = jnp.zeros(len(columns))
        mode = ascend(compute_step, start, tolerance=_NEWTON_TOLERANCE, max_iterations=MAX_NEWTON_STEPS).point
        return Laplace(columns, prior_means, mode, factorize_precision(link(mode @ columns)))

    def transform_noise(self, noise: Array) -> Array:
        """Map standard normal `noise` to coefficients."""
        return self.mode + solve_triangular(self.root, noise, lower=True, trans=1)

    def compute_log_weight(self, link: Link, beta: Array) -> Array:
        """Return the log of likelihood times prior over this Gaussian's density."""
        squares = jnp.sum(((beta - self.mode) @ self.root) ** 2) - jnp.sum((beta - self.prior_means) ** 2)
        log_likelihood = link(beta @ self.columns).log_likelihood.sum()
        return log_likelihood + squares / 2 - jnp.sum(jnp.log(jnp.diagonal(self.root)))
