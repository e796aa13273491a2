"""Mean-field and partially factorised variational Bayes for a standard normal vector times a `CdfFactor`.

Both objectives are concave, so Newton's method finds in tens of steps the optimum that coordinate ascent may
need thousands of sweeps for.

Reference: Fasano, Durante and Zanella (2022), Scalable and accurate variational Bayes for high-dimensional
binary regression models, Biometrika 109.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from bayesjax.gaussian.box_ep import invert_cholesky
from bayesjax.numerics.damped_newton import Ascent, NewtonStep, ascend
from bayesjax.numerics.normal import compute_tail_moments, log_ndtr
from bayesjax.sun.blocks import Blocks
from bayesjax.sun.ep import SiteFit
from bayesjax.sun.factors import CdfFactor

_MAX_ITERATIONS = 400


def _maximize(compute_step: Callable[[Array], NewtonStep], start: Array) -> Ascent:
    tolerance = max(1e-10, 1e3 * float(jnp.finfo(start.dtype).eps) * (1 + len(start) ** 0.5))
    return ascend(compute_step, start, tolerance=tolerance, max_iterations=_MAX_ITERATIONS)


def _solve(matrix: Array, vector: Array) -> Array:
    return cho_solve((jnp.linalg.cholesky(matrix), True), vector)


def _compute_precision(design: Array, weight: Blocks) -> Array:
    return jnp.eye(design.shape[1]) + design.T @ (weight @ design)


def fit_mean_field(factor: CdfFactor, gram: Array | None) -> SiteFit:
    """``q(b) q(z)``: the mean of b is the posterior mode, and its precision ignores the labels."""
    factor = factor.reduce_columns(gram)
    fixed = lax.stop_gradient(factor)

    def compute_step(point: Array) -> NewtonStep:
        value, predictor_gradient, curvature = fixed.compute_derivatives(
            fixed.offset + fixed.design @ point, fixed.noise
        )
        gradient = predictor_gradient @ fixed.design - point
        step = _solve(_compute_precision(fixed.design, curvature), gradient)
        return NewtonStep(value - point @ point / 2, step, step @ gradient)

    ascent = _maximize(compute_step, jnp.zeros(factor.design.shape[1]))
    mode = ascent.point
    predictor = factor.design @ mode
    value, predictor_gradient, _ = factor.compute_derivatives(factor.offset + predictor, factor.noise)
    precision = factor.noise.inverse()
    log_volume = -jnp.sum(
        jnp.log(jnp.diagonal(jnp.linalg.cholesky(_compute_precision(factor.design, precision))))
    )
    return SiteFit(
        precision,
        predictor_gradient + precision @ predictor,
        value - mode @ mode / 2 + log_volume,
        ascent.has_converged,
    )


class _LatentPrecision(NamedTuple):
    """The inverse covariance of the latent variables, as ``blocks - low_rank low_rank'``."""

    blocks: Blocks
    low_rank: Array
    log_det: Array

    @staticmethod
    def from_factor(factor: CdfFactor, gram: Array | None) -> _LatentPrecision:
        if gram is not None:
            root = invert_cholesky(gram + factor.noise.to_dense())
            log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(root)))
            return _LatentPrecision(Blocks(((root.T @ root)[None],)), jnp.zeros((factor.size, 0)), log_det)
        blocks = factor.noise.inverse()
        root = invert_cholesky(_compute_precision(factor.design, blocks))
        log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(root))) - factor.noise.log_det()
        return _LatentPrecision(blocks, blocks @ factor.design @ root.T, log_det)

    def compute_conditional_sd(self) -> Array:
        """The sd of each variable given the others."""
        return lax.rsqrt(self.blocks.diagonal() - jnp.sum(self.low_rank**2, 1))

    def multiply(self, vector: Array) -> Array:
        return self.blocks @ vector - self.low_rank @ (vector @ self.low_rank)

    def solve_with_diagonal(self, diagonal: Array, vector: Array) -> Array:
        """Solve with this matrix plus a diagonal one."""
        blocks = self.blocks.add_diagonal(diagonal)
        if not self.low_rank.size:
            return _solve(blocks.groups[0][0], vector)
        inverse = blocks.inverse()
        solved = inverse @ self.low_rank
        inner = jnp.eye(solved.shape[1]) - self.low_rank.T @ solved
        return inverse @ vector + solved @ _solve(inner, vector @ solved)


class LatentFit(NamedTuple):
    """Independent latent variables, each ``N(sd margin, sd^2)`` truncated to positive values."""

    margin: Array
    sd: Array
    log_z: Array
    has_converged: Array


@jax.jit
def fit_partially_factorized(factor: CdfFactor, gram: Array | None) -> LatentFit:
    """``p(b | z) prod q(z_i)``."""

    def compute_elbo(precision: _LatentPrecision, offset: Array, margin: Array) -> Array:
        sd, (ratio, excess, _) = precision.compute_conditional_sd(), compute_tail_moments(margin)
        deviation = sd * excess - offset
        entropy = jnp.sum(jnp.log(sd) + log_ndtr(margin) + ratio**2 / 2)
        return entropy + (precision.log_det - deviation @ precision.multiply(deviation)) / 2

    precision = _LatentPrecision.from_factor(factor, gram)
    fixed, offset = lax.stop_gradient((precision, factor.offset))
    sd = fixed.compute_conditional_sd()

    def compute_step(margin: Array) -> NewtonStep:
        # The bound is concave in the latent means, so the step is taken there and mapped to the margins.
        ratio, excess, variance = compute_tail_moments(margin)
        gradient = ratio / sd - fixed.multiply(sd * excess - offset)
        step = fixed.solve_with_diagonal(ratio * excess / (variance * sd**2), gradient)
        return NewtonStep(compute_elbo(fixed, offset, margin), step / (sd * variance), step @ gradient)

    ascent = _maximize(compute_step, jnp.zeros_like(sd))
    return LatentFit(
        ascent.point, sd, compute_elbo(precision, factor.offset, ascent.point), ascent.has_converged
    )
