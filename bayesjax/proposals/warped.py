"""A sinh-arcsinh transformed Gaussian with a varying scale, for nearly regular posteriors."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from bayesjax.core.density import Density
from bayesjax.numerics import sobol
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.control import select_tree
from bayesjax.numerics.normal import standard_normal_log_prob
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Real
from bayesjax.proposals.gaussian import Affine

# Light tails give the highest ESS when the fit is close; heavy ones keep the weights bounded otherwise.
LIGHT_TAILS, HEAVY_TAILS = 0.4, 0.9
_MAX_ITERATIONS = 30
MAX_SKEW = 0.7


def apply_sinh(noise: Array, tail_scale: Real, skew: Array | float) -> tuple[Array, Array]:
    """``c (sinh(noise / c) + skew (cosh(noise / c) - 1))`` and its derivative; c = tail_scale, |skew| < 1."""
    exponential = jnp.exp(noise / tail_scale)
    positive_term, negative_term = (1 + skew) / 2 * exponential, (1 - skew) / 2 / exponential
    return (positive_term - negative_term - skew) * tail_scale, positive_term + negative_term


def invert_sinh(value: Array, tail_scale: Real, skew: Array | float) -> tuple[Array, Array]:
    """Return the noise that `apply_sinh` maps to `value`, and the derivative of `apply_sinh` there."""
    shifted = value / tail_scale + skew
    derivative = jnp.sqrt(shifted**2 + 1 - skew**2)
    sign = jnp.where(shifted > 0, 1, -1)
    return sign * tail_scale * jnp.log((sign * shifted + derivative) / (1 + sign * skew)), derivative


@frozen
class Warped(Affine):
    """A sinh-arcsinh transformed Gaussian with a varying scale: ``mean + scale @ funnel(stretch(z))``.

    z is standard normal, and ``stretch(z) = c (sinh(z / c) + skew (cosh(z / c) - 1))`` in each coordinate,
    whose tails are heavier than exponential. ``c = (6 d + 12)^(1/4) / tails`` grows with the dimension, which
    keeps the relative ESS high.
    ``funnel`` multiplies the part of a vector y that is orthogonal to `tilt` by ``exp(tilt @ y)``, as an
    unknown noise scale does to coefficients. With `skew` and `tilt` both None, neither is compiled.

    Reference: Jones and Pewsey (2009), Sinh-arcsinh distributions, Biometrika 96.

    Examples:
        >>> proposal = bj.variational.Warped(np.zeros(2), np.eye(2), skew=np.full(2, 0.3), tilt=np.zeros(2))
        >>> point, log_prob = proposal.transform(jnp.ones(2))
        >>> bool(jnp.isclose(proposal.log_prob(point), log_prob))
        True
    """

    skew: Array | None = None
    tilt: Array | None = None
    tails: Real = HEAVY_TAILS

    @property
    def tail_scale(self) -> Real:
        return (6.0 * (self.dim + 2)) ** 0.25 / self.tails

    def transform(self, noise: Array) -> tuple[Array, Array]:
        standard, derivative = apply_sinh(noise, self.tail_scale, 0.0 if self.skew is None else self.skew)
        standard, log_jacobian = self._apply_tilt(standard, 1)
        return self.unwhiten(standard), self._compute_log_prob(noise, derivative) - log_jacobian

    def log_prob(self, point: Array) -> Array:
        standard, log_jacobian = self._apply_tilt(self.whiten(point), -1)
        noise, derivative = invert_sinh(standard, self.tail_scale, 0.0 if self.skew is None else self.skew)
        return jnp.where(
            jnp.all(derivative < jnp.inf), self._compute_log_prob(noise, derivative) + log_jacobian, -jnp.inf
        )

    def _compute_log_prob(self, noise: Array, derivative: Array) -> Array:
        return standard_normal_log_prob(noise) - jnp.sum(jnp.log(derivative)) - self.log_volume

    def _apply_tilt(self, standard: Array, sign: int) -> tuple[Array, Array | float]:
        if self.tilt is None:
            return standard, 0.0
        exponent = self.tilt @ standard
        parallel = self.tilt * exponent / (self.tilt @ self.tilt + 1e-30)
        return parallel + jnp.exp(sign * exponent) * (standard - parallel), sign * (self.dim - 1) * exponent

    def with_skew_and_tilt(self) -> Warped:
        """The same density, with zeros for a missing skew or tilt."""
        zeros = jnp.zeros_like(self.mean)
        skew, tilt = (zeros if value is None else value for value in (self.skew, self.tilt))
        return dataclasses.replace(self, skew=skew, tilt=tilt)


class _RefinementState(NamedTuple):
    current: Warped
    best: Warped
    best_elbo: Array
    iteration: Array
    squared_step: Array


def refine_proposal(key: Array, density: Density, proposal: Warped) -> tuple[Warped, Array]:
    """Raise the ELBO by natural-gradient steps, which converge in about ten. Also return the evaluations.

    The gradient of the log weight in the noise is zero for a perfect proposal. Its Hermite coefficients of
    degree 0, 1 and 2 are, by Stein's lemma, the corrections to the mean, the scale, and the skew and tilt.
    """
    dim = density.dim
    # More points reduce the variance of the skew, and cost little on a cheap density.
    point_count = 2 ** int(np.ceil(np.log2(max(4 * dim, np.clip(2**17 / density.cost, 128, 512)))))
    noise = sobol.antithetic_normal(key, point_count, dim, num_replicates=1)[0]
    # With an exact covariance the step is exact for a Gaussian; without, it overshoots and oscillates.
    noise = solve_triangular(jnp.linalg.cholesky(noise.T @ noise / point_count), noise.T, lower=True).T
    excess = noise**2 - 1

    def take_step(state: _RefinementState) -> _RefinementState:
        current = state.current
        assert current.skew is not None and current.tilt is not None

        def compute_log_weight(noise: Array) -> Array:
            point, log_prob = current.transform(noise)
            return density.log_density(point) - log_prob

        values, residual = chunked_map(jax.value_and_grad(compute_log_weight), noise, density.footprint)
        is_finite = jnp.isfinite(values + jnp.sum(residual, 1))
        residual = jnp.where(is_finite[:, None], residual, 0)
        elbo = jnp.mean(values, where=is_finite) + jnp.log(jnp.mean(is_finite))
        best = select_tree(elbo > state.best_elbo, current, state.best)

        stein = residual.T @ noise / point_count
        eigenvalues, axes = jnp.linalg.eigh(-(stein + stein.T) / 2)
        curvature = jnp.maximum(1 + 0.8 * eigenvalues, 0.5)
        shift = 0.8 * axes @ (jnp.mean(residual, 0) @ axes / curvature)
        skew_gradient = jnp.mean(residual * excess, 0)
        tilt_gradient = (jnp.sum(excess, 1) @ residual / point_count - skew_gradient) / (2 * max(dim - 1, 1))
        # The shape terms are first-order corrections, valid only once the scale is nearly right.
        damping = 0.7 / jnp.max(curvature) ** 2
        tilt = current.tilt + damping * tilt_gradient
        tilt /= jnp.maximum(1, jnp.linalg.norm(tilt))
        skew = jnp.clip(current.skew + damping * skew_gradient * current.tail_scale / 3, -MAX_SKEW, MAX_SKEW)

        root = current.scale @ (axes / jnp.sqrt(curvature))
        offset = (current.skew - skew) / (2 * current.tail_scale)
        updated = Warped(
            current.unwhiten(shift + offset), jnp.linalg.cholesky(root @ root.T), skew, tilt, current.tails
        )
        squared_step = shift @ shift + (eigenvalues @ eigenvalues + skew_gradient @ skew_gradient) / 2
        squared_step += 2 * dim * tilt_gradient @ tilt_gradient
        return _RefinementState(
            updated, best, jnp.fmax(elbo, state.best_elbo), state.iteration + 1, squared_step
        )

    start = proposal.with_skew_and_tilt()
    final = jax.lax.while_loop(
        lambda state: (state.iteration < _MAX_ITERATIONS) & (state.squared_step > 0.003),
        take_step,
        _RefinementState(start, start, jnp.array(-jnp.inf), jnp.array(0), jnp.array(jnp.inf)),
    )
    return final.best, final.iteration * float(point_count * density.gradient_call_count)
