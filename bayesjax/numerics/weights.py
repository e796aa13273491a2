"""Means of importance weights, their errors and their tail diagnostic, all in logs."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from bayesjax.numerics.control import get_array_module
from bayesjax.numerics.types import NumericArray

TAIL_SIZE = 128


def log_sum_exp(values: Array, axis: int | None = None) -> Array:
    """``log(sum(exp(values)))``, with fewer operations to compile than JAX's logsumexp."""
    log_scale = jax.lax.stop_gradient(_get_finite_max(values, axis))
    return jnp.log(jnp.sum(jnp.exp(values - log_scale), axis)) + jnp.squeeze(log_scale, axis)


def normalize(log_weights: Array) -> Array:
    """Return weights that sum to one along the last axis."""
    weights = get_array_module().exp(log_weights - _get_finite_max(log_weights, -1))
    return weights / weights.sum(-1, keepdims=True)


def compute_ess(log_weights: Array) -> Array:
    """Return Kish's effective sample size along the last axis."""
    return 1 / jnp.sum(normalize(log_weights) ** 2, -1)


def average_replicates(log_estimates: Array) -> tuple[Array, Array]:
    """Log of the mean of independent unbiased estimates, given in logs, and its standard error.

    The error is that of a Student t with ``count - 1`` degrees of freedom, since the variance is estimated.
    """
    count = log_estimates.shape[0]
    log_scale = jax.lax.stop_gradient(_get_finite_max(log_estimates, None))
    estimates = jnp.exp(log_estimates - log_scale)
    mean = jnp.mean(estimates)
    variance = jnp.sum((estimates / mean - 1) ** 2) / (count * max(count - 3, 1))
    return jnp.log(mean) + log_scale[0], jnp.sqrt(jax.lax.stop_gradient(variance))


def _estimate_pareto_shape(largest: Array) -> Array:
    """Shape k of a generalised Pareto tail, from the largest log weights in descending order.

    The weights have finite variance when k < 1/2. The estimator is that of Zhang and Stephens (2009).
    """
    weights = jnp.exp(largest - largest[0])
    excess = weights[:-1] - weights[-1]
    size = excess.shape[0]
    # Ties at the threshold (constant or zero weights) are not part of the tail.
    count = jnp.sum(excess > 0)
    quartile = excess[(3 * count) // 4 - (count > 0)]
    grid = 1 - np.sqrt(30 / (np.arange(1, 31) - 0.5))
    rate = 1 / excess[0] + grid / (3 * jnp.maximum(quartile, 1e-30))
    shape = jnp.sum(jnp.log1p(-rate[:, None] * excess), 1) / count
    estimate = normalize(count * (jnp.log(-rate / shape) - shape - 1)) @ shape
    return jnp.where(count >= min(5, size), estimate, jnp.where(count > 0, jnp.inf, 0.0))


class WeightSummary(NamedTuple):
    """The mean of a sample of weights, its standard error and its diagnostics."""

    log_mean: Array
    stderr: Array
    ess: Array
    pareto_k: Array
    largest: Array
    """The largest weight over the mean."""
    invalid_count: Array
    """The number of log weights that were NaN or plus infinity."""

    def compute_conservative_stderr(self, count: Array) -> Array:
        """Return `stderr` with the effect of one more largest weight, which all replicates may miss."""
        return jnp.hypot(self.stderr, (self.largest - 1) / count)

    def is_heavy_tailed(self, threshold: float = 0.7) -> Array:
        """Whether `pareto_k` exceeds `threshold` or is NaN. The shape is ignored if `largest` is below 10."""
        return ~(self.pareto_k <= threshold) & ~(self.largest < 10)


class WeightAccumulator(NamedTuple):
    """Running sums of replicated weights, so that memory does not grow with the number of draws."""

    log_sums: Array
    log_sum_squares: Array
    largest: Array
    length: Array
    """The number of weights in each replicate."""
    invalid_count: Array

    @staticmethod
    def empty(num_replicates: int, tail_size: int = TAIL_SIZE) -> WeightAccumulator:
        """Return an accumulator of no weights."""
        float_dtype, int_dtype = jnp.result_type(float), jnp.result_type(int)
        sums, squares, largest = (
            np.full(shape, -np.inf, float_dtype) for shape in (num_replicates, (), tail_size)
        )
        return WeightAccumulator(sums, squares, largest, np.zeros((), int_dtype), np.zeros((), int_dtype))  # type: ignore[arg-type]

    def add(self, log_weights: Array) -> WeightAccumulator:
        """Accumulate log weights of shape ``(num_replicates, n)``."""
        is_valid = log_weights < jnp.inf
        log_weights = jnp.where(is_valid, log_weights, -jnp.inf)
        log_scale = _get_finite_max(log_weights, None)[0, 0]
        weights = jnp.exp(log_weights - log_scale)
        pooled = jax.lax.stop_gradient(jnp.concatenate([self.largest, log_weights.ravel()]))
        return WeightAccumulator(
            jnp.logaddexp(self.log_sums, jnp.log(jnp.sum(weights, 1)) + log_scale),
            jnp.logaddexp(self.log_sum_squares, jnp.log(jnp.sum(weights**2)) + 2 * log_scale),
            _select_largest(pooled, self.largest.shape[0]),
            self.length + log_weights.shape[1],
            self.invalid_count + jnp.sum(~is_valid),
        )

    def summary(self) -> WeightSummary:
        """Return the mean, its error from the between-replicate variance, and the diagnostics."""
        log_sum, stderr = average_replicates(self.log_sums)
        log_mean = log_sum - jnp.log(self.length)
        ess = jnp.exp(2 * log_sum - self.log_sum_squares) * self.log_sums.shape[0] ** 2
        largest = jnp.exp(self.largest[0] - log_mean)
        return WeightSummary(
            log_mean, stderr, ess, _estimate_pareto_shape(self.largest), largest, self.invalid_count
        )


def summarize(log_weights: Array) -> WeightSummary:
    """Summarise log weights of shape ``(num_replicates, n)``, whose rows are independent."""
    tail_size = max(2, min(log_weights.size // 5, math.ceil(3 * math.sqrt(log_weights.size))))
    return WeightAccumulator.empty(log_weights.shape[0], tail_size).add(log_weights).summary()


def resample_systematic(offset: Array | float, log_weights: Array, num_draws: int) -> Array:
    """Return indices drawn in proportion to the weights, from one uniform `offset`."""
    cumulative = jnp.cumsum(normalize(log_weights))
    return jnp.searchsorted(cumulative, (jnp.arange(num_draws) + offset) / num_draws * cumulative[-1])


def resample_low_discrepancy(log_weights: NumericArray, num_draws: int) -> tuple[Array, Array]:
    """Return indices in proportion to the weights, and the weights' effective size."""
    xp = get_array_module()
    log_weights = xp.maximum(xp.where(log_weights < np.inf, log_weights, -np.inf), -1e30)
    weights = xp.exp(log_weights - xp.max(log_weights))
    cumulative = xp.cumsum(weights)
    # Multiples of the golden ratio stratify the draws, so that any contiguous range is an unbiased sample.
    levels = (np.arange(1, num_draws + 1) * (np.sqrt(5) - 1) / 2) % 1
    return xp.searchsorted(cumulative, levels * cumulative[-1]), cumulative[-1] ** 2 / xp.sum(weights**2)


def _select_largest(values: Array, count: int) -> Array:
    # XLA has a fast selection for float32 only; in float64 top_k sorts everything.
    _, index = jax.lax.top_k((values - _get_finite_max(values, None)).astype(jnp.float32), count)
    return values[index]


def _get_finite_max(values: Array, axis: int | None) -> Array:
    return get_array_module().maximum(values.max(axis, keepdims=True), jnp.finfo(values.dtype).min / 4)
