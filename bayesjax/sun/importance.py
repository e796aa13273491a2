"""Importance sampling of the coefficients from the EP Gaussian: O(rows x columns) per draw."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from bayesjax.core.status import Status
from bayesjax.engine.result import MethodResult
from bayesjax.gaussian.box_ep import invert_cholesky
from bayesjax.gaussian.fallback import detach
from bayesjax.gaussian.results import (
    add_bias,
)
from bayesjax.gaussian.weighted import UNSAMPLED_DRAW_COUNT, WeightedSampler, choose_component
from bayesjax.numerics import sobol
from bayesjax.numerics.chunking import chunked_map
from bayesjax.numerics.control import is_concrete, run_while
from bayesjax.numerics.pytree import frozen
from bayesjax.numerics.types import Boolean, NumericArray
from bayesjax.numerics.weights import log_sum_exp, normalize
from bayesjax.sun import ep
from bayesjax.sun.factors import CdfFactor

# The components of the defensive mixture have the scales 1 + this / sqrt(columns).
_SCALE_INCREMENTS = (0.0, 1.0, 4.0)
_MIXTURE_WEIGHTS, _REFIT_MIXTURE_WEIGHTS = (15 / 16, 3 / 64, 1 / 64), (3 / 4, 3 / 16, 1 / 16)
# Where the data separate, the posterior keeps the prior's tail and EP is too narrow. The weight then grows as
# exp(k x^2 / 2) along some axis, which is tested at this distance in sds.
_TEST_DISTANCE, _MAX_TAIL_INDEX = 4.0, 0.4
_REFIT_DRAW_COUNT, _MAX_REFITS = 4096, 12


@frozen
class CoefficientSampler(WeightedSampler):
    """Weighted draws of a standard normal vector times `factor`, from about ``N(mean, root' root)``."""

    factor: CdfFactor
    mean: Array
    root: NumericArray
    log_det: Array
    mixture_weights: NumericArray

    @staticmethod
    def of(factor: CdfFactor) -> CoefficientSampler:
        """Fit the sampler by EP, and refit it to its own draws if the weights are heavy-tailed."""
        sampler, tail_index = _fit_by_ep(factor)
        size = len(sampler.mean)
        # With more columns the draws cannot estimate a covariance as well as EP does.
        if size > _REFIT_DRAW_COUNT // 32:
            return sampler
        fixed, identity = (
            detach(sampler),
            _Correction(np.zeros(size), np.eye(size), np.array(_MIXTURE_WEIGHTS)),
        )
        state = run_while(
            lambda state: state.needs_refit & (state.refit_count < _MAX_REFITS),
            lambda state: _refit(fixed, state),
            _RefitState(identity, tail_index > _MAX_TAIL_INDEX, np.zeros((), int)),
        )
        is_identity = is_concrete(state) and not state.refit_count
        return sampler if is_identity else _apply_correction(sampler, state.correction)

    @property
    def dim(self) -> int:
        return len(self.mean) + 1

    @property
    def cost(self) -> float:
        return 5 * self.factor.cdf_count + self.dim * (10 + (self.factor.size + self.dim) / 20)

    @property
    def batch_size(self) -> int:
        return 128 if self.cost < 5e4 else 32

    @property
    def chunk_element_count(self) -> int:
        """For `chunked_map`. A chunk must hold enough draws to amortise reading a large design."""
        return (
            min(self.factor.cdf_count, 2**12)
            if self.factor.noise.max_block_size == 1
            else self.factor.cdf_count
        )

    def log_target(self, points: Array) -> Array:
        """The log of the integrand at each row, less the normal's constant."""
        return (
            chunked_map(self.factor.log_value, points, self.chunk_element_count) - jnp.sum(points**2, 1) / 2
        )

    def draw_standardized(self, uniforms: Array) -> tuple[Array, Array]:
        """Draws in the units of `root`, and their log weights."""
        size = len(self.mean)
        scales = 1 + jnp.array(_SCALE_INCREMENTS) / math.sqrt(size)
        component = choose_component(uniforms[:, 0], self.mixture_weights)
        noise = scales[component, None] * math.sqrt(2) * lax.erf_inv(2 * uniforms[:, 1:] - 1)
        squared_radius = jnp.sum(noise**2, 1, keepdims=True)
        log_proposal = log_sum_exp(
            jnp.log(self.mixture_weights) - size * jnp.log(scales) - squared_radius / (2 * scales**2), 1
        )
        return noise, self.log_target(self.mean + noise @ self.root) - log_proposal + self.log_det

    def draw(self, uniforms: Array, seed: Array | None = None) -> tuple[Array, Array]:
        noise, log_weights = self.draw_standardized(uniforms)
        return self.mean + noise @ self.root, log_weights

    def compute_unsampled_error(self, draw_count: Array, log_mean: Array) -> Array:
        # If the factor is near 1 at almost every draw, the sum of the marginal tails bounds what is missed.
        bound = jnp.sum(lax.erfc(self.factor.offset / (math.sqrt(2) * self.factor.compute_latent_sd()))) / 2
        return jnp.where(bound < 0.25, jnp.minimum(bound, UNSAMPLED_DRAW_COUNT / draw_count), 0)

    def add_bias_error(self, result: MethodResult) -> MethodResult:
        return add_bias(result, jnp.abs(self.factor.compute_rule_error(self.mean)), Status.NOT_CONVERGED)


@jax.jit
def _fit_by_ep(factor: CdfFactor) -> tuple[CoefficientSampler, Array]:
    fit, design = ep.fit_sites(lax.stop_gradient(factor), None, tolerance=0.01), factor.design
    root = invert_cholesky(jnp.eye(design.shape[1]) + design.T @ (fit.precision @ design))
    # The sites stay with the predictors as the factor changes, which keeps the gradient's noise small.
    shift = fit.shift - fit.precision @ (factor.offset - lax.stop_gradient(factor.offset))
    mean, log_det = (root @ (shift @ design)) @ root, jnp.sum(jnp.log(jnp.diagonal(root)))
    sampler = CoefficientSampler(factor, mean, root, log_det, jnp.array(_MIXTURE_WEIGHTS))

    # The prior's mean is the origin, so a direction in which the factor is flat points away from it.
    mean_direction = root @ mean
    mean_direction = (
        mean_direction * lax.rsqrt(mean_direction @ mean_direction + jnp.finfo(mean.dtype).tiny) @ root
    )
    test_points = mean + _TEST_DISTANCE * jnp.vstack([0 * mean, mean_direction, root[:8], -root[:8]])
    log_densities = lax.stop_gradient(sampler).log_target(lax.stop_gradient(test_points))
    is_displaced = jnp.any(test_points[1:] != test_points[0], 1)
    return sampler, jnp.max(
        jnp.where(is_displaced, 1 + (log_densities[1:] - log_densities[0]) * 2 / _TEST_DISTANCE**2, 0)
    )


class _Correction(NamedTuple):
    """A mean and a lower-triangular covariance root in the units of the EP Gaussian, and mixture weights."""

    mean: NumericArray
    root: NumericArray
    mixture_weights: NumericArray


class _RefitState(NamedTuple):
    correction: _Correction
    needs_refit: Boolean
    refit_count: NumericArray


@jax.jit
def _apply_correction(sampler: CoefficientSampler, correction: _Correction) -> CoefficientSampler:
    mean, root = sampler.mean + correction.mean @ sampler.root, correction.root.T @ sampler.root
    log_det = sampler.log_det + jnp.sum(jnp.log(jnp.diagonal(correction.root)))
    return CoefficientSampler(sampler.factor, mean, root, log_det, correction.mixture_weights)


@jax.jit
def _refit(sampler: CoefficientSampler, state: _RefitState) -> _RefitState:
    """Match the weighted mean and covariance. A large change requires another refit."""
    correction, _, count = state
    mixture_weights, size = jnp.array(_REFIT_MIXTURE_WEIGHTS), len(sampler.mean)
    uniforms = sobol.uniform(jax.random.key(count), _REFIT_DRAW_COUNT, sampler.dim, num_replicates=1)[0]
    noise, log_weights = _apply_correction(
        sampler, correction._replace(mixture_weights=mixture_weights)
    ).draw_standardized(uniforms)
    # Capping the largest weights shortens the step, but keeps the covariance nonsingular.
    max_log_weight = log_sum_exp(log_weights) - math.log(8 * size + 64)
    weights = normalize(jnp.minimum(log_weights, max_log_weight))
    mean = weights @ noise
    sample_cov = ((noise - mean).T * weights) @ (noise - mean)
    # The covariance is shrunk towards the current one, more so as the dimension approaches the ESS.
    sample_weight = 1 / (1 + 4 * size * jnp.sum(weights**2))
    mean_variance = jnp.maximum(jnp.trace(sample_cov) / size, 0.5)
    cov = sample_weight * sample_cov + (1 - sample_weight) * mean_variance * jnp.eye(size)
    needs_refit = (mean @ mean + size * jnp.log(mean_variance) ** 2 > 0.05) | (
        jnp.max(log_weights) > max_log_weight
    )
    root = correction.root @ jnp.linalg.cholesky(cov)
    return _RefitState(
        _Correction(correction.mean + correction.root @ mean, root, mixture_weights), needs_refit, count + 1
    )
