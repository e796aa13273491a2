"""A standard normal truncated to an interval: its mass, moments, quantiles and draws.

Each function reflects the interval onto the side where the cdf is small and works in logs,
so it is accurate in the far tails. `upper=None` means no upper bound, and takes a faster path.
`width` is upper - lower, for callers that have it without the subtraction's rounding error.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from bayesjax.numerics.normal import (
    compute_tail_moments,
    convert_to_float,
    fast_log,
    log_ndtr,
    log_pdf,
    ndtri_exp,
)

_SERIES_ORDER = 11
# Below this value of width * (1 + |midpoint|), the series is exact to rounding,
# and a difference of cdfs would begin to cancel.
_MAX_NARROW_WIDTH = 0.25


class _Interval(NamedTuple):
    """An interval reflected so that its midpoint is not positive, with finite ends."""

    is_reflected: Array
    low: Array
    high: Array
    is_narrow: Array
    width: Array  # of a narrow interval; 1 elsewhere
    midpoint: Array  # of a narrow interval; 0 elsewhere
    log_high: Array  # log Phi(high)
    log_ratio: Array  # log Phi(low) - log Phi(high)


def _build_interval(lower: ArrayLike, upper: ArrayLike, width: ArrayLike | None) -> _Interval:
    lower, upper = jnp.broadcast_arrays(convert_to_float(lower), convert_to_float(upper))
    is_reflected = lower > -upper
    low, high = jnp.where(is_reflected, -upper, lower), jnp.where(is_reflected, -lower, upper)
    # No mass lies beyond these finite bounds, and derivatives through them stay finite.
    high = jnp.where(high == jnp.inf, 40.0, high)
    is_bounded = low != -jnp.inf
    low = jnp.where(is_bounded, low, jnp.minimum(2 * high, 0) - 40.0)
    width = high - low if width is None else jnp.where(is_bounded, width, high - low)
    midpoint = high - width / 2
    is_narrow = width * (1 + jnp.abs(midpoint)) < _MAX_NARROW_WIDTH
    log_high = log_ndtr(high)
    return _Interval(
        is_reflected,
        low,
        high,
        is_narrow,
        jnp.where(is_narrow, width, 1.0),
        jnp.where(is_narrow, midpoint, 0.0),
        log_high,
        log_ndtr(low) - log_high,
    )


def _sum_narrow_series(interval: _Interval) -> tuple[Array, Array, Array]:
    """Mass over ``width phi(midpoint)``, and the first two moments about the midpoint, by Taylor's series."""
    half_width = interval.width / 2
    scaled_midpoint = half_width * interval.midpoint
    hermite = [jnp.ones_like(half_width), scaled_midpoint]  # He_n(midpoint) half^n
    for n in range(1, _SERIES_ORDER):
        hermite.append(scaled_midpoint * hermite[n] - n * half_width**2 * hermite[n - 1])
    total, first, second = (
        sum(
            hermite[n] * (1 / (math.factorial(n) * (n + power + 1)))
            for n in range(power % 2, len(hermite), 2)
        )
        for power in range(3)
    )
    return jnp.asarray(total), -half_width * first / total, half_width**2 * second / total


def _get_wide_log_ratio(interval: _Interval) -> Array:
    return jnp.where(interval.is_narrow, -1.0, interval.log_ratio)


@jax.jit
def log_mass(lower: ArrayLike, upper: ArrayLike | None = None, width: ArrayLike | None = None) -> Array:
    """log(Phi(upper) - Phi(lower)).

    Examples:
        >>> round(float(log_mass(0.0, 1e-20)), 3)
        -46.971
    """
    if upper is None:
        return log_ndtr(-convert_to_float(lower))
    interval = _build_interval(lower, upper, width)
    total = _sum_narrow_series(interval)[0]
    log_reference = jnp.where(interval.is_narrow, log_pdf(interval.midpoint), interval.log_high)
    mass_ratio = jnp.where(
        interval.is_narrow, interval.width * total, -jnp.expm1(_get_wide_log_ratio(interval))
    )
    # A mass near 1 keeps the relative accuracy of its complement.
    ratio_minus_one = jnp.where(interval.is_narrow, mass_ratio - 1, -jnp.exp(_get_wide_log_ratio(interval)))
    return jnp.where(
        interval.high == -jnp.inf, -jnp.inf, log_reference + fast_log(mass_ratio, ratio_minus_one)
    )


@jax.jit
def moments(
    lower: ArrayLike, upper: ArrayLike | None = None, width: ArrayLike | None = None
) -> tuple[Array, Array]:
    """Mean and variance of a standard normal truncated to (lower, upper).

    Examples:
        >>> round(float(moments(10.0)[0]), 4)
        10.0981
    """
    if upper is None:
        mean, _, variance = compute_tail_moments(-convert_to_float(lower))
        return mean, variance
    interval = _build_interval(lower, upper, width)

    # The tail below `high` is a mixture of the interval and the tail below `low`.
    high_ratio, high_excess, high_variance = compute_tail_moments(interval.high)
    low_ratio, low_excess, low_variance = compute_tail_moments(interval.low)
    odds = 1 / jnp.expm1(jnp.minimum(-_get_wide_log_ratio(interval), 80.0))
    mean_difference = jnp.where(
        interval.high < 0,
        (interval.high - interval.low) + (low_excess - high_excess),
        low_ratio - high_ratio,
    )
    mean_difference = jnp.where(interval.log_ratio < -80, 0.0, mean_difference)
    mean = odds * mean_difference - high_ratio
    variance = high_variance + odds * (high_variance - low_variance) - odds * (1 + odds) * mean_difference**2

    _, shift, second_moment = _sum_narrow_series(interval)
    mean = jnp.where(interval.is_narrow, interval.midpoint + shift, mean)
    return jnp.where(interval.is_reflected, -mean, mean), jnp.where(
        interval.is_narrow, second_moment - shift**2, variance
    )


@jax.jit
def quantile(
    u: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike | None = None,
    width: ArrayLike | None = None,
) -> Array:
    """The point with a fraction `u` in (0, 1) of the interval's mass *above* it.

    It is differentiable in the bounds, with `u` held fixed.

    Examples:
        >>> round(float(quantile(0.5, 0.0)), 4)
        0.6745
    """
    u, lower = convert_to_float(u), convert_to_float(lower)
    if upper is None:
        x = -ndtri_exp(log_ndtr(-lower) + jnp.log(u))
        return jnp.where(x < lower, lower, x)
    interval = _build_interval(lower, upper, width)
    below = jnp.where(interval.is_reflected, u, 1 - u)
    above = jnp.where(interval.is_reflected, 1 - u, u)
    removed = above * jnp.expm1(interval.log_ratio)
    x = ndtri_exp(interval.log_high + fast_log(below + above * jnp.exp(interval.log_ratio), removed))

    # On a tiny interval the density is linear, and the cdf has too few digits to invert.
    tilt = interval.width * interval.midpoint
    max_tiny_width = math.cbrt(jnp.finfo(x.dtype).eps)
    is_tiny = interval.is_narrow & (interval.width + jnp.abs(tilt) < max_tiny_width)
    x = jnp.where(is_tiny, interval.high - interval.width * above * (1 + tilt * below / 2), x)
    x = jnp.where(x < interval.low, interval.low, jnp.where(x > interval.high, interval.high, x))
    return jnp.where(interval.is_reflected, -x, x)


def sample_open_uniform(key: Array, shape: tuple[int, ...], dtype: jnp.dtype) -> Array:
    """Uniform draws that are never 0 or 1."""
    return jnp.maximum(jax.random.uniform(key, shape, dtype), jnp.finfo(dtype).eps / 4)


def sample(
    key: Array,
    lower: ArrayLike,
    upper: ArrayLike | None = None,
    shape: tuple[int, ...] | None = None,
) -> Array:
    """Draws from a standard normal truncated to (lower, upper), by inverting the cdf in logs.

    `shape` defaults to the broadcast shape of the bounds.

    Examples:
        >>> draws = sample(jax.random.key(0), 40.0, shape=(1000,))
        >>> round(float(draws.mean()), 1), bool((draws >= 40).all())
        (40.0, True)
    """
    bounds = [convert_to_float(bound) for bound in (lower, upper) if bound is not None]
    if shape is None:
        shape = jnp.broadcast_shapes(*(bound.shape for bound in bounds))
    return quantile(sample_open_uniform(key, shape, jnp.result_type(*bounds)), *bounds)
