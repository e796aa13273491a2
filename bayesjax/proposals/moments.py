"""Fits of Gaussians and their mixtures to points."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.core.proposal import Proposal
from bayesjax.numerics.weights import log_sum_exp, normalize, resample_systematic
from bayesjax.proposals.gaussian import Gaussian
from bayesjax.proposals.mixture import Defensive, Mixture
from bayesjax.proposals.warped import HEAVY_TAILS, Warped


class _EMState(NamedTuple):
    membership: Array
    log_mixture_weights: Array
    components: Gaussian


def fit_gaussian(points: Array, weights: Array, scores: Array | None = None) -> Gaussian:
    """Match the moments of weighted points, or with their scores, solve ``S Cov(score) S = Cov(point)``.

    That S, the geometric mean of the covariance and the inverse score covariance, is exact for a Gaussian
    target from any d + 1 points (Micaletto and Vehtari).
    """
    dim = points.shape[1]
    dim_to_ess_ratio = dim * jnp.sum(weights**2)
    mean, covariance = _compute_moments(points, weights)
    variance = jnp.diagonal(covariance)
    if scores is None:
        shrinkage = dim_to_ess_ratio**2 / (1 + dim_to_ess_ratio**2) + 1e3 * jnp.finfo(points.dtype).eps
        return Gaussian(
            mean, jnp.linalg.cholesky((1 - shrinkage) * covariance + shrinkage * jnp.diag(variance))
        )

    mean_score, information = _compute_moments(jnp.nan_to_num(scores, posinf=0, neginf=0), weights)
    # The same relative ridge on both matrices restores full rank without moving the solution.
    ridge = 1e-3 * jnp.where(dim_to_ess_ratio > 0.9, 1, 0) + 10 * jnp.finfo(points.dtype).eps
    root = jnp.linalg.cholesky(covariance + ridge * jnp.diag(variance))
    eigenvalues, axes = jnp.linalg.eigh(
        root.T @ (information + ridge * jnp.diag(jnp.diagonal(information))) @ root
    )
    # For a smooth density the eigenvalues are at least 1 (Cramer-Rao). One that is significantly smaller
    # indicates a discontinuity, which the scores do not show.
    min_eigenvalue = jnp.maximum(1 - 2 * jnp.sqrt(dim_to_ess_ratio), 0.01) ** 4
    root = root @ (axes / jnp.maximum(eigenvalues, min_eigenvalue) ** 0.25)
    shift = mean_score @ root
    shift *= jnp.minimum(1, 3 * jnp.sqrt(dim_to_ess_ratio) / (jnp.linalg.norm(shift) + 1e-30))
    return Gaussian(mean + root @ shift, jnp.linalg.cholesky(root @ root.T))


def fit_gaussian_mixture(points: Array, weights: Array, num_components: int, num_steps: int = 25) -> Mixture:
    """Weighted EM, from centres chosen as in k-means++.

    Each covariance keeps a few pseudo-observations of its own diagonal, so a small component cannot collapse.
    """
    dim = points.shape[1]
    overall_fit = fit_gaussian(points, weights)
    standard = jax.vmap(overall_fit.whiten)(points)
    ess = 1 / jnp.sum(weights**2)

    def add_centre(distance: Array, offset: Array) -> tuple[Array, Array]:
        centre = standard[resample_systematic(offset, jnp.log(weights * distance), 1)[0]]
        new_distance = jnp.sum((standard - centre) ** 2, 1) + 1e-12
        return jnp.minimum(distance, new_distance), new_distance

    offsets = (jnp.arange(1, num_components + 1) * 0.6180339887) % 1
    _, distances = jax.lax.scan(add_centre, jnp.full(len(points), 1e6), offsets)

    def fit_component(membership: Array) -> tuple[Array, Gaussian]:
        mixture_weight = jnp.sum(membership * weights) + 1e-30
        mean, covariance = _compute_moments(standard, membership * weights / mixture_weight)
        component_ess = mixture_weight * ess
        prior = jnp.diag(jnp.diagonal(covariance) + 1e-10 + 0.1 / (1 + component_ess) ** 2)
        return jnp.log(mixture_weight), Gaussian(
            mean, jnp.linalg.cholesky((component_ess * covariance + dim * prior) / (component_ess + dim))
        )

    def run_iteration(_: int, state: _EMState) -> _EMState:
        log_weights, components = jax.lax.map(fit_component, state.membership)
        joint = log_weights[:, None] + jax.lax.map(lambda q: jax.vmap(q.log_prob)(standard), components)
        return _EMState(jnp.exp(joint - log_sum_exp(joint, 0)), log_weights, components)

    placeholder = Gaussian(jnp.zeros((num_components, dim)), jnp.zeros((num_components, dim, dim)))
    initial = _EMState(normalize(-1e3 * distances.T).T, jnp.zeros(num_components), placeholder)
    _, log_weights, components = jax.lax.fori_loop(0, num_steps, run_iteration, initial)
    means = jax.vmap(overall_fit.unwhiten)(components.mean)
    return Mixture(log_weights, Gaussian(means, overall_fit.scale @ components.scale))


def choose_component_count(point_count: int, dim: int) -> int:
    """Return the number of components that `point_count` points can fit."""
    return int(np.clip(point_count // (24 * (dim + 4)), 2, 24))


@jax.jit(static_argnums=3)
def fit_defensive_mixture(
    points: Array, log_weights: Array, defensive_component: Proposal, num_components: int
) -> Defensive:
    """Fit a heavy-tailed mixture for importance sampling, with a weight of 0.05 on `defensive_component`."""
    log_weights = jnp.where(log_weights < jnp.inf, log_weights, -jnp.inf)
    # Truncating each weight at 1% of the sum keeps a few draws from dominating the fit.
    weights = normalize(jnp.minimum(log_weights, log_sum_exp(log_weights) - np.log(100)))
    fitted = fit_gaussian_mixture(points, weights, num_components, num_steps=15)
    components = fitted.components
    widened = Warped(
        components.mean, 1.05 * components.scale, tails=jnp.full(num_components, HEAVY_TAILS, float)
    )
    return Defensive(Mixture(fitted.log_weights, widened), defensive_component, jnp.full((), 0.05, float))


def _compute_moments(points: Array, weights: Array) -> tuple[Array, Array]:
    points = jnp.where(weights[:, None] > 0, points, 0)
    mean = weights @ points
    centred = points - mean
    return mean, (centred.T * weights) @ centred
